"""2,000 replicas send heartbeats to one of two instances, as one job and as 2,000. The other has no callers.

Targets for 2,000 jobs: a heartbeat within 5 times one job's, under 50 ms more while they are listed and scraped, and
0.1 core without callers.
"""

import multiprocessing
import time
from statistics import median, quantiles
from typing import Any

from benchmarks import servers
from benchmarks.load import Crowd, RestCaller, raise_open_file_limit
from tests.support.servers import LighthouseServer

REPLICAS = 2000
WARM_UP_S, MEASURED_S = 20, 30
_SLICES = 200  # Heartbeats are spread over their second, as those of separate processes are.


def beat(crowd: Crowd, seconds: int) -> list[float]:
    """Every replica sends a heartbeat a second. Returns how long each took, in milliseconds."""
    sent_at: dict[RestCaller, float] = {}
    times_ms, due = [], time.perf_counter()

    def collect(timeout_s: float) -> None:
        times_ms.extend(1000 * (time.perf_counter() - sent_at.pop(caller)) for caller in crowd.answered(timeout_s))

    for part in range(seconds * _SLICES):
        for caller in crowd.callers[part % _SLICES :: _SLICES]:
            if caller not in sent_at:
                request = caller.request("heartbeat", step=0)
                sent_at[caller] = time.perf_counter()
                caller.socket.sendall(request)
        due += 1 / _SLICES
        while (left_s := due - time.perf_counter()) > 0:
            collect(left_s)
        collect(0)
    while sent_at:
        collect(1)
    return times_ms


def look(server: LighthouseServer) -> None:
    """As a dashboard and a scraper would."""
    while True:
        for path in ("/v1/jobs", "/metrics"):
            server.http.get(path).raise_for_status()
            time.sleep(2)


def run(jobs: int) -> dict[str, float]:
    with (
        servers.scratch() as directory,
        servers.ours(directory) as (server, redis),
        LighthouseServer(directory, redis_url=redis.url) as bystander,
    ):
        for job in range(jobs):
            server.http.put(f"/v1/jobs/{job}").raise_for_status()
        crowd = Crowd(RestCaller(server.port, str(number % jobs), str(number)) for number in range(REPLICAS))
        beat(crowd, WARM_UP_S)
        before_s, started = [servers.cpu_s(each) for each in (server, bystander)], time.monotonic()
        quiet_ms = beat(crowd, MEASURED_S)
        used_s = [servers.cpu_s(each) - was for each, was in zip((server, bystander), before_s, strict=True)]
        elapsed_s = time.monotonic() - started
        looker = multiprocessing.get_context("fork").Process(target=look, args=(server,))
        looker.start()
        try:
            listed_ms = beat(crowd, MEASURED_S // 2)
            if not looker.is_alive():
                raise RuntimeError("listing or scraping has failed")
        finally:
            looker.kill()
            looker.join()
        crowd.close()
    return {
        "median_ms": median(quiet_ms),
        "p99_ms": quantiles(quiet_ms, n=100)[-1],
        "listed_p99_ms": quantiles(listed_ms, n=100)[-1],
        "listed_worst_ms": max(listed_ms),
        "cpu_ms": 1000 * used_s[0] / len(quiet_ms),
        "bystander_cores": used_s[1] / elapsed_s,
    }


def measure() -> dict[str, Any]:
    raise_open_file_limit()
    return {str(jobs): run(jobs) for jobs in (1, REPLICAS)}


def report(results: dict[str, Any]) -> list[list[str]]:
    header = ["Jobs", "Heartbeat", "p99", "p99 while listed", "Worst", "CPU for each", "Cores without callers"]
    cells = "{median_ms:.1f} ms|{p99_ms:.0f} ms|{listed_p99_ms:.0f} ms|{listed_worst_ms:.0f} ms|{cpu_ms:.2f} ms"
    cells += "|{bystander_cores:.3f}"
    return [header, *([jobs, *cells.format(**each).split("|")] for jobs, each in results.items())]
