"""A connection to a round's TCPStore that never holds its caller.

A TCPStore call can block past its timeout when the host is frozen, and cannot be interrupted. So every call runs
in a thread of the link's own, which the caller can walk away from, and none of them waits for a key.
"""

import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, TypeVar

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

Result = TypeVar("Result")

_PREFIX = "lighthouse/agent"  # Workers use the same store with no prefix.
_SLICE_S = 0.05
_GRACE_S = 1.0  # For an answer that is on its way when the round ends.


class RoundOverError(RuntimeError):
    """The round has ended, or its store has gone."""


def listen(host: str) -> socket.socket:
    """A socket on which this node would serve the next round's store. An empty host stands for every interface."""
    both = not host and socket.has_dualstack_ipv6()
    if both or ":" in host:
        address = socket.getaddrinfo(host or "::", 0, socket.AF_INET6, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=socket.AF_INET6, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    return socket.create_server((host, 0), backlog=socket.SOMAXCONN)


class StoreLink:
    """With a `listener`, this node serves the store on it. `ended` says whether the round is known to be over."""

    def __init__(
        self, host: str, port: int, listener: socket.socket | None, timeout_s: float, ended: Callable[[], bool]
    ) -> None:
        self.lost = False
        self.problem = "it does not answer"
        self._ended = ended
        self._closed = threading.Event()
        self._calls: queue.SimpleQueue[tuple[Callable[[Store], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._work, args=(host, port, listener, timeout_s), name="lighthouse-store", daemon=True
        )
        self._thread.start()

    def over(self) -> bool:
        return self.lost or self._ended()

    def submit(self, operation: Callable[[Store], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((operation, future))
        return future

    def call(self, operation: Callable[[Store], Result], deadline: float) -> Result:
        """Raises TimeoutError or RoundOverError, if there is no answer by `deadline` or by the end of the round."""
        if self.lost:
            raise RoundOverError("the round's store has gone")
        future, patient_until = self.submit(operation), time.monotonic() + _GRACE_S
        while not wait([future], _SLICE_S).done:
            if time.monotonic() < patient_until:
                continue
            if self.over():
                self.lost = True
                raise RoundOverError("the round has ended")
            if time.monotonic() >= deadline:
                raise TimeoutError
        if (error := future.exception()) is not None:
            self.lost = True
            raise RoundOverError(f"the round's store has gone: {_first_line(error)}")
        return future.result()

    def until(self, condition: Callable[[Store], bool], deadline: float) -> None:
        started = time.monotonic()
        while not self.call(condition, deadline):
            if self.over():
                raise RoundOverError("the round has ended")
            if (now := time.monotonic()) >= deadline:
                raise TimeoutError
            time.sleep(min(0.002 + (now - started) / 10, 0.25))

    def close(self) -> None:
        self.lost = True
        self._closed.set()
        self._calls.put(None)
        self._thread.join(_GRACE_S)  # A thread that comes back from torch during the interpreter's exit aborts it.

    def _work(self, host: str, port: int, listener: socket.socket | None, timeout_s: float) -> None:
        store: Store | None = None
        while call := self._calls.get():
            operation, future = call
            try:
                if store is None:
                    store = PrefixStore(_PREFIX, self._open(host, port, listener, timedelta(seconds=timeout_s)))
                future.set_result(operation(store))
            except Exception as error:
                # Without its traceback, which would keep the store serving.
                future.set_exception(RuntimeError(_first_line(error)))

    def _open(self, host: str, port: int, listener: socket.socket | None, timeout: timedelta) -> TCPStore:
        if listener is not None:
            own = listener.getsockname()[0]
            own = "127.0.0.1" if own in ("::", "0.0.0.0") else host
            descriptor = listener.detach()
            return TCPStore(own, port, None, True, timeout, wait_for_workers=False, master_listen_fd=descriptor)
        # torch would retry loudly, and for longer than it is told.
        while not self._closed.is_set() and not self._ended():
            try:
                socket.create_connection((host, port), _GRACE_S).close()
            except OSError as error:
                self.problem = str(error)
                self._closed.wait(2 * _SLICE_S)
            else:
                return TCPStore(host, port, None, False, timeout)
        raise RoundOverError(self.problem)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
