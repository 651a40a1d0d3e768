"""The time that fault tolerance adds to a healthy step of three replicas, over plain DDP."""

from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import servers, trainers
from benchmarks.servers import DEFAULTS, OURS, TUNED, TUNED_FLAGS, TorchftServer
from benchmarks.trainers import Loop
from tests.harness.run import Run
from tests.support.waiting import wait_until

PLAIN = "Plain DDP"
STEPS, TURNS = 80, 5


def step_s(name: str, directory: Path) -> float:
    loop = Loop(STEPS, tuned=name == TUNED, wrapper=True)
    with (
        servers.ours(directory) as (server, _),
        TorchftServer(directory, 3, *TUNED_FLAGS if loop.tuned else (), quiet=loop.tuned) as theirs,
        Run((server if name == OURS else theirs).url, "bench", directory) as run,
    ):
        function = {PLAIN: trainers.plain_ddp, OURS: trainers.lighthouse}.get(name, trainers.torchft)
        if name == PLAIN:
            first, *_ = run.start_ranks(name, 3, function, loop)
        else:
            first, *_ = (run.start(replica, function, loop) for replica in "abc")
        return float(wait_until(lambda: first.last("timed"), run.logs)["step_s"])


def measure() -> dict[str, Any]:
    """In milliseconds: each way's median step, the median of several turns."""
    turns: dict[str, list[float]] = {name: [] for name in (PLAIN, OURS, DEFAULTS, TUNED)}
    for _ in range(TURNS):
        for name, seconds in turns.items():
            with servers.scratch() as directory:
                seconds.append(step_s(name, directory))
    return {name: 1000 * median(seconds) for name, seconds in turns.items()}


def report(results: dict[str, Any]) -> list[list[str]]:
    added = {name: step_ms - results[PLAIN] for name, step_ms in results.items()}
    rows = [
        [name, f"{results[name]:.2f} ms", f"{added[name]:.2f} ms", f"{added[name] / added[DEFAULTS]:.2f}"]
        for name in results
    ]
    return [["", "Step", "Added", "Share of what torchft's defaults add"], *rows]
