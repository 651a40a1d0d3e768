"""Scripts for Lightning that keep state of their own, outside the weights."""

import time

import datasets
import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import LambdaCallback

from tests.integrations import scenarios
from tests.integrations.lightning_scripts import Module, fit, loader
from tests.integrations.scenarios import sequences


class Average:
    """Like a library's moving average, it is no module."""

    def __init__(self, weight):
        self.shadow = weight.detach().clone()

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


class Table(torch.nn.Module):
    """A cache with its length beside it, as rotary embeddings have."""

    length, values = 0, None

    def forward(self, length):
        if length > self.length:
            self.length, self.values = length, torch.ones(length, 1024)
        return self.values[:length].mean()


class Once(lightning.Callback):
    is_done = False

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 2 and not self.is_done:
            self.is_done = True
        module.boost = 2 if self.is_done else 1


class Hoarding(Module):
    """Its hooks keep tensors, on which its loss depends. Its passes leave only what the next overwrites."""

    def __init__(self):
        super().__init__()
        self.centre, self.norms, self.average = torch.zeros(3), {}, Average(self.network[1].weight)
        self.array, self.chance, self.boost = np.ones(3), np.random.default_rng(0), 1
        self.older_chance, self.warms_up = np.random.RandomState(0), True
        self.register_buffer("heat", torch.ones(()), persistent=False)

    def training_step(self, batch, batch_idx):
        self.began, self.hidden = time.time(), self.network[0](batch[0])
        self.first_began = getattr(self, "first_began", self.began)
        gap = (self.network[1].weight - self.average.shadow).square().sum()
        factor = 1 + self.centre.sum() + sum(self.norms.values()) / 100
        factor *= self.boost * self.heat * float(self.array[0]) / (1 + hasattr(self, "warms_up"))
        return factor * super().training_step(batch, batch_idx) + gap + self.hidden.square().mean()

    def on_before_optimizer_step(self, optimizer):
        self.centre.data.add_(0.1)
        self.array *= 0.8 + self.chance.random() / 10 + self.older_chance.rand() / 10
        if self.global_step == 1:
            del self.warms_up
        self.heat.mul_(0.9)
        self.norms[self.global_step % 3] = self.network[1].weight.detach().norm()
        self.average.shadow.lerp_(self.network[1].weight.detach(), 0.2)


def hoarding(directory, options):
    fit(directory, options, Hoarding(), loader(sequences(48), 2), [Once()], max_epochs=1, accumulate_grad_batches=2)


def caching(directory, options):
    class Caching(Module):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * self.table(12)

    (module := Caching()).table = Table()
    fit(directory, options, module, loader(sequences(24), 2), max_epochs=1, accumulate_grad_batches=2)
    scenarios.report(module)


def accumulating(directory, options, kind):
    class Criterion(torch.nn.Module):
        calls, mean, scale, is_set, backward = 0, 0.0, None, False, 0

        def forward(self, loss):
            if kind == "calls":
                self.calls += 1
            elif kind == "mean":
                self.mean = 0.9 * self.mean + 0.1 * loss.item()
            elif kind == "centre":
                self.centre = 0.9 * self.centre + 0.1 * loss.detach()
            elif kind == "queue":
                self.queue.data.add_(1)
            elif kind == "scale":
                self.scale = self.scale or loss.item()
            elif kind == "shift" and not self.is_set:
                self.is_set = True
                self.shift.data.fill_(loss.item())
            loss = (loss + self.shift) / (self.scale or 1)
            return loss * (1 + self.calls + self.mean + self.centre + self.queue)

    class Accumulating(Module):
        def training_step(self, batch, batch_idx):
            return self.criterion(super().training_step(batch, batch_idx))

        def on_after_backward(self):
            self.criterion.backward += kind == "backward"

    module = Accumulating()
    module.criterion = Criterion()
    module.criterion.shift = torch.nn.Parameter(torch.zeros(()))
    module.criterion.register_buffer("centre", torch.zeros(()))
    module.criterion.register_buffer("queue", torch.zeros(()), persistent=False)
    fit(directory, options, module, loader(sequences(16), 2), max_epochs=1, accumulate_grad_batches=2)


def mixing(directory, options, source="list"):
    """A hook changes each batch and counts it, and a callback adds up the outputs."""

    class Mixing(Module):
        tokens = 0

        def on_train_batch_start(self, rows, batch_idx):
            rows[0].add_(1).remainder_(scenarios.VOCABULARY)
            self.tokens += int(rows[0].sum())
            self.factor = 1 + batch_idx % 3

        def training_step(self, batch, batch_idx):
            return {"loss": self.factor * super().training_step(batch, batch_idx), "rows": len(batch[0])}

    class Totals(lightning.Callback):
        def __init__(self):
            self.rows, self.starts = [], {"count": 0}

        def state_dict(self):
            return dict(self.starts)

        def load_state_dict(self, state):
            self.starts.update(state)

        def on_train_batch_start(self, *_):
            self.starts["count"] += 1

        def on_train_batch_end(self, trainer, module, *arguments):
            self.rows.append([arguments[2], arguments[0].get("rows"), float(arguments[0]["loss"])])
            self.rows[-1] += [trainer.is_last_batch, trainer.global_step, trainer.fit_loop.batch_idx]

    rows, module, totals = sequences(43), Mixing(), Totals()
    if source == "stream":
        stream = datasets.Dataset.from_dict({"row": rows}).to_iterable_dataset(num_shards=2)
        data = loader(stream, 2, num_workers=2)
        data.collate_fn = lambda found: scenarios.tokens_and_targets([each["row"] for each in found])
    else:
        data = loader(rows, 2, shuffle=True, num_workers=int(source == "workers"))
    totals.losses = []
    each = LambdaCallback(on_train_batch_end=lambda trainer, module, outputs, *_: totals.losses.append(outputs["loss"]))
    fit(directory, options, module, data, [totals, each], max_epochs=2, accumulate_grad_batches=4)
    scenarios.report(module, tokens=module.tokens, **vars(totals) | {"log": None, "log_dict": None})


def withholding(directory, options):
    class Large(Module):
        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "logits": torch.zeros(2_000_000)}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert outputs["loss"] > 0 and (self.global_step < 3 or len(outputs["logits"]))

    fit(directory, options, Large(), loader(sequences(16), 2), max_epochs=1, accumulate_grad_batches=2)
