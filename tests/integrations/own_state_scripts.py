"""Scripts for Lightning that keep state of their own, outside the weights."""

import time

import datasets
import lightning
import torch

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


class Hoarding(Module):
    """Its hooks keep tensors, on which its loss depends. Its passes leave only what the next overwrites."""

    def __init__(self):
        super().__init__()
        self.centre, self.norms, self.average = torch.zeros(3), {}, Average(self.network[1].weight)

    def training_step(self, batch, batch_idx):
        self.began, self.hidden = time.time(), self.network[0](batch[0])
        gap = (self.network[1].weight - self.average.shadow).square().sum()
        factor = 1 + self.centre.sum() + sum(self.norms.values()) / 100
        return factor * super().training_step(batch, batch_idx) + gap + self.hidden.square().mean()

    def on_before_optimizer_step(self, optimizer):
        self.centre.data.add_(0.1)
        self.norms[self.global_step % 3] = self.network[1].weight.detach().norm()
        self.average.shadow.lerp_(self.network[1].weight.detach(), 0.2)


def hoarding(directory, options):
    fit(directory, options, Hoarding(), loader(sequences(48), 2), max_epochs=1, accumulate_grad_batches=2)


def accumulating(directory, options, kind):
    class Criterion(torch.nn.Module):
        calls, mean = 0, 0.0

        def forward(self, loss):
            if kind == "calls":
                self.calls += 1
            elif kind == "mean":
                self.mean = 0.9 * self.mean + 0.1 * loss.item()
            elif kind == "centre":
                self.centre = 0.9 * self.centre + 0.1 * loss.detach()
            else:
                self.queue.data.add_(1)
            return loss * (1 + self.calls + self.mean + self.centre + self.queue)

    class Accumulating(Module):
        def training_step(self, batch, batch_idx):
            return self.criterion(super().training_step(batch, batch_idx))

    module = Accumulating()
    module.criterion = Criterion()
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
            self.rows = []

        def on_train_batch_end(self, trainer, module, *arguments):
            self.rows.append([arguments[2], arguments[0].get("rows"), float(arguments[0]["loss"])])

    rows, module, totals = sequences(43), Mixing(), Totals()
    if source == "stream":
        stream = datasets.Dataset.from_dict({"row": rows}).to_iterable_dataset(num_shards=2)
        data = loader(stream, 2, num_workers=2)
        data.collate_fn = lambda found: scenarios.tokens_and_targets([each["row"] for each in found])
    else:
        data = loader(rows, 2, shuffle=True, num_workers=int(source == "workers"))
    fit(directory, options, module, data, [totals], max_epochs=2, accumulate_grad_batches=4)
    scenarios.report(module, tokens=module.tokens, rows=totals.rows)


def withholding(directory, options):
    class Large(Module):
        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "logits": torch.zeros(2_000_000)}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert outputs["loss"] > 0 and (self.global_step < 3 or len(outputs["logits"]))

    fit(directory, options, Large(), loader(sequences(16), 2), max_epochs=1, accumulate_grad_batches=2)
