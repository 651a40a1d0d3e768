"""The limit on a request's headers. The tests hand the connection its reads, since a network cuts them by chance."""

import asyncio
import socket

import pytest
import uvicorn
from uvicorn.server import ServerState

from lighthouse.api.asgi import send_json
from lighthouse.api.serving.connection import MAX_HEAD_BYTES, Connection


async def refuse_unread(scope, receive, send):
    await send_json(send, 413, {})


@pytest.fixture
async def connected():
    """A connection, and a function that gives the status of its next answer."""
    config = uvicorn.Config(refuse_unread, ws="none", lifespan="off", log_config=None, access_log=False)
    theirs, ours = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=theirs)
    transport, connection = await asyncio.get_running_loop().connect_accepted_socket(
        lambda: Connection(config, ServerState(), {}), ours
    )

    async def status():
        await reader.readuntil(b"HTTP/1.1 ")
        return int(await reader.readexactly(3))

    yield connection, status
    transport.abort()
    writer.close()


async def test_the_end_of_a_refused_body_does_not_count_as_the_next_requests_headers(connected):
    connection, status = connected
    connection.data_received(b"POST / HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (2 * MAX_HEAD_BYTES))
    assert await status() == 413
    connection.data_received(b"x" * 2 * MAX_HEAD_BYTES)
    connection.data_received(b"GET / HTTP/1.1\r\n\r\n")
    assert await status() == 413


@pytest.mark.parametrize("earlier_requests", [0, 1])
async def test_headers_that_never_end_are_refused(connected, earlier_requests):
    connection, status = connected
    for _ in range(earlier_requests):
        connection.data_received(b"GET / HTTP/1.1\r\n\r\n")
        assert await status() == 413
    connection.data_received(b"GET / HTTP/1.1\r\nlong: ".ljust(MAX_HEAD_BYTES, b"x"))
    assert not connection.transport.is_closing()
    connection.data_received(b"x")
    assert await status() == 400
