"""The HTTP server: listening sockets, TLS, and the bounds on slow callers that uvicorn lacks."""

import asyncio
import contextlib
import functools
import logging
import socket
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from lighthouse.api.serving.acceptor import Acceptor

logger = logging.getLogger("lighthouse")

BACKLOG = 65_535  # When an instance goes, all of its callers arrive at once. The kernel caps this at somaxconn.
KEEP_ALIVE_S = 620  # Above heartbeat intervals, and above the time for which load balancers keep idle connections.
_UNREAD_TIMEOUT_MS = 120_000
_SWEEPS_PER_TIMEOUT = 4
_CHECK_S = 10.0


def listen(host: str, port: int) -> list[socket.socket]:
    """A socket for each of the host's addresses. `::` takes IPv4 too. Raises OSError."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    listeners: list[socket.socket] = []
    for family, address in sorted({(entry[0], entry[4]) for entry in found}):
        try:
            listener = socket.create_server(
                (address[0], port, *address[2:]),
                family=family,
                backlog=BACKLOG,
                dualstack_ipv6=address[0] == "::" and socket.has_dualstack_ipv6(),
            )
        except OSError:
            if listeners and family == socket.AF_INET6:  # Hosts files list ::1 even where IPv6 is off.
                continue
            raise
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Drops callers that never read their answer.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_TIMEOUT_MS)
        port = listener.getsockname()[1]
        listeners.append(listener)
    return listeners


class Certificate:
    """A certificate and its key, which are loaded again when their files change. Raises ValueError."""

    def __init__(self, cert_path: str, key_path: str) -> None:
        self._paths = (cert_path, key_path)
        self._content = self._read()
        self.context = self._load(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))

    def refresh(self) -> None:
        try:
            before, self._content = self._content, self._read()
        except ValueError:
            return  # The files are being swapped.
        if self._content != before:
            try:
                self._load(
                    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                )  # A trial, since a failed load leaves a context half changed.
                self._load(self.context)
            except ValueError as error:
                logger.error("%s; the earlier certificate stays in use", error)
            else:
                logger.info("the TLS certificate was read again")

    def _read(self) -> list[bytes]:
        try:
            return [Path(path).read_bytes() for path in self._paths]
        except OSError as error:
            raise ValueError(f"the TLS file {error.filename} cannot be read: {error.strerror}") from None

    def _load(self, context: ssl.SSLContext) -> ssl.SSLContext:
        cert_path, key_path = self._paths
        try:
            context.load_cert_chain(cert_path, key_path, password="")  # With none, OpenSSL would prompt for one.
        except OSError as error:
            if "MISMATCH" in str(error):
                raise ValueError(f"the TLS key {key_path} does not belong to the certificate {cert_path}") from None
            raise ValueError(
                f"the TLS files {cert_path} and {key_path} must be a PEM certificate and its unencrypted PEM key"
            ) from None
        return context


async def fast_connection() -> type[asyncio.Protocol] | None:
    """Our own class of connection, if it works with the installed uvicorn."""
    try:
        from lighthouse.api.serving import connection

        async with asyncio.timeout(_CHECK_S):
            await connection.check()
    except Exception as error:
        logger.warning(
            "uvicorn %s is not as expected (%r), so calls take the plain path: it is slower, and slow callers are "
            "not dropped. Install the uvicorn that this release was tested with, 0.58",
            uvicorn.__version__,
            error,
        )
        return None
    return connection.Connection


class HttpServer(uvicorn.Server):
    """Serves until `should_exit` is set."""

    def __init__(
        self,
        app: ASGIApp,
        certificate: Certificate | None,
        request_timeout_s: float,
        fast: type[asyncio.Protocol] | None,
    ) -> None:
        config = uvicorn.Config(
            app,
            http=fast or "auto",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=3,
        )
        config.load()
        config.ssl = certificate.context if certificate else None
        super().__init__(config)
        self._request_timeout_s = request_timeout_s
        self._fast = fast
        self._acceptors: list[Acceptor] = []

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are left to the caller, which drains first."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([] if self._fast else sockets)
        if self._fast:
            connection: Callable[..., asyncio.Protocol] = self._fast
            protocol = functools.partial(connection, self.config, self.server_state, {})
            self._acceptors = [Acceptor(listener, protocol, self.config.ssl) for listener in sockets or ()]

    async def main_loop(self) -> None:
        sweeper = asyncio.create_task(self._drop_slow_callers())
        try:
            await super().main_loop()
        finally:
            sweeper.cancel()
            for acceptor in self._acceptors:
                acceptor.close()

    async def _drop_slow_callers(self) -> None:
        interval_s = min(self._request_timeout_s, KEEP_ALIVE_S) / _SWEEPS_PER_TIMEOUT
        while self._fast:
            await asyncio.sleep(interval_s)
            connections: list[Any] = list(self.server_state.connections)
            for connection in connections:
                if connection.sweeps_idle is not None:
                    connection.sweeps_idle += 1
                    if (connection.sweeps_idle - 1) * interval_s > KEEP_ALIVE_S:
                        connection.transport.close()
                if connection.sweeps_waited is not None:
                    connection.sweeps_waited += 1
                    if (connection.sweeps_waited - 0.5) * interval_s > self._request_timeout_s:
                        connection.transport.abort()
