"""A library, with no state_dict() anywhere. `library_scripts` installs it."""

import copy
import os
import random
import re
import threading

import lightning
import torch
import transformers

from tests.integrations.scenarios import tiny_network, token_loss


class Meter:
    total = 0.0

    def add(self, value):
        self.total += float(value)


class Average:
    def __init__(self, network):
        self.copy, self.settings, self.updates = copy.deepcopy(network), Meter(), 0

    def update(self, network):
        self.updates += 1
        self.settings.add(0.01)
        for own, weight in zip(self.copy.parameters(), network.parameters(), strict=True):
            own.data.lerp_(weight.data, self.settings.total)


class Bar:
    def __init__(self):
        self.count, self.process = 0, os.getpid()

    def close(self):
        self.count = None


class Client:
    def __init__(self):
        self.lock, self.count, self.process = threading.Lock(), 0, os.getpid()

    def call(self):
        self.count += 1


class Tokenizer:
    """It cannot be sent, and keeps a cache and a generator."""

    def __init__(self):
        self.pattern, self.cache, self.chance = re.compile(" "), {}, random.Random()

    def __call__(self, tokens):
        self.chance.random()
        return self.cache.setdefault(str(tokens), 1.0)


class Criterion(torch.nn.Module):
    """It keeps a cache with its length, and its last input. Its `kind` of state builds up."""

    def __init__(self, kind=None):
        super().__init__()
        self.kind, self.weight, self.scales = kind, torch.ones(()), {"loss": 1.0}
        self.centre, self.queue, self.length, self.table = torch.zeros(()), [], 0, None

    def forward(self, loss, length):
        if length > self.length:
            self.length, self.table = length, torch.ones(length)
        self.last = loss
        if self.kind == "centre":
            self.centre = 0.9 * self.centre + 0.1 * loss.detach()
        if self.kind == "queue":
            self.queue.append(loss.detach())
        return loss * self.table[length - 1] * self.weight * self.scales["loss"]


class Learner(lightning.LightningModule):
    """It stands for a script that is installed as a package."""

    def __init__(self):
        super().__init__()
        self.network = tiny_network()

    def training_step(self, batch, batch_idx):
        return token_loss(self.network, batch) / (1 + len(STEPS))

    def on_before_optimizer_step(self, optimizer):
        STEPS.append(self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


STEPS = []


class Decay(transformers.TrainerCallback):
    """With `main`, it stands for such a script for Trainer."""

    def on_step_end(self, args, state, control, model, **_):
        STEPS.append(state.global_step)
        model.lm_head.weight.data.mul_(1 - 0.01 / len(STEPS))


def main(train):
    train(callbacks=[Decay()])


class Tallying(transformers.Trainer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.lengths = []

    def compute_loss(self, model, inputs, *arguments, **keywords):
        self.lengths.append(inputs["input_ids"].shape[1])
        return super().compute_loss(model, inputs, *arguments, **keywords)
