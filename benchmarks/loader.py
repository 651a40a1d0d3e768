"""What ElasticLoader costs when it is calm, when a replica dies and when one joins, beside the stock way.

Targets: 1.2 times DDP's step when bound by tokenising, one pass and 0.2 s for a kill, and under a step for a newcomer.
The position in a billion samples should take no more memory than the plain sampler's.
"""

import hashlib
import itertools
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, get_worker_info

from benchmarks import servers
from lighthouse_client.training import ElasticLoader, Replica
from tests.harness import journal
from tests.harness.run import Process, Run
from tests.harness.trainer import trap
from tests.support.waiting import wait_until

TURNS, BATCH_SIZE, LATE = 5, 32, 200_000


@dataclass(frozen=True)
class Loop:
    data: str = "indexed"
    """Or "tokenised", an iterable dataset whose samples take about 0.1 ms each."""
    workers: int = 0
    batches_per_step: int = 2
    pass_s: float = 0.0
    width: int = 256
    steps: int | None = None
    members: int = 2
    fast_until: int = 0  # The passes of earlier steps take no time.


class Tokenised(IterableDataset):
    """Endless, and divided among ranks and workers as sharded input is."""

    def __init__(self, rank: int = 0, ranks: int = 1) -> None:
        self.rank, self.ranks = rank, ranks

    def __iter__(self) -> Iterator[torch.Tensor]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        for number in itertools.count(self.rank * workers + worker, self.ranks * workers):
            digest = b"%d" % number
            for _ in range(150):
                digest = hashlib.sha256(digest).digest()
            yield torch.tensor(list(digest), dtype=torch.float32) / 256


def parts_of(loop: Loop, rank: int = 0, ranks: int = 1) -> tuple[nn.Module, torch.optim.Optimizer, DataLoader]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, loop.width), nn.Tanh(), nn.Linear(loop.width, loop.width))
    if loop.data == "tokenised":
        loader = DataLoader(Tokenised(rank, ranks), BATCH_SIZE, num_workers=loop.workers)
    else:
        dataset = TensorDataset(torch.randn(100_000, 32))
        order = {"sampler": DistributedSampler(dataset, ranks, rank)} if ranks > 1 else {"shuffle": True}
        loader = DataLoader(dataset, BATCH_SIZE, num_workers=loop.workers, **order)
    return model, torch.optim.SGD(model.parameters(), 1e-4), loader


def loss_of(model: nn.Module, batch: Any, pause_s: float) -> torch.Tensor:
    if pause_s:
        time.sleep(pause_s)
    return model(batch[0] if isinstance(batch, list) else batch).square().mean()


def ddp(loop: Loop) -> None:
    dist.init_process_group("gloo")
    model, optimizer, loader = parts_of(loop, dist.get_rank(), loop.members)
    model, batches, passes = DistributedDataParallel(model), iter(loader), loop.batches_per_step // loop.members
    for step in range(loop.steps or 0):
        optimizer.zero_grad()
        with model.no_sync():
            for _ in range(passes - 1):
                (loss_of(model, next(batches), loop.pass_s) / passes).backward()
        (loss_of(model, next(batches), loop.pass_s) / passes).backward()
        optimizer.step()
        journal.write("commit", step=step + 1)


def lighthouse(loop: Loop) -> None:
    model, optimizer, loader = parts_of(loop)
    with Replica(model, optimizer, update=optimizer.step, min_replicas=loop.members) as replica:
        batches = ElasticLoader(replica, loader, batches_per_step=loop.batches_per_step)
        for step in replica.steps(loop.steps):
            optimizer.zero_grad()
            passes = 0
            for passes, (batch, share) in enumerate(batches, start=1):
                (loss_of(model, batch, loop.pass_s * (step >= loop.fast_until)) * share).backward()
                if loop.steps is None and passes == 2:
                    trap("pass")
            if replica.commit():
                journal.write("commit", step=step + 1, quorum=replica.quorum_id, size=replica.world_size, passes=passes)


def in_a_job(trial: Callable[[Run], Any], loop: Loop) -> Any:
    with servers.scratch() as directory, servers.ours(directory) as (server, _), Run(server.url, "b", directory) as run:
        run.function, run.script, run.patience_s = lighthouse, loop, 300
        return trial(run)


def gaps_of(process: Process) -> list[tuple[dict[str, Any], float]]:
    return [(end, end["at"] - start["at"]) for start, end in itertools.pairwise(process.records("commit"))]


def calm(loop: Loop) -> dict[str, float]:
    """A step's mean time after the first fifth, as the median of turns that the two take alternately."""

    def step_s(run: Run, ours: bool) -> float:
        names = "abcd"[: loop.members]
        processes = [run.start(name) for name in names] if ours else run.start_ranks("ddp", loop.members, ddp, loop)
        for process in processes:
            process.process.join(300)
        gaps = [gap_s for commit, gap_s in gaps_of(processes[0]) if commit["step"] > (loop.steps or 0) // 5]
        return sum(gaps) / len(gaps)

    turns = [[in_a_job(lambda run, ours=ours: step_s(run, ours), loop) for ours in (False, True)] for _ in range(TURNS)]
    theirs_s, ours_s = map(median, zip(*turns, strict=True))
    return {"ours_ms": 1000 * ours_s, "theirs_ms": 1000 * theirs_s, "ratio": ours_s / theirs_s}


def kill(run: Run) -> dict[str, float]:
    *survivors, victim = run.launch("abcd")
    stalls = []
    for _ in range(TURNS):
        run.together(*survivors, victim, steps=8)
        since, normal_s = time.monotonic(), median(gap_s for _, gap_s in gaps_of(survivors[0])[-5:])
        victim.set_trap("pass", "kill")
        victim.await_trap()
        run.together(*survivors, steps=1)
        stalls.append(max(gap_s for commit, gap_s in gaps_of(survivors[0]) if commit["at"] > since) - normal_s)
        victim = run.start("d")
    return {"stall_s": median(stalls), "worst_s": max(stalls), "pass_s": run.script.pass_s, "step_s": normal_s}


def join(run: Run) -> dict[str, float]:
    """The first member's longest step from the newcomer's start until that is dealt batches, less a normal one."""
    (first,) = run.launch("a")
    wait_until(lambda: first.last().get("step", 0) > run.script.fast_until + 8, run.logs, 300)
    since, normal_s = time.monotonic(), median(gap_s for _, gap_s in gaps_of(first)[-5:])
    newcomer = run.start("b")
    wait_until(lambda: newcomer.last().get("passes"), run.logs, 300)
    longest_s = max(gap_s for commit, gap_s in gaps_of(first) if commit["at"] > since)
    return {"wait_s": longest_s - normal_s, "step_s": normal_s, "ready_s": time.monotonic() - since}


def read_a_billion(ours: bool) -> None:
    loader = DataLoader(range(10**9), BATCH_SIZE)
    model, optimizer, _ = parts_of(Loop())
    if ours:
        with Replica(model, optimizer) as replica:
            batches = ElasticLoader(replica, loader, batches_per_step=8)
            peaks = [peak_mb() for _ in replica.steps(5000) if list(batches) and replica.commit()]
    else:
        peaks = [peak_mb() for _ in itertools.islice(loader, 0, 8 * 5000, 8)]
    journal.write("grown", mb=peaks[-1] - peaks[100])


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def memory(run: Run) -> dict[str, float]:
    plain, ours = (run.start("a", read_a_billion, each) for each in (False, True))
    wait_until(lambda: plain.last("grown") and ours.last("grown"), run.logs, 300)
    return {"theirs_mb": plain.last("grown")["mb"], "ours_mb": ours.last("grown")["mb"]}


def measure() -> dict[str, dict[str, float]]:
    late = {"data": "tokenised", "batches_per_step": 4, "pass_s": 0.05, "members": 1}
    return {
        "tiny": calm(Loop(steps=1000)),
        "usual": calm(Loop(workers=2, batches_per_step=4, pass_s=0.025, steps=100)),
        "large": calm(Loop(batches_per_step=4, width=4000, steps=25)),
        "tokenised": calm(Loop("tokenised", workers=4, batches_per_step=8, steps=250)),
        "kill": in_a_job(kill, Loop(batches_per_step=12, pass_s=0.3, members=1)),
        **{
            f"join {workers}": in_a_job(join, Loop(**late, workers=workers, fast_until=LATE // (4 * BATCH_SIZE)))
            for workers in (0, 2)
        },
        "memory": in_a_job(memory, Loop()),
    }


def report(results: dict[str, dict[str, float]]) -> list[list[str]]:
    step = "{ours_ms:.1f} ms against DDP's {theirs_ms:.1f}: {ratio:.2f} times"
    wait = "{wait_s:.3f} s, with steps of {step_s:.2f} s. It gets batches after {ready_s:.0f} s"
    rows = {
        "tiny": ("A step with nothing to compute", step),
        "usual": ("A step of two passes of 25 ms, with two workers", step),
        "large": ("A step of two passes with 16M parameters", step),
        "tokenised": ("A step that is bound by tokenising, with 4 workers each", step),
        "kill": (
            "A kill in 12 batches on 4 members",
            "{stall_s:.2f} s ({worst_s:.2f} at worst), with passes of {pass_s} s",
        ),
        "join 0": (f"The longest wait for a newcomer, {LATE:,} samples into an iterable", wait),
        "join 2": ("The same with two workers", wait),
        "memory": ("Growth over 40,000 batches of a billion samples", "{ours_mb:.1f} MB against {theirs_mb:.1f}"),
    }
    return [["Measure", "Result"], *([title, cell.format(**results[name])] for name, (title, cell) in rows.items())]
