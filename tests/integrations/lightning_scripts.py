"""Scripts for Lightning. They differ from stock ones only in the strategy."""

import copy
import errno
import os
import types
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks, loggers, plugins
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, WeightedRandomSampler

import lighthouse_client.integrations.auto
from lighthouse_client import ConfigurationError
from lighthouse_client.integrations.lightning import LighthouseStrategy
from tests.harness import journal
from tests.harness.trainer import trap
from tests.integrations import scenarios
from tests.integrations.scenarios import VOCABULARY, Stream, count_targets, sequences, token_loss, tokens_and_targets


class Module(lightning.LightningModule):
    def __init__(self, *, plateau=False, smoothing=0.0, sharded=False):
        super().__init__()
        self.save_hyperparameters(ignore="sharded")
        self.network, self.sharded = scenarios.tiny_network(), sharded

    def configure_model(self):
        if self.sharded and self.device_mesh is not None:
            for part in (self.network[1], self.network):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])
            self.sharded = False

    def training_step(self, batch, batch_idx):
        journal.write("pass", step=self.global_step, batch=batch_idx)
        trap("pass", self.global_step)
        loss = token_loss(self.network, batch)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("rows", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch, batch_idx):
        if not self.trainer.sanity_checking:
            journal.write("validation", step=self.global_step, batch=batch_idx)
            trap("validation", self.global_step)
        self.log("val_loss", token_loss(self.network, batch))

    def on_before_optimizer_step(self, optimizer):
        self.log("rate", optimizer.param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.network.parameters(), 3e-3, eps=1e-4)
        if self.hparams.plateau:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}, {"scheduler": halving, "interval": "epoch"}]


class MeasuredModule(Module):
    """It keeps books in each of the ways that Lightning's docs show."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        kinds = {"task": "multiclass", "num_classes": VOCABULARY, "ignore_index": -100, "validate_args": False}
        scores = {"accuracy": torchmetrics.Accuracy(**kinds), "f1": torchmetrics.F1Score(**kinds, average="macro")}
        self.scores = torchmetrics.MetricCollection(scores)
        self.val_accuracy, self.best_accuracy = torchmetrics.Accuracy(**kinds), torchmetrics.MaxMetric()
        self.pearson, self.spearman = torchmetrics.PearsonCorrCoef(), torchmetrics.SpearmanCorrCoef()
        self.recent_loss, self.worst_loss = torchmetrics.RunningMean(5), torchmetrics.MaxMetric()
        self.losses, self.decayed = [], 0.0

    def on_train_epoch_start(self):
        self.factor = 1 / (1 + self.current_epoch)

    def training_step(self, batch, batch_idx):
        loss, logits = super().training_step(batch, batch_idx), self.network(batch[0]).transpose(1, 2)
        self.scores(logits, batch[1])
        self.log_dict(self.scores, on_step=True, on_epoch=True)
        for name in ("pearson", "spearman"):
            getattr(self, name)(logits[:, 0].flatten().detach().round(decimals=1), batch[0].flatten().float())
            self.log(name, getattr(self, name), on_step=False, on_epoch=True)
        self.recent_loss(loss.detach())
        self.worst_loss.update(loss)
        self.log("longest", float(batch[0].shape[1]), on_step=False, on_epoch=True, reduce_fx="max")
        self.losses.append(loss)
        return {"loss": self.factor * loss + 1e-3 * logits.square().mean(), "logits": logits}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert outputs["logits"].shape[::2] == batch[0].shape and self.trainer.callback_metrics["loss"] > 0
        self.decayed = 0.5 * self.decayed + float(outputs["loss"]) * batch_idx / batch[0].numel()

    def on_train_epoch_end(self):
        self.log_dict({"median": torch.stack(self.losses).median(), "recent": self.recent_loss.compute()})
        self.log_dict({"worst": self.worst_loss.compute(), "decayed": self.decayed})
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.val_accuracy(self.network(batch[0]).transpose(1, 2), batch[1])
        self.log("val_accuracy", self.val_accuracy, on_step=True, on_epoch=True)

    def on_validation_epoch_end(self):
        self.best_accuracy(self.val_accuracy.compute())
        self.log("best_accuracy", self.best_accuracy.compute())


class Watch(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            scenarios.after_step(trainer.global_step)

    def on_train_epoch_end(self, trainer, module):
        journal.write("epoch_end", step=trainer.global_step)


def loader(data, batch_size, **arguments):
    return DataLoader(data, batch_size, collate_fn=tokens_and_targets, **arguments)


def fit(directory, options, module, data, extra_callbacks=(), resume=None, held_out=None, **arguments):
    if (ranks := scenarios.become_rank()) > 1:
        arguments["accumulate_grad_batches"] //= ranks
    trainer = lightning.Trainer(
        strategy="auto" if options is None else LighthouseStrategy(**options),
        accelerator="cpu",
        default_root_dir=directory,
        logger=loggers.CSVLogger(directory),
        callbacks=[Watch(), *extra_callbacks],
        log_every_n_steps=1,
        gradient_clip_val=0.5,
        **arguments,
    )
    held_out = None if isinstance(data, lightning.LightningDataModule) else held_out or loader(sequences(10), 2)
    trainer.fit(module, data, held_out, ckpt_path=resume)
    scenarios.report(module, **books(trainer))
    return trainer


def books(trainer):
    return {
        "counts": (trainer.global_step, trainer.current_epoch, trainer.fit_loop.total_batch_idx),
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "best": Path(trainer.checkpoint_callback.best_model_path).name,
    }


def measured(directory, options, resume=None, sharded=False, **arguments):
    """Four shuffled epochs of six steps of four batches, but for the last step's two."""
    saves = [
        callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True),
        callbacks.ModelCheckpoint(filename="{step}", every_n_train_steps=4, save_top_k=-1),
        callbacks.LearningRateMonitor("step"),
    ]
    module, data = MeasuredModule(sharded=sharded), loader(sequences(43), 2, shuffle=True)
    arguments = {"max_epochs": 4, "val_check_interval": 0.5, "accumulate_grad_batches": 4, **arguments}
    fit(directory, options, module, data, saves, resume, **arguments)


def plain(directory, options, resume=None, sharded=False, **arguments):
    saves = [callbacks.ModelCheckpoint(filename="{step}", every_n_train_steps=4, save_top_k=-1)]
    arguments = {"max_epochs": 3, "accumulate_grad_batches": 4, **arguments}
    fit(directory, options, Module(sharded=sharded), loader(sequences(43), 2), saves, resume, **arguments)


def stopping_within_a_step(directory, options):
    """The second validation, after 22 batches in the middle of a step, stops it. Another Trainer then validates."""
    stopping, module = callbacks.EarlyStopping("val_loss", min_delta=10, patience=1), Module()
    data, arguments = loader(sequences(96), 2), {"accumulate_grad_batches": 4, "val_check_interval": 11}
    fit(directory, options, module, data, [stopping], **arguments)
    strategy = "auto" if options is None else LighthouseStrategy(**options)
    lightning.Trainer(strategy=strategy, accelerator="cpu", logger=loggers.CSVLogger(directory)).validate(module, data)


def twice(directory, options, **arguments):
    """Two fits on one loader, with no new seed. The second model's first weights are drawn between them."""
    modules, data = torch.nn.ModuleList([Module(), Module()]), loader(sequences(43), 2, shuffle=True)
    for module in modules:
        module.network[1].reset_parameters()
        fit(directory, options, module, data, accumulate_grad_batches=4, val_check_interval=0.5, **arguments)
    scenarios.report(modules, drawn=torch.rand(()))


def validated_on(directory, options, seed):
    held_out = loader(sequences(10, seed), 2)
    fit(
        directory,
        options,
        Module(),
        loader(sequences(8), 2),
        held_out=held_out,
        max_epochs=2,
        accumulate_grad_batches=2,
    )


def by_token(directory, options):
    """The job's four batches, weighted by their tokens, are the stock run's one."""
    options = options and {**options, "global_batch_size": 8, "weight": count_targets}
    fit(directory, options, Module(), loader(sequences(43), 2 if options else 8), max_epochs=2)


class NoisyModule(Module):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * torch.rand(())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", token_loss(self.network, batch) + torch.rand(()))

    test_step = validation_step


def noisy(directory, options):
    module, data = NoisyModule(), loader(sequences(43), 4, sampler=WeightedRandomSampler(range(43), 43))
    module.network.insert(1, torch.nn.Dropout(0.2))
    others = [callbacks.ModelCheckpoint(monitor="val_loss"), average := callbacks.EMAWeightAveraging(decay=0.9)]
    arguments = {"max_epochs": 4, "precision": "bf16-mixed", "accumulate_grad_batches": 2}
    trainer = fit(directory, options, module, data, others, **arguments)
    results = copy.deepcopy({"weights": module.state_dict(), "average": average._average_model.state_dict()})
    results |= books(trainer)
    scenarios.report(module, **results, tested=trainer.test(module, loader(sequences(6), 3), ckpt_path="best"))


def streamed(directory, options):
    """It accumulates with a gradient scaler, and stops early, after a plateau has lowered the rate."""
    scaled = plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=4))
    scaled.autocast_context_manager = lambda: torch.autocast("cpu", enabled=False)  # To compare without rounding.
    others = [callbacks.EarlyStopping("val_loss", min_delta=1.0, patience=4), callbacks.TQDMProgressBar()]
    module, data = Module(plateau=True), loader(Stream(sequences(19)), 4)
    fit(directory, options, module, data, others, max_epochs=50, accumulate_grad_batches=2, plugins=[scaled])


def until(directory, options, max_steps, smoothing=0.0):
    module, data = Module(plateau=True, smoothing=smoothing), loader(sequences(24), 2, shuffle=True)
    module.hparams.exp_name = f"run-{os.getpid()}"
    fit(directory, options, module, data, max_steps=max_steps, accumulate_grad_batches=2)


def endless(directory, options):
    """Steps of one batch leave the second replica with nothing to do."""

    class Endless(Stream):
        def __iter__(self):
            while True:
                yield from self.samples

    data = loader(Endless(sequences(5)), 1, num_workers=1)
    fit(directory, options, MeasuredModule(), data, max_steps=10, limit_train_batches=4)


def skipping(directory, options):
    """It leaves out a batch's loss, and the rest of each epoch."""

    class Skipping(Module):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 8 else None

        def training_step(self, batch, batch_idx):
            return None if batch_idx in (1, 3, 6) else super().training_step(batch, batch_idx)

    fit(directory, options, Skipping(), loader(sequences(43), 2), max_epochs=2, accumulate_grad_batches=4)


def combined(directory, options):
    class Both(Module):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["long"], batch_idx) + token_loss(self.network, batch["short"])

    data = {"long": loader(sequences(20), 2), "short": loader(sequences(6, seed=1), 2)}
    fit(directory, options, Both(), data, max_epochs=2, accumulate_grad_batches=4)


def collecting(directory, options, kept_in):
    class Collecting(Module):
        def on_validation_epoch_start(self):
            self.outputs, self.evaluator = [], types.SimpleNamespace(outputs=[])

        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch, batch_idx)
            if kept_in != "first two" or len(self.outputs) < 2:
                (self.evaluator if kept_in == "object" else self).outputs.append(self.network(batch[0]).mean(1))

        def on_validation_epoch_end(self):
            self.log("spread", torch.cat(self.outputs + self.evaluator.outputs).cumsum(0).std())

    data, held_out = loader(sequences(8), 2, shuffle=True), [loader(sequences(10), 2), loader(sequences(3, seed=1), 2)]
    fit(directory, options, Collecting(), data, held_out=held_out, max_epochs=3, accumulate_grad_batches=2)


class Distilled(Module):
    def __init__(self, moved_in):
        super().__init__()
        self.teacher, self.moved_in = copy.deepcopy(self.network), moved_in

    def move_teacher(self, hook):
        if hook == self.moved_in:
            for own, student in zip(self.teacher.parameters(), self.network.parameters(), strict=True):
                own.data.lerp_(student.data, 0.2)

    def training_step(self, batch, batch_idx):
        self.move_teacher("training_step")
        gap = self.network(batch[0]) - self.teacher(batch[0]).detach()
        return super().training_step(batch, batch_idx) + 100 * gap.square().mean()

    def on_before_zero_grad(self, optimizer):
        self.move_teacher("on_before_zero_grad")

    def on_train_batch_end(self, *arguments):
        self.move_teacher("on_train_batch_end")


def distilled(directory, options, moved_in):
    fit(directory, options, Distilled(moved_in), loader(sequences(43), 2), max_epochs=2, accumulate_grad_batches=4)


def on_a_full_disk(directory, options):
    """From the second epoch on, there is room for no checkpoint and no log."""

    class Disk(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                type(trainer.strategy.checkpoint_io).save_checkpoint = loggers.csv_logs.ExperimentWriter.save = full

    def full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fit(directory, options, Module(), loader(sequences(16), 2), [Disk()], max_epochs=3, accumulate_grad_batches=2)


def command_line(directory, options, auto):
    """`lightning_cli.py`, made a replica by --auto or by one of its flags."""
    words = [str(Path(__file__).with_name("lightning_cli.py")), f"--trainer.default_root_dir={directory}"]
    if options is not None and auto:
        return lighthouse_client.integrations.auto.main(words)
    strategy = ["--trainer.strategy={class_path: lighthouse_client.integrations.lightning.LighthouseStrategy}"]
    return journal.run_script(Path(words[0]), *words[1:], *strategy * (options is not None))


def refusals(directory):
    def attempt(reason, module=None, **arguments):
        os.environ["LIGHTHOUSE_JOB"] += "-next"
        with pytest.raises(ConfigurationError, match=reason):
            trainer = lightning.Trainer(strategy=LighthouseStrategy(), default_root_dir=directory, **arguments)
            trainer.fit(module or Module(), loader(sequences(8), 4))

    class SecondOrder(Module):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    manual = Module()
    manual.automatic_optimization = False
    attempt("manual optimization", manual)
    attempt("lighthouse-run --ranks 2", accelerator="cpu", devices=2)
    attempt("reload_dataloaders", reload_dataloaders_every_n_epochs=1)
    attempt("GradientAccumulationScheduler", callbacks=[callbacks.GradientAccumulationScheduler({1: 2})])
    attempt("ModelPruning", callbacks=[callbacks.ModelPruning("l1_unstructured")])
    attempt("in time", val_check_interval="00:00:01:00")
    attempt("closure twice", SecondOrder(), max_epochs=2)
