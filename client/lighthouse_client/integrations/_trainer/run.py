"""One call of `train()`. Trainer's own loop runs, with a few of the trainer's methods replaced for that long.

`get_batch_samples` begins a step of the job, and gives the loop a number for each batch. `training_step` runs the
passes that this member has for that number, and for the last it commits. Trainer then clips, updates, logs, evaluates
and saves as ever. After a heal, the epoch is entered again as for a resume from a checkpoint.
"""

import contextlib
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any
from unittest.mock import patch

import torch
from accelerate.data_loader import DataLoaderAdapter
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.optimization import GreedyLR

from lighthouse_client.integrations._shared import Job, Moved, Start, batches_per_step, logger
from lighthouse_client.integrations._shared.arguments import folder_of_job
from lighthouse_client.integrations._shared.logs.files import FILES
from lighthouse_client.integrations._shared.script.places import Places
from lighthouse_client.integrations._shared.script.source.code import methods_of
from lighthouse_client.integrations._trainer import stock
from lighthouse_client.integrations._trainer.arguments import config_of
from lighthouse_client.integrations._trainer.books import (
    Books,
    has_hooks_between_batches,
    held_modules,
    held_out,
    held_tensors,
    places_of,
)
from lighthouse_client.integrations._trainer.draws import Draws
from lighthouse_client.integrations._trainer.evaluation import CannotShare, SharedEvaluation
from lighthouse_client.integrations._trainer.passes import Passes
from lighthouse_client.integrations._trainer.writing import Reporters, save_checkpoint
from lighthouse_client.training import StateError


class Run:
    """`goes_back`: the script has named a checkpoint, which then comes before the job's own saves."""

    def __init__(self, trainer: Any, arguments: Mapping[str, Any], *, goes_back: bool) -> None:
        self.job: Job | None = None
        self._trainer, self._args, self._arguments = trainer, trainer.args, dict(arguments)
        self._goes_back, self._ranks = goes_back, trainer.args.world_size
        self._books, self._passes, self._reporters = Books(trainer), Passes(trainer), Reporters(trainer)
        self._stack = contextlib.ExitStack()
        self._modules: dict[str, object] = {}
        self._unsplit = weakref.WeakKeyDictionary[Any, Any]()
        self._epoch = self._slots = self._padding = 0
        self._seed, self._draws = torch.initial_seed(), Draws(trainer, self._books)

    def train(self, loop: Callable[[], Any]) -> Any:
        trainer, args = self._trainer, self._args
        batches = batches_per_step(
            self._arguments, args.train_batch_size, args.gradient_accumulation_steps, self._ranks
        )
        args.gradient_accumulation_steps = batches // self._ranks
        with self._stack:
            self._stack.enter_context(FILES.noticing(folder_of_job(self._arguments, args.output_dir)))
            self._stack.callback(self._reporters.unmute)
            self._reporters.mute()
            self._wrap(trainer.callback_handler, {"on_train_begin": self._join, "on_step_end": self._end_padded_step})
            self._wrap(trainer.accelerator, {"prepare_data_loader": self._prepare})
            self._wrap(trainer, {"get_train_dataloader": self._loader, "set_initial_training_values": self._sizes})
            return loop()

    @property
    def _job(self) -> Job:
        assert self.job is not None
        return self.job

    @property
    def _goes_by_epochs(self) -> bool:
        args = self._args
        return bool(args.max_steps < 0 and args.num_train_epochs % 1 == 0 and not args.ignore_data_skip)

    def _wrap(self, owner: Any, wrappers: dict[str, Callable[..., Any]]) -> None:
        """Each wrapper gets the method that it replaces as its first argument."""
        methods = {name: functools.partial(wrapper, getattr(owner, name)) for name, wrapper in wrappers.items()}
        self._stack.enter_context(stock.replaced(owner, methods))

    # Before the loop.

    def _prepare(self, prepare: Callable[..., Any], loader: Any, *arguments: Any, **keywords: Any) -> Any:
        """The job deals a loader as it was before Accelerate split it among the ranks, with the seeded sampler."""
        # That sampler starts from torch's seed, which the job has replaced by the time of an evaluation.
        with patch.object(torch.random, "initial_seed", lambda: self._seed):
            prepared = prepare(loader, *arguments, **keywords)
        if prepared is not loader:
            self._unsplit[prepared] = loader
        return prepared

    def _loader(self, get_loader: Callable[[], Any]) -> Any:
        loader = get_loader()
        self._whole = self._unsplit.get(loader, loader) if isinstance(loader, DataLoader) else loader
        if isinstance(self._whole, DataLoaderAdapter):  # The script has prepared it earlier.
            self._whole = self._whole.base_dataloader
        seeding: Any = getattr(self._whole, "worker_init_fn", None)
        if "rank" in getattr(seeding, "keywords", ()):  # All ranks must read the same batches.
            self._whole.worker_init_fn = functools.partial(seeding, rank=0)
        return loader

    def _sizes(self, get_sizes: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        sizes = get_sizes(*arguments, **keywords)
        self._epochs, self._steps_per_epoch, *_, self._slots_per_epoch, _ = sizes
        return sizes

    def _join(self, on_train_begin: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """The callbacks come first, so that the others need not wait for them."""
        trainer, args = self._trainer, self._args
        trainer.control = on_train_begin(*arguments, **keywords)
        self._passes.begin()
        self._filters_losses = args.logging_nan_inf_filter
        self._stack.callback(setattr, args, "logging_nan_inf_filter", self._filters_losses)
        self.job = self._stack.enter_context(self._make_job())
        self._reporters.follow(False)
        self._read_script(self.job.script.places)
        on_log = functools.partial(self._reporters.on_log, self.job)
        self._wrap(trainer.callback_handler, {"on_log": on_log, "on_epoch_begin": self._announce})
        self._stack.enter_context(stock.replaced(trainer.accelerator, {"no_sync": lambda model: _NOTHING}))
        own = {"get_batch_samples": self._begin_step, "training_step": self._slot, "floating_point_ops": lambda _: 0}
        self._stack.enter_context(stock.replaced(trainer, own | {stock.TRACK_TOKENS: lambda inputs: None}))
        self._wrap(
            trainer,
            {
                stock.RUN_EPOCH: self._run_epoch,
                stock.SAVE_CHECKPOINT: self._save_checkpoint,
                stock.FINALIZE: self._finalize,
                "prediction_step": self._predict,
            },
        )
        # On the class, so that a subclass's loop which calls Trainer's is shared too.
        self._stack.enter_context(patch.object(Trainer, "evaluation_loop", self._shared(Trainer.evaluation_loop)))
        self.job.join()
        self._reporters.has_joined = True
        self._before_epochs = self._stack.enter_context(contextlib.ExitStack())
        if self._books.has_begun:
            self._before_epochs.enter_context(stock.replaced(args, {"eval_on_start": False}))
        return trainer.control

    def _make_job(self) -> Job:
        trainer, args, state = self._trainer, self._args, self._trainer.state
        if args.save_strategy == "steps" and state.save_steps:  # As many steps as the user is ready to lose.
            self._arguments.setdefault("checkpoint_every", int(state.save_steps))
        batches, has_length = args.gradient_accumulation_steps * self._ranks, self._epochs != sys.maxsize
        epoch, steps = divmod(state.global_step, self._steps_per_epoch)
        start = Start(state.global_step, epoch, 0 if args.ignore_data_skip else steps * batches, self._goes_back)
        self._modules, self._books.start_time = {**held_modules(trainer), **held_tensors(trainer)}, time.time()
        own = {"_trainer": self._books, "scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        return Job(
            trainer.model_wrapped,
            trainer.optimizer,
            own | self._modules,
            self._whole,
            self._arguments,
            places=places_of(trainer),
            directory=args.output_dir,
            batches_per_step=batches,
            config=config_of(args, trainer.model),
            accumulation="gradient_accumulation_steps",
            follow=self._follow,
            on_writer=self._reporters.follow,
            start=start if state.global_step else None,
            steps=None if self._goes_by_epochs else state.max_steps,
            epochs=self._epochs if has_length else None,
            batches_per_epoch=self._slots_per_epoch * self._ranks if has_length else None,
            count=self._passes.count,
            added=self._modules,
            draws=self._draws.draw,
            held_out=held_out(trainer),
        )

    def _read_script(self, places: Places) -> None:
        trainer = self._trainer
        self._has_batch_hooks = has_hooks_between_batches(trainer)
        # A `log` of the script's own may read what a pass has set, and its calls wait for the step's reports.
        self._logs_late = "log" in places.of_passes.reads and "log" in dict(methods_of(trainer.__class__))
        predicting = places.code_of([trainer], "prediction_step".__eq__)
        self._may_gather = predicting.reports_from_writer or not predicting.reads.isdisjoint(_MAY_GATHER)

    # The loop.

    def _announce(self, on_epoch_begin: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._epoch = max(self._epoch, self._job.epoch)
        with self._job.script.announcing(self._epoch):
            return on_epoch_begin(*arguments, **keywords)

    def _run_epoch(self, run_epoch: Callable[..., None], **given: Any) -> None:
        """The job's epoch, which Trainer's loop has announced. After a heal, that loop may count differently."""
        trainer, job, accumulation = self._trainer, self._job, self._args.gradient_accumulation_steps
        self._before_epochs.close()
        self._books.has_begun, announced = True, self._epoch
        while not job.is_over:
            try:
                if trainer.control.should_training_stop or self._epoch >= self._epochs:
                    job.finish()
                    break
                if announced != self._epoch:
                    if given["epoch"] + 1 < self._epochs:
                        return
                    announced = self._epoch  # The job has gone back, and Trainer's loop has no turns left.
                    self._call("on_epoch_begin")
                done = job.batch // self._ranks // accumulation * accumulation if job.epoch == self._epoch else 0
                # Trainer skips to a place in an epoch only on a resume. That needs no file, and no batch.
                place = {"epoch": self._epoch, "epochs_trained": self._epoch, "steps_trained_in_current_epoch": done}
                place |= {"resume_from_checkpoint": os.devnull if done else None, "train_dataloader": _no_batches()}
                with stock.replaced(self._args, {"ignore_data_skip": False}):
                    run_epoch(**given | place | {"start_time": self._books.start_time})
                self._epoch += 1
            except Moved:
                self._epoch = job.epoch
        trainer.control.should_training_stop = True

    def _begin_step(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list[int], None]:
        """A negative number stands for no slot."""
        job, own_step = self._job, self._trainer.state.global_step
        if own_step != job.replica.step:
            raise StateError(f"Trainer has made {own_step} updates, where the job has committed {job.replica.step}")
        self._slots = job.begin_step(self._epoch)
        if not self._slots:
            return [], None
        self._passes.start_again()
        job.script.is_divided |= self._logs_late
        self._no_loss = torch.zeros((), device=device)
        self._padding = 0 if stock.UPDATES_AFTER_SHORT_STEPS else max(num_batches - self._slots, 0)
        return list(range(-self._padding, self._slots)), None

    def _end_padded_step(self, on_step_end: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._padding:
            self._trainer.state.epoch -= self._padding / self._slots_per_epoch
        self._padding = 0
        return on_step_end(*arguments, **keywords)

    def _slot(self, model: torch.nn.Module, slot: int, count: None) -> torch.Tensor:
        job = self._job
        for one in job.passes(slot, self._passes):
            is_late = 0 <= (own_slot := one.number // self._ranks) < slot and not one.is_audit
            with job.script.turns.as_before(own_slot) if is_late else _NOTHING, job.in_pass(one, is_late=is_late):
                self._passes.run(job, model, one)
        # Only the last slot has a loss, and Trainer would wait for the device to look at each.
        self._args.logging_nan_inf_filter = self._filters_losses and slot == self._slots - 1
        if slot < self._slots - 1:
            if self._has_batch_hooks:
                job.script.turns.come_to(slot)
            return self._no_loss
        if not model.training:  # This member has had no pass since an evaluation.
            self._set_training()
        job.end_step(self._passes.make_calls)
        self._passes.add_up(job.reduced)
        state = self._trainer.state
        if self._goes_by_epochs and job.epoch < self._epochs and job.replica.step >= state.max_steps:
            # Trainer has counted the steps as if the run had always had the present batch size.
            logger.warning("since the batch was edited, step %d comes after the schedule's end", job.replica.step + 1)
            state.max_steps = job.replica.step + 1
        return torch.full_like(self._no_loss, float(job.reduced["loss"]))

    def _follow(self) -> None:
        """What Trainer does to the weights after a step, for a newcomer that has yet to enter the loop."""
        trainer = self._trainer
        trainer.accelerator.sync_gradients, self._padding = True, 0
        self._set_training()
        if self._args.max_grad_norm > 0:
            getattr(trainer, stock.CLIP)(trainer.model_wrapped)
        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        follows_metric = isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR)
        if not (follows_metric or trainer.accelerator.optimizer_step_was_skipped):
            trainer.lr_scheduler.step()
        trainer.model_wrapped.zero_grad()
        trainer.state.global_step += 1
        if self._modules:  # This is where a reference model or a moving average follows the weights.
            self._call("on_step_end")

    def _set_training(self) -> None:
        self._trainer.model_wrapped.train()
        if callable(train := getattr(self._trainer.optimizer, "train", None)):
            train()

    def _call(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(self._args, trainer.state, trainer.control)

    # Between steps, and after them.

    def _shared(self, loop: Callable[..., Any]) -> Callable[..., Any]:
        def evaluate(trainer: Any, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
            if is_ours := trainer is self._trainer and isinstance(dataloader, DataLoader):
                self._draws.note_reading(self._unsplit.get(dataloader, dataloader), self._epoch, [arguments, keywords])
            if not (is_ours and dataloader in self._unsplit):
                return loop(trainer, dataloader, *arguments, **keywords)
            if self._books.whole_evaluations < _TRIES_TO_SHARE and not self._may_gather:
                with contextlib.suppress(CannotShare):
                    shared = SharedEvaluation(trainer, self._job, dataloader, self._unsplit[dataloader])
                    return shared.run(functools.partial(loop, trainer), *arguments, **keywords)
                self._books.whole_evaluations += 1
            self._job.sharing.seed_alike()
            return loop(trainer, dataloader, *arguments, **keywords)

        return evaluate

    def _predict(self, predict: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._job.replica.report_progress()
        return predict(*arguments, **keywords)

    def _save_checkpoint(self, save: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        save_checkpoint(self._trainer, self._job, functools.partial(save, *arguments, **keywords))

    def _finalize(self, finalize: Callable[..., Any], trial: None, samples: int, start_time: float) -> Any:
        job, args, state = self._job, self._args, self._trainer.state
        self._before_epochs.close()
        while not job.is_over:  # Trainer has resumed from a checkpoint that leaves no epoch to do.
            with contextlib.suppress(Moved):
                job.finish()
        if state.best_model_checkpoint and not os.path.isdir(state.best_model_checkpoint):
            logger.error(
                "%s was the best, but has not been written: the model is the last", state.best_model_checkpoint
            )
            state.best_model_checkpoint = None
        # Or every replica would delete checkpoints.
        with stock.replaced(args, {} if job.is_writer else {"save_total_limit": None}):
            return finalize(trial, samples, self._books.start_time)


_NOTHING = contextlib.nullcontext()
_MAY_GATHER = ("add", "add_batch", "write")  # In a file or a library's metric, which no watch sees.
_TRIES_TO_SHARE = 3  # The first may come before any trial of what passes set, and the next may fill a cache.


def _no_batches() -> DataLoader[Any]:
    return DataLoader([], generator=torch.Generator())  # type: ignore[arg-type]
