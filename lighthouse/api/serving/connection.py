"""One HTTP connection: uvicorn's, with bounds on slow callers and a fast path for trainers' calls.

It builds on uvicorn's internals, which any release may change. So `check` tries it out before it is used.
"""

import asyncio
import socket
from collections.abc import Awaitable
from typing import Any

import httptools
import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from lighthouse.api.asgi import CALLER, HungUp, T, read_body

MAX_HEAD_BYTES = 64 << 10
_ANSWER = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"


class Connection(HttpToolsProtocol):
    # Sweeps are counted instead of seconds, so that a pause of this process is not held against its callers.
    sweeps_waited: int | None = 0  # None: no request is on its way in.
    sweeps_idle: int | None = None  # Since the last `answer`, which does not start uvicorn's idle timer.
    _head_bytes: int | None = 0  # None: the head is complete.
    _held: "asyncio.Task[Any] | None" = None
    _lost = False

    async def hold(self, work: Awaitable[T]) -> T:
        task = self._held = asyncio.current_task()
        assert task is not None
        if self._lost:
            task.cancel()
        try:
            return await work
        except asyncio.CancelledError:
            if self._lost and task.uncancel() == 0:
                raise HungUp from None
            raise
        finally:
            self._held = None

    def answer(self, body: bytes) -> bool:
        cycle = self.cycle
        if self._lost or self.pipeline or self.flow.write_paused or not cycle.keep_alive:
            return False
        cycle.response_started = cycle.response_complete = True
        self.transport.write(_ANSWER % (len(body), body))
        self.flow.resume_reading()
        self.sweeps_idle = 0
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._lost = True
        # These refer back to the connection, which would then wait for a full garbage collection, and those are rare.
        self._unset_keepalive_if_required()
        self.pipeline.clear()
        self.cycle = self.scope = None  # type: ignore[assignment]
        if self._held is not None:
            self._held.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        self.sweeps_idle = None
        if self.sweeps_waited is None:
            self.sweeps_waited = 0
        # Counted before parsing, which resets the count: a read that ends a body is no part of the next head.
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        self._parse(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are larger than {MAX_HEAD_BYTES} bytes.")

    def _parse(self, data: bytes | memoryview) -> None:
        """The parser takes all that follows a head with `Upgrade` for another protocol, the request's body included.

        No upgrade is ever granted, so such a request is parsed again without that header.
        """
        try:
            while True:
                try:
                    return self.parser.feed_data(data)
                except httptools.HttpParserUpgrade as stop:
                    if self.parser.get_method() == b"CONNECT":
                        raise httptools.HttpParserError from None
                    data = self._head_without_upgrade() + data[stop.args[0] :]
                    self.parser = httptools.HttpRequestParser(self)
                    self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own.
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")

    def _head_without_upgrade(self) -> bytes:
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([start, *headers, b"", b""])

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_bytes = None
        self.scope[CALLER] = self  # type: ignore[literal-required]
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        # After an early refusal, the body's arrival has cancelled uvicorn's idle timer. Ours stands in for it.
        self.sweeps_waited = 0 if self.cycle.response_complete else None
        self._head_bytes = 0
        super().on_message_complete()


async def check() -> None:
    """Raises unless a connection answers two calls by the fast path, and notices a third's caller hanging up."""
    loop, held, hung_up = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if (body := await read_body({}, receive, 1)) != b"3":
            scope[CALLER].answer(body)
            return
        held.set()
        try:
            await scope[CALLER].hold(loop.create_future())
        except HungUp:
            hung_up.set()

    config = uvicorn.Config(app, ws="none", lifespan="off", interface="asgi3", log_config=None, access_log=False)
    theirs, ours = socket.socketpair()
    with theirs:
        theirs.setblocking(False)
        transport, _ = await loop.connect_accepted_socket(lambda: Connection(config, ServerState(), {}), ours)
        try:
            for body in (b"1", b"2", b"3"):
                theirs.send(b"POST / HTTP/1.1\r\nhost: check\r\ncontent-length: 1\r\n\r\n" + body)
                if body != b"3" and (answer := await loop.sock_recv(theirs, 1000)) != _ANSWER % (1, body):
                    raise RuntimeError(f"a trial call was answered with {answer[:40]!r}")
            await held.wait()
            theirs.shutdown(socket.SHUT_RDWR)
            await hung_up.wait()
        finally:
            transport.abort()
