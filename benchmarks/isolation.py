"""200 jobs of 8 replicas each have a round every second. What does one more do to them if it churns?

Target: their p99 stays within twice the quiet one.
"""

import itertools
import multiprocessing
import time
from multiprocessing.sharedctypes import Synchronized
from statistics import median, quantiles
from typing import Any

from benchmarks import servers
from benchmarks.load import Crowd, RestCaller, raise_open_file_limit

JOBS, REPLICAS = 200, 8
TURNS, TURN_S = 4, 8


def churn(port: int, turn: int, quorums: "Synchronized[int]") -> None:
    """Without a pause, one replica after another is restarted, and each time all eight get a new quorum."""
    crowd = Crowd(RestCaller(port, "0", str(number)) for number in range(REPLICAS))
    lives, end = [f"{turn}"] * REPLICAS, time.monotonic() + 2 * TURN_S
    for number in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
        lives[number % REPLICAS] = f"{turn}.{number}"
        callers = zip(crowd.callers, lives, strict=True)
        requests = [caller.request("quorum", step=0, incarnation=life) for caller, life in callers]
        crowd.exchange(requests)
        quorums.value += 1


def others_rounds_s(crowds: list[Crowd], first_step: int) -> list[float]:
    seconds, due = [], time.monotonic()
    for step in range(first_step, first_step + TURN_S):
        for crowd in crowds:
            time.sleep(max((due := due + 1 / len(crowds)) - time.monotonic(), 0))
            seconds.append(crowd.round(step))
    return seconds


def measure() -> dict[str, Any]:
    raise_open_file_limit()
    context = multiprocessing.get_context("fork")
    seconds: dict[str, list[float]] = {"quiet": [], "churning": []}
    quorums = context.Value("q", 0)
    with servers.scratch() as directory, servers.ours(directory) as (server, _):
        for job in range(JOBS):
            server.http.put(f"/v1/jobs/{job}", json={"min_replicas": REPLICAS}).raise_for_status()
        crowds = [Crowd(RestCaller(server.port, str(job), str(n)) for n in range(REPLICAS)) for job in range(1, JOBS)]
        for crowd in crowds:
            crowd.round(1)
        for turn in range(TURNS):
            seconds["quiet"] += others_rounds_s(crowds, 2 + 2 * turn * TURN_S)
            churner = context.Process(target=churn, args=(server.port, turn, quorums))
            churner.start()
            seconds["churning"] += others_rounds_s(crowds, 2 + (2 * turn + 1) * TURN_S)
            if not churner.is_alive():
                raise RuntimeError("the churning job has stopped")
            churner.kill()
            churner.join()
        for crowd in crowds:
            crowd.close()
    figures = {name: (1000 * median(each), 1000 * quantiles(each, n=100)[-1]) for name, each in seconds.items()}
    return {**figures, "quorums_per_s": quorums.get_obj().value / (TURNS * TURN_S)}


def report(results: dict[str, Any]) -> list[list[str]]:
    quiet, churning = results["quiet"], results["churning"]
    return [
        ["The other jobs' rounds", "Median", "p99"],
        ["Quiet", *(f"{each:.2f} ms" for each in quiet)],
        [f"Beside {results['quorums_per_s']:.0f} restarts a second", *(f"{each:.2f} ms" for each in churning)],
        ["Ratio", *(f"{busy / calm:.2f}x" for busy, calm in zip(churning, quiet, strict=True))],
    ]
