"""One call of `fit()`: Lightning's own hooks and bookkeeping, in the order that the job decides.

Lightning's counters move once for each committed step, by all the batches of that step, whichever replicas had them.
So limits, intervals, progress bars and checkpoints count what they would in one process that accumulates.
"""

import contextlib
import copy
import math
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning_utilities.core.apply_func import apply_to_collection

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._job import Event, Job, Pass
from lighthouse_client.integrations._lightning_logs import Logs
from lighthouse_client.integrations._loader import Loader


class Fit:
    def __init__(
        self, trainer: Trainer, loader: Loader, weight: Callable[[Any], Any] | None, arguments: Mapping[str, Any]
    ) -> None:
        self._trainer, self._loader, self._weight = trainer, loader, weight
        self._epochs, self._batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._optimization = self._batches.automatic_optimization
        self._logs = Logs(trainer)
        self._shown_epoch: int | None = None
        self._validation_due = False
        self._batch: Any = None
        self._outputs: dict[str, Any] = {}
        self._take_over_checkpoint()
        epoch_size = trainer.num_training_batches * loader.batch_size
        is_limited = epoch_size < (loader.size or math.inf)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        averages = [each._average_model for each in trainer.callbacks if isinstance(each, WeightAveraging)]
        self.job = Job(
            trainer.lightning_module,
            trainer.optimizers[0],
            {"_trainer": self, "_logs": self._logs, "schedulers": schedulers, "scaler": scaler, "averages": averages},
            loader,
            arguments,
            directory=trainer.default_root_dir,
            seed=int(os.environ.get("PL_GLOBAL_SEED", 0)),
            update=self._update,
            on_writer=self._logs.on_writer,
            first_step=trainer.global_step,
            steps=None if trainer.max_steps == -1 else trainer.max_steps,
            epochs=None if trainer.max_epochs == -1 or loader.size is None else trainer.max_epochs,
            epoch_size=epoch_size if is_limited else None,
        )

    def run(self) -> None:
        trainer, job = self._trainer, self.job
        handlers = {Event.EPOCH_BEGINS: self._begin_epoch, Event.STEP: self._step, Event.EPOCH_ENDS: self._end_epoch}
        torch.set_grad_enabled(True)
        with job.replica, contextlib.closing(self._logs):
            self._epochs.on_run_start()
            self._logs.on_writer(False)
            trainer.callbacks.append(progress := _ValidationProgress(job))
            try:
                if trainer.received_sigterm:
                    job.replica.stop()
                for event in job.events():
                    handlers[event]()
                    if self._is_done():
                        job.finish()
            finally:
                trainer.callbacks.remove(progress)
        self._epochs.on_run_end()

    def state_dict(self) -> dict[str, Any]:
        counters = {name: progress.state_dict() for name, progress in self._counters().items()}
        books = {"counters": counters, "callbacks": call._call_callbacks_state_dict(self._trainer)}
        if self._trainer.datamodule is not None:
            books["datamodule"] = self._trainer.datamodule.state_dict()
        # Callbacks share their scores with each other, so a heal must not write into those.
        return dict(apply_to_collection(books, torch.Tensor, lambda each: each.clone() if each.ndim == 0 else each))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        for name, progress in self._counters().items():
            progress.load_state_dict(state["counters"][name])
        self._batches._batches_that_stepped = trainer.global_step
        for callback in trainer.callbacks:
            if callback_state := state["callbacks"].get(callback.state_key):
                if isinstance(callback, ModelCheckpoint):  # Its default differs by process.
                    callback.dirpath = callback_state["dirpath"]
                callback.load_state_dict(copy.deepcopy(callback_state))
        if trainer.datamodule is not None and state.get("datamodule"):
            trainer.datamodule.load_state_dict(state["datamodule"])

    def _counters(self) -> dict[str, Any]:
        return {
            "epochs": self._epochs.epoch_progress,
            "batches": self._batches.batch_progress,
            "schedulers": self._batches.scheduler_progress,
            "optimizer": self._optimization.optim_progress,
            "validation": self._batches.val_loop.batch_progress,
        }

    def _take_over_checkpoint(self) -> None:
        """After `ckpt_path`, the counters stand somewhere within a batch or an epoch. Move them to before an epoch."""
        epochs, batches = self._epochs.epoch_progress, self._batches.batch_progress
        done = epochs.current.processed + (epochs.current.started > epochs.current.processed and batches.is_last_batch)
        stepped = batches.total.processed
        epochs.reset()
        epochs.increment_by(done)
        batches.reset()
        batches.total.increment_by(stepped)
        self._batches._batches_that_stepped = self._trainer.global_step
        self._epochs.restarting = False
        for loop in (self._epochs, self._batches, self._batches.val_loop):
            loop.on_iteration_done()

    def _is_done(self) -> bool:
        trainer, epochs = self._trainer, self._epochs
        out_of_epochs = 0 <= trainer.max_epochs <= epochs.epoch_progress.current.processed
        return bool(out_of_epochs or (trainer.should_stop and epochs._can_stop_early))

    def _begin_epoch(self) -> None:
        self._shown_epoch = self._trainer.current_epoch
        self._epochs.on_advance_start()
        self._batches.reset()
        steps_done = self.job.samples // self._loader.global_batch_size  # A resumed job may begin within an epoch.
        self._batches.batch_progress.current.increment_by(steps_done * self._loader.batches_per_step)

    def _step(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        if self._shown_epoch != trainer.current_epoch and trainer.progress_bar_callback is not None:
            self._shown_epoch = trainer.current_epoch  # It was healed into the middle of this epoch.
            trainer.progress_bar_callback.on_train_epoch_start(trainer, module)
        trainer._logger_connector.on_batch_start(None)
        self._optimization._make_zero_grad_fn(0, trainer.optimizers[0])()
        loss, first = torch.zeros((), device=module.device), self._batches.batch_idx + 1
        for number, one in enumerate(self.job.passes(self._weight)):
            loss += one.share * self._run_pass(one, first + number)
        means, sums = self._logs.take()
        if (reduced := self.job.commit({"loss": loss, **means}, sums)) is None:
            return
        self._logs.record(reduced)
        self._end_step({**self._outputs, "loss": torch.tensor(reduced["loss"], device=module.device)})

    def _run_pass(self, one: Pass, batch_index: int) -> Any:
        trainer = self._trainer
        batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(one.batch))
        self._batch = batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
        trainer._logger_connector.on_batch_start(batch)
        self._logs.share = one.share
        with self.job.during(one), trainer.profiler.profile("run_training_batch"):
            if self._call_hooks("on_train_batch_start", batch, batch_index) == -1:
                raise ConfigurationError("on_train_batch_start has returned -1, but a job trains on every sample")
            arguments = self._batches._build_kwargs(OrderedDict(), batch, batch_index).values()
            output = call._call_strategy_hook(trainer, "training_step", *arguments)
            result = ClosureResult.from_training_step_output(output)
            if result.closure_loss is not None:
                call._call_strategy_hook(trainer, "backward", result.closure_loss, trainer.optimizers[0])
        self._logs.share, self._outputs = None, result.extra
        return 0.0 if result.loss is None else result.loss.reshape(())

    def _update(self) -> None:
        trainer, progress = self._trainer, self._batches.batch_progress
        count = min(self._loader.batches_per_step, trainer.num_training_batches - progress.current.ready)
        progress.increment_by(count - 1)
        progress.increment_ready()
        progress.increment_started()
        loss = torch.tensor(self.job.replica.reduced["loss"], device=trainer.lightning_module.device)
        self._optimization._optimizer_step(self._batches.batch_idx, lambda: loss)
        progress.increment_processed()
        self._batches.update_lr_schedulers("step", update_plateau_schedulers=False)
        progress.increment_completed()
        self._validation_due = self._passed_validation_interval(max(count, 1))

    def _passed_validation_interval(self, batches: int) -> bool:
        interval = self._trainer.val_check_batch
        progress = self._batches.batch_progress
        done = (progress.total if self._trainer.check_val_every_n_epoch is None else progress.current).ready
        return bool(done // interval > (done - batches) // interval)

    def _end_step(self, outputs: dict[str, Any]) -> None:
        trainer, batches, logger_connector = self._trainer, self._batches, self._trainer._logger_connector
        progress = batches.batch_progress
        if self.job.epoch_is_complete:
            self._note_last_batch()
        # A checkpoint from within on_train_batch_end must show that batch as not yet completed, or it resumes wrongly.
        progress.total.completed -= 1
        progress.current.completed -= 1
        self._call_hooks("on_train_batch_end", outputs, self._batch, batches.batch_idx)
        logger_connector.on_batch_end()
        progress.increment_completed()
        logger_connector.update_train_step_metrics()
        if self._validation_due or (trainer.should_stop and self._epochs._can_stop_early):
            self._validate()
        batches.update_lr_schedulers("step", update_plateau_schedulers=True)
        batches._batches_that_stepped = trainer.global_step
        batches._save_loggers_on_train_batch_end()

    def _note_last_batch(self) -> None:
        self._batches.batch_progress.is_last_batch = True
        self._batches.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _validate(self) -> None:
        trainer = self._trainer
        if self._batches._should_check_val_epoch():
            trainer.validating, within_epoch = True, trainer._logger_connector._first_loop_iter
            call._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
            self._batches.val_loop.run()
            trainer.training, trainer._logger_connector._first_loop_iter = True, within_epoch

    def _end_epoch(self) -> None:
        if self.job.data_has_moved_on and not self._batches.batch_progress.is_last_batch:  # The end of a stream.
            self._note_last_batch()
            if self._trainer.val_check_batch == math.inf:
                self._batches._batches_that_stepped -= 1  # Its results are logged under the step before.
                self._validate()
                self._batches._batches_that_stepped += 1
        with contextlib.suppress(SIGTERMException):  # The replica has heard it too, and leaves in order.
            self._epochs.on_advance_end()
        self._logs.end_epoch()

    def _call_hooks(self, name: str, *arguments: Any) -> Any:
        call._call_callback_hooks(self._trainer, name, *arguments)
        return call._call_lightning_module_hook(self._trainer, name, *arguments)


class _ValidationProgress(Callback):
    def __init__(self, job: Job) -> None:
        self._job = job

    def on_validation_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        self._job.replica.report_progress()
