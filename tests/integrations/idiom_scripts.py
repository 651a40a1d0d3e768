"""Common ways in which a script for Lightning keeps state. Each works as in one process, or is refused by name."""

import argparse
import copy
import dataclasses
import datetime
import enum
import itertools
import operator
import os
import re
import time
from collections import defaultdict
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from transformers.activations import ACT2FN

from lighthouse_client import ConfigurationError
from tests.integrations import scenarios
from tests.integrations.lightning_scripts import Module, fit, loader
from tests.integrations.scenarios import sequences

UPDATES, SEEN = 0, []


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass
class Meter:
    total: float = 0.0

    def add(self, value):
        self.total += float(value)


@dataclasses.dataclass(slots=True)
class Counts:
    steps: int = 0


class Shadow(lightning.Callback):
    """Its moving average has no state_dict(), refers to the model, and holds an open file."""

    class Average:
        def __init__(self, module):
            self.weights, self.copy = list(module.network.parameters()), copy.deepcopy(module.network)
            self.file, self.updates = open(os.devnull, "w"), 0  # noqa: SIM115

    def on_fit_start(self, trainer, module):
        self.average = self.Average(module)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.average.updates += 1
        for own, weight in zip(self.average.copy.parameters(), self.average.weights, strict=True):
            own.data.lerp_(weight.data, 0.2)


def kept_by_hooks(directory, options):
    """In variables of every kind, and in the script's own objects, some of which are made during training."""
    rates = []

    class Keeping(Module):
        decay, phase, best = 1.0, Phase.EARLY, None

        def __init__(self):
            super().__init__()
            self.meters, self.heat = defaultdict(Meter), 1.0

        def training_step(self, batch, batch_idx):
            factor = self.decay * self.phase.value * self.heat / (1 + UPDATES + len(rates))
            return factor * super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *_):
            self.heat *= 0.98

        def on_before_optimizer_step(self, optimizer):
            global UPDATES
            UPDATES += 1
            Keeping.decay *= 0.9
            rates.append(optimizer.param_groups[0]["lr"])
            self.meters[self.global_step % 2].add(self.network[1].weight.detach().norm() / 100)
            if self.global_step == 1:
                self.phase, self.best = Phase.LATE, Path("step-1")

    module, shadow = Keeping(), Shadow()
    fit(directory, options, module, loader(sequences(96), 2), [shadow], max_epochs=1, accumulate_grad_batches=4)
    meters = {name: each.total for name, each in module.meters.items()}
    kept = [UPDATES, Keeping.decay, rates, meters, module.best, shadow.average.updates]
    scenarios.report(torch.nn.ModuleList([module, shadow.average.copy]), kept=kept)


def left_by_passes(directory, options):
    """Hooks read, after each batch and after each step, what passes have set."""

    class Leaving(Module):
        def __init__(self):
            super().__init__()
            self.stats, self.table, self.masks, self.losses, self.read = {}, {}, {}, [], []
            self.mask, self.has_printed, self.scores = None, False, {"seldom": 0.0}

        def training_step(self, batch, batch_idx):
            self.began, self.took = time.time(), time.time() - getattr(self, "began", 0.0)
            length = batch[0].shape[1]
            if self.mask is None or len(self.mask) != length:
                self.mask = torch.ones(length, 2048)
            if length not in self.masks:
                self.masks[length] = torch.ones(length, 2048)
            loss = super().training_step(batch, batch_idx) * self.mask.mean() * self.masks[length].mean()
            self.last_batch, self.length, self.is_long, self.has_printed = batch, length, length > 9, True
            self.unread = torch.rand(100_000) * loss
            self.stats["loss"] = self.table[batch_idx] = loss.item()
            self.scores["loss"] = loss.item()
            self.scores["twice"] = 2 * self.scores["loss"]
            if batch_idx % 10 == 1:
                self.scores["seldom"] = loss.item()
            self.losses.append(loss.detach())
            if batch_idx % 5 == 2:
                self.sample = loss.detach()
            return loss

        def on_before_optimizer_step(self, optimizer):
            self.read.append([self.last_batch[0], self.length, self.is_long, self.stats["loss"], self.sample])
            self.read.append([self.scores.pop("loss"), self.scores.pop("twice"), self.scores["seldom"]])

    class Reader(lightning.Callback):
        def __init__(self):
            self.read = []

        def on_train_batch_end(self, trainer, module, *_):
            self.read.append([module.last_batch[1], module.stats["loss"], module.losses[-1]])
            self.read.append(float(trainer.callback_metrics["loss"]))

    module, reader = Leaving(), Reader()
    fit(directory, options, module, loader(sequences(48), 2), [reader], max_epochs=1, accumulate_grad_batches=4)
    scenarios.report(module, read=[module.read, reader.read], table=module.table)


class Positions(torch.nn.Module):
    """Its cache's length is assigned in every pass."""

    length = table = None

    def forward(self, values):
        if values.shape[1] != self.length:
            self.table = torch.arange(values.shape[1])[:, None].repeat(1, 2048).sin()
        self.length = values.shape[1]
        if "mask" not in self._buffers:
            self.register_buffer("mask", torch.ones(32), persistent=False)
        return ACT2FN["linear"](values + self.table[:, :32]) * self.mask


def harmless(directory, options):
    """None of this depends on which process runs a batch, so none may be refused."""
    settings, stages = argparse.Namespace(weight=1.0), [{"weight": 1.0}, {"weight": 0.5}]

    class Harmless(Module):
        def __init__(self):
            super().__init__()
            self.network.insert(1, Positions())
            self.average = copy.deepcopy(self.network).requires_grad_(False)
            self.features, self.warmth, self.is_causal, self.loss = [], 0.0, None, 0.0
            self.stage, self.stages, self.weights, self.counts = stages[0], stages, [1.0] * 200, Counts()
            self.has_warned = False
            self.network[2].register_forward_hook(lambda *given: self.features.append(given[-1]))

        def training_step(self, batch, batch_idx):
            self.features.clear()
            if self.global_step < 3:
                self.warmth = (self.global_step + 1) / 3
            if self.is_causal is None:
                self.is_causal = batch[0].ndim == 2
            loss = super().training_step(batch, batch_idx)
            if batch_idx == 13 and not self.has_warned:
                self.has_warned = True
            if batch_idx % 10 == 0:
                self.perplexity = loss.detach().exp()
                self.log("perplexity", self.perplexity.log())
            attended = torch.nn.functional.scaled_dot_product_attention(*self.features * 3, is_causal=self.is_causal)
            weight = settings.weight * self.stage["weight"] * self.weights[150] * self.warmth / (1 + self.counts.steps)
            return loss + weight * attended.square().mean()

        def on_after_backward(self):
            self.network[0].weight.grad[:, :3] = 0

        def on_train_batch_start(self, batch, batch_idx):
            self.since = time.time()

        def on_train_batch_end(self, outputs, *_):
            self.loss, self.since = self.loss + outputs["loss"].item() / 100, time.time()
            for own, weight in zip(self.average.parameters(), self.network.parameters(), strict=True):
                own.data.lerp_(weight.data, 0.1)

        def on_before_optimizer_step(self, optimizer):
            settings.weight *= 0.9
            self.counts.steps += 1
            if self.global_step == 1:
                self.stage, self.weights[150] = self.stages[1], 0.5

    class Best(lightning.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            if trainer.global_step == 1:
                self.model, self.found = copy.deepcopy(module.network[0]), [datetime.date(2020, 1, 2)]

    module, best = Harmless(), Best()
    fit(directory, options, module, loader(sequences(96), 2), [best], max_epochs=1, accumulate_grad_batches=4)
    scenarios.report(torch.nn.ModuleList([module, best.model]), kept=[module.loss, stages, best.found])


def validating(directory, options, from_epoch):
    """Its validation adds to a global list."""

    class Collecting(Module):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            if self.current_epoch >= from_epoch:
                SEEN.append(batch_idx)

    fit(directory, options, module := Collecting(), loader(sequences(8), 2), max_epochs=4, accumulate_grad_batches=2)
    scenarios.report(module, seen=SEEN)


def unsendable(directory, options, kind):
    class Swapping(Module):
        def __init__(self):
            super().__init__()
            self.squash = torch.tanh

        def training_step(self, batch, batch_idx):
            return self.squash(super().training_step(batch, batch_idx))

        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 1 and kind == "squash":
                self.squash = torch.sqrt
            elif self.global_step == 1:
                self.network[2] = torch.nn.ReLU()

    fit(directory, options, Swapping(), loader(sequences(24), 2), max_epochs=1, accumulate_grad_batches=2)


class Building(Module):
    """From its sixth step on, it builds up state in the way that `kind` names."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.teacher = kind, copy.deepcopy(self.network).requires_grad_(False)
        self.count, self.longest, self.previous, self.heat, self.table = 0, 0, torch.zeros(()), 1.0, [0] * 500
        self.meter, self.stats, self.bank, self.queue = Meter(), {"mean": 0.0}, np.zeros(100), torch.zeros(3)
        self.has_spiked, self.wide, self.long = False, torch.zeros(1000), np.zeros(100_000)

    def move_teacher(self):
        self.teacher[1].bias.data = 0.9 * self.teacher[1].bias.data + 0.1 * self.network[1].bias.data

    def training_step(self, batch, batch_idx):
        global UPDATES
        loss = super().training_step(batch, batch_idx)
        match self.kind if self.global_step >= 5 else None:
            case "count":
                self.count += 1
            case "rare count" if batch_idx == 23:
                self.count += 1
            case "maximum":
                self.longest = max(self.longest, 100 - batch_idx)
            case "previous":
                loss, self.previous = loss + self.previous, loss.detach()
            case "meter":
                self.meter.add(loss.detach())
            case "entry":
                self.stats["mean"] = 0.9 * self.stats["mean"] + 0.1 * loss.item()
            case "bank":
                self.bank[batch_idx] = loss.item()
            case "queue":
                self.queue.data.add_(1)
            case "table":
                self.table[-1] += 1
            case "global":
                UPDATES += 1
            case "teacher":
                self.move_teacher()
            case "teacher in the last batch" if batch_idx % 4 == 3:
                self.move_teacher()
            case "iterator" if not hasattr(self, "extra"):
                self.extra = itertools.count()
            case "iterator":
                next(self.extra)
            case "first batch" if batch_idx == 20:
                self.heat = 0.5
            case "rare entry" if batch_idx == 23:
                self.stats["mean"] += 1
            case "flag" if batch_idx == 21:
                self.has_spiked = True
            case "sparse":
                self.wide.data[-1] += 1
            case "rare sparse" if batch_idx == 23:
                self.long[-1] += 1
            case "sparse by a method":
                self.wide.data.index_add_(0, torch.tensor([999]), torch.ones(1))
            case "large":
                self.logits = torch.rand(2_000_000) * loss
        return loss * self.heat / (1 + self.has_spiked)


class Late(lightning.Callback):
    """It reads `outputs`, so its calls wait."""

    def on_train_batch_end(self, trainer, module, outputs, *_):
        if trainer.global_step > 5 and outputs["loss"] > 0:
            match module.kind:
                case "late teacher":
                    module.move_teacher()
                case "late heat":
                    module.heat *= 0.9
                case "large":
                    module.logits.sum()


REFUSED = {
    "count": "changes self.count further",
    "rare count": "sets self.count from its batch",
    "maximum": "sets self.longest from its batch",
    "previous": "reads self.previous, which a training pass has set",
    "meter": "changes self.meter.total further",
    "entry": "changes self.stats.mean further",
    "bank": "writes into self.bank",
    "queue": "changes self.queue further",
    "table": "changes self.table[...] further",
    "global": "changes the variable UPDATES further",
    "teacher": "a training pass changes self.teacher.1.bias",
    "teacher in the last batch": "a training pass changes self.teacher.1.bias",
    "iterator": "takes items from self.extra",
    "first batch": "reads self.heat",
    "rare entry": "sets self.stats.mean from its batch",
    "flag": "sets self.has_spiked, which changes the loss",
    "sparse": "changes self.wide further",
    "rare sparse": "writes into self.long",
    "sparse by a method": "changes self.wide further",
    "large": "reads self.logits",
    "late teacher": "a hook changes self.teacher.1.bias after each batch",
    "late heat": "a hook changes self.heat after each batch",
}


def refused(directory, options, kind):
    with pytest.raises(ConfigurationError, match=re.escape(REFUSED[kind])):
        data = loader(sequences(80), 2)
        fit(directory, options, Building(kind), data, [Late()], max_epochs=1, accumulate_grad_batches=4)


def writing_once(directory, options, where, size=100_000):
    """Near an array's end, in a step in which not all values are read."""

    class Writing(Module):
        def __init__(self):
            super().__init__()
            self.weights = np.ones(size)

        def training_step(self, batch, batch_idx):
            if batch_idx == 21 and where == "by another name":
                np.put(self.weights, -1, 0.5)
            return super().training_step(batch, batch_idx) * self.weights[-1]

    class InHook(Writing):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 1:
                self.weights[-1] = 0.5

    class InPass(Writing):
        def training_step(self, batch, batch_idx):
            if batch_idx == 21:
                self.weights[-1] = 0.5
            return super().training_step(batch, batch_idx)

    module = {"in a pass": InPass, "in a hook": InHook}.get(where, Writing)()
    fit(directory, options, module, loader(sequences(56), 2), max_epochs=1, accumulate_grad_batches=4)
    scenarios.report(module)


def writing_into_a_table(directory, options, at, rows=1, with_hook=False):
    """A pass sets one number, in code that hides the target."""

    class InTable(Module):
        def __init__(self):
            super().__init__()
            self.table = pd.DataFrame({"weight": np.ones(rows)})

        def training_step(self, batch, batch_idx):
            if batch_idx == at:
                operator.setitem(self.table.iloc, (0, 0), 0.5)
            return super().training_step(batch, batch_idx) * self.table.loc[0, "weight"]

    class WithHook(InTable):
        def on_before_optimizer_step(self, optimizer):
            assert self.table.weight.mean() > 0

    module = WithHook() if with_hook else InTable()
    fit(directory, options, module, loader(sequences(56), 2), max_epochs=1, accumulate_grad_batches=4)
    scenarios.report(module)


def with_experts(directory, options):
    """Only a step's first batch uses a parameter. Its passes set an attribute, so some are run and thrown away."""

    class Routing(Module):
        def __init__(self):
            super().__init__()
            self.network[2].expert = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx) * (1 if batch_idx % 2 else self.network[2].expert)
            self.last = loss.detach()
            return loss

        def on_after_backward(self):
            assert self.network[0].weight.grad is not None

    fit(directory, options, Routing(), loader(sequences(16), 2), max_epochs=1, accumulate_grad_batches=2)


def clamping(directory, options):
    class Clamping(Module):
        def on_after_backward(self):
            self.network[0].weight.grad.data.clamp_(-1, 1)

    fit(directory, options, Clamping(), loader(sequences(16), 2), max_epochs=1, accumulate_grad_batches=2)


def kept_by_rank_zero(directory, options):
    class Books(lightning.Callback):
        def __init__(self):
            self.epochs, self.best = [], {"score": 0.0}

        @rank_zero_only
        def on_train_epoch_end(self, trainer, module):
            self.epochs.append(trainer.current_epoch)
            self.best["score"] = max(self.best["score"], 1 / (1 + trainer.current_epoch))

    module, books = Module(), Books()
    fit(directory, options, module, loader(sequences(16), 2), [books], max_epochs=3, accumulate_grad_batches=2)
    scenarios.report(module, kept=[books.epochs, books.best])
