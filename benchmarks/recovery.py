"""What a failure and its rejoin cost the others, at real step times and on a slow link. It needs root, ip and tc.

The replicas have `update=`, the sampler, AdamW, clipping and an EMA. On the slow link a step has 0.5 s of computation.
torchft has its defaults and its asynchronous quorum. The slow link's kill and rejoin are medians of three tries, and
the kill among 64 of five. The others are tried once.

A rejoin's cost is the length of the steps from the newcomer's first quorum until it trains, less as many steps of the
whole job. It comes from the two times that all members meet, as the heal begins and ends. The extra memory is the
growth of a process's peak.

The 64 replicas have no sampler. On two cores their step stretches to 0.7 s or more. That step is done again, and the
rest of the stall is all of them asking, connecting and comparing digests at once.

Targets: 0.2 s for a kill, and under 1 s among 64. For a rejoin, a third of torchft's cost, a fifth of a step, and 10%
more memory.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import mean, median
from typing import Any

from benchmarks import recovery_loops, servers
from benchmarks.recovery_loops import Loop
from benchmarks.servers import DEFAULTS, OURS, TorchftServer, memory_mb
from tests.harness import history, network
from tests.harness.run import Process, Run

Figures = dict[str, float]
LONG_TRANSFER_MB = 100  # With the rest of the state, what the link carries in ten steps' computation.
STEADY_STEPS = 12
MANY = 64
_MANY = "{kill_s:.2f} s, and {worst_s:.2f} s at worst"
_LONG = "{rejoin_s:.2f} s over {heal_steps} steps, and at most {longest_s:.2f} s in one"


class Job:
    def __init__(self, run: Run, namespace: str | None) -> None:
        self.run, self._namespace = run, namespace

    def start(self, name: str) -> Process:
        if self._namespace is None:
            return self.run.start(name)
        return self.run.start(name, network.run_in, self._namespace, self.run.function, self.run.script)

    def launch(self, names: list[str]) -> list[Process]:
        processes = [self.start(name) for name in names]
        self.run.together(*processes, steps=4)
        return processes


@contextlib.contextmanager
def job(system: str, loop: Loop, *, slow: bool) -> Iterator[Job]:
    with servers.scratch() as directory, contextlib.ExitStack() as stack:
        namespace = stack.enter_context(network.slow_link("200mbit")) if slow else None
        if system == OURS:
            url = stack.enter_context(servers.ours(directory))[0].url
        else:
            url = stack.enter_context(TorchftServer(directory, 1, quiet=True)).url
        run = stack.enter_context(Run(url, "bench", directory))
        run.function, run.script = recovery_loops.lighthouse if system == OURS else recovery_loops.torchft, loop
        run.patience_s = 300
        yield Job(run, namespace)


def steps_of(process: Process) -> list[tuple[dict[str, Any], float]]:
    """Each commit but the first, with the time since the one before."""
    return [(end, end["at"] - start["at"]) for start, end in pairwise(process.records("commit"))]


def kill(current: Job, processes: list[Process]) -> Figures:
    *survivors, victim = processes
    since, redone = time.monotonic(), history.redone_steps(survivors[0].records())
    victim.set_trap("forward", "kill")
    victim.await_trap()
    current.run.together(*survivors, steps=2)
    stall_s = max(history.stall_s(each.records(), since) for each in survivors)
    return {"kill_s": max(stall_s, 0), "redone": history.redone_steps(survivors[0].records()) - redone}


def rejoin(current: Job, survivors: list[Process], name: str) -> Figures:
    """The steps from the newcomer's first quorum until it trains, against as many steps of the whole job afterwards."""
    first, before_mb = survivors[0], [memory_mb(each) for each in survivors]
    alone = first.last()["quorum"]
    newcomer = current.start(name)
    current.run.together(*survivors, newcomer, steps=2 + STEADY_STEPS)
    steps = [(commit, gap_s) for commit, gap_s in steps_of(first) if commit["quorum"] > alone]
    joined = 2 + next(index for index, (commit, _) in enumerate(steps) if commit["size"] > len(survivors))
    normal_s = mean(gap_s for _, gap_s in steps[joined:])
    grown_mb = [memory_mb(each) - before for each, before in zip(survivors, before_mb, strict=True)]
    return {
        "rejoin_s": max(sum(gap_s - normal_s for _, gap_s in steps[:joined]), 0),
        "longest_s": max(gap_s - normal_s for _, gap_s in steps[:joined]),
        "heal_steps": joined - 2,
        "step_s": normal_s,
        "extra_mb": max(*grown_mb, memory_mb(newcomer) - max(before_mb)),
    }


def kill_among(system: str, loop: Loop, size: int, tries: int = 1) -> Figures:
    """The median try. Each leaves the job one replica smaller, and the middle one meets `size` of them."""
    with job(system, loop, slow=False) as current:
        processes, costs = current.launch([f"{number:02}" for number in range(size + tries // 2)]), []
        for _ in range(tries):
            current.run.together(*processes, steps=2)
            costs.append(kill(current, processes))
            processes.pop()
    costs.sort(key=lambda cost: cost["kill_s"])
    return costs[tries // 2] | {"worst_s": costs[-1]["kill_s"]}


def kill_and_rejoin(system: str, loop: Loop, *, slow: bool = True, tries: int = 1) -> Figures:
    """The median of each figure."""
    with job(system, loop, slow=slow) as current:
        *survivors, _ = current.launch(["a", "b", "c"])
        costs = [
            kill(current, [*survivors, current.run.processes[-1]]) | rejoin(current, survivors, "c")
            for _ in range(tries)
        ]
    return {name: median(cost[name] for cost in costs) for name in costs[0]}


def measure() -> dict[str, Any]:
    both: dict[str, Callable[[str], Figures]] = {
        "kill": lambda system: kill_among(system, Loop(compute_s=1.0, width=100), 3),
        "slow": lambda system: kill_and_rejoin(system, Loop(), tries=5),
        "long": lambda system: kill_and_rejoin(system, Loop(frozen_mb=LONG_TRANSFER_MB)),
    }
    results = {name: {system: trial(system) for system in (OURS, DEFAULTS)} for name, trial in both.items()}
    compiling = Loop(width=100, first_pass_s=10, warm_up_steps=1)
    results["warm_up"] = {system: kill_and_rejoin(system, compiling, slow=False) for system in (OURS, DEFAULTS)}
    results["many"] = {OURS: kill_among(OURS, Loop(width=100, min_replicas=MANY - 3, plain=True), MANY, tries=5)}
    return results


def report(results: dict[str, Any]) -> list[list[str]]:
    state_mb = LONG_TRANSFER_MB + 24
    rows: list[tuple[str, str, Callable[[Figures], str]]] = [
        ("kill -9 in a step of 1 s, with the sampler", "kill", "{kill_s:.2f} s, {redone} redone".format_map),
        ("A rejoin on the slow link", "slow", "{rejoin_s:.2f} s, with steps of {step_s:.2f} s".format_map),
        (f"The same with a state of {state_mb} MB", "long", _LONG.format_map),
        ("Extra memory for that, on either side", "long", lambda f: f"{f['extra_mb'] / state_mb:.0%} of the state"),
        ("A newcomer whose first pass takes 10 s", "warm_up", "{rejoin_s:.2f} s".format_map),
        (f"A kill among {MANY} replicas with 0.5 s steps, in the plain loop", "many", _MANY.format_map),
    ]
    names = (OURS, DEFAULTS)
    return [["Measure", *names]] + [
        [title, *(cell(results[trial][name]) if name in results[trial] else "not measured" for name in names)]
        for title, trial, cell in rows
    ]
