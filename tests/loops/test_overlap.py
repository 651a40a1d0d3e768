"""Buckets start during the backward pass, in the order in which their gradients arrive."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lighthouse_client import ConfigurationError
from lighthouse_client.training import Options, StateError
from lighthouse_client.training.sync import buckets
from tests.harness.journal import JournaledReplica
from tests.loops.texts import assert_near, gradients, make_model, mean_loss, plain_gradients


class Net(nn.Module):
    """Its parameters are declared in another order than they are used in, and one is never used."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(8))
        self.head, self.stem, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        random = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.2, generator=random)

    def forward(self, seed, before_the_end=lambda: None):
        hidden = self.stem(torch.randn(2, 4, 4, 4, generator=torch.Generator().manual_seed(seed)))
        hidden.register_hook(lambda _: before_the_end() and None)
        for block in self.blocks:
            hidden = block(hidden).tanh()
        return self.head(hidden).square().mean()


def expected_gradients(seeds):
    model = Net()
    (sum(map(model, seeds)) / len(seeds)).backward()
    return gradients(model)


def started_early(replica, model, seed):
    """The share of the buckets that have started before the backward pass is over."""
    sync, started = replica._context.sync, []
    model(seed, lambda: started.append(len(sync._pending))).backward()
    return (len(sync._pending) if sync.ddp else started[0]) / len(sync._buckets)


def test_members_that_see_different_orders_agree_on_one(members):
    def script(name, replica_of):
        model, shares = Net(), []
        if name == "b":
            model.forward = lambda seed, *rest: model.stem.weight.sum() * 0 + Net.forward(model, seed, *rest)
        with replica_of(model, torch.optim.SGD(model.parameters()), options={"bucket_mb": 0.0005}) as replica:
            for step in replica.steps(3):
                model.zero_grad()
                if (name, step) != ("c", 0):
                    shares.append(started_early(replica, model, replica.rank))
                assert replica.commit()
                assert_near(gradients(model), expected_gradients(range(3 if step else 2)))
        return shares[-1]

    assert min(members("abc", script)) >= 0.8


def several_ranks(way):
    dist.init_process_group("gloo")
    model = Net()
    if way == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        model.to(memory_format=torch.channels_last)
        arguments = {"find_unused_parameters": True, "gradient_as_bucket_view": way == "ddp_views"}
        model.unused.bias.requires_grad_(False)
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001, **arguments)
    options = Options(bucket_mb=0.0005 if way != "fsdp" else 0.00025)
    with JournaledReplica(model, torch.optim.SGD(model.parameters()), options=options, min_replicas=2) as replica:
        for step in replica.steps(6):
            model.zero_grad(set_to_none=step < 4)
            seed, passes = 2 * replica.rank + dist.get_rank(), 1 + step % 2
            # One rank has nothing in step 2, and another withdraws its whole replica from step 3.
            replica.set_weight(0 if (step, seed) == (2, 1) else 1)
            if passes == 2:
                with replica.no_sync() if step < 5 else contextlib.nullcontext():
                    model(seed + 4).backward()
                replica.set_weight(1)
            share = started_early(replica, model, seed)
            if (step, seed) == (3, 1):
                replica.set_weight(0)
            assert replica.commit()
            assert share >= (0.7 if step else 0)
            assert replica._context.sync._overlap or step == 5
            seeds = {2: [0, 2, 3], 3: [2, 3, 6, 7]}.get(step, range(4 * passes))
            assert_near(gradients(model), expected_gradients(seeds))
        if way == "ddp":
            next(replica.steps(7))
            with replica.no_sync():
                model(0).backward()
            with pytest.raises(ConfigurationError, match="DDP has not averaged"):
                replica.commit()
            model.module.unused.requires_grad_()
            with pytest.raises(StateError, match="unfrozen after the model was wrapped"):
                replica.commit()
    dist.barrier()
    os._exit(0)  # DDP's destructor can deadlock with gloo's threads.


@pytest.mark.parametrize("way", ["fsdp", "ddp", "ddp_views"])
def test_replicas_of_several_ranks_overlap_and_get_one_processs_gradients(run, way):
    processes = [process for name in "ab" for process in run.start_ranks(name, 2, several_ranks, way)]
    assert [each.exit_code() for each in processes] == [0] * 4, run.logs()


def test_gradients_that_the_script_keeps_are_never_overwritten(members):
    def script(name, replica_of):
        model, kept = make_model(), []
        with replica_of(model, torch.optim.SGD(model.parameters())) as replica:
            for step in replica.steps(5):
                model.zero_grad()
                mean_loss(model, [step + 3]).backward()
                replica.commit()
                memory = {each.flat.untyped_storage().data_ptr() for each in replica._context.sync._buckets}
                assert (model[3].weight.grad.untyped_storage().data_ptr() in memory) == (step <= 2), "lent until kept"
                if step >= 2:
                    kept.append(model[3].weight.grad[1:])
        return kept

    assert_near(members("a", script), [[plain_gradients([step + 3])[3][1:] for step in (2, 3, 4)]])


def test_a_bucket_waits_for_every_stream_that_made_one_of_its_gradients(monkeypatch):
    """A model of CUDA's streams, which has never run on a GPU."""

    class Stream(list):
        wait_stream, __hash__, __eq__ = list.append, object.__hash__, object.__eq__

    autograd, fsdp, parameters = Stream(), Stream(), [nn.Parameter(torch.ones(2)) for _ in range(2)]
    bucket = buckets.EarlyBucket(parameters, torch.device("cpu"), lends=True)
    for stream, parameter in zip((fsdp, autograd), parameters, strict=True):
        monkeypatch.setattr(buckets, "current_stream", lambda device, stream=stream: stream)
        bucket.note_ready(parameter)
    bucket.fill(1)
    assert (len(fsdp), len(autograd)) == (0, 1) and autograd[0] is fsdp


def test_a_gradient_follows_a_memory_format_that_changes_after_its_bucket_was_laid_out():
    """A fused optimizer pairs elements by their place in memory, and does not check the strides."""
    layer = nn.Conv2d(4, 4, 3, bias=False)
    bucket = buckets.EarlyBucket([layer.weight], torch.device("cpu"), lends=True)
    layer.to(memory_format=torch.channels_last)(torch.randn(2, 4, 8, 8)).sum().backward()
    expected = layer.weight.grad.clone()
    bucket.fill(1)
    bucket.spread([1], 1, lends=True)
    assert layer.weight.grad.stride() == layer.weight.stride() and torch.equal(layer.weight.grad, expected)
