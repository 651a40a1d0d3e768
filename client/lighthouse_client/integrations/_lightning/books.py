"""What a heal and the job's saves carry of a Trainer: its counters, and the state of its callbacks and its logs."""

import copy
import os
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, SpikeDetection
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

from lighthouse_client.integrations._lightning import private
from lighthouse_client.integrations._lightning.effects import Effects
from lighthouse_client.integrations._lightning.files import Files
from lighthouse_client.integrations._shared import Start
from lighthouse_client.integrations._shared.script.places import Places
from lighthouse_client.integrations._shared.script.source.origins import adopt

_LIGHTNINGS_OWN = {*vars(LightningModule()), "_hparams", "_hparams_initial"} - {"training"}


class Books:
    def __init__(self, trainer: Trainer, loops: private.Loops) -> None:
        self.slot = 0
        """How many batches of the present step Lightning's loop is through with."""
        self.waiting = 0
        """For how many of the last of those the hooks that read `outputs` have yet to run."""
        self._trainer, self._loops = trainer, loops

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        books = {
            "counters": {name: progress.state_dict() for name, progress in self._loops.counters().items()},
            "slot": self.slot,
            "waiting": self.waiting,
            "should_stop": bool(trainer.should_stop),
            "callbacks": private.callback_states(trainer),
            "datamodule": trainer.datamodule and trainer.datamodule.state_dict(),
        }
        return _with_own_scores(books)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, counters = self._trainer, self._loops.counters()
        for name, progress in counters.items():
            progress.load_state_dict(state["counters"][name])
        for progress in (counters["batches"], counters["optimizer"].optimizer.step):
            progress.total.reset_on_restart()  # The batch that was under way comes again.
            progress.current.reset_on_restart()
        self.slot, trainer.should_stop = state.get("slot", 0), state.get("should_stop", False)
        self.waiting = state.get("waiting", 0)
        for callback in trainer.callbacks:
            if callback_state := state["callbacks"].get(callback.state_key):
                if isinstance(callback, ModelCheckpoint):  # Its default differs by process.
                    callback.dirpath = callback_state["dirpath"]
                if isinstance(callback, SpikeDetection):  # It looks for its mean under that name.
                    callback.running = callback.running_mean
                callback.load_state_dict(copy.deepcopy(callback_state))
        if trainer.datamodule is not None and state.get("datamodule"):
            trainer.datamodule.load_state_dict(state["datamodule"])


class Logs:
    def __init__(self, loops: private.Loops, effects: Effects, files: Files) -> None:
        self._loops, self._effects, self._files = loops, effects, files

    def state_dict(self) -> dict[str, Any]:
        connector = {name: getattr(self._loops.connector, name) for name in private.CONNECTOR_FIELDS}
        own = {"connector": connector, "validated": dict(self._loops.validated_batches())}
        return _with_own_scores(own | self._effects.state_dict() | self._files.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._effects.load_state_dict(state)
        self._files.load_state_dict(state)
        self._loops.validated_batches().update(state.get("validated", {}))
        vars(self._loops.connector).update(state.get("connector", {}))
        self._loops.connector.callback_metrics.update({n: torch.tensor(v) for n, v in state.get("latest", {}).items()})


def places_of(trainer: Trainer, effects: Effects) -> Places:
    """`on_train_epoch_start` may set one by the epoch, and a newcomer misses that call."""
    adopt(type(trainer.lightning_module).training_step.__module__)
    others = {f"{type(each).__name__} {at}": each for at, each in enumerate(trainer.callbacks)}
    others |= {} if trainer.datamodule is None else {"the datamodule": trainer.datamodule}
    found = Places({"self": trainer.lightning_module}, others, _LIGHTNINGS_OWN, lambda one: isinstance(one, Metric))
    found.kept_elsewhere = lambda: [("self", name) for name in effects.lists]
    return found


def start_of_checkpoint(trainer: Trainer, loops: private.Loops) -> Start:
    """After `ckpt_path` the counters stand within the hook that saved it. Move them to before the next step."""
    epochs, batches = loops.epochs.epoch_progress, loops.batches.batch_progress
    is_within = epochs.current.started > epochs.current.processed
    epoch, total = epochs.current.processed + (is_within and batches.is_last_batch), batches.total.processed
    batch = batches.current.processed if is_within and not batches.is_last_batch else 0
    unstepped = batch % trainer.accumulate_grad_batches  # Their gradients are in no checkpoint.
    epochs.reset()
    epochs.increment_by(epoch)
    batches.reset()
    batches.total.increment_by(total - unstepped)
    if batch - unstepped:
        epochs.increment_ready()
        epochs.increment_started()
        batches.current.increment_by(batch - unstepped)
    means_latest = os.path.basename(trainer.ckpt_path or "last").startswith(("last", "hpc_ckpt", "on_exception"))
    return Start(trainer.global_step, epoch, batch - unstepped, goes_back=not means_latest)


def _with_own_scores(state: dict[str, Any]) -> dict[str, Any]:
    """Callbacks and logs share their scores with each other, so a heal must not write into those."""
    return dict(apply_to_collection(state, torch.Tensor, lambda each: each.clone() if each.ndim == 0 else each))
