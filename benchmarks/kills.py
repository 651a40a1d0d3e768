"""The time to a minute's training with a kill in it, over a calm run's, and how far apart their weights end.

A pause stands for most of each pass. With three replicas, each step that two of them do alone takes 0.5 s longer.
torchft trains on until it has had as many batches.

Target: a quarter of the time that torchft loses.
"""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import kills_scripts, servers
from benchmarks.kills_scripts import FIRST_STEP, LAST_STEP, ORDER_TO_KILL
from benchmarks.servers import DEFAULTS, OURS, TorchftServer
from tests.support.servers import clean_environment, kill_tree
from tests.support.waiting import wait_until

TORCHRUN = "torchrun with checkpoints"
PATIENCE_S = 400

Start = Callable[..., "subprocess.Popen[bytes]"]


class Case(NamedTuple):
    title: str
    workers: int
    scripts: dict[str, str]


_BARE, _TRAINER = {OURS: "lighthouse", TORCHRUN: "torchrun"}, dict.fromkeys((OURS, TORCHRUN), "trainer")
HEADLINE = Case("A bare loop, three replicas", 3, {**_BARE, DEFAULTS: "torchft"})
# torchft has no way into Trainer, and nobody to heal from where there is one copy.
OTHERS = (
    Case("A bare loop, one copy", 1, _BARE),
    Case("Trainer, three replicas", 3, _TRAINER),
    Case("Trainer, one copy", 1, _TRAINER),
)


def under_torchft(start: Start, script: list[str], workers: int, folder: Path) -> None:
    """A replica that dies is started again at once."""
    with TorchftServer(folder, 1, quiet=True) as server:

        def replica(number: int) -> "subprocess.Popen[bytes]":
            return start(script, REPLICA_GROUP_ID=str(number), TORCHFT_LIGHTHOUSE=server.url)

        processes = [replica(number) for number in range(workers)]

        def have_ended() -> bool:
            for number, process in enumerate(processes):
                if (process.poll() or 0) < 0:
                    processes[number] = replica(number)
            return all(each.returncode is not None for each in processes)

        wait_until(have_ended, (folder / "log").read_text, PATIENCE_S)


def train(system: str, case: Case, *, killed: bool) -> tuple[float, torch.Tensor]:
    """The seconds from the first timed step to the last, and the final weights."""
    with servers.scratch() as folder, contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("ab"))
        env = clean_environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", JOURNAL=str(folder / "journal"))

        def start(arguments: list[str], **more: str) -> "subprocess.Popen[bytes]":
            process = subprocess.Popen([sys.executable, *arguments], env=env | more, stdout=log, stderr=log)
            stack.callback(lambda: process.poll() is None and kill_tree(process.pid))
            return process

        if killed:
            (folder / ORDER_TO_KILL).touch()
        script = ["-m", kills_scripts.__name__, case.scripts[system], str(case.workers), str(folder)]
        if system == DEFAULTS:
            under_torchft(start, script, case.workers, folder)
        elif system == TORCHRUN:
            flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={case.workers}", "--max-restarts=1"]
            # The shared store keeps the last round's keys, on which restarted workers fail.
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            start(["-m", "torch.distributed.run", *flags, *script]).wait(PATIENCE_S)
        else:
            flags = [f"--replicas={case.workers}", *["--auto"] * (case.scripts is _TRAINER)]
            start(["-m", "lighthouse_client.launch", *flags, *script]).wait(PATIENCE_S)
        if (folder / ORDER_TO_KILL).exists() or not (folder / "weights.pt").exists():
            raise RuntimeError(f"{system} did not get to the end:\n{(folder / 'log').read_text()[-4000:]}")
        steps = [json.loads(line) for line in (folder / "journal").read_text().splitlines()]
        first, last = (next(each for each in steps if each["step"] >= step) for step in (FIRST_STEP, LAST_STEP))
        step_s = (last["at"] - first["at"]) / (last["step"] - first["step"])  # torchft can overshoot by a batch or two.
        return step_s * (LAST_STEP - FIRST_STEP), torch.load(folder / "weights.pt")


def compare(system: str, case: Case) -> dict[str, float]:
    (calm_s, calm), (killed_s, killed) = (train(system, case, killed=each) for each in (False, True))
    return {"calm_s": calm_s, "killed_s": killed_s, "distance": float((killed - calm).abs().max())}


def measure(cases: Iterable[Case] = (HEADLINE,)) -> dict[str, Any]:
    return {case.title: {system: compare(system, case) for system in case.scripts} for case in cases}


def slowdown(figures: dict[str, float]) -> str:
    return f"{figures['killed_s'] / figures['calm_s']:.3f} ({figures['killed_s'] - figures['calm_s']:.1f} s lost)"


def distance(figures: dict[str, float]) -> str:
    return f"{figures['distance']:.0e}" if figures["distance"] else "0"


def report(results: dict[str, Any]) -> list[list[str]]:
    return [["Job", "System", "Calm", "With a kill, over that", "Largest difference in a weight"]] + [
        [title, system, f"{each['calm_s']:.1f} s", slowdown(each), distance(each)]
        for title, systems in results.items()
        for system, each in systems.items()
    ]
