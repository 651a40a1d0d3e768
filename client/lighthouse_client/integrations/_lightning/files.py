"""Loggers, checkpoints and the progress bar, which belong to whichever member is the writer."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from lighthouse_client.integrations._lightning import private
from lighthouse_client.integrations._lightning.csv_file import CsvFile
from lighthouse_client.integrations._shared import Job
from lighthouse_client.integrations._shared import logger as log
from lighthouse_client.integrations._shared.reports import copy_to_send

_ROW_BYTES = 4 << 20


class Files:
    """Until the replica has joined, it is not known which `version_N` the job has, so what would open one waits."""

    def __init__(self, trainer: Trainer, rank: int) -> None:
        self.job: Job | None = None
        self.rows: list[Any] | None = None
        """Within a batch, the calls of `log_metrics` go here, each after its logger's number."""
        self._trainer, self._rank, self._first_step = trainer, rank, 0
        self._early: list[Callable[[], object]] = []  # Each writer does these first, such as the hyperparameters.
        self._checkpoints = [each for each in trainer.callbacks if isinstance(each, ModelCheckpoint)]
        self._paths: set[str] | None = None  # Of the checkpoints that exist.
        self._has_failed = False
        self._to_remove: list[str] = []
        for logger in trainer.loggers:
            self._leave_to_writer(logger, "log_metrics", "log_hyperparams", "log_graph", "save")
        self._csv_files = {id(each): CsvFile(each) for each in trainer.loggers if isinstance(each, CSVLogger)}
        self._config_savers = [each for each in trainer.callbacks if isinstance(each, SaveConfigCallback)]
        for callback in self._config_savers:
            callback.overwrite = True
            self._leave_to_writer(callback, "setup")
        for callback in self._checkpoints:
            self._leave_to_writer(callback, private.LINK_CHECKPOINT)
            callback.file_exists = lambda path, trainer: path in self._known_paths()
        self._bar = bar if (bar := trainer.progress_bar_callback) and getattr(bar, "is_enabled", False) else None
        if self._bar:
            self._bar.disable()

    @property
    def is_writer(self) -> bool:
        return self._rank == 0 and (self.job is None or self.job.is_writer)

    def join(self, job: Job) -> None:
        self._known_paths()
        self.job, self._first_step, rank_zero_only.rank = job, job.replica.step, 1

    def save(self, path: str, write: Callable[[], object]) -> None:
        self._known_paths().add(path)
        self._has_failed = not self._write(write) and self.is_writer

    def remove(self, path: str, remove: Callable[[str], object]) -> None:
        """A checkpoint stays for as long as the one that replaces it could not be written."""
        self._to_remove.append(path)
        while self._to_remove and not self._has_failed:
            self._known_paths().discard(path := self._to_remove.pop())
            self._write(functools.partial(remove, path))

    def on_writer(self, is_writer: bool) -> None:
        assert self.job is not None
        if not is_writer:
            for logger in self._file_loggers():
                with contextlib.suppress(OSError):
                    logger.finalize("success")  # Flushes what it has written, which it could not do later.
        rank_zero_only.rank = 0 if self.is_writer else 1
        for callback in self._config_savers:
            callback.already_saved |= self.job.replica.step != self._first_step
        for file in self._csv_files.values() if self.is_writer and self.job.replica.step else ():
            self.job.write(file.go_on)
        while is_writer and self._early:
            self.job.write(self._early.pop(0))
        if self._bar and not self.job.is_over:
            self._bar.on_train_end(self._trainer, self._trainer.lightning_module)
            self._bar.enable() if self.is_writer else self._bar.disable()
            self._bar.on_train_start(self._trainer, self._trainer.lightning_module)
            self.show_epoch()

    def show_epoch(self) -> None:
        if bar := self._trainer.progress_bar_callback:
            bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def state_dict(self) -> dict[str, Any]:
        fields = [{name: getattr(each, name) for name in private.CHECKPOINT_FIELDS} for each in self._checkpoints]
        versions = [logger.version for logger in self._file_loggers()]
        rows = [each.rows for each in self._csv_files.values()]
        return {"versions": versions, "rows": rows, "paths": sorted(self._known_paths()), "checkpoints": fields}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._paths = set(state["paths"]) if "paths" in state else None
        for callback, fields in zip(self._checkpoints, state.get("checkpoints", ()), strict=False):
            vars(callback).update(fields)
        for file, rows in zip(self._csv_files.values(), state.get("rows", itertools.repeat(0)), strict=False):
            file.rows = rows
        for logger, version in zip(self._file_loggers(), state["versions"], strict=False):
            if logger.version != version:
                if os.path.isdir(logger.log_dir):
                    log.warning(
                        "the script has logged to %s before this replica joined. It is not the job's", logger.log_dir
                    )
                private.reopen(logger, version)

    def _known_paths(self) -> set[str]:
        """The disk would show each member another moment of the writer's work, and so give them other names."""
        if self._paths is None:
            self._paths = set()
            for folder in filter(None, (each.dirpath for each in self._checkpoints)):
                names = disk.ls(folder, detail=False) if (disk := get_filesystem(folder)).isdir(folder) else ()
                self._paths.update(os.path.join(folder, os.path.basename(name)) for name in names)
        return self._paths

    def _leave_to_writer(self, owner: Any, *names: str) -> None:
        def deferred(name: str, method: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
            if (
                self.rows is not None
                and name == "log_metrics"
                and (call := copy_to_send([arguments, keywords], _ROW_BYTES))
            ):
                self.rows.append([self._trainer.loggers.index(owner), *call])
                return
            action: Callable[[], object] = functools.partial(method, *arguments, **keywords)
            if name == "log_metrics" and id(owner) in self._csv_files:
                action = self._csv_files[id(owner)].numbered(action)
            self._early.append(action) if self.job is None else self._write(action)

        for name in names:
            vars(owner).pop(name, None)  # An earlier fit's.
            setattr(owner, name, functools.partial(deferred, name, getattr(owner, name)))

    def _write(self, action: Callable[[], object]) -> bool:
        if self.job is not None:
            return self.job.write(action)
        action()
        return True

    def _file_loggers(self) -> list[Any]:
        return [logger for logger in self._trainer.loggers if isinstance(logger, CSVLogger | TensorBoardLogger)]
