"""Hugging Face's `Trainer` as a replica. It needs the `transformers` extra."""

import functools
import json
import math
import os
import time
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
from transformers.optimization import GreedyLR
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._job import Event, Job, check_arguments, refuse_if_any, require_one_device
from lighthouse_client.integrations._loader import Loader

__all__ = ["LighthouseMixin", "LighthouseTrainer"]

_Base: Any = object  # For type checkers: the mixin uses the members of a trainer that comes later among the bases.


class LighthouseMixin(_Base):
    """Makes a replica of a trainer that is built on `Trainer`. It must come first among the bases.

        class FaultTolerantSFTTrainer(LighthouseMixin, SFTTrainer):
            pass

    `lighthouse` holds `global_batch_size` and the arguments of `Replica`.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        order = cls.__mro__
        if Trainer in order[: order.index(LighthouseMixin)]:
            raise ConfigurationError(f"LighthouseMixin must come before the trainer among the bases of {cls.__name__}")

    def __init__(self, *arguments: Any, lighthouse: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        check_arguments(lighthouse := {} if lighthouse is None else lighthouse)
        self._lighthouse_arguments = lighthouse
        self._lighthouse_job: Job | None = None
        super().__init__(*arguments, **keywords)
        _refuse_what_cannot_work(self)

    def is_world_process_zero(self) -> bool:
        """Whether this replica is the writer. Before it has joined the job, it takes itself for that."""
        return self._lighthouse_job is None or self._lighthouse_job.is_writer

    def is_local_process_zero(self) -> bool:
        return self.is_world_process_zero()

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        if self.is_world_process_zero():
            super().save_model(*arguments, **keywords)

    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        if self.is_in_train and self._lighthouse_job is not None:
            self._lighthouse_job.replica.report_progress()
        return super().prediction_step(*arguments, **keywords)

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        if trial is not None:
            raise ConfigurationError("replicas would each pick other trials: run each trial as a job of its own")
        self._lighthouse_job = None
        return _Run(self, resume_from_checkpoint, ignore_keys_for_eval).train()

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        save = functools.partial(super()._save_checkpoint, model, trial)
        if self._lighthouse_job is None:
            return save()  # type: ignore[no-any-return]
        # Every replica keeps the books that Trainer keeps while it saves, since any may be the next writer.
        self.store_flos()
        if self.state.best_global_step == self.state.global_step:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            self.state.best_model_checkpoint = os.path.join(self._get_output_dir(trial), name)
        return self._lighthouse_job.write(save)


class LighthouseTrainer(LighthouseMixin, Trainer):
    """In place of `transformers.Trainer`. `lighthouse` holds `global_batch_size` and the arguments of `Replica`."""


class _Run:
    """One call of `train()`: Trainer's own set-up, steps and bookkeeping, in the order that the job decides."""

    def __init__(self, trainer: Any, checkpoint: str | None, ignore_keys: list[str] | None) -> None:
        self._trainer, self._args, self._ignore_keys = trainer, trainer.args, ignore_keys
        self._arguments = dict(trainer._lighthouse_arguments)
        trainer.accelerator.free_memory()
        data = trainer.get_train_dataloader()
        global_batch_size = self._arguments.pop("global_batch_size", None)
        self._loader = Loader(data, self._args.gradient_accumulation_steps, global_batch_size)
        self._args.gradient_accumulation_steps = self._loader.batches_per_step
        sizes = trainer.set_initial_training_values(self._args, data)
        epochs, steps_per_epoch, _, self._samples_in_all, _, self._batches_per_epoch, steps = sizes
        trainer._init_training_state(steps, steps_per_epoch, epochs, checkpoint, None)
        self._model, _ = trainer._prepare_for_training(steps, data, checkpoint)
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        trainer._initial_global_step = trainer._globalstep_last_logged = trainer.state.global_step
        trainer._tr_loss, trainer._total_loss_scalar = torch.tensor(0.0, device=self._args.device), 0.0
        self._grad_norm: Any = None
        self._learning_rate: float | None = None
        self._announced_epoch: int | None = None
        self._announced_step: int | None = None
        self._start_time = time.time()
        self._reporters = [each for each in trainer.callback_handler.callbacks if _is_reporter(each)]
        self._started_reporters = False

    def train(self) -> Any:
        trainer = self._trainer
        self._mute_reporters()
        try:
            self._call("on_train_begin")
            trainer._lighthouse_job = job = self._job = self._make_job()
            self._on_writer(False)
            with job.replica:
                for event in job.events():
                    self._handle(event)
            return self._finalize()
        finally:
            self._unmute_reporters()

    def state_dict(self) -> dict[str, Any]:
        """As JSON, like Trainer's own file, since logs may hold any kind of number."""
        trainer = self._trainer
        books = {
            "state": {name: getattr(trainer.state, name) for name in _STATE_FIELDS},
            "trainer": {name: getattr(trainer, name) for name in _TRAINER_FIELDS},
            "step": [trainer._tr_loss, self._grad_norm, self._learning_rate],
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._stateful_callbacks()},
        }
        return {"json": json.dumps(books, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, books = self._trainer, json.loads(state["json"])
        vars(trainer.state).update(books["state"])
        vars(trainer).update(books["trainer"])
        loss, self._grad_norm, self._learning_rate = books["step"]
        trainer._tr_loss.fill_(loss)
        for name, callback in self._stateful_callbacks():
            for attribute, value in books["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)

    def _make_job(self) -> Job:
        trainer, args = self._trainer, self._args
        if args.save_strategy == "steps" and trainer.state.save_steps:  # As many steps as the user is ready to lose.
            self._arguments.setdefault("checkpoint_every", int(trainer.state.save_steps))
        return Job(
            trainer.model,
            trainer.optimizer,
            {"_trainer": self, "scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler},
            self._loader,
            self._arguments,
            directory=args.output_dir,
            seed=args.seed if args.data_seed is None else args.data_seed,
            update=self._update,
            on_writer=self._on_writer,
            first_step=trainer.state.global_step,
            steps=trainer.state.max_steps,
        )

    def _handle(self, event: Event) -> None:
        trainer = self._trainer
        if event is Event.EPOCH_BEGINS:
            if self._args.eval_on_start and trainer.state.global_step == trainer._initial_global_step:
                trainer._evaluate(None, self._ignore_keys, skip_scheduler=True)
        elif event is Event.STEP:
            self._step()
        else:
            self._call("on_epoch_end")
            self._log_save_evaluate()
        if trainer.control.should_training_stop:
            self._job.finish()

    def _step(self) -> None:
        trainer, job, state = self._trainer, self._job, self._trainer.state
        if self._announced_epoch != job.epoch:
            self._announced_epoch = job.epoch
            self._call("on_epoch_begin")
        if self._announced_step != state.global_step:
            self._announced_step = state.global_step
            self._call("on_step_begin")
        if (reduced := self._passes_and_commit()) is None:
            return
        loss = reduced["loss"]
        if self._args.logging_nan_inf_filter and not math.isfinite(loss):
            loss = float(trainer._tr_loss) / (state.global_step - trainer._globalstep_last_logged)
        trainer._tr_loss += loss
        trainer.current_flos += reduced["flos"]
        state.num_input_tokens_seen += reduced["tokens"]
        state.epoch = job.epoch + math.ceil(job.samples / self._loader.batch_size) / self._batches_per_epoch
        self._call("on_step_end")
        self._log_save_evaluate()
        if trainer.control.should_epoch_stop:
            raise ConfigurationError("a callback has set should_epoch_stop, but a job trains on every sample")

    def _passes_and_commit(self) -> Mapping[str, Any] | None:
        trainer, state = self._trainer, self._trainer.state
        self._model.zero_grad()
        loss, flos, tokens_before = torch.zeros((), device=self._args.device), 0.0, state.num_input_tokens_seen
        trainer.current_gradient_accumulation_steps = 1  # Each pass gives the mean over its own batch.
        for one in self._job.passes(None if trainer.loss_is_scaled_for_ga is False else self._count_labels):
            flos += float(trainer.floating_point_ops(one.batch))
            trainer._track_num_input_tokens(one.batch)
            trainer.accelerator.sync_gradients = one.is_last
            with self._job.during(one):
                loss += one.share * trainer.training_step(self._model, one.batch, self._count_labels(one.batch))
            if not one.is_last:
                self._call("on_substep_end")
        tokens, state.num_input_tokens_seen = state.num_input_tokens_seen - tokens_before, tokens_before
        return self._job.commit({"loss": loss}, {"flos": flos, "tokens": tokens})

    def _count_labels(self, batch: Any) -> Any:
        return self._trainer.get_batch_samples(iter([batch]), 1, self._args.device)[1]

    def _update(self) -> None:
        trainer = self._trainer
        trainer.accelerator.sync_gradients = True
        clipped = trainer._clip_grad_norm(self._model) if self._args.max_grad_norm > 0 else None
        self._grad_norm = trainer._get_grad_norm(self._model, grad_norm=clipped)
        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        self._learning_rate = trainer._get_learning_rate()
        follows_metric = isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR)
        if not (follows_metric or trainer.accelerator.optimizer_step_was_skipped):
            trainer.lr_scheduler.step()
        self._model.zero_grad()
        trainer.state.global_step += 1

    def _log_save_evaluate(self) -> None:
        self._trainer._maybe_log_save_evaluate(
            self._trainer._tr_loss,
            self._grad_norm,
            self._model,
            None,
            self._job.epoch,
            self._ignore_keys,
            self._start_time,
            learning_rate=self._learning_rate,
        )

    def _finalize(self) -> Any:
        limit = self._args.save_total_limit
        if not self._job.is_writer:
            self._args.save_total_limit = None  # Or this replica would delete checkpoints too.
        try:
            return self._trainer._finalize_training(None, self._samples_in_all, self._start_time)
        finally:
            self._args.save_total_limit = limit

    def _call(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(self._args, trainer.state, trainer.control)

    def _on_writer(self, is_writer: bool) -> None:
        """Reporters open their run or their bar as training begins, so they hear of that once this replica writes."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = is_writer
        self._mute_reporters()
        if is_writer and not self._started_reporters:
            self._started_reporters = True
            others, handler.callbacks = handler.callbacks, self._reporters
            handler.call_event("on_train_begin", self._args, trainer.state, trainer.control)
            handler.callbacks = others
        if is_writer:
            self._unmute_reporters()

    def _mute_reporters(self) -> None:
        handler = self._trainer.callback_handler
        handler.callbacks = [each for each in handler.callbacks if each not in self._reporters]

    def _unmute_reporters(self) -> None:
        handler = self._trainer.callback_handler
        handler.callbacks += [each for each in self._reporters if each not in handler.callbacks]

    def _stateful_callbacks(self) -> list[tuple[str, Any]]:
        found = [each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        return [(f"{number} {type(each).__name__}", each) for number, each in enumerate(found)]


_STATE_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_TRAINER_FIELDS = ("current_flos", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def _is_reporter(callback: TrainerCallback) -> bool:
    from_report_to = any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)
    return from_report_to or isinstance(callback, ProgressCallback | PrinterCallback)


def _refuse_what_cannot_work(trainer: Any) -> None:
    args = trainer.args
    require_one_device(max(args.world_size, args.n_gpu))
    optimizer = str(getattr(args.optim, "value", args.optim))
    loops = {"_inner_training_loop", "_run_epoch"}
    others = [kind for kind in type(trainer).__mro__ if kind not in (Trainer, LighthouseMixin)]
    reasons = {
        "DeepSpeed and FSDP keep the gradients to themselves": trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled,
        f"optim={optimizer} changes weights during the backward pass, before the step is committed": (
            "lomo" in optimizer or "layerwise" in optimizer
        ),
        "auto_find_batch_size would give replicas different batch sizes": args.auto_find_batch_size,
        "enable_jit_checkpoint would end the whole job on one replica's SIGTERM. The job saves then by itself": (
            args.enable_jit_checkpoint
        ),
        "it has a training loop of its own": any(loops & vars(kind).keys() for kind in others),
    }
    refuse_if_any(type(trainer).__name__, reasons)
