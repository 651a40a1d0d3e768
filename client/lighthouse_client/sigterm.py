"""Hearing SIGTERM, or another signal to stop, at once, whatever the main thread is doing.

Python runs a handler only in the main thread, between bytecodes, so a long call into C would delay it. The
interpreter's own C handler writes each signal's number to the wakeup descriptor immediately, and a thread of
ours reads that. A process has only one such descriptor, so all watches share one `_Hook`.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable
from types import FrameType

from lighthouse_client.errors import ConfigurationError

_FROM_HANDLER = 0x80  # Added to a signal's number by our own handler. No signal's number is as high.
# These cannot be caught, or mean that the process has crashed and must not go on.
_UNUSABLE = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT")


def parse_signals(given: int | str | Iterable[int | str]) -> frozenset[int]:
    """The numbers of signals that are given as numbers or as names, such as "SIGUSR1" or "usr1,term"."""
    if isinstance(given, str):
        given = given.replace(",", " ").split()
    return frozenset(map(_parse_signal, given if isinstance(given, Iterable) else [given]))


def _parse_signal(given: int | str) -> int:
    text = str(given).strip().upper()
    try:
        found = signal.Signals(int(text)) if text.isdecimal() else signal.Signals["SIG" + text.removeprefix("SIG")]
    except (KeyError, ValueError):
        raise ConfigurationError(f"{given!r} is not a signal; name one such as SIGTERM or SIGUSR1") from None
    if found.name in _UNUSABLE:
        raise ConfigurationError(f"{found.name} cannot serve as a signal to stop; use one such as SIGTERM or SIGUSR1")
    return found


class SigtermWatch:
    """While started, runs `callback` in a background thread on each of `signals`, which no longer end the process.

    An earlier Python handler still runs. Forked children behave as if there were no watch.
    """

    def __init__(self, callback: Callable[[], None], signals: Iterable[int | str] = (signal.SIGTERM,)) -> None:
        self.signals = parse_signals(signals)
        self._callback = callback

    def start(self) -> None:
        global _hook
        if not _in_main_thread():
            raise ConfigurationError("SIGTERM and other signals can be taken only in the main thread; start this there")
        if _hook is None:
            _hook = _Hook()
        if self not in _hook.watches:
            _hook.watches.append(self)
        _hook.install(self.signals)

    def stop(self) -> None:
        """Give the signals back that no other watch needs. It may be called twice, and from any thread."""
        global _hook
        if (hook := _hook) is None:
            return
        with contextlib.suppress(ValueError):
            hook.watches.remove(self)
        # Another thread cannot restore anything, but a hook without watches acts as the earlier handler did.
        if not _in_main_thread():
            return
        if hook.watches:
            hook.restore_unwatched()
        else:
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

    def watching(self, number: int) -> list[SigtermWatch]:
        return [watch for watch in list(self.watches) if number in watch.signals]

    def taken_signals(self) -> set[int]:
        return {handler.number for handler in self._handlers}

    def install(self, numbers: Iterable[int]) -> None:
        if (found := self._take_descriptor()) != self._writer.fileno():
            self._earlier_descriptor = found
        for number in numbers:
            if signal.getsignal(number) not in self._handlers:
                self._handlers.append(_Handler(self, number))
                signal.signal(number, self._handlers[-1])

    def restore_unwatched(self) -> None:
        for number in self.taken_signals():
            if not self.watching(number):
                while isinstance(handler := signal.getsignal(number), _Handler) and handler in self._handlers:
                    signal.signal(number, handler.earlier)

    def remove(self, *, forked: bool = False) -> None:
        self.watches.clear()
        self.restore_unwatched()
        found = signal.set_wakeup_fd(-1)
        ours = found == self._writer.fileno()
        with contextlib.suppress(OSError, ValueError):  # Its owner may have closed it meanwhile.
            signal.set_wakeup_fd(self._earlier_descriptor if ours else found)
        # Whoever displaced our descriptor may put it back one day, so then it has to stay open.
        if ours or found == -1 or forked:
            self._writer.close()
        if forked:
            self._reader.close()

    def wake_if_displaced(self, number: int) -> None:
        """An event loop may have taken the descriptor since. Then the handler is all that we have."""
        found = self._take_descriptor()
        if found == self._writer.fileno():
            return
        if found == -1:
            self._earlier_descriptor = -1
        else:
            signal.set_wakeup_fd(found)
        with contextlib.suppress(OSError):
            self._writer.send(bytes([_FROM_HANDLER + number]))

    def _take_descriptor(self) -> int:
        return signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)

    def _read(self) -> None:
        with self._reader:
            while numbers := self._reader.recv(64):
                for number in numbers:
                    if number < _FROM_HANDLER and self._earlier_descriptor != -1:
                        with contextlib.suppress(OSError):
                            os.write(self._earlier_descriptor, bytes([number]))
                    for watch in self.watching(number % _FROM_HANDLER):
                        threading.Thread(target=watch._callback, name="lighthouse-on-sigterm", daemon=True).start()


class _Handler:
    """One link in the chain of Python handlers. Others may keep it, and call or restore it after we have gone."""

    def __init__(self, hook: _Hook, number: int) -> None:
        self.number = number
        self._hook = hook
        earlier = signal.getsignal(number)
        self.earlier = signal.SIG_DFL if earlier is None else earlier  # None: set outside Python, and out of reach.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        watched = bool(self._hook.watching(number))
        if watched:
            self._hook.wake_if_displaced(number)
        # Python's own handler of SIGINT raises KeyboardInterrupt, which would end the process as the default does.
        if callable(self.earlier) and not (watched and self.earlier is signal.default_int_handler):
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
    _forking.mask = None if _hook is None else signal.pthread_sigmask(signal.SIG_BLOCK, _hook.taken_signals())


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
