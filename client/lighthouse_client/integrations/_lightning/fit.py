"""One call of `fit()`: Lightning's own loop, which is entered again whenever a heal has moved its counters."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch.utils.data import DataLoader

from lighthouse_client.integrations._lightning import private
from lighthouse_client.integrations._lightning.books import Books, Logs, places_of, start_of_checkpoint
from lighthouse_client.integrations._lightning.effects import Effects
from lighthouse_client.integrations._lightning.files import Files
from lighthouse_client.integrations._lightning.steps import Steps
from lighthouse_client.integrations._lightning.validation import Validation
from lighthouse_client.integrations._shared import Job, Moved, draw_as_if_read, note_workers_stopped
from lighthouse_client.integrations._shared.arguments import NAMES_A_LAUNCH

_IN_RECIPE = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches", "overfit_batches")
_NOT_IN_RECIPE = re.compile(
    r"^_|(^|_)(dir|directory|folder|root|path|file|ckpt|checkpoint|resume|log|logger|logging|save|run|job|rank|replica"
    r"|workers|devices?|gpus|nodes)s?(_|$)|^((max|num|n|total|train|training)_)*(steps|epochs)$"
    rf"|^({NAMES_A_LAUNCH.pattern})$"
)


class Fit:
    """The replica joins when Lightning fetches its first batch, so that a heal overwrites what the first hooks did."""

    def __init__(
        self,
        trainer: Trainer,
        loader: DataLoader[Any],
        files: Files,
        weight: Callable[[Any], Any] | None,
        arguments: Mapping[str, Any],
    ) -> None:
        self._trainer, self._loader, self._files = trainer, loader, files
        self._weight, self._arguments = weight, arguments
        self._loops, self._stack = private.Loops(trainer), contextlib.ExitStack()
        self._start = start_of_checkpoint(trainer, self._loops)
        self._job: Job | None = None
        self._told: list[Any] = []  # What the first epoch's hooks have given to the dataset's `set_epoch`.
        self._until_joining = contextlib.ExitStack()
        self._goes_on = False  # Within an epoch, whose hooks have run and whose counters stand.

    def run(self, stock_run: Callable[[], None]) -> None:
        epochs = self._loops.epochs
        if epochs.skip:
            return
        with self._stack, self._until_joining:
            self._note_epochs_told()
            self._replace(epochs, "on_run_start", lambda stock: self._job is None and stock())
            self._replace(
                epochs, "on_advance_start", lambda stock: self._files.show_epoch() if self._goes_on else stock()
            )
            self._replace(self._loops.batches, "reset", self._reset)
            self._replace(epochs, "on_advance_end", self._end_epoch)
            self._replace(epochs, "on_run_end", lambda stock: None)
            while self._enter():
                with contextlib.suppress(Moved):
                    stock_run()
                    if self._job is None:  # A hook has ended the fit before its first batch.
                        break
                    self._job.finish()
        note_workers_stopped(self._loader)
        epochs.on_run_end()

    def fetch(self) -> private.Fetched:
        if self._job is None:
            self._join()
        batch = self._steps.fetch()
        return (batch, 0, 0), self._books.slot + 1 == self._job.size < self._trainer.accumulate_grad_batches

    def _note_epochs_told(self) -> None:
        """Lightning does not call it. If the script does, so does the job, whose newcomers read ahead of the hooks."""

        def note(*arguments: Any, **keywords: Any) -> Any:
            self._told = [*arguments, *keywords.values()]
            return stock(*arguments, **keywords)

        dataset: Any = self._loader.dataset
        if hasattr(dataset, "__dict__") and hasattr(dataset, "set_epoch"):
            stock = dataset.set_epoch
            self._until_joining.enter_context(patch.object(dataset, "set_epoch", note))

    def _join(self) -> NoReturn:
        trainer, loops = self._trainer, self._loops
        self._until_joining.close()
        self._books = Books(trainer, loops)
        validation = Validation(trainer, effects := Effects(trainer, self._files), self._loader.generator)
        places = places_of(trainer, effects)
        state = {
            "_trainer": self._books,
            "_logs": Logs(loops, effects, self._files),
            "_validation": validation,
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
            "averages": [
                private.average_model(each) for each in trainer.callbacks if isinstance(each, WeightAveraging)
            ],
        }
        self._job = validation.job = job = Job(
            trainer.strategy.model,
            trainer.optimizers[0],
            state,
            self._loader,
            self._arguments,
            places=places,
            directory=trainer.default_root_dir,
            batches_per_step=trainer.accumulate_grad_batches,
            config=_config(trainer),
            accumulation="accumulate_grad_batches",
            follow=lambda: self._steps.follow(),
            on_writer=self._files.on_writer,
            start=self._start,
            steps=None if trainer.max_steps == -1 else trainer.max_steps,
            epochs=None if trainer.max_epochs == -1 else trainer.max_epochs,
            batches_per_epoch=None if trainer.num_training_batches == math.inf else trainer.num_training_batches,
            added={"_validation"},
            released_place=self._released_place,
            draws=functools.partial(_draw_for_validation, trainer, self._loader.generator),
            tells_epoch=self._told == [trainer.current_epoch],
            held_out={f"validation loader {at}": each for at, each in enumerate(loops.validation_loaders())},
        )
        self._steps = Steps(trainer, job, self._books, effects, self._weight)
        self._stack.enter_context(job)
        self._stack.enter_context(loops.with_closure(self._steps.run))
        self._replace(loops.validation, "run", validation.run)
        self._replace(loops.batches, "on_advance_end", self._end_batch)
        self._files.join(job)
        job.join()
        raise Moved

    def _enter(self) -> bool:
        """Make the loop go on from its counters. Returns whether there is more to do."""
        job, progress = self._job, self._loops.epochs.epoch_progress
        if job is not None:
            self._steps.leave()
            if (
                not job.is_over
                and job.batch
                and job.epoch == progress.current.processed - 1 == progress.current.started - 1
            ):
                for tracker in (progress.current, progress.total):  # It had ended at max_steps, and now has more.
                    tracker.processed = tracker.completed = job.epoch
        self._loops.settle()
        self._goes_on = progress.current.started > progress.current.processed
        if job is not None and job.is_over and self._goes_on:  # Another member has stopped it, as by its own clock.
            self._loops.epochs.on_advance_end()
        return job is None or not job.is_over

    def _released_place(self) -> tuple[int, int] | None:
        """Under `limit_train_batches`, format 1 went on through the data from one epoch to the next."""
        epochs, batches = self._loops.epochs.epoch_progress.current, self._loops.batches.batch_progress.current
        if self._trainer.num_training_batches == (sized_len(self._loader) or math.inf):
            return None
        return epochs.processed, batches.completed * (epochs.started > epochs.processed)

    def _end_batch(self, stock: Callable[[private.Fetcher], None], fetcher: private.Fetcher) -> None:
        if self._loops.is_stopping():  # Lightning validates once more.
            self._steps.count_unfinished_step()
        stock(fetcher)

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        if self._job is not None:
            self._steps.count_unfinished_step()
        stock()

    def _reset(self, stock: Callable[[], None]) -> None:
        if not self._goes_on:
            stock()
        self._goes_on = False

    def _replace(self, loop: Any, name: str, method: Callable[..., object]) -> None:
        stock = getattr(loop, name)
        self._stack.enter_context(patch.object(loop, name, functools.partial(method, stock)))


def _config(trainer: Trainer) -> dict[str, Any]:
    config = {name: getattr(trainer, name) for name in _IN_RECIPE}
    for kind, owner in {"module": trainer.lightning_module, "datamodule": trainer.datamodule}.items():
        for name, value in getattr(owner, "hparams", {}).items():
            config |= _settings(f"{kind}.{name}", value, name)
    return config


def _settings(path: str, value: Any, name: object) -> dict[str, Any]:
    """Numbers and texts, also within lists and dicts."""
    if _NOT_IN_RECIPE.search(str(name)):
        return {}
    if isinstance(value, Mapping):
        return {at: each for key, item in value.items() for at, each in _settings(f"{path}.{key}", item, key).items()}
    items = value if isinstance(value, list | tuple) else [value]
    return {path: value} if all(isinstance(each, int | float | str | None) for each in items) else {}


def _draw_for_validation(trainer: Trainer, shared: torch.Generator | None, epoch: int, done: float) -> None:
    """In the epoch's first `done` batches. They move the next epoch's order."""
    batches, interval, every = trainer.num_training_batches, trainer.val_check_batch, trainer.check_val_every_n_epoch

    def runs_by(epochs: int, more: float = 0) -> int:
        if not trainer.enable_validation or interval == math.inf or batches == math.inf:
            return bool(trainer.enable_validation) * epochs // (every or 1)
        if every is None:
            return int((epochs * batches + more) // interval)
        return int(epochs // every * (batches // interval) + (0 if (epochs + 1) % every else more // interval))

    loaders = private.Loops(trainer).validation_loaders()
    runs = range(runs_by(epoch), runs_by(epoch + 1) if done >= batches else runs_by(epoch, done))
    for run, loader in itertools.product(runs if epoch >= 0 else (), loaders):
        draw_as_if_read(loader, shared, is_first=not (run or trainer.num_sanity_val_steps))
