"""Scripts for Lightning whose state is inside an installed package."""

import importlib
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from lighthouse_client import ConfigurationError
from tests.integrations import scenarios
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

    def training_step(self, batch, batch_idx):
        loss = self.criterion(super().training_step(batch, batch_idx), batch[0].shape[1])
        self.bar.count += 1
        if self.kind == "meter":
            self.meter.add(loss.detach())
        return loss / (1 + self.meter.total)

    def on_before_optimizer_step(self, optimizer):
        self.average.update(self.network)
        self.meter.add(0.1)
        self.criterion.weight = self.criterion.weight * 0.9
        self.criterion.scales["loss"] *= 0.9


def borrowing(directory, options):
    install(directory)
    train(directory, options, module := Borrowing())
    assert module.bar.process == os.getpid()
    scenarios.report(torch.nn.ModuleList([module, module.average.copy]), updates=module.average.updates)


REFUSED = {"meter": "self.meter.total", "centre": "self.criterion.centre", "queue": "self.criterion.queue"}


def refused(directory, options, kind):
    install(directory)
    with pytest.raises(ConfigurationError, match=re.escape(f"changes {REFUSED[kind]} further")):
        train(directory, options, Borrowing(kind))


def installed(directory, options):
    toolbox = install(directory)
    scenarios.report(toolbox.main(lambda module: train(directory, options, module)), steps=toolbox.STEPS)
