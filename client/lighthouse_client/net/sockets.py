"""TCP connections that another thread can end, and that forked children do not keep open."""

import contextlib
import errno
import os
import resource
import select
import socket
import threading
from collections.abc import Callable

from lighthouse_client.net import forks
from lighthouse_client.net.address import join_address, split_address


class Listener:
    """Runs `serve(connection)` in a thread for each connection, and closes the connection afterwards."""

    def __init__(self, host: str, serve: Callable[[socket.socket], None], *, name: str, max_connections: int) -> None:
        self._socket = listen(host, backlog=max_connections)
        self.address = address_of(self._socket, host)
        self._serve = serve
        self._max_connections = max_connections
        self._connections: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._accept, name=name, daemon=True)
        self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for connection in (self._socket, *self._connections):
                hang_up(connection)
        self._thread.join(timeout=1)
        self._socket.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection = accept(self._socket)
            except OSError:
                # Out of descriptors, most likely. Trying again at once would spin.
                self._closed.wait(0.05)
                continue
            with self._lock:
                if self._closed.is_set() or len(self._connections) >= self._max_connections:
                    connection.close()
                    continue
                self._connections.add(connection)
            try:
                threading.Thread(target=self._run, args=(connection,), name=self._thread.name, daemon=True).start()
            except RuntimeError:
                self._forget(connection)

    def _run(self, connection: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):
                self._serve(connection)
        finally:
            self._forget(connection)

    def _forget(self, connection: socket.socket) -> None:
        with self._lock:
            self._connections.discard(connection)
            connection.close()


class Dialer:
    """Holds one outgoing connection. `abort()` ends whatever blocks on it, connecting included, for good."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._socket: socket.socket | None = None
        self._lock = threading.RLock()
        self.aborted = False

    def connection(self, timeout_s: float | None = None) -> socket.socket:
        """Return the connection, made first if need be, with `timeout_s` as its timeout. Raises OSError."""
        if self.aborted:
            raise ConnectionAbortedError("aborted")
        connection = self._socket or self._connect(timeout_s)
        connection.settimeout(timeout_s)
        return connection

    def disconnect(self) -> None:
        """Close the connection. Only the thread that uses it may, or its descriptor could be reused under it."""
        with self._lock:
            if self._socket is not None:
                self._socket.close()
                self._socket = None

    def abort(self) -> None:
        with self._lock:
            self.aborted = True
            if self._socket is not None:
                hang_up(self._socket)

    def _connect(self, timeout_s: float | None) -> socket.socket:
        try:
            family, kind, _, _, address = socket.getaddrinfo(*split_address(self._address), type=socket.SOCK_STREAM)[0]
        except ValueError as error:
            raise OSError(str(error)) from None
        try:
            # Under the lock, so that abort() finds either no socket or one that a shutdown wakes.
            with self._lock:
                if self.aborted:
                    raise ConnectionAbortedError("aborted")
                connection = self._socket = socket.socket(family, kind)
                forks.hide(connection)
                _tune(connection)
                connection.setblocking(False)
                code = connection.connect_ex(address)
            if code == errno.EINPROGRESS:
                poller = select.poll()
                poller.register(connection, select.POLLOUT)
                if not poller.poll(None if timeout_s is None else timeout_s * 1000):
                    raise TimeoutError("timed out")
                code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
        except BaseException:
            self.disconnect()
            raise
        return connection


def allow_open_files(count: int) -> None:
    """Raise this process's soft limit to `count`, as far as its hard limit allows. The usual one is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def listen(host: str, *, backlog: int) -> socket.socket:
    """On a free port."""
    family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family, backlog=backlog)
    forks.hide(listener)
    return listener


def address_of(listener: socket.socket, host: str) -> str:
    return join_address(host, listener.getsockname()[1])


def accept(listener: socket.socket) -> socket.socket:
    connection, _ = listener.accept()
    forks.hide(connection)
    with contextlib.suppress(OSError):  # The caller has hung up already, which its first read will show.
        _tune(connection)
    return connection


def hang_up(connection: socket.socket) -> None:
    """Wake every thread that is blocked on a socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def read_exactly(connection: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (part := connection.recv(count - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += part
    return bytes(data)


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
