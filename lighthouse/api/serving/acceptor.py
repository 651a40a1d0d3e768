"""Accepting every connection that waits, in each turn of the event loop.

libuv by itself accepts one a turn. A busy instance would then serve the callers that it has, while those of an instance
that has died wait unheard in the kernel's queue until they are evicted.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable

logger = logging.getLogger("lighthouse")

_RETRY_S = 1.0


class Acceptor:
    def __init__(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        self._listener, self._protocol, self._tls = listener, protocol, tls
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept_all)

    def _accept_all(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # Out of descriptors or memory. The listener stays readable meanwhile.
                logger.error("cannot accept connections for now: %s", error)
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(_RETRY_S, self._listen)
                return
            task = self._loop.create_task(self._open(connection))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The caller has gone, or has failed the TLS handshake.
            await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls)
