"""Outgoing TCP connections that another thread can end, and that forked children do not keep open."""

import contextlib
import errno
import os
import resource
import select
import socket
import threading

from lighthouse_client.net import forks, handshake
from lighthouse_client.net.address import split_address
from lighthouse_client.net.handshake import Ticket

_ATTEMPTS = 5  # A listener hangs up on a member whose hello is late, since it cannot tell it from a stranger.


class Dialer:
    """Holds one connection to a `Listener`. `abort()` ends whatever blocks on it, connecting included, for good."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._socket: socket.socket | None = None
        self._lock = threading.RLock()
        self.aborted = False

    def connection(self, timeout_s: float | None = None) -> socket.socket:
        """Return the connection, made first if need be, with `timeout_s` as its timeout. Raises OSError."""
        if self.aborted:
            raise ConnectionAbortedError("aborted")
        connection = self._socket or self._enter(timeout_s)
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

    def _enter(self, timeout_s: float | None) -> socket.socket:
        for _ in range(_ATTEMPTS):
            connection = self._connect(timeout_s)
            try:
                connection.settimeout(timeout_s)
                handshake.introduce(connection, self._ticket)
                return connection
            except BaseException as error:
                self.disconnect()
                if not isinstance(error, ConnectionError):
                    raise
        raise PermissionError("the listener hangs up: it has another secret, or too many connections")

    def _connect(self, timeout_s: float | None) -> socket.socket:
        try:
            host, port = split_address(self._ticket.address)
            family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        except ValueError as error:
            raise OSError(str(error)) from None
        try:
            # Under the lock, so that abort() finds either no socket or one that a shutdown wakes.
            with self._lock:
                if self.aborted:
                    raise ConnectionAbortedError("aborted")
                connection = self._socket = socket.socket(family, kind)
                forks.hide(connection)
                tune(connection)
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


def hang_up(connection: socket.socket) -> None:
    """Wake every thread that is blocked on a socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
