"""A script with bf16 weights, alone or as a replica. Replicas that see the same batches must get the same bits."""

import os
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lighthouse_client.training import DiLoCo, LocalSGD, Options, ProcessGroupTransport
from lighthouse_client.training.state.tensors import is_dtensor
from tests.harness import journal
from tests.optimizers import kinds
from tests.recovery.loop import noting


@dataclass(frozen=True)
class Loop:
    kind: object
    dtype: torch.dtype = torch.bfloat16
    rolls: bool = True
    fsdp: bool = False
    sync: str | None = None


class Training:
    def __init__(self, loop, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 160), nn.Tanh(), nn.Linear(160, 2))
        for parameter in self.model.parameters():
            parameter.data = (torch.randn(parameter.shape, generator=generator) / 10).to(loop.dtype)
        if loop.fsdp:
            dist.init_process_group("gloo")
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer, self.dtype = loop.kind(self.model.parameters()), loop.dtype

    def backward(self, step, member=0):
        self.model.zero_grad()
        inputs = torch.randn(16, 64, generator=torch.Generator().manual_seed(2 * step + member)).to(self.dtype)
        (self.model(inputs) - inputs[:, 2 * member : 2 * member + 2]).square().mean().backward()

    def step(self, step, member=0):
        self.backward(step, member)
        self.optimizer.step()

    def digest(self):
        """Of the weights and of the optimizer's tensors."""
        states = [self.optimizer.state[each] for each in self.model.parameters()]
        tensors = [*self.model.parameters(), *(state[key] for state in states for key in sorted(state))]
        return journal.digest([each.full_tensor() if is_dtensor(each) else each for each in tensors])

    def lead(self):
        """How far a schedule-free optimizer's `z` is ahead of each weight."""
        pairs = ((self.optimizer.state[each].get("z"), each) for each in self.model.parameters())
        return [float((z - each.detach()).norm()) for z, each in pairs if z is not None]


def train(loop):
    training = Training(loop, int(os.environ.get("SEED", 0)))
    optimizer = training.optimizer
    sync = {None: None, "local": LocalSGD(3), "diloco": DiLoCo(3, outer_optimizer=kinds.nadam)}[loop.sync]
    options = Options(transport=noting(ProcessGroupTransport))
    update = optimizer.step if loop.rolls else None
    with journal.JournaledReplica(training.model, optimizer, update=update, sync=sync, options=options) as replica:
        for step in replica.steps():
            journal.write("state", step=step, bits=None if loop.fsdp else training.digest(), lead=training.lead())
            training.backward(step)
            time.sleep(0.01)
            if replica.commit() and not loop.rolls:
                optimizer.step()


def plain_states(loop, steps):
    """The digest and the lead before each step of one process."""
    training, states = Training(loop), []
    for step in range(steps):
        states.append({"bits": training.digest(), "lead": training.lead()})
        training.step(step)
    return states
