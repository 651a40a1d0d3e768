"""A copy of a file that only grows."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from lighthouse_client.integrations._shared.logs.wrapping import stock_open

_COMPARED_BYTES = 4 << 10  # Of the file's beginning, which a late replica writes anew.
_SPOOLED_BYTES = 1 << 20


def spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(_SPOOLED_BYTES)


class Backup:
    def __init__(self, path: str, copy: Path) -> None:
        self.fresh: IO[bytes] | None = None
        """What this process has appended since `begin`. The file may be emptied before that has been copied."""
        self.replaced = copy.with_suffix(".replaced")
        self._path, self._copy, self._start = path, copy, 0

    def exists(self) -> bool:
        return self._copy.exists()

    def begin(self) -> None:
        """Right after `level`."""
        self.fresh, self._start = spool(), self._copy.stat().st_size

    def level(self) -> bool:
        """Bring the copy up to the file, or if the file has lost something, put that back and return True."""
        with self.fresh or spool() as fresh, stock_open(self._copy, "a+b") as copy:
            self.fresh, start, self._start, size = None, self._start, 0, copy.tell()
            with stock_open(self._path, "a+b") as file:
                is_whole = file.tell() >= max(size, start + fresh.tell())
                if is_whole and _head(file, size) == _head(copy, size):
                    append(file, size, copy)
                    return False
                fresh.seek(0)
                copy.seek(start)
                if (data := fresh.read()) not in copy.read():  # Another process may have copied it.
                    copy.write(data)
                with stock_open(self.replaced, "wb") as replaced:
                    append(file, 0, replaced)
                file.truncate(0)
                append(copy, 0, file)
        return True

    def drop(self) -> None:
        self.fresh, self._start = None, 0
        self._copy.unlink(missing_ok=True)


def _head(file: IO[bytes], size: int) -> bytes:
    return os.pread(file.fileno(), min(size, _COMPARED_BYTES), 0)


def append(source: IO[bytes], start: int, target: IO[bytes]) -> None:
    source.seek(start)
    shutil.copyfileobj(source, target)
