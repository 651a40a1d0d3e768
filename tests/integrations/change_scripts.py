"""Scripts whose hooks change, between epochs, what the module consists of or what makes its batches."""

import random

import numpy as np
import torch
import transformers
from torch.utils.data import WeightedRandomSampler

from tests.integrations import trainer_recipes
from tests.integrations.lightning_recipes import Cut, train
from tests.integrations.lightning_scripts import Module, loader
from tests.integrations.scenarios import sequences, token_loss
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
