"""How long the files are to which the writer appends. A replica that starts late may empty one as if training began."""

import contextlib
import json
import os
from pathlib import Path

_MAX_FILES = 100  # Each is looked at in every step.


class Sizes:
    """`record` is beside the job's checkpoints, for the next writer and for replicas that start later."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._sizes: dict[str, int] = {}
        self._recorded: dict[str, int] = {}

    def follow(self, name: object) -> None:
        if isinstance(name, str | os.PathLike) and len(self._sizes) < _MAX_FILES:
            self._sizes.setdefault(os.path.abspath(name), 0)

    def forget(self, name: object) -> None:
        """This process has emptied it in the course of training, as one plain process would."""
        if self._sizes and isinstance(name, str | os.PathLike):
            self._sizes.pop(os.path.abspath(name), None)

    def shrunken(self) -> list[str]:
        """Since the last call. A file that is gone has been moved on purpose."""
        before, self._sizes = self._sizes, {}
        for name in before:
            with contextlib.suppress(OSError):
                self._sizes[name] = os.path.getsize(name)
        return [name for name, size in self._sizes.items() if size < before[name]]

    def load(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # The writer may be at work on it.
            self._sizes |= json.loads(self._record.read_text())

    def record(self) -> None:
        if self._sizes != self._recorded:
            self._recorded = dict(self._sizes)
            with contextlib.suppress(OSError):
                self._record.parent.mkdir(parents=True, exist_ok=True)
                self._record.write_text(json.dumps(self._sizes))

    def drop_record(self) -> None:
        """Of an earlier run."""
        with contextlib.suppress(OSError):
            self._record.unlink()
