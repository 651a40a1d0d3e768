"""Stands between the script and the bytes of one open file."""

import contextlib
import fcntl
import io
import os
from collections.abc import Callable
from typing import IO, Any

from lighthouse_client.integrations._shared.logs.log import Log
from lighthouse_client.integrations._shared.logs.notes import Turn

_METHODS = ("write", "seek", "truncate", "close")


class Stream:
    """`take(stream, data)` returns whether a write goes to the file. `rewrites(log)`: the file does not only grow.

    It sets methods on the file's buffer, which also a `csv.writer` reaches that was made before.
    """

    def __init__(
        self, file: Any, log: Log, take: Callable[["Stream", bytes], bool], rewrites: Callable[[Log], None]
    ) -> None:
        self.log, self._take, self._rewrites = log, take, rewrites
        self.turn: Turn | None = None
        self.instead: IO[bytes] | None = None
        """Where the writes of that turn go, if not to the file."""
        self.is_own = False
        """Each process writes other lines."""
        self.is_marked = False
        """With the log's `open_mark`."""
        self._is_kept_open = False
        self._is_text, self._appends = isinstance(file, io.TextIOWrapper), "a" in file.mode
        if self._is_text:
            file.reconfigure(write_through=True)
        self._buffer: Any = getattr(file, "buffer", file)
        self._stock = type(self._buffer)
        self._set_appending(True)  # Or a replica would write where it has last been.
        vars(self._buffer).update({name: getattr(self, f"_{name}") for name in _METHODS})

    @staticmethod
    def is_before(file: Any) -> bool:
        return "write" in vars(getattr(file, "buffer", file))

    def flush(self) -> None:
        if not self._buffer.closed:
            self._is_kept_open = True
            self._buffer.flush()
            self._unmark()

    def _write(self, data: Any) -> int:
        if not (self._buffer.closed or self._take(self, data)):
            return memoryview(data).nbytes
        count: int = self._stock.write(self._buffer, data)
        # The others take the entry for written, so it must outlast this process.
        if not self._is_text or (self._is_kept_open and data.endswith(b"\n")):
            self._buffer.flush()
        return count

    def _seek(self, *arguments: int) -> Any:
        if not self._appends:
            self._step_aside()
        return self._stock.seek(self._buffer, *arguments)

    def _truncate(self, *arguments: int | None) -> Any:
        self._step_aside()
        return self._stock.truncate(self._buffer, *arguments)

    def _close(self) -> None:
        self._stock.close(self._buffer)
        self._unmark()

    def _unmark(self) -> None:
        if self.is_marked:
            self.is_marked = False
            with contextlib.suppress(OSError):
                self.log.open_mark.unlink()

    def _step_aside(self) -> None:
        vars(self._buffer).update({name: getattr(self._stock, name).__get__(self._buffer) for name in _METHODS})
        self.flush()
        self._set_appending(self._appends)
        self._rewrites(self.log)

    def _set_appending(self, is_on: bool) -> None:
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(self._buffer, fcntl.F_GETFL) & ~os.O_APPEND
            fcntl.fcntl(self._buffer, fcntl.F_SETFL, flags | (os.O_APPEND * is_on))
