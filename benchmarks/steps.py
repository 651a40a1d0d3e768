"""The time and memory that fault tolerance adds to a healthy step of three replicas, over plain DDP.

The small model has 50 ms steps, and torchft runs it with its DDP wrapper. The others have no pause, and DDP has
`gradient_as_bucket_view`. In the small step, Lighthouse spends more CPU than DDP on its checks, and makes that up with
a sum that has fewer messages.

Targets: a quarter of the time that torchft adds to a small step. With 50M parameters, 1.05 times DDP's time, and 1.1
copies of the gradients more memory. With 10,000 tensors, DDP's time.
"""

import contextlib
from collections.abc import Sequence
from statistics import mean, median
from typing import Any

from benchmarks import servers, trainers
from benchmarks.servers import DEFAULTS, OURS, TorchftServer
from benchmarks.trainers import LARGE, MANY, SMALL, Loop
from tests.harness.run import Run
from tests.support.waiting import wait_until

PLAIN = "Plain DDP"
STEPS, TURNS = {SMALL: 80, LARGE: 15, MANY: 15}, 3


def timed(system: str, model: str) -> dict[str, float]:
    """A step's time, and a replica's CPU time for it and peak memory."""
    loop = Loop(STEPS[model], wrapper=True, model=model)
    with servers.scratch() as directory, contextlib.ExitStack() as stack:
        if system == DEFAULTS:
            url = stack.enter_context(TorchftServer(directory, 3)).url
        else:
            url = stack.enter_context(servers.ours(directory))[0].url
        run = stack.enter_context(Run(url, "bench", directory))
        if system == PLAIN:
            processes = run.start_ranks("ddp", 3, trainers.plain_ddp, loop)
        else:
            function = trainers.torchft if system == DEFAULTS else trainers.lighthouse
            processes = [run.start(replica, function, loop) for replica in "abc"]
        wait_until(lambda: all(each.last("timed") for each in processes), run.logs, 300)
        return {key: mean(each.last("timed")[key] for each in processes) for key in ("step_s", "cpu_s", "peak_mb")}


def compare(model: str, systems: Sequence[str]) -> dict[str, dict[str, float]]:
    """The systems take turns, and each figure is the median."""
    turns = [{system: timed(system, model) for system in systems} for _ in range(TURNS)]
    return {
        system: {key: median(turn[system][key] for turn in turns) for key in turns[0][system]} for system in systems
    }


def measure(models: Sequence[str] = (SMALL, LARGE, MANY)) -> dict[str, Any]:
    return {model: compare(model, [PLAIN, OURS, *[DEFAULTS] * (model == SMALL)]) for model in models}


def report(results: dict[str, Any]) -> list[list[str]]:
    rows = [["Model", "System", "Step", "Added", "Times DDP's", "CPU time, times DDP's", "Peak memory added"]]
    for model, systems in results.items():
        for system, own in systems.items():
            plain = systems[PLAIN]
            times = [f"{1000 * each:.1f} ms" for each in (own["step_s"], own["step_s"] - plain["step_s"])]
            ratios = [f"{own[key] / plain[key]:.2f}" for key in ("step_s", "cpu_s")]
            rows.append([model, system, *times, *ratios, f"{own['peak_mb'] - plain['peak_mb']:.0f} MB"])
    return rows
