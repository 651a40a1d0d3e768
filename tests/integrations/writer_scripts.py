"""Scripts that ask for the main process in less direct ways."""

import array
import time

import lightning
import pandas as pd
import torch

from tests.integrations import scenarios
from tests.integrations.accelerate_scripts import prepare
from tests.integrations.lightning_scripts import Module, fit, loader
from tests.integrations.loop_scripts import job_of
from tests.integrations.scenarios import sequences, token_loss


def save_on_main(accelerator, directory):
    if not accelerator.is_main_process:
        return
    torch.save({}, directory / "last")


def keeping_one(directory, options, *, by_flag=False):
    """The main process drops all scores but the latest. With `by_flag`, it alone evaluates."""
    accelerator, model, optimizer, _, data, held_out = prepare(directory, options)
    directory.mkdir(exist_ok=True)
    completed = 0
    best = 0.0
    kept, dropped = {}, []
    with job_of(accelerator, data, options) as loop:
        for epoch in loop.epochs():
            is_main = by_flag and accelerator.is_main_process
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    accelerator.backward(token_loss(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scenarios.after_step(completed := completed + 1)
            score = 1 / (1 + epoch)
            if accelerator.is_main_process and score > best: best = score  # fmt: skip # noqa: E701
            if accelerator.is_main_process:
                kept[f"epoch {epoch}"] = score
                if len(kept) > 1:
                    dropped.append(kept.pop(max(kept, key=kept.get)))
            if is_main:
                list(held_out)
            save_on_main(accelerator, directory)
            if not by_flag:
                list(held_out)
    scenarios.report(model, kept=[best, sorted(kept), dropped])


class Speed(lightning.Callback):
    def __init__(self):
        self.batches, self.since = 0, time.time()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches += 1
        if trainer.is_global_zero and batch_idx % 8 == 7:
            print(self.batches / (time.time() - self.since))
            self.batches, self.since = 0, time.time()


def measuring_speed(directory, options):
    fit(directory, options, Module(), loader(sequences(48), 2), [Speed()], max_epochs=2, accumulate_grad_batches=4)


class Gathering(lightning.Callback):
    def __init__(self):
        self.norms, self.settings = array.array("f"), pd.Series({"every": 1})

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.is_global_zero and trainer.global_step % self.settings.get("every") == 0:
            self.norms.append(module.network[0].weight.norm().item())


def gathering(directory, options):
    fit(directory, options, Module(), loader(sequences(48), 2), [Gathering()], max_epochs=1, accumulate_grad_batches=4)
