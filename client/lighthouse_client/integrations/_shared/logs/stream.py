"""Stands between the script and the bytes of one open text file."""

import contextlib
import fcntl
import os
from functools import partial
from typing import IO, Any, Protocol

from lighthouse_client.integrations._shared.logs.log import Log
from lighthouse_client.integrations._shared.logs.notes import Turn

_METHODS = ("write", "seek", "truncate", "close")


class Script(Protocol):
    def take(self, stream: "Stream", data: bytes) -> bytes:
        """Returns what goes to the file."""

    def before_reading(self, log: Log) -> None: ...

    def note_replaced(self, log: Log) -> None: ...


class Stream:
    """It sets methods on the file's buffer, which also a `csv.writer` reaches that was made before."""

    def __init__(self, file: Any, log: Log, script: Script) -> None:
        self.log, self._script = log, script
        self.turn: tuple[Turn, int] | None = None
        """And the place in it."""
        self.instead: IO[bytes] | None = None
        """Where the writes of that turn go, if not to the file."""
        self.is_own = False
        """Each process writes other lines."""
        self.is_marked = False
        """The log has noted that its owner has it open."""
        self._is_kept_open = False
        file.reconfigure(write_through=True)
        self._buffer, self._stock, self._appends = file.buffer, type(file.buffer), "a" in file.mode
        self._set_appending(True)  # Or a replica would write where it has last been.
        vars(self._buffer).update({name: getattr(self, f"_{name}") for name in _METHODS})

    @staticmethod
    def is_before(file: Any) -> bool:
        return "write" in vars(file.buffer)

    def flush(self) -> None:
        if not self._buffer.closed:
            self._is_kept_open = True
            self._buffer.flush()
            self._unmark()

    def _write(self, data: bytes) -> int:
        self._stock.write(self._buffer, new := data if self._buffer.closed else self._script.take(self, data))
        # The others take the entry for written, so it must outlast this process.
        if self._is_kept_open and new.endswith(b"\n"):
            self._buffer.flush()
        return len(data)

    def _seek(self, *arguments: int) -> Any:
        if self._appends:
            self._script.before_reading(self.log)
        else:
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
                self.log.unmark()

    def _step_aside(self) -> None:
        vars(self._buffer).update({name: partial(getattr(self._stock, name), self._buffer) for name in _METHODS})
        self.flush()
        self._set_appending(self._appends)
        self._script.note_replaced(self.log)

    def _set_appending(self, is_on: bool) -> None:
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(self._buffer, fcntl.F_GETFL) & ~os.O_APPEND
            fcntl.fcntl(self._buffer, fcntl.F_SETFL, flags | (os.O_APPEND * is_on))
