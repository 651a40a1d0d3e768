"""A copy of a file that only grows."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.logs.wrapping import stock_open

_COMPARED_BYTES = 4 << 10  # Of the file's beginning, which a late replica writes anew.
_SPOOLED_BYTES = 1 << 20


class Backup:
    def __init__(self, path: str, copy: Path) -> None:
        self._path, self._copy, self._replaced = path, copy, copy.with_suffix(".replaced")
        # What this process has appended since the copy had that size. The file may be emptied before it is copied.
        self._fresh: IO[bytes] | None = None
        self._size = 0
        self._has_warned = False

    @property
    def has_begun(self) -> bool:
        return self._fresh is not None

    def exists(self) -> bool:
        """The writer may have dropped it."""
        if not (is_there := self._copy.exists()):
            self._fresh = None
        return is_there

    def record(self, data: bytes) -> None:
        if self._fresh is not None:
            self._fresh.write(data)

    def level(self) -> None:
        """Bring the copy up to the file, or if the file has lost something, put that back."""
        fresh, self._fresh = self._fresh or spool(), spool()
        with fresh, stock_open(self._copy, "a+b") as copy, stock_open(self._path, "a+b") as file:
            start = min(self._size, size := copy.tell())
            if is_whole := file.tell() >= max(size, start + fresh.tell()) and _head(file, size) == _head(copy, size):
                append(file, size, copy)
            else:
                fresh.seek(0)
                copy.seek(start)
                if (data := fresh.read()) not in copy.read():  # Another process may have copied it.
                    copy.write(data)
                with stock_open(self._replaced, "wb") as replaced:
                    append(file, 0, replaced)
                file.truncate(0)
                append(copy, 0, file)
            self._size = copy.tell()
        if not (is_whole or self._has_warned):
            self._has_warned = True
            logger.warning(
                "%s had been emptied or removed, as by a replica that ran the script from its start, and is whole "
                "again. What it held instead is in %s",
                *(self._path, self._replaced),
            )

    def drop(self) -> None:
        self._fresh = None
        self._copy.unlink(missing_ok=True)


def spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(_SPOOLED_BYTES)


def append(source: IO[bytes], start: int, target: IO[bytes]) -> None:
    source.seek(start)
    shutil.copyfileobj(source, target)


def _head(file: IO[bytes], size: int) -> bytes:
    return os.pread(file.fileno(), min(size, _COMPARED_BYTES), 0)
