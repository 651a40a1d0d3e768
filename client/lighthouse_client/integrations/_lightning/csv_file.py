"""A CSVLogger's file, which each writer goes on with."""

import csv
import functools
import warnings
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger

from lighthouse_client.integrations._lightning import private

_ROWS_COMPARED = 10_000


class CsvFile:
    def __init__(self, logger: CSVLogger) -> None:
        self.rows = 0
        """How many this member has been given for it. The file also has those that only the writer was given."""
        self._logger, self._number = logger, 0
        private.flush_each_row(logger)  # The others keep a row only until the next commit.

    def numbered(self, log_row: Callable[[], object]) -> Callable[[], None]:
        self.rows += 1
        return functools.partial(self._log, self.rows - 1, log_row)

    def go_on(self) -> None:
        """A CSVLogger deletes the file that it finds. The last writer may have got to some of the next rows."""
        logger = self._logger
        if not (path := Path(logger.log_dir, "metrics.csv")).exists():
            return
        private.reopen(logger, logger.version)
        aside = path.replace(path.with_suffix(".earlier"))
        try:
            with warnings.catch_warnings(action="ignore"):  # It would say that the directory's files are deleted.
                writer = logger.experiment
        finally:
            aside.replace(path)
        written = defaultdict[object, list[int]](list)
        with path.open(newline="") as file:
            for number, row in deque(enumerate(rows := csv.DictReader(file)), _ROWS_COMPARED):
                written[_filled(row)].append(number)
            writer.metrics_keys = list(rows.fieldnames or ())

        def log_once(metrics: Any, step: int | None = None) -> None:
            type(writer).log_metrics(writer, metrics, step)
            equal = written.get(_filled(writer.metrics[-1]), [])
            if later := [each for each in equal if each >= self._number]:  # One process may log the same row twice.
                equal.remove(later[0])
                writer.metrics.pop()

        writer.log_metrics = log_once

    def _log(self, number: int, log_row: Callable[[], object]) -> None:
        self._number = number
        log_row()


def _filled(row: dict[str, Any]) -> frozenset[tuple[str, str]]:
    return frozenset((name, str(value)) for name, value in row.items() if value != "")
