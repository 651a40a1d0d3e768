"""Waits for another replica's work on a file. It may be frozen, and must not stop this one, so each wait has an end."""

import contextlib
import fcntl
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

_PATIENCE_S, _POLL_S = 2.0, 0.0001
_TURN_S = 0.25  # The other replica may keep its file open, as through an evaluation.


class Rewrites:
    """Has the replicas take turns at a file that each writes whole. At once, the longer text's end would remain."""

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._locked = weakref.WeakValueDictionary[str, Any]()

    def __contains__(self, path: str) -> bool:
        return path in self._paths

    def open(self, path: str, open_it: Callable[..., Any]) -> Any:
        """For writing, or for reading one that this process has written. Its turn lasts until the file is closed."""
        self._paths.add(path)
        _unlock(self._locked.get(path))
        opened = self._locked[path] = open_it(opener=_open_in_turn)
        return opened

    def release(self) -> None:
        """The script keeps these files open."""
        while self._locked:
            _unlock(self._locked.popitem()[1])


def wait_until(condition: Callable[[], bool], patience_s: float = _PATIENCE_S, poll_s: float = _POLL_S) -> bool:
    """Returns False if it has given up."""
    deadline = time.monotonic() + patience_s
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(poll_s)
    return holds


def lock(descriptor: int, kind: int = fcntl.LOCK_EX, patience_s: float = _PATIENCE_S) -> None:
    """Until it is closed. Some disks have no locks."""

    def is_done() -> bool:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    wait_until(is_done, patience_s)


def _open_in_turn(path: str, flags: int) -> int:
    descriptor = os.open(path, flags & ~os.O_TRUNC, 0o666)
    lock(descriptor, fcntl.LOCK_EX if flags & os.O_TRUNC else fcntl.LOCK_SH, _TURN_S)
    if flags & os.O_TRUNC:
        os.ftruncate(descriptor, 0)
    return descriptor


def _unlock(file: Any) -> None:
    if file is not None:
        with contextlib.suppress(OSError, ValueError):  # It may be closed.
            fcntl.flock(file, fcntl.LOCK_UN)
