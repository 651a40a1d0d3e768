"""With no faults, replicas compute what plain DistributedDataParallel does on the same batches."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lighthouse_client.training import Options
from tests.harness.journal import JournaledReplica

STEPS = 8


def make(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3)).to(dtype)


def loss_for(model, step, *quarters, dtype=torch.float32):
    """A step's batch has four quarters."""
    inputs = torch.randn(4, 5, 8, generator=torch.Generator().manual_seed(step))[list(quarters)].flatten(0, 1).to(dtype)
    return nn.functional.mse_loss(model(inputs).float(), inputs[:, :3].float().sin())


def save(model):
    weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    torch.save([each.detach().float() for each in weights], os.environ["JOURNAL"] + ".pt")


def load(process):
    assert process.exit_code() == 0, process.log()
    return torch.load(f"{process.journal_path}.pt")


def plain_ddp(clip):
    dist.init_process_group("gloo")
    model = make()
    optimizer, parallel = torch.optim.SGD(model.parameters(), 0.1, 0.9), nn.parallel.DistributedDataParallel(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_for(parallel, step, 2 * dist.get_rank(), 2 * dist.get_rank() + 1).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    save(model)
    dist.barrier()
    os._exit(0)  # DDP's destructor can deadlock with gloo's threads.


def replica_of(way):
    dtype = torch.bfloat16 if way == "bf16" else torch.float32
    model = make(dtype)
    if way in ("fsdp", "tensor_parallel"):
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        if way == "fsdp":
            for module in (model[0], model[2], model):
                fully_shard(module, mesh=mesh)
        else:
            parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=False)
    scaler = torch.amp.GradScaler("cpu", enabled=way == "scaler")
    options = Options(bucket_mb=0.001)
    with JournaledReplica(model, optimizer, {"scaler": scaler}, options=options, min_replicas=2) as replica:
        for step in replica.steps(STEPS):
            optimizer.zero_grad()
            own = [2 * replica.rank, 2 * replica.rank + 1]
            passes = [own] if way not in ("accumulate", "accumulate_without_no_sync") else [own[:1], own[1:]]
            for quarters in [[own[dist.get_rank()]]] if way == "fsdp" else passes:
                with replica.no_sync() if way == "accumulate" and quarters == own[:1] else contextlib.nullcontext():
                    scaler.scale(loss_for(model, step, *quarters, dtype=dtype) / len(passes)).backward()
            if replica.commit():
                scaler.unscale_(optimizer)
                if way == "clip":
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
    save(model)
    assert dist.is_initialized() == (way in ("fsdp", "tensor_parallel")), "the default group is the script's alone"
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "way", ["plain", "clip", "accumulate", "accumulate_without_no_sync", "scaler", "bf16", "fsdp", "tensor_parallel"]
)
def test_the_result_is_that_of_plain_ddp(run, way):
    reference = run.start_ranks("ddp", 2, plain_ddp, way == "clip")
    ranks = 2 if way in ("fsdp", "tensor_parallel") else 1
    processes = [process for name in "ab" for process in run.start_ranks(name, ranks, replica_of, way)]

    expected, tolerance = load(reference[0]), 0.02 if way == "bf16" else 1e-6
    assert max((after - before).abs().max() for after, before in zip(expected, make().parameters(), strict=True)) > 0.04
    for process in processes:
        torch.testing.assert_close(load(process), expected, atol=tolerance, rtol=0)


def overflow_on_one_replica():
    model = make()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", init_scale=1024)
    with JournaledReplica(model, optimizer, {"scaler": scaler}, min_replicas=2) as replica:
        for step in replica.steps(4):
            optimizer.zero_grad()
            spike = float("inf") if (step, replica.rank) == (2, 1) else 1
            scaler.scale(loss_for(model, step, replica.rank) * spike).backward()
            if replica.commit():
                scaler.step(optimizer)
                scaler.update()
    assert scaler.get_scale() == 512
    save(model)


def test_an_overflow_on_one_replica_makes_every_scaler_skip_the_step(run):
    first, second = map(load, [run.start(name, overflow_on_one_replica) for name in "ab"])
    assert all(torch.equal(x, y) and x.isfinite().all() for x, y in zip(first, second, strict=True))
