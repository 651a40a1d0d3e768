"""A copy of a file that only grows."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.logs.wrapping import stock_open

COMPARED_BYTES = 4 << 10  # Of the file's beginning, which a late replica writes anew.
_SPOOLED_BYTES = 1 << 20


class Backup:
    def __init__(self, path: str, copy: Path) -> None:
        self._path, self._copy = path, copy
        # What this process has appended since the copy had that size. The file may be emptied before it is copied.
        self._fresh: IO[bytes] | None = None
        self._size = 0
        self._has_warned = False

    @property
    def has_begun(self) -> bool:
        return self._fresh is not None

    def exists(self) -> bool:
        return self._copy.exists()

    def record(self, data: bytes) -> None:
        if self._fresh is not None:
            self._fresh.write(data)

    def level(self, *, restores: bool = False) -> None:
        """Bring the copy up to the file. If the file has lost something, the copy keeps that, or `restores` it."""
        fresh, self._fresh = self._fresh or spool(), spool()
        with fresh, stock_open(self._copy, "a+b") as copy, self._reading() as file:
            start, size = self._size, copy.tell()
            is_whole = file.seek(0, os.SEEK_END) >= max(size, start + fresh.tell())
            if is_whole := is_whole and _head(file, size) == _head(copy, size):
                _append(file, size, copy)
            else:
                fresh.seek(0)
                copy.seek(start)
                if (data := fresh.read()) not in copy.read():  # Another process may have copied it.
                    copy.write(data)
            if restores and not is_whole:
                with stock_open(self._copy.with_suffix(".replaced"), "wb") as replaced:
                    _append(file, 0, replaced)
                with stock_open(self._path, "wb") as restored:
                    _append(copy, 0, restored)
            self._size = copy.seek(0, os.SEEK_END)
        if not (is_whole or self._has_warned):
            self._has_warned = True
            logger.warning(
                "%s has been emptied or removed, as by a replica that runs the script from its start. Once a replica "
                "has joined, it is put back from %s",
                *(self._path, self._copy),
            )

    def begin_anew(self) -> None:
        """After any process's `drop`."""
        self._fresh, self._size = None, 0

    def drop(self) -> None:
        self._copy.unlink(missing_ok=True)

    def _reading(self) -> IO[bytes]:
        return stock_open(self._path if os.path.exists(self._path) else os.devnull, "rb")


def spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(_SPOOLED_BYTES)


def _append(source: IO[bytes], start: int, target: IO[bytes]) -> None:
    source.seek(start)
    shutil.copyfileobj(source, target)


def _head(file: IO[bytes], size: int) -> bytes:
    return os.pread(file.fileno(), min(size, COMPARED_BYTES), 0)
