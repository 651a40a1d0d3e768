"""Trainer's reporters and checkpoints, which are the writer's alone."""

import contextlib
import copy
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from lighthouse_client.integrations._shared import Job, logger
from lighthouse_client.integrations._trainer import stock


class Reporters:
    """They open their run or their bar as training begins, so they hear of that once this replica writes."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._handler = trainer, trainer.callback_handler
        self._all = [each for each in self._handler.callbacks if _is_reporter(each)]
        self._have_begun = self.has_joined = False

    def follow(self, is_writer: bool) -> None:
        trainer, handler, args = self._trainer, self._handler, self._trainer.args
        trainer.state.is_world_process_zero = is_writer and args.process_index == 0
        trainer.state.is_local_process_zero = is_writer and args.local_process_index == 0
        if is_writer and self.has_joined and getattr(trainer, "evaluator", None):
            logger.warning("this replica is now the main process. The evaluator's files may lack the last step's row")
        self.mute()
        if is_writer and not self._have_begun:
            self._have_begun = True
            with stock.replaced(handler, {"callbacks": self._all}):
                handler.call_event("on_train_begin", args, trainer.state, trainer.control)
        if is_writer:
            self.unmute()

    def on_log(self, job: Job, on_log: Callable[..., Any], args: Any, state: Any, control: Any, logs: Any) -> Any:
        """The next writer reports a line that a dying one has missed."""
        with stock.replaced(self._handler, {"callbacks": self._others()}):
            control = on_log(args, state, control, logs)
        job.log(functools.partial(self._report, copy.copy(state), dict(logs)))
        if any(type(each) is PrinterCallback for each in self._all):
            logs.pop("total_flos", None)  # As that does, in the very dict that `train()` returns.
        return control

    def _report(self, state: Any, logs: dict[str, Any]) -> None:
        trainer = self._trainer
        for name in ("is_world_process_zero", "is_local_process_zero"):
            setattr(state, name, getattr(trainer.state, name))
        with stock.replaced(self._handler, {"callbacks": self._all}):
            self._handler.call_event("on_log", trainer.args, state, trainer.control, logs=logs)

    def mute(self) -> None:
        self._handler.callbacks = self._others()

    def _others(self) -> list[Any]:
        return [each for each in self._handler.callbacks if each not in self._all]

    def unmute(self) -> None:
        self._handler.callbacks += [each for each in self._all if each not in self._handler.callbacks]


def save_checkpoint(trainer: Any, job: Job, save: Callable[[], object]) -> None:
    """Every replica keeps the books that Trainer keeps while it saves, since any may be the next writer."""
    # The checkpoint holds the control's flags and the logs, which have changed when the next writer makes up for it.
    state, control = trainer.state, trainer.control if job.is_writer else copy.copy(trainer.control)
    folder = os.path.join(trainer.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
    trainer.store_flos()
    if state.best_global_step == state.global_step:
        state.best_model_checkpoint = folder

    if not job.is_writer:
        (state := copy.copy(state)).log_history = list(state.log_history)

    def save_whole() -> None:
        is_new, state.is_world_process_zero = not os.path.exists(folder), trainer.state.is_world_process_zero
        state.is_local_process_zero = trainer.state.is_local_process_zero
        try:
            in_step = _ranks_in_step(trainer) if trainer.args.world_size > 1 else contextlib.nullcontext()
            with in_step, stock.replaced(trainer, {"control": control, "state": state}):
                save()
        except BaseException:
            if is_new and trainer.args.should_save:  # Or a resume would take it for the last checkpoint.
                shutil.rmtree(folder, ignore_errors=True)
            raise

    job.write(save_whole)


def last_whole_checkpoint(directory: str) -> str | bool:
    """In place of `resume_from_checkpoint=True`. The writer may be at work on the newest, or may have died in it."""
    folders = {
        int(number): each
        for each in Path(directory).glob(f"{PREFIX_CHECKPOINT_DIR}-*")
        if (number := each.name.removeprefix(f"{PREFIX_CHECKPOINT_DIR}-")).isdecimal()
    }
    whole = [number for number, each in folders.items() if (each / TRAINER_STATE_NAME).exists()]  # It is written last.
    return str(folders[max(whole)]) if whole else not folders  # With no folder at all, Trainer raises its own error.


@contextlib.contextmanager
def _ranks_in_step(trainer: Any) -> Iterator[None]:
    """A rank whose write fails goes on to the collectives in which the others wait, and raises after them."""
    errors: list[Exception] = []

    def going_on(write: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        try:
            write(*arguments, **keywords)
        except Exception as error:
            errors.append(error)

    with contextlib.ExitStack() as stack:
        for owner, name in ((trainer, stock.SAVE_WEIGHTS), (torch, "save"), (os, "makedirs")):
            stack.enter_context(stock.replaced(owner, {name: functools.partial(going_on, getattr(owner, name))}))
        yield
    if errors:
        raise errors[0]


def _is_reporter(callback: TrainerCallback) -> bool:
    from_report_to = any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)
    return from_report_to or isinstance(callback, ProgressCallback | PrinterCallback)
