"""One script, as a plain accumulating loop and as a replica. Its loss spans the batch, as in-batch negatives do."""

import logging
import os
import sys
import time
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lighthouse_client.training import ElasticLoader, Options
from tests.harness import journal
from tests.harness.trainer import trap
from tests.loader.datasets import LOADERS, plain_epochs, seed_all


@dataclass(frozen=True)
class Loop:
    loader: str = "shuffled"
    batches_per_step: int | None = 5
    epochs: int | None = None
    seed: int = 0
    width: int = 8
    dropout: float = 0.0
    weighted: bool = False
    logs_loss: bool = True
    penalty: bool = False
    """A further backward pass, after the batches."""
    evaluates: bool = False
    wrong_by: float = 1.0
    """What a trap at "gradient" multiplies it by."""
    wrapper: str | None = None
    pass_s: float = 0.003
    options: dict = field(default_factory=dict)
    replica: dict = field(default_factory=dict)


class Training:
    def __init__(self, loop, wrapper=None):
        seed_all(loop.seed)
        self.loop, self.history = loop, {"losses": []}
        layers = (nn.Linear(6, loop.width), nn.Tanh(), nn.Dropout(loop.dropout), nn.Linear(loop.width, loop.width))
        self.model = self.bare = nn.Sequential(*layers).double()
        if wrapper:
            dist.init_process_group("gloo")
            self.model = (DistributedDataParallel if wrapper == "ddp" else fully_shard)(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.03, momentum=0.5)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.99)
        self.loader = LOADERS[loop.loader]()

    def loss_of(self, batch):
        inputs = (batch.double()[:, None] * torch.arange(1, 7)).sin()
        first, second = self.model(torch.cat([inputs, inputs.roll(1, 1)])).chunk(2)
        return nn.functional.cross_entropy(first @ second.T, torch.arange(len(batch)))

    def count_of(self, batch):
        return int((batch % 5).sum()) + 1 if self.loop.weighted else 1

    def penalize(self):
        if self.loop.penalty:
            (self.bare[0].weight.square().sum() / 10).backward()

    @torch.no_grad()
    def evaluate(self, rank=0, size=1):
        return sum(float(self.loss_of(each)) for each in torch.arange(200, 224).split(4)[rank::size])

    def update(self, reduced):
        self.optimizer.step()
        self.scheduler.step()
        self.history["losses"] += [float(reduced[name]) for name in ("loss", "held_out") if name in reduced]

    def result(self):
        weights = [getattr(each, "full_tensor", each.detach)() for each in self.bare.parameters()]
        return {"weights": torch.cat([each.flatten() for each in weights]).tolist(), **self.history}


def plain(loop, steps=None):
    """The result of the script in one process."""
    training, size = Training(loop), loop.batches_per_step
    for batches in plain_epochs(training.loader, loop.epochs):
        for step in (batches[at : at + size] for at in range(0, len(batches), size)):
            if training.scheduler.last_epoch == steps:
                return training.result()
            training.optimizer.zero_grad()
            reduced = {"held_out": training.evaluate()} if loop.evaluates else {}
            total, mean = sum(map(training.count_of, step)), 0.0
            for batch in step:
                (loss := training.loss_of(batch) * training.count_of(batch) / total).backward()
                mean += loss.item()
            training.penalize()
            training.update(reduced | ({"loss": mean} if loop.logs_loss else {}))
    return training.result()


def train(loop):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", stream=sys.stderr)
    training = Training(loop, loop.wrapper)
    if seed := os.environ.get("SEED"):  # The job's order must come from its first member alone.
        seed_all(int(seed))
    with journal.JournaledReplica(
        training.model,
        training.optimizer,
        {"scheduler": training.scheduler, "history": training.history},
        update=lambda: training.update(replica.reduced),
        options=Options(**{"bucket_mb": 0.0003, **loop.options}),
        **loop.replica,
    ) as replica:
        batches = ElasticLoader(replica, training.loader, batches_per_step=loop.batches_per_step, epochs=loop.epochs)
        for step in replica.steps():
            training.optimizer.zero_grad()
            sums = {"held_out": training.evaluate(replica.rank, replica.world_size)} if loop.evaluates else {}
            mean, total = 0.0, 0
            for batch, share in batches:
                journal.write("pass", step=step, epoch=batches.epoch, batch=batch.tolist(), share=share)
                if trap("pass", step) == "break":
                    return
                time.sleep(loop.pass_s)
                loss = training.loss_of(batch)
                if loop.weighted:
                    replica.set_weight(count := training.count_of(batch))
                    loss.backward()
                    mean, total = mean + loss.item() * count * bool(share), total + count * bool(share)
                else:
                    (loss * share * (loop.wrong_by if trap("gradient") else 1)).backward()
                    mean += loss.item() * share
            training.penalize()
            means = {"loss": mean / (total or 1)} if loop.logs_loss else {}
            replica.commit(ok=trap("commit", step) != "discard", means=means, sums=sums)
    if replica.stop_reason == "finished":
        journal.write("result", **training.result())
