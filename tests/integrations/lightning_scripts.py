"""Scripts for Lightning. They differ from stock ones only in the strategy."""

import copy
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks, loggers, plugins
from torch.utils.data import DataLoader, WeightedRandomSampler

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations.lightning import LighthouseStrategy
from tests.harness import journal
from tests.integrations import scenarios
from tests.integrations.scenarios import Stream, count_targets, sequences, token_loss, tokens_and_targets


class Module(lightning.LightningModule):
    def __init__(self, *, by_token=True, plateau=False):
        super().__init__()
        self.save_hyperparameters()
        self.network = scenarios.tiny_network()

    def training_step(self, batch, batch_idx):
        if self.hparams.by_token:
            loss = token_loss(self.network, batch)
        else:
            loss = token_loss(self.network, batch, "none").sum(1).mean() / 8
        # While it accumulates, stock Lightning logs only a step's last batch.
        self.log("loss", loss, on_step=self.hparams.by_token, on_epoch=True, prog_bar=True)
        self.log("rows", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", token_loss(self.network, batch))

    def on_before_optimizer_step(self, optimizer):
        self.log("rate", optimizer.param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3, eps=1e-5)
        if self.hparams.plateau:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}, {"scheduler": halving, "interval": "epoch"}]


class Watch(lightning.Callback):
    step = None

    def on_train_start(self, trainer, module):
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step != self.step:
            self.step = trainer.global_step
            scenarios.after_step(self.step)

    def on_train_epoch_end(self, trainer, module):
        journal.write("epoch_end", step=trainer.global_step)


def loader(data, batch_size, **arguments):
    return DataLoader(data, batch_size, collate_fn=tokens_and_targets, **arguments)


def fit(directory, options, module, data, extra_callbacks, weight=None, resume=None, **arguments):
    trainer = lightning.Trainer(
        strategy="auto" if options is None else LighthouseStrategy(weight=weight, **options),
        accelerator="cpu",
        default_root_dir=directory,
        logger=loggers.CSVLogger(directory),
        callbacks=[Watch(), *extra_callbacks],
        log_every_n_steps=3,
        gradient_clip_val=0.5,
        **arguments,
    )
    trainer.fit(module, data, loader(sequences(6), 3), ckpt_path=resume)
    scenarios.report(module, **books(trainer))
    return trainer


def books(trainer):
    return {
        "counts": (trainer.global_step, trainer.current_epoch, trainer.fit_loop.total_batch_idx),
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "best": Path(trainer.checkpoint_callback.best_model_path).name,
    }


def by_token(directory, options, resume=None):
    """Four epochs of six steps, of which the last is short."""
    saves = [
        callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True),
        callbacks.ModelCheckpoint(filename="{step}", every_n_train_steps=4, save_top_k=-1),
    ]
    data = loader(sequences(43), 8)
    fit(directory, options, Module(), data, saves, count_targets, resume, max_epochs=4, val_check_interval=0.5)


class NoisyModule(Module):
    def training_step(self, batch, batch_idx):
        journal.write("mask", step=self.global_step, mask=torch.rand(()).item())
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", token_loss(self.network, batch) + torch.rand(()))

    test_step = validation_step


def noisy(directory, options):
    module, data = NoisyModule(), loader(sequences(43), 8, shuffle=True)
    module.network.insert(1, torch.nn.Dropout(0.2))
    others = [callbacks.ModelCheckpoint(monitor="val_loss"), average := callbacks.EMAWeightAveraging(decay=0.9)]
    trainer = fit(directory, options, module, data, others, count_targets, max_epochs=4, precision="bf16-mixed")
    results = copy.deepcopy({"weights": module.state_dict(), "average": average._average_model.state_dict()})
    results |= books(trainer)
    scenarios.report(module, **results, tested=trainer.test(module, loader(sequences(6), 3), ckpt_path="best"))


def streamed(directory, options):
    """It accumulates with a gradient scaler, and stops early, after a plateau has lowered the rate."""
    scaled = plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=4))
    scaled.autocast_context_manager = lambda: torch.autocast("cpu", enabled=False)  # To compare to 1e-4.
    others = [callbacks.EarlyStopping("val_loss", min_delta=1.0, patience=4), callbacks.TQDMProgressBar()]
    module, data = Module(by_token=False, plateau=True), loader(Stream(sequences(24)), 4)
    fit(directory, options, module, data, others, max_epochs=50, accumulate_grad_batches=2, plugins=[scaled])


def endless(directory, options):
    """Batches of one sample leave the second replica with nothing to do."""

    class Endless(Stream):
        def __iter__(self):
            while True:
                yield from self.samples

    data = loader(Endless(sequences(4)), 1, num_workers=1)
    fit(directory, options, Module(), data, [], count_targets, max_steps=10, limit_train_batches=4)


def refusals(directory):
    def attempt(reason, module=None, data=None, **arguments):
        with pytest.raises(ConfigurationError, match=reason):
            trainer = lightning.Trainer(strategy=LighthouseStrategy(), default_root_dir=directory, **arguments)
            trainer.fit(module or Module(), data or loader(sequences(8), 4))

    manual = Module()
    manual.automatic_optimization = False
    attempt("manual optimization", manual)
    attempt("one process on one device", accelerator="cpu", devices=2)
    attempt("reload_dataloaders", reload_dataloaders_every_n_epochs=1)
    attempt("GradientAccumulationScheduler", callbacks=[callbacks.GradientAccumulationScheduler({1: 2})])
    attempt("in time", val_check_interval="00:00:01:00")
    attempt("one torch DataLoader", data=[loader(sequences(8), 4), loader(sequences(8), 4)])
    attempt("WeightedRandomSampler", data=loader(sequences(8), 4, sampler=WeightedRandomSampler([1.0] * 8, 8)))
    attempt("no batch_sampler", data=DataLoader(sequences(8), batch_sampler=[[0, 1]]))
