"""Does memory level off? An instance outlives restarts of Redis, and a trainer those of a peer. In MB, by tenths.

The instance serves 12,000 rounds of new replicas while Redis restarts, every second time empty. It grows at first,
since the errors of each restart wait for Python's garbage collector.

The trainer has a small model, the sampler and checkpoints. It grows by about 8 MB while its tables of the last 4,096
quorums and 16,384 rendezvous keys fill. The table of quorums is part of the state: when full, it adds 93 kB to each
heal and save, and about 10 ms to encode and decode it once. What torch keeps for good was found with heaptrack.
"""

import contextlib
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import servers
from benchmarks.load import Crowd, RestCaller
from lighthouse_client.training import DiLoCo, ElasticSampler, Replica, Stopped
from tests.harness.run import Run
from tests.support.servers import LighthouseServer, RedisServer
from tests.support.waiting import wait_until

REPLICAS, ROUNDS, ROUNDS_PER_RESTART = 4, 12_000, 8
REJOINS = 3_000  # About 2,000 fill a trainer's tables of earlier quorums and of their rendezvous keys.
READINGS = 10


class CrashError(Exception):
    pass


def resident_mb(pid: int) -> float:
    return float(psutil.Process(pid).memory_info().rss / 1e6)


def one_round(server: LighthouseServer, life: str) -> None:
    crowd = Crowd(RestCaller(server.port, "job", str(number)) for number in range(REPLICAS))
    crowd.exchange([caller.request("quorum", step=0, incarnation=life) for caller in crowd.callers])
    crowd.close()


def of_an_instance() -> list[float]:
    """Every replica of a job restarts in each round."""
    readings = []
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
                readings.append(resident_mb(server.process.pid))
    return readings


def train(diloco: bool, saves: Path, ending: str | None = None) -> None:
    """With an `ending`, it goes after its first commit."""
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(2)))
    optimizer, sync = torch.optim.AdamW(model.parameters()), DiLoCo(4, fragments=2, delay=1, bits=8) if diloco else None
    with Replica(model, optimizer, update=optimizer.step, sync=sync, checkpoint_dir=saves, resume="same") as replica:
        sampler = ElasticSampler(replica, 10_000, 2)
        for _ in replica.steps():
            optimizer.zero_grad()
            model(torch.rand(len(sampler.indices()), 128)).square().sum().backward()
            time.sleep(0.002)
            if replica.commit() and ending:
                if ending == "crash":
                    raise CrashError
                replica.stop()


def come_and_go(diloco: bool, saves: Path, times: int) -> None:
    for number in range(times):
        with contextlib.suppress(CrashError, Stopped):
            train(diloco, saves, "crash" if number % 2 else "leave")


def of_a_trainer(*, diloco: bool) -> list[float]:
    """Two replicas train throughout. A third heals and commits, and then crashes or leaves, in turn."""
    readings = []
    with (
        servers.scratch() as directory,
        LighthouseServer(directory) as server,
        Run(server.url, "job", directory) as run,
    ):
        source, other = (run.start(name, train, diloco, directory / "saves") for name in "ab")
        wait_until(lambda: server.http.get("/v1/jobs/job").json().get("quorum_size") == 2, run.logs)
        for _ in range(READINGS):
            peer = run.start("c", come_and_go, diloco, directory / "saves", REJOINS // READINGS)
            peer.process.join(600)
            assert [each.process.exitcode for each in (source, other, peer)] == [None, None, 0], run.logs()
            readings.append(resident_mb(source.process.pid))
    return readings


def measure() -> dict[str, Any]:
    return {
        f"An instance, {ROUNDS // ROUNDS_PER_RESTART:,} restarts of Redis": of_an_instance(),
        f"A trainer, {REJOINS:,} rejoins of a peer": of_a_trainer(diloco=False),
        "The same under DiLoCo": of_a_trainer(diloco=True),
    }


def report(results: dict[str, Any]) -> list[list[str]]:
    header = ["", *(f"{number / READINGS:.0%}" for number in range(1, READINGS + 1))]
    return [header, *([name, *(f"{each:.1f}" for each in readings)] for name, readings in results.items())]
