"""What digests, audits and norms cost two replicas with 100M parameters and AdamW, at the default intervals.

A digest's or an audit's cost is what a step with one takes longer. A save costs one more digest. The norm is timed
alone, which gives an upper bound.

Targets: 1% of training for digests, and 1% for norms and audits.
"""

import time
import timeit
from statistics import mean, median

import torch
from torch import nn

from benchmarks import servers
from lighthouse_client.training import Options, Replica
from tests.harness import journal
from tests.harness.run import Run
from tests.support.waiting import wait_until

ROWS, WIDTH, LAYERS = 256, 2048, 24
DIGEST_EVERY, AUDIT_EVERY, STEPS = 4, 7, 44  # Far more often than by default, to get several samples of each.


def train() -> None:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(LAYERS)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    options = Options(digest_every=DIGEST_EVERY, audit_every=AUDIT_EVERY)
    with Replica(model, optimizer, update=optimizer.step, options=options, min_replicas=2) as replica:
        began = time.perf_counter()
        for step in replica.steps(STEPS):
            optimizer.zero_grad()
            inputs = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(2 * step + replica.rank))
            (model(inputs) - inputs).square().mean().backward()
            if replica.commit():
                journal.write("timed", step=step, seconds=(now := time.perf_counter()) - began)
                began = now
    journal.write("norms", seconds=norms_s(model))


def norms_s(model: nn.Module) -> float:
    """As an upper bound, from memory. In a step each bucket is still in the cache from being filled."""
    parameters = [each.detach() for each in model.parameters()]
    return min(timeit.repeat(lambda: [torch.linalg.vector_norm(each) for each in parameters], number=1))


def measure() -> dict[str, float]:
    with servers.scratch() as directory, servers.ours(directory) as up, Run(up[0].url, "bench", directory) as run:
        first, _ = (run.start(name, train) for name in "ab")
        wait_until(lambda: first.last("norms"), run.logs, 900)
        timed, norm_s = first.records("timed")[3:], first.last("norms")["seconds"]
    kinds: dict[tuple[bool, bool], list[float]] = {}
    for each in timed:
        kind = ((each["step"] + 1) % DIGEST_EVERY == 0, each["step"] % AUDIT_EVERY == 0)
        kinds.setdefault(kind, []).append(each["seconds"])
    step_s = median(kinds[False, False])
    extra = {"digest_s": mean(kinds[True, False]) - step_s, "audit_s": mean(kinds[False, True]) - step_s}
    return {"step_s": step_s, **extra, "norm_s": norm_s}


def report(results: dict[str, float]) -> list[list[str]]:
    defaults, step_s = Options(), results["step_s"]
    every = {"digest": defaults.digest_every, "audit": defaults.audit_every, "norm": 1}
    rows = [["Check", "Takes", "Steps between two", f"Share of training, with steps of {step_s:.2f} s"]]
    for name, steps in every.items():
        seconds = results[f"{name}_s"]
        rows.append([name.capitalize(), f"{seconds:.3f} s", str(steps), f"{seconds / (steps * step_s):.2%}"])
    return rows
