"""Scripts for Lightning whose epoch or training ends in the middle of a step."""

import lightning

from tests.integrations.lightning_scripts import Module, fit, loader
from tests.integrations.scenarios import sequences


class Keeping(Module):
    def __init__(self, skips_from):
        super().__init__()
        self.skips_from, self.last, self.losses = skips_from, 0.0, []

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == self.skips_from else None

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.last = loss.item()
        self.losses.append(loss.detach())
        return loss

    def on_validation_epoch_end(self):
        self.log("seen", float(len(self.losses)))

    def on_train_epoch_end(self):
        self.log("last", self.last)


class Adding(lightning.Callback):
    def __init__(self, stops_at=None):
        self.total, self.stops_at = 0.0, stops_at

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.total += float(outputs["loss"]) * trainer.fit_loop.total_batch_idx
        if batch_idx == self.stops_at:
            trainer.should_stop = True

    def on_train_epoch_end(self, trainer, module):
        self.log("total", self.total / 100)


class Stopping(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        trainer.should_stop = batch_idx == 9


def ending(directory, options, how):
    """After ten batches of an epoch, in steps of four."""
    hooks = {"stop": [Adding(), Stopping()], "skip": [Adding()], "outputs": [Adding(stops_at=9)]}[how]
    module = Keeping(skips_from=10 if how == "skip" else None)
    fit(directory, options, module, loader(sequences(48), 2), hooks, max_epochs=2, accumulate_grad_batches=4)
