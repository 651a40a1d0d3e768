"""Scripts whose state is inside an installed package."""

import array
import functools
import importlib
import os
import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from sklearn.tree import DecisionTreeRegressor

from lighthouse_client import ConfigurationError
from tests.integrations import scenarios, trainer_scripts
from tests.integrations.lightning_scripts import Module, fit, loader
from tests.integrations.scenarios import sequences


def install(directory):
    (folder := directory.parent / str(os.getpid()) / "site-packages").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("toolbox.py"), folder)
    sys.path.append(str(folder))
    return importlib.import_module("toolbox")


def train(directory, options, module):
    fit(directory, options, module, loader(sequences(96), 2), max_epochs=1, accumulate_grad_batches=4)


class Borrowing(Module):
    def __init__(self, kind=None):
        import toolbox

        super().__init__()
        self.kind, self.criterion, self.bar = kind, toolbox.Criterion(kind), toolbox.Bar()
        self.average, self.meter = toolbox.Average(self.network), toolbox.Meter()
        self.client, self.prior = toolbox.Client(), torch.distributions.Normal(0.0, 1.0)
        self.tokenizer, self.kept = toolbox.Tokenizer(), {"losses": array.array("f"), "frame": pd.DataFrame(index=[0])}

    def training_step(self, batch, batch_idx):
        loss = self.criterion(super().training_step(batch, batch_idx), batch[0].shape[1])
        self.bar.count += 1
        loss = loss * self.prior.scale * self.tokenizer(batch[0].tolist())
        if self.kind == "client":
            self.client.call()
        if self.kind == "array":
            self.kept["losses"].append(loss.item())
        if self.kind == "frame":
            self.kept["frame"].insert(0, "loss", loss.item(), allow_duplicates=True)
        if self.kind == "meter":
            self.meter.add(loss.detach())
        return loss / (1 + self.meter.total)

    def on_before_optimizer_step(self, optimizer):
        self.average.update(self.network)
        self.meter.add(0.1)
        self.prior.scale = self.prior.scale * 0.9
        self.criterion.weight = self.criterion.weight * 0.9
        self.criterion.scales["loss"] *= 0.9


def borrowing(directory, options):
    install(directory)
    train(directory, options, module := Borrowing())
    assert module.bar.process == module.client.process == os.getpid()
    scenarios.report(torch.nn.ModuleList([module, module.average.copy]), updates=module.average.updates)


REFUSED = {"meter": "self.meter.total", "centre": "self.criterion.centre", "queue": "self.criterion.queue"}
REFUSED |= {"client": "self.client", "array": "self.kept.losses", "frame": "self.kept.frame"}


def refused(directory, options, kind):
    install(directory)
    with pytest.raises(ConfigurationError, match=re.escape(f"changes {REFUSED[kind]} further")):
        train(directory, options, Borrowing(kind))


def installed(directory, options):
    toolbox = install(directory)
    train(directory, options, module := toolbox.Learner())
    scenarios.report(module, steps=toolbox.STEPS)


def installed_for_trainer(directory, options):
    parts = (options, trainer_scripts.tiny_model(), trainer_scripts.arguments(directory, max_steps=14))
    data = {"train_dataset": trainer_scripts.samples(43), "data_collator": trainer_scripts.collate}
    install(directory).main(functools.partial(trainer_scripts.train, *parts, **data))


def tabulating(directory, options, kind):
    class Tabulating(Module):
        def __init__(self):
            super().__init__()
            self.weights, self.history = pd.DataFrame({"loss": [1.0]}), pd.DataFrame({"step": [0]})
            self.tree = DecisionTreeRegressor().fit([[0]], [1.0])

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * float(
                self.weights["loss"].mean() * self.tree.predict([[0]])[0]
            )

        def on_before_optimizer_step(self, optimizer):
            if kind == "weights":
                self.weights["loss"] *= 0.9
            if kind == "tree":
                self.tree.fit([[0]], [0.5])
            if kind == "history":
                self.history = pd.concat([self.history, pd.DataFrame({"step": [self.global_step]})])

    train(directory, options, Tabulating())
