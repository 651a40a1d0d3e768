"""Scripts whose hooks change, between epochs, what the module consists of or what makes its batches."""

import copy
import random
import time
import types

import lightning
import numpy as np
import torch
import transformers
from torch.utils.data import WeightedRandomSampler

from tests.integrations import scenarios, trainer_recipes
from tests.integrations.lightning_recipes import Cut, train
from tests.integrations.lightning_scripts import Module, loader
from tests.integrations.scenarios import VOCABULARY, sequences, token_loss
from tests.integrations.trainer_scripts import samples, tiny_model


class Transformed(Cut):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def __getitem__(self, index):
        return self.transform(self.rows[index])


class Crop:
    def __init__(self, length):
        self.length = length

    def __call__(self, row):
        return row[: self.length]


def swapping_the_loss(directory, options):
    class Smoothing(Module):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.3)

        def training_step(self, batch, batch_idx):
            return self.criterion(self.network(batch[0]).transpose(1, 2), batch[1])

    (module := Smoothing()).criterion = torch.nn.CrossEntropyLoss()
    train(directory, options, module)


def swapping_the_transform(directory, options, with_a_lambda=False):
    class Stronger(Module):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.train_dataloader.dataset.transform = (lambda row: row[:6]) if with_a_lambda else self.wide

    (module := Stronger()).wide = Crop(6)
    first = (lambda row: row[:3]) if with_a_lambda else Crop(3)
    train(directory, options, module, loader(Transformed(first), 4, shuffle=True))


def lengthening_the_validation(directory, options):
    class Lengthening(Module):
        def on_train_epoch_end(self):
            self.trainer.val_dataloaders.dataset.length += 1

    train(directory, options, Lengthening(), held_out=loader(Cut(), 4))


def reweighing(directory, options):
    class Reweighing(Module):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.sampler.weights[self.current_epoch :: 4] *= 10

    data = loader(sequences(23), 4, sampler=WeightedRandomSampler(torch.ones(23), 23))
    train(directory, options, Reweighing(), data)


def shuffling_by_hand(directory, options):
    class Shuffling(Module):
        def on_train_epoch_start(self):
            random.Random(self.current_epoch).shuffle(self.trainer.train_dataloader.dataset.rows)

    train(directory, options, Shuffling(), loader(Cut(), 4))


def resampling(directory, options):
    class Resampled(Cut):
        def __init__(self):
            super().__init__()
            self.generator = np.random.default_rng(0)

        def resample(self):
            self.rows = sequences(23, int(self.generator.integers(100)))

    class Resampling(Module):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.resample()

    train(directory, options, Resampling(), loader(Resampled(), 4))


def telling_the_epoch(directory, options, offset=0):
    class Told(Cut):
        def set_epoch(self, epoch):
            self.length = 3 + epoch

    class Telling(Module):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch + offset)

    train(directory, options, Telling(), loader(Told(), 4))


def counting_in_transfer(directory, options):
    class Counting(Module):
        rows = 0

        def on_after_batch_transfer(self, batch, _):
            self.rows += len(batch[0])
            return batch

        def training_step(self, batch, batch_idx):
            return token_loss(self.network, batch)

        def on_train_epoch_end(self):
            self.log("rows", float(self.rows))

    train(directory, options, Counting())


def swapping_the_evaluation(directory, options):
    class Swapping(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            if state.epoch == 1:
                self.trainer.eval_dataset = self.harder

    class Holding(transformers.Trainer):
        def __init__(self, **parts):
            super().__init__(**parts)
            swapping.trainer = self

    (swapping := Swapping()).harder = Transformed(lambda row: samples(1, len(row))[0])
    trainer_recipes.train(directory, options, tiny_model(), {"callbacks": [swapping]}, Holding)


def swapping_the_classes_weights(directory, options):
    class Weighted(torch.nn.Module):
        def __init__(self, power):
            super().__init__()
            self.weights = torch.linspace(0.1, 2, VOCABULARY) ** power

        def forward(self, logits, targets):
            return torch.nn.functional.cross_entropy(logits, targets, self.weights)

    class Reweighing(Module):
        def on_train_epoch_start(self):
            self.criterion = Weighted(self.current_epoch)

        def training_step(self, batch, batch_idx):
            return self.criterion(self.network(batch[0]).transpose(1, 2), batch[1])

    train(directory, options, Reweighing())


def copying_a_teacher(directory, options):
    class Distilling(Module):
        def training_step(self, batch, batch_idx):
            gap = self.network(batch[0]) - self.teacher(batch[0])
            return super().training_step(batch, batch_idx) + gap.square().mean()

        def on_train_epoch_end(self):
            self.teacher = copy.deepcopy(self.network).requires_grad_(False).eval()

    (module := Distilling()).on_train_epoch_end()
    train(directory, options, module)


def averaging_in_a_callback(directory, options):
    """The script has a name of its own for the average, which a hook puts into another mode."""

    class Averaging(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            for own, its in zip(self.average.eval().parameters(), module.network.parameters(), strict=True):
                own.lerp_(its.detach(), 0.3)

    (averaging := Averaging()).average = average = scenarios.tiny_network().requires_grad_(False)
    train(directory, options, extra_callbacks=[averaging])
    scenarios.report(average)


def holding_a_clock(directory, options):
    class Meter:
        def __init__(self, started):
            self.values, self.say = [], lambda text: print(time.time() - started, text)

    class Measuring(Module):
        def on_train_epoch_end(self):
            self.meter.values.append(self.current_epoch)
            self.log("sum", float(sum(self.meter.values)))

    (module := Measuring()).meter = Meter(time.time())
    train(directory, options, module)


def counting_epochs_in_the_sampler(directory, options):
    """The module has an attribute of the same name."""

    class Counting(torch.utils.data.Sampler):
        def __init__(self):
            self.epoch = 0

        def __len__(self):
            return 23

        def __iter__(self):
            self.epoch += 1
            return iter(random.Random(self.epoch).sample(range(23), 23))

    class Noting(Module):
        def on_train_epoch_start(self):
            self.epoch = self.current_epoch

    train(directory, options, Noting(), loader(sequences(23), 4, sampler=Counting()))


def moving_its_own_batch(directory, options):
    class Moving(Module):
        def transfer_batch_to_device(self, batch, device, _):
            batch = types.SimpleNamespace(tokens=batch[0], targets=batch[1])
            batch.tokens = batch.tokens.to(device)
            return batch.tokens, batch.targets

    train(directory, options, Moving())
