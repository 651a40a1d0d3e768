"""The one kind of port that this package opens. It serves only callers that know its secret.

A caller is a stranger until its hello has come. Strangers get no thread and no byte, and hold few descriptors, briefly.
"""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable

from lighthouse_client.net import forks, handshake
from lighthouse_client.net.address import join_address
from lighthouse_client.net.handshake import HELLO_BYTES, Ticket
from lighthouse_client.net.sockets import hang_up, tune

MAX_CONNECTIONS = 4096
MAX_STRANGERS = 32
HELLO_TIMEOUT_S = 2.0

_BACKLOG = 4096


class Listener:
    """On a free port of `host`. Runs `serve(connection)` in a thread for each caller, and then closes the connection.

    Without a `secret`, it makes one.
    """

    def __init__(self, host: str, serve: Callable[[socket.socket], None], *, name: str, secret: str = "") -> None:
        self._socket = _listen(host)
        self.ticket = Ticket(join_address(host, self._socket.getsockname()[1]), secret or handshake.new_secret())
        self._serve = serve
        self._strangers: dict[socket.socket, tuple[float, bytearray]] = {}  # The deadline, and the hello so far.
        self._connections: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._admit, name=name, daemon=True)
        self._thread.start()

    def abort(self) -> None:
        """Refuse new connections and end the present ones, without blocking. `close()` must follow."""
        with self._lock:
            self._closed.set()
            for connection in (self._socket, *self._connections):
                hang_up(connection)

    def close(self) -> None:
        self.abort()
        self._thread.join(timeout=1)
        with self._lock:
            self._socket.close()

    def _admit(self) -> None:
        while not self._closed.is_set():
            ready = self._wait()
            for stranger, (deadline, _) in list(self._strangers.items()):
                # Read before a deadline counts: it may be this process that was held up.
                if stranger.fileno() in ready or time.monotonic() >= deadline:
                    self._hear(stranger)
            if self._socket.fileno() in ready:
                self._accept()
        for stranger in list(self._strangers):
            self._dismiss(stranger)

    def _wait(self) -> set[int]:
        poller = select.poll()
        with contextlib.suppress(ValueError):  # It has been closed.
            for each in (self._socket, *self._strangers):
                poller.register(each, select.POLLIN)
            first = min((deadline for deadline, _ in self._strangers.values()), default=None)
            return set(dict(poller.poll(None if first is None else max(first - time.monotonic(), 0) * 1000)))
        return set()

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:
            # Out of descriptors, most likely. Trying again at once would spin.
            self._closed.wait(0.05)
            return
        forks.hide(connection)
        connection.setblocking(False)
        self._strangers[connection] = (time.monotonic() + HELLO_TIMEOUT_S, bytearray())
        self._hear(connection)
        # The oldest goes, so that idle connections cannot keep a member out. One that is unlucky dials again.
        if len(self._strangers) > MAX_STRANGERS:
            self._dismiss(next(iter(self._strangers)))

    def _hear(self, stranger: socket.socket) -> None:
        deadline, hello = self._strangers[stranger]
        try:
            part = stranger.recv(HELLO_BYTES - len(hello))
            hello += part
            gone = not part
        except OSError as error:
            gone = not isinstance(error, BlockingIOError)
        if len(hello) == HELLO_BYTES and handshake.is_hello(bytes(hello), self.ticket):
            del self._strangers[stranger]
            self._start(stranger, bytes(hello))
        elif gone or len(hello) == HELLO_BYTES or time.monotonic() >= deadline:
            self._dismiss(stranger)

    def _dismiss(self, stranger: socket.socket) -> None:
        del self._strangers[stranger]
        stranger.close()

    def _start(self, connection: socket.socket, hello: bytes) -> None:
        with self._lock:
            if self._closed.is_set() or len(self._connections) >= MAX_CONNECTIONS:
                connection.close()
                return
            self._connections.add(connection)
        try:
            threading.Thread(target=self._run, args=(connection, hello), name=self._thread.name, daemon=True).start()
        except RuntimeError:
            self._forget(connection)

    def _run(self, connection: socket.socket, hello: bytes) -> None:
        try:
            with contextlib.suppress(OSError):
                tune(connection)
                # No timeout: a member whose GIL is held just now would not learn that it has been dropped.
                connection.setblocking(True)
                handshake.challenge(connection, self.ticket, hello)
                self._serve(connection)
        finally:
            self._forget(connection)

    def _forget(self, connection: socket.socket) -> None:
        with self._lock:
            self._connections.discard(connection)
            connection.close()


def _listen(host: str) -> socket.socket:
    family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    forks.hide(listener)
    listener.setblocking(False)
    # The kernel keeps a silent connection for a second. So a member arrives with its hello, however many come at once.
    with contextlib.suppress(AttributeError, OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
    return listener
