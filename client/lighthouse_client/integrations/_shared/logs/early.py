"""The files that the script opens before its first job, when the replicas can keep no notes yet.

Binary ones that its first hooks open are here too, since no notes can make those one process's.
"""

import contextlib
import weakref
from typing import Any


class Early:
    def __init__(self) -> None:
        self.of_one_process: set[str] = set()
        """Those to which a dataset or a logger appends."""
        self._emptied: set[str] = set()  # Each replica begins these anew, so nothing comes twice.
        self._appended: set[str] = set()
        self._files = weakref.WeakKeyDictionary[Any, tuple[str, int | None]]()

    def add(self, path: str, file: Any, mode: str) -> None:
        (self._appended if "a" in mode else self._emptied).add(path)
        with contextlib.suppress(OSError):
            self._files[file] = path, None if "+" in mode else file.tell()  # Reading moves the position too.

    def note_emptied(self, path: str) -> None:
        self._emptied.add(path)

    def open_files(self) -> list[tuple[Any, str]]:
        return [(each, path) for each, (path, _) in self._files.items() if not each.closed]

    def appended(self) -> set[str]:
        """But for those that have only been opened."""
        files = ((file, *each) for file, each in self._files.items() if not file.closed)
        unwritten = {path for file, path, start in files if start is None or file.tell() == start}
        return self._appended - self._emptied - unwritten
