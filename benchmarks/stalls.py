"""What a fault costs the survivors: their longest gap between commits, less one normal step.

torchft runs with a manual all-reduce, since a kill in mid-step crashes the survivors under its DDP wrapper. The service
has only just started, so a freeze or a cut is found by the heartbeat timeout. `diagnosis` has the usual case.

Targets: 0.5 s for a kill, 0.1 s for an exit, and 0.2 s for a join.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from benchmarks import servers, trainers
from benchmarks.servers import DEFAULTS, OURS, TUNED, TUNED_FLAGS, TorchftServer
from benchmarks.trainers import Loop
from tests.harness import history, scenarios
from tests.harness.network import Network
from tests.harness.run import Process, Run
from tests.support.servers import LighthouseServer

OUTAGE_S = 60
Fault = Callable[..., tuple[Process, ...]]


@contextlib.contextmanager
def job(name: str) -> Iterator[tuple[Run, list[Any]]]:
    """A job that has not started, and the servers that it uses: for us, two instances and their Redis."""
    with servers.scratch() as directory, contextlib.ExitStack() as stack:
        if name == OURS:
            first, redis = stack.enter_context(servers.ours(directory))
            fronts = [first, stack.enter_context(LighthouseServer(directory, redis_url=redis.url))]
        else:
            flags = TUNED_FLAGS if name == TUNED else ()
            fronts, redis = [stack.enter_context(TorchftServer(directory, 2, *flags, quiet=name == TUNED))], None
        run = stack.enter_context(Run(",".join(each.url for each in fronts), "bench", directory))
        run.function, run.script = trainers.lighthouse if name == OURS else trainers.torchft, Loop(tuned=name == TUNED)
        yield run, [*fronts, redis]


def cost(run: Run, processes: list[Process], fault: Fault) -> dict[str, float] | None:
    """None if it ends the survivors."""
    run.together(*processes, steps=15)
    since, before = time.monotonic(), {each: history.redone_steps(each.records()) for each in processes}
    try:
        survivors = fault(run, *processes)
    except ChildProcessError:
        return None
    return {
        "stall_s": max(history.stall_s(each.records(), since) for each in survivors),
        "redone": max(history.redone_steps(each.records()) - before[each] for each in survivors),
    }


def trainer_fault(name: str, fault: Fault) -> dict[str, float] | None:
    with job(name) as (run, _):
        return cost(run, run.launch(), fault)


def service_fault(name: str, which: slice, down_s: float, how: str = "kill") -> dict[str, float] | None:
    with job(name) as (run, all_servers):

        def fault(run: Run, *processes: Process) -> tuple[Process, ...]:
            for server in filter(None, all_servers[which]):
                getattr(server, how)()
            run.together(*processes, steps=max(round(down_s / trainers.STEP_S), 1))
            for server in filter(None, all_servers[which][::-1]):
                server.start()
            run.together(*processes, steps=130)  # Longer than a heartbeat timeout, so any eviction has come.
            return processes

        run.patience_s += down_s
        return cost(run, run.launch(), fault)


def network_cut() -> dict[str, float] | None:
    with servers.scratch() as directory, Network(directory, "bench") as network:

        def fault(run: Run, a: Process, b: Process, c: Process) -> tuple[Process, ...]:
            network.cut("b", "a", "c", "lighthouse")
            run.together(a, c)
            return a, c

        network.run.function, network.run.script = trainers.lighthouse, Loop()
        return cost(network.run, network.launch("abc"), fault)


def measure() -> dict[str, Any]:
    """Our quick faults are tried ten times, and torchft's, which take seconds each, once."""
    faults = {
        "kill -9, at five points of a step": scenarios.KILLS,
        "SIGTERM": [scenarios.sigterm],
        "A clean exit": [scenarios.clean_exit],
        "SIGSTOP in mid-step": [scenarios.freeze_in_collective],
        "A replica joins": [scenarios.join],
    }
    results: dict[str, Any] = {}
    for event, kinds in faults.items():
        repeats = 3 if scenarios.freeze_in_collective in kinds else 10 // len(kinds)
        results[event] = {OURS: [trainer_fault(OURS, kind) for kind in kinds for _ in range(repeats)]}
        results[event] |= {name: [trainer_fault(name, kinds[len(kinds) > 1])] for name in (DEFAULTS, TUNED)}
    if os.geteuid() == 0 and shutil.which("ip") and shutil.which("nft"):
        results["A network cut"] = {OURS: [network_cut() for _ in range(3)]}
    results[f"The lighthouse, and Redis, down for {OUTAGE_S} s"] = {
        name: [service_fault(name, slice(None), OUTAGE_S)] for name in (OURS, DEFAULTS, TUNED)
    }
    results["One of two instances killed or rolled"] = {
        OURS: [service_fault(OURS, slice(1), 0, how) for how in ("kill", "terminate")]
    }
    return results


def report(results: dict[str, Any]) -> list[list[str]]:
    def cell(costs: list[Any] | None) -> str:
        if costs is None or None in costs:
            return "not measured" if costs is None else "trainers die"
        stalls_s = [each["stall_s"] for each in costs]
        worst = f", worst of {len(costs)} {max(stalls_s):.3f} s" if len(costs) > 1 else ""
        return f"{median(stalls_s):.3f} s{worst}; {max(each['redone'] for each in costs)} redone"

    names = [OURS, DEFAULTS, TUNED]
    return [["Event", *names], *([event, *(cell(each.get(name)) for name in names)] for event, each in results.items())]
