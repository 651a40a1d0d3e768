"""Hearing SIGTERM at once, whatever the main thread is doing.

Python runs a handler only in the main thread, between bytecodes, so a long call into C would delay it. The
interpreter's own C handler writes each signal's number to the wakeup descriptor immediately, and a thread of
ours reads that. A process has one handler and one such descriptor, so all watches share one `_Hook`.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType

from lighthouse_client.errors import ConfigurationError

_FROM_HANDLER = 0  # No signal has this number.


class SigtermWatch:
    """While started, runs `callback` in a background thread on each SIGTERM, which no longer ends the process.

    An earlier Python handler still runs. Forked children behave as if there were no watch.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def start(self) -> None:
        global _hook
        if not _in_main_thread():
            raise ConfigurationError("SIGTERM can be taken only in the main thread; start this there")
        if _hook is None:
            _hook = _Hook()
        if self not in _hook.watches:
            _hook.watches.append(self)
        _hook.install()

    def stop(self) -> None:
        """Give SIGTERM back, unless other watches are active. It may be called twice, and from any thread."""
        global _hook
        if (hook := _hook) is None:
            return
        with contextlib.suppress(ValueError):
            hook.watches.remove(self)
        # Another thread cannot restore anything, but a hook without watches acts as the earlier handler did.
        if not hook.watches and _in_main_thread():
            _hook = None
            hook.remove()


class _Hook:
    def __init__(self) -> None:
        self.watches: list[SigtermWatch] = []
        self._handlers: list[_Handler] = []
        self._earlier_descriptor = -1
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(True)  # Whatever socket.setdefaulttimeout() says.
        self._writer.setblocking(False)
        threading.Thread(target=self._read, name="lighthouse-sigterm", daemon=True).start()

    def install(self) -> None:
        if (found := self._take_descriptor()) != self._writer.fileno():
            self._earlier_descriptor = found
        if signal.getsignal(signal.SIGTERM) not in self._handlers:
            self._handlers.append(_Handler(self))
            signal.signal(signal.SIGTERM, self._handlers[-1])

    def remove(self, *, forked: bool = False) -> None:
        self.watches.clear()
        while isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler) and handler in self._handlers:
            signal.signal(signal.SIGTERM, handler.earlier)
        found = signal.set_wakeup_fd(-1)
        ours = found == self._writer.fileno()
        with contextlib.suppress(OSError, ValueError):  # Its owner may have closed it meanwhile.
            signal.set_wakeup_fd(self._earlier_descriptor if ours else found)
        # Whoever displaced our descriptor may put it back one day, so then it has to stay open.
        if ours or found == -1 or forked:
            self._writer.close()
        if forked:
            self._reader.close()

    def wake_if_displaced(self) -> None:
        """An event loop may have taken the descriptor since. Then the handler is all that we have."""
        found = self._take_descriptor()
        if found == self._writer.fileno():
            return
        if found == -1:
            self._earlier_descriptor = -1
        else:
            signal.set_wakeup_fd(found)
        with contextlib.suppress(OSError):
            self._writer.send(bytes([_FROM_HANDLER]))

    def _take_descriptor(self) -> int:
        return signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)

    def _read(self) -> None:
        with self._reader:
            while numbers := self._reader.recv(64):
                for number in numbers:
                    if number != _FROM_HANDLER and self._earlier_descriptor != -1:
                        with contextlib.suppress(OSError):
                            os.write(self._earlier_descriptor, bytes([number]))
                    for watch in list(self.watches) if number in (signal.SIGTERM, _FROM_HANDLER) else ():
                        threading.Thread(target=watch._callback, name="lighthouse-on-sigterm", daemon=True).start()


class _Handler:
    """One link in the chain of Python handlers. Others may keep it, and call or restore it after we have gone."""

    def __init__(self, hook: _Hook) -> None:
        self._hook = hook
        earlier = signal.getsignal(signal.SIGTERM)
        self.earlier = signal.SIG_DFL if earlier is None else earlier  # None: set outside Python, and out of reach.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        watched = bool(self._hook.watches)
        if watched:
            self._hook.wake_if_displaced()
        if callable(self.earlier):
            self.earlier(number, frame)
        elif not watched and self.earlier == signal.SIG_DFL and signal.getsignal(number) is self:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


_hook: _Hook | None = None
_forking = threading.local()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _before_fork() -> None:
    # A child that is terminated in its first instant would otherwise write to the parent's descriptor.
    _forking.mask = None if _hook is None else signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    global _hook
    hook, _hook = _hook, None
    try:
        if hook is not None:
            hook.remove(forked=True)
    finally:
        _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
