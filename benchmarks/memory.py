"""Does an instance's memory level off? Every replica of a job restarts in each round, and Redis in every eighth."""

from typing import Any

import psutil

from benchmarks import servers
from benchmarks.load import Crowd, RestCaller
from tests.support.servers import LighthouseServer, RedisServer
from tests.support.waiting import wait_until

REPLICAS, ROUNDS, ROUNDS_PER_RESTART, READINGS = 4, 12_000, 8, 10


def one_round(server: LighthouseServer, life: str) -> None:
    crowd = Crowd(RestCaller(server.port, "job", str(number)) for number in range(REPLICAS))
    crowd.exchange([caller.request("quorum", step=0, incarnation=life) for caller in crowd.callers])
    crowd.close()


def measure() -> dict[str, Any]:
    readings = {}
    with (
        servers.scratch() as directory,
        RedisServer(directory, persistent=True) as redis,
        LighthouseServer(directory, redis_url=redis.url) as server,
    ):
        server.http.put("/v1/jobs/job", json={"min_replicas": REPLICAS}).raise_for_status()
        for number in range(1, ROUNDS + 1):
            one_round(server, str(number))
            if number % ROUNDS_PER_RESTART == 0:
                redis.kill()
                if number % (2 * ROUNDS_PER_RESTART) == 0:
                    redis.lose_files()
                redis.start()
                wait_until(lambda: server.http.put("/v1/jobs/job", json={"min_replicas": REPLICAS}).is_success)
            if number % (ROUNDS // READINGS) == 0:
                megabytes = psutil.Process(server.process.pid).memory_info().rss / 1e6
                readings[str(number // ROUNDS_PER_RESTART)] = megabytes
    return readings


def report(results: dict[str, Any]) -> list[list[str]]:
    return [["Restarts of Redis", *results], ["The instance", *(f"{each:.1f} MB" for each in results.values())]]
