"""What a kill costs a job with one copy of the model, how soon a replica is back, and what snapshots cost.

torchrun restarts a script that saves with torch's `async_save`. Before each pass, a snapshot digests the state. On the
CPU the script waits for that, where a GPU does it at the speed of its own memory.

Targets: one step lost, a third of torchrun's time and of a plain start's, 3% of a step for snapshots, and twice the
state in memory.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import median
from typing import Any

from benchmarks import restarts_scripts, servers
from tests.support.servers import clean_environment, kill_tree
from tests.support.waiting import wait_until

TURNS, KILL_STEP, LARGE_STEPS = 3, 57, 25
LAUNCHER = ["-m", "lighthouse_client.launch"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"]

Step = dict[str, Any]
Await = Callable[[Callable[[Step], bool]], list[Step]]


@contextlib.contextmanager
def job(launcher: list[str], script: str) -> Iterator[Await]:
    """Gives a function that waits for a step with a property, and returns all steps up to that one."""
    # The store that torchrun shares keeps the last round's keys, on which restarted workers fail.
    env = clean_environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    with servers.scratch() as folder, (folder / "log").open("wb") as log:

        def until(is_wanted: Callable[[Step], bool]) -> list[Step]:
            steps = [json.loads(line) for line in (folder / "journal").read_text().split("\n")[:-1]]
            return next((steps[: index + 1] for index, step in enumerate(steps) if is_wanted(step)), [])

        (folder / "journal").touch()
        command = [sys.executable, *launcher, "-m", restarts_scripts.__name__, script, str(folder)]
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        try:
            yield lambda is_wanted: list(wait_until(lambda: until(is_wanted), (folder / "log").read_text, 200))
        finally:
            kill_tree(process.pid)
            process.wait()


def after_a_kill(launcher: list[str], script: str) -> dict[str, float]:
    """A process is killed in the middle of a pass, and the clock stops at a new one's first note."""
    with job(launcher, script) as await_step:
        before = await_step(lambda step: step["step"] >= KILL_STEP)
        time.sleep(restarts_scripts.PASS_S / 2)
        killed_at, old = time.monotonic(), {step["pid"] for step in before}
        os.kill(before[-1]["pid"], signal.SIGKILL)
        *earlier, first = await_step(lambda step: step["pid"] not in old)
        return {"s": first["at"] - killed_at, "again": max(step["step"] for step in earlier) + 1 - first["step"]}


def cold_start_s() -> float:
    started = time.monotonic()
    with job([], "trainer") as await_step:
        return float(await_step(lambda step: True)[0]["at"] - started)


def large_step(*flags: str) -> dict[str, float]:
    with job([*LAUNCHER, "--no-standby", *flags], "large") as await_step:
        steps = await_step(lambda step: step["step"] == LARGE_STEPS)[5:]
        return {"s": median(end["at"] - start["at"] for start, end in pairwise(steps)), "bytes": steps[-1]["bytes"]}


def measure() -> dict[str, Any]:
    """The ways take turns, and each figure is the median."""
    ways: dict[str, Callable[[], dict[str, float]]] = {
        "one copy": lambda: after_a_kill([*LAUNCHER, "--ranks=2"], "one_copy"),
        "torchrun": lambda: after_a_kill([*TORCHRUN, "--nproc-per-node=2"], "async_save"),
        "trainer": lambda: after_a_kill([*LAUNCHER, "--auto", "--replicas=2"], "trainer"),
        "cold": lambda: {"s": cold_start_s()},
        "snapshots": large_step,
        "none": lambda: large_step("--no-snapshots"),
    }
    turns = [{name: way() for name, way in ways.items()} for _ in range(TURNS)]
    return {name: {key: median(turn[name][key] for turn in turns) for key in turns[0][name]} for name in ways}


def report(results: dict[str, Any]) -> list[list[str]]:
    def times(title: str, ours: str, other: str, name: str) -> list[str]:
        ours_s, other_s = results[ours]["s"], results[other]["s"]
        return [title, f"{ours_s:.2f} s", f"{other_s:.2f} s {name}", f"{ours_s / other_s:.2f}"]

    again = [f"{results[name]['again']:.0f}" for name in ("one copy", "torchrun")]
    memory, state = results["snapshots"]["bytes"], restarts_scripts.LARGE_STATE_BYTES
    return [
        ["Measure", "Lighthouse", "Beside", "Ratio"],
        ["Committed steps done again after a kill, with one copy", again[0], f"{again[1]} under torchrun", ""],
        times("From that kill to the end of the next step", "one copy", "torchrun", "under torchrun"),
        times("From a kill to that replica's first pass, under Trainer", "trainer", "cold", "for a plain start"),
        times("A step with snapshots", "snapshots", "none", "without"),
        ["Their memory", f"{memory / 1e6:,.0f} MB", f"{state / 1e6:.0f} MB of state", f"{memory / state:.2f}"],
    ]
