"""Lightning's logs as the job's: the values that `self.log` records in a step, and the loggers' files."""

import csv
import os
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.utilities import _log_hyperparams
from lightning.pytorch.utilities import rank_zero_only


class Logs:
    """Holds back what a step's passes log, and records the job's values in their place once the step is committed."""

    def __init__(self, trainer: Trainer) -> None:
        self.share: float | None = None
        """Of the pass that is running, if any."""
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._held: dict[str, list[tuple[torch.Tensor, int, float]]] = defaultdict(list)
        self._healed_totals: dict[str, list[float]] = {}  # A metric exists only once this process has logged it.
        self._results.update_metrics = self._on_log

    def close(self) -> None:
        del self._results.update_metrics

    def take(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The means and the sums for this step's commit."""
        means: dict[str, Any] = {}
        sums: dict[str, Any] = {}
        for key, entries in self._held.items():
            values, sizes, shares = zip(*entries, strict=True)
            sums[f"size {key}"] = sum(sizes)
            if self._results[key].meta.is_sum_reduction:
                sums[f"value {key}"] = sum(values)
            else:
                weighted = (value * share for value, share in zip(values, shares, strict=True))
                means[f"value {key}"] = sum(weighted) / sum(shares)
        self._held.clear()
        return means, sums

    def record(self, reduced: Mapping[str, Any]) -> None:
        for key in self._results:
            if (value := reduced.get(f"value {key}")) is not None:
                tensor = torch.tensor(float(value), device=self._trainer.strategy.root_device)
                self._on_log(key, tensor, reduced[f"size {key}"])

    def end_epoch(self) -> None:
        self._healed_totals = {}

    def on_writer(self, is_writer: bool) -> None:
        if not is_writer:
            for logger in self._file_loggers():
                logger.finalize("success")  # Flushes what it has written, which it could not do later.
            rank_zero_only.rank = 1
            return
        rank_zero_only.rank = 0
        for logger in self._file_loggers():
            if isinstance(logger, CSVLogger):
                _continue_file(logger)
        if self._trainer.enable_autolog_hparams:
            _log_hyperparams(self._trainer)

    def state_dict(self) -> dict[str, Any]:
        totals = {
            key: [float(metric.value), int(getattr(metric, "cumulated_batch_size", 0))]
            for key, metric in self._results.items()
            if metric.is_tensor and metric.meta.on_epoch and metric.update_called
        }
        latest = {name: float(value) for name, value in self._trainer._logger_connector._callback_metrics.items()}
        versions = [logger.version for logger in self._file_loggers()]
        return {"totals": {**totals, **self._healed_totals}, "latest": latest, "versions": versions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._results.reset()
        self._healed_totals = dict(state["totals"])
        latest = {name: torch.tensor(value) for name, value in state["latest"].items()}
        self._trainer._logger_connector._callback_metrics = latest
        for logger, version in zip(self._file_loggers(), state["versions"], strict=False):
            if logger.version != version:
                logger._version, logger._experiment = version, None

    def _on_log(self, key: str, value: Any, batch_size: int) -> None:
        metric = self._results[key]
        can_be_reduced = metric.is_tensor and (metric.meta.is_mean_reduction or metric.meta.is_sum_reduction)
        if self.share is not None and can_be_reduced:
            self._held[key].append((value.detach().float(), batch_size, self.share))
            return
        if key in self._healed_totals:
            metric.value, metric.cumulated_batch_size = map(torch.tensor, self._healed_totals.pop(key))
        type(self._results).update_metrics(self._results, key, value, batch_size)

    def _file_loggers(self) -> list[Any]:
        return [logger for logger in self._trainer.loggers if isinstance(logger, CSVLogger | TensorBoardLogger)]


def _continue_file(logger: CSVLogger) -> None:
    """A CSVLogger deletes the file that it finds, which here holds the earlier writers' rows."""
    path = Path(logger.log_dir, "metrics.csv")
    aside = path.with_suffix(".earlier")
    if path.exists():
        os.replace(path, aside)
    logger._experiment = None
    with warnings.catch_warnings(action="ignore"):  # It would say that the directory's files are deleted.
        writer = logger.experiment
    if aside.exists():
        os.replace(aside, path)
        with path.open(newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
