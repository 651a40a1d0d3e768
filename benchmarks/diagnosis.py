"""Faults that close no connection, at default settings and 50 ms steps: how soon each is dealt with.

The job has run for 130 steps before each fault. Targets: 2 s for a freeze, and 12 s for a hang.
"""

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from benchmarks import servers, stalls
from tests.diagnosis import loop
from tests.harness.network import Network
from tests.harness.run import Process, Run
from tests.support.waiting import wait_until

REPEATS = 3
_SETTLING_STEPS = 130  # Past the heartbeat timeout for which a service that has just started gives no early verdict.


@contextlib.contextmanager
def job(ranks: int = 1) -> Iterator[tuple[Run, list[list[Process]], Callable[[], Any]]]:
    """Three replicas that train, each as its ranks, and a function that reads the job's status."""
    with stalls.job(servers.OURS) as (run, (lighthouse, *_)):
        run.function, run.script = loop.train, 0.05
        replicas = [run.start_ranks(name, ranks) if ranks > 1 else [run.start(name)] for name in "abc"]
        run.together(*(rank for replica in replicas for rank in replica), steps=_SETTLING_STEPS)
        yield run, replicas, lambda: lighthouse.status(run.job)


def _stall_s(run: Run, processes: list[Process], harm: Callable[[], object]) -> float:
    """What it costs the first and the last replica when the middle one is harmed."""

    def fault(run: Run, a: Process, b: Process, c: Process) -> tuple[Process, ...]:
        harm()
        run.together(a, c)
        return a, c

    cost = stalls.cost(run, processes, fault)
    assert cost is not None, run.logs()
    return cost["stall_s"]


def freeze(rank: int) -> float:
    with job(rank + 1) as (run, replicas, _):
        return _stall_s(run, [each[0] for each in replicas], lambda: replicas[1][rank].send(signal.SIGSTOP))


def hang() -> float:
    with job() as (run, replicas, _):
        return _stall_s(run, [each[0] for each in replicas], lambda: replicas[1][0].set_trap("forward", "block"))


def cut(*hosts: str) -> float:
    with servers.scratch() as directory, Network(directory, "bench") as network:
        network.run.function, network.run.script = loop.train, 0.05
        processes = network.launch("abc")
        network.run.together(*processes, steps=_SETTLING_STEPS)
        return _stall_s(network.run, processes, lambda: network.cut("b", *hosts))


def all_hang() -> float:
    with job() as (_, replicas, status):
        step = replicas[0][0].last()["step"] + 20
        for (each,) in replicas:
            each.set_trap("forward", "block", step)
        replicas[0][0].await_trap()
        started = time.monotonic()
        wait_until(lambda: (now := status())["reason"]["code"] == "all_hung" and now["stacks"])
        return time.monotonic() - started


def straggler() -> float:
    with job() as (_, (_, (slow,), _), status):
        step = slow.last()["step"]
        loop.slow_down(slow, 1.5)
        wait_until(lambda: (status()["straggler"] or {}).get("replica_id") == "b")
        return float(slow.last()["step"] - step)


def measure() -> dict[str, Any]:
    faults: dict[str, Callable[[], float]] = {
        "A freeze: the others' stall, s": lambda: freeze(0),
        "A freeze of rank 1 of 2: the others' stall, s": lambda: freeze(1),
        "One member hangs: the others' stall, s": hang,
        "Every member hangs: until the status says so with stacks, s": all_hang,
        "A member is 1.5 times slower: steps until it is named": straggler,
    }
    if os.geteuid() == 0 and shutil.which("ip") and shutil.which("nft"):
        faults["A network cut: the others' stall, s"] = lambda: cut("a", "c", "lighthouse")
        faults["Two members cannot reach each other: the others' stall, s"] = lambda: cut("a")
    return {name: [fault() for _ in range(REPEATS)] for name, fault in faults.items()}


def report(results: dict[str, Any]) -> list[list[str]]:
    rows = ([name, f"{median(figures):.3g}", f"{max(figures):.3g}"] for name, figures in results.items())
    return [["Fault", "Median", f"Worst of {REPEATS}"], *rows]
