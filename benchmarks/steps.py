"""The time that fault tolerance adds to a healthy step of three replicas, over plain DDP."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks import servers, trainers
from benchmarks.servers import DEFAULTS, OURS, TUNED, TUNED_FLAGS, TorchftServer
from benchmarks.trainers import Loop
from tests.harness.run import Run
from tests.support.waiting import wait_until

PLAIN = "Plain DDP"
LARGE_PLAIN, LARGE_OURS = "Plain DDP with bucket views, 50M parameters", f"{OURS}, 50M parameters"
STEPS, LARGE_STEPS, TURNS = 80, 20, 5


def step_s(name: str, directory: Path) -> tuple[float, float]:
    """A step's time, and the CPU time that it takes a replica."""
    large = name in (LARGE_PLAIN, LARGE_OURS)
    loop = Loop(LARGE_STEPS if large else STEPS, tuned=name == TUNED, wrapper=True, large=large)
    with contextlib.ExitStack() as stack:
        if name in (DEFAULTS, TUNED):
            flags = TUNED_FLAGS if loop.tuned else ()
            url = stack.enter_context(TorchftServer(directory, 3, *flags, quiet=loop.tuned)).url
        else:
            url = stack.enter_context(servers.ours(directory))[0].url
        run = stack.enter_context(Run(url, "bench", directory))
        if name in (PLAIN, LARGE_PLAIN):
            processes = run.start_ranks("ddp", 3, trainers.plain_ddp, loop)
        else:
            function = trainers.torchft if name in (DEFAULTS, TUNED) else trainers.lighthouse
            processes = [run.start(replica, function, loop) for replica in "abc"]
        wait_until(lambda: all(each.last("timed") for each in processes), run.logs, 300)
        timed = [each.last("timed") for each in processes]
        return timed[0]["step_s"], mean(each["cpu_s"] for each in timed)


def measure(names: Sequence[str] = (PLAIN, OURS, DEFAULTS, TUNED, LARGE_PLAIN, LARGE_OURS)) -> dict[str, Any]:
    """In milliseconds: each way's median step and its CPU time, the medians of several turns."""
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for _ in range(TURNS):
        for name, seconds in turns.items():
            with servers.scratch() as directory:
                seconds.append(step_s(name, directory))
    return {name: [1000 * median(clock) for clock in zip(*seconds, strict=True)] for name, seconds in turns.items()}


def report(results: dict[str, Any]) -> list[list[str]]:
    rows = [["", "Step", "Added", "Share of what torchft's defaults add", "Times DDP's", "CPU time, times DDP's"]]
    for name, (step_ms, cpu_ms) in results.items():
        large = name in (LARGE_PLAIN, LARGE_OURS)
        plain_ms, plain_cpu_ms = results[LARGE_PLAIN if large else PLAIN]
        added_ms = step_ms - plain_ms
        share = "" if large else f"{added_ms / (results[DEFAULTS][0] - plain_ms):.2f}"
        ratios = [f"{step_ms / plain_ms:.2f}", f"{cpu_ms / plain_cpu_ms:.2f}"]
        rows.append([name, f"{step_ms:.2f} ms", f"{added_ms:.2f} ms", share, *ratios])
    return rows
