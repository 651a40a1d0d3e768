"""What Lightning's tutorials and popular repositories do, one habit to a script."""

import os
import tempfile

import datasets
import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch.utils.data import SubsetRandomSampler

from lighthouse_client.integrations.lightning import LighthouseStrategy
from tests.integrations.lightning_scripts import Module, fit, loader
from tests.integrations.scenarios import sequences, token_loss


def train(directory, options, module=None, data=None, extra_callbacks=(), **arguments):
    """Four epochs of three steps, whose last batch is short."""
    module = module or Module()
    data = loader(sequences(23), 4, shuffle=True) if data is None else data
    fit(directory, options, module, data, extra_callbacks, max_epochs=4, accumulate_grad_batches=2, **arguments)


def own_scheduler_and_optimizer(directory, options):
    class Own(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.network.parameters(), 3e-3, eps=1e-4)
            self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
            self.second = torch.optim.SGD([self.centre], 0.1, momentum=0.9)
            return optimizer

        def optimizer_step(self, *arguments, **keywords):
            super().optimizer_step(*arguments, **keywords)
            self.schedule.step()
            self.centre.grad = self.network[1].bias.detach()[:3].clone()
            self.second.step()
            self.second.zero_grad()

    (module := Own()).centre = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    train(directory, options, module)


def shuffled_stream(directory, options):
    """Lightning does not call its `set_epoch`, so each epoch has the same order."""

    rows = datasets.Dataset.from_dict({"row": sequences(23)}).to_iterable_dataset(3).shuffle(1, buffer_size=8)
    data = loader(rows, 4)
    data.collate_fn = lambda batch, collate=data.collate_fn: collate([each["row"] for each in batch])
    train(directory, options, data=data)


class Cut(torch.utils.data.Dataset):
    length = 3

    def __init__(self):
        self.rows, self.start = sequences(23), 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index][self.start : self.length]


def curriculum(directory, options, in_each_step=False):
    class Data(lightning.LightningDataModule):
        shift = 0

        def train_dataloader(self):
            return loader(torch.utils.data.Subset(Cut(), range(23)), 4, shuffle=True)

        def val_dataloader(self):
            return loader(sequences(8, 1), 4)

        def on_after_batch_transfer(self, batch, _):
            return batch[0].roll(self.shift), batch[1]

    class Growing(Module):
        def on_train_epoch_start(self):
            self.trainer.datamodule.shift = self.current_epoch
            self.trainer.train_dataloader.dataset.dataset.length = 3 + self.current_epoch

    class Hasty(Module):
        def on_before_optimizer_step(self, optimizer):
            self.trainer.train_dataloader.dataset.dataset.length += 1

    train(directory, options, Hasty() if in_each_step else Growing(), Data())


def validating_on_a_subset(directory, options):
    train(directory, options, held_out=loader(sequences(30, 1), 4, sampler=SubsetRandomSampler(range(4))))


def with_one_generator(directory, options):
    generator = torch.Generator().manual_seed(3)
    data = loader(sequences(23), 4, shuffle=True, generator=generator)
    train(directory, options, data=data, held_out=loader(sequences(14, 1), 4, generator=generator))


def with_a_shuffled_validation(directory, options):
    held_out = loader(sequences(14, 1), 4, shuffle=True, generator=torch.Generator().manual_seed(3))
    train(directory, options, held_out=held_out)


def logging_by_itself(directory, options):
    class Logging(Module):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.logger.log_metrics({"own": loss.item()}, self.global_step)
            return loss

        def on_train_batch_end(self, outputs, *_):
            self.log("at the end", outputs["loss"], on_epoch=True)

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            if self.trainer.is_global_zero and not self.trainer.sanity_checking:
                self.logger.log_metrics({"batch": batch_idx}, self.global_step)

    train(directory, options, Logging())


def tracking(directory, options):
    class Tracking(Module):
        def on_validation_epoch_start(self):
            self.tracker.increment()

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.tracker.update(token_loss(self.network, batch))

        def on_validation_epoch_end(self):
            self.log("all", self.tracker.compute_all().sum())

    (module := Tracking()).tracker = torchmetrics.MetricTracker(torchmetrics.MeanMetric(), maximize=False)
    train(directory, options, module, extra_callbacks=[callbacks.SpikeDetection(atol=100, rtol=100)])


def reading_in_a_pass(directory, options):
    class Reading(Module):
        def training_step(self, batch, batch_idx):
            self.mean.update(loss := super().training_step(batch, batch_idx))
            if self.trainer.is_global_zero:
                print(self.mean.compute())
            return loss

    (module := Reading()).mean = torchmetrics.MeanMetric()
    train(directory, options, module)


def adding_a_hook(directory, options):
    class Adding(Module):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.network[1].bias.register_hook(lambda gradient: 0 * gradient)

    train(directory, options, Adding())


def keeping_the_best(directory, options):
    """Its hook takes the sanity check for a validation, and no later score is as good as the first epoch's."""

    class Keeping(Module):
        best = float("inf")

        def on_validation_epoch_end(self):
            score = 9 if self.trainer.sanity_checking else self.current_epoch
            if score < self.best:
                self.best = score
                if self.trainer.is_global_zero:
                    torch.save(self.state_dict(), directory / "best.pt")
                    (directory / "best.txt").write_text(f"{score} after step {self.global_step}")

    directory.mkdir(exist_ok=True)
    train(directory, options, Keeping())


def logging_after_the_step(directory, options):
    """Lightning weighs such a value by the size of the step's last batch, which one replica has seen."""

    class Logging(Module):
        def on_before_optimizer_step(self, optimizer):
            self.log("mean step", float(self.global_step), on_step=False, on_epoch=True)

    train(directory, options, Logging())


def saving_before_training(directory, options):
    """It validates first. The first epoch's weights stay the best."""

    class Keeping(Module):
        def on_validation_epoch_end(self):
            if self.current_epoch == 0 and self.trainer.is_global_zero:
                torch.save(self.state_dict(), unfinished := directory / f"{os.getpid()}.tmp")
                unfinished.replace(directory / "best.pt")

        def on_train_end(self):
            self.load_state_dict(torch.load(directory / "best.pt"))

    directory.mkdir(exist_ok=True)
    strategy = "auto" if options is None else LighthouseStrategy(**options)
    first = lightning.Trainer(strategy=strategy, accelerator="cpu", default_root_dir=directory, logger=False)
    first.validate(module := Keeping(), loader(sequences(4), 2))
    train(directory, options, module)


def monitoring_the_rate(directory, options):
    class Announcing(Module):
        def on_train_epoch_start(self):
            self.logger.log_metrics({"same": 1.0}, 0)

    train(directory, options, Announcing(), extra_callbacks=[callbacks.LearningRateMonitor()])


def rotating_the_best(directory, options):
    """The best weights have their step in their name, and a text file stays open from the sanity check on."""

    class Rotating(Module):
        best, scores = float("inf"), None

        def on_validation_epoch_end(self):
            if self.scores is None:
                self.scores = (directory / "scores.txt").open("w")
                print("step", file=self.scores, flush=True)
            score = 9 if self.trainer.sanity_checking else self.current_epoch
            if not self.trainer.sanity_checking:
                print(self.global_step, file=self.scores, flush=True)
            if score < self.best:
                self.best = score
                if self.trainer.is_global_zero:
                    self.replace_the_best()

        def replace_the_best(self):
            for each in directory.glob("best-*.pt"):
                each.unlink(missing_ok=True)
            handle, unfinished = tempfile.mkstemp(dir=directory)
            os.close(handle)
            torch.save(self.state_dict(), unfinished)
            assert os.path.getsize(unfinished)
            os.replace(unfinished, directory / f"best-{self.global_step}.pt")

    directory.mkdir(exist_ok=True)
    train(directory, options, Rotating())


def keeping_a_binary_file_open(directory, options):
    class Opening(Module):
        def on_train_start(self):
            self.file = (directory / "rows.bin").open("wb")

    directory.mkdir(exist_ok=True)
    train(directory, options, Opening())
