"""The limit on a request's headers, and `Upgrade`. Some tests hand in the reads, which a network cuts by chance."""

import asyncio
import socket
import subprocess
import sys

import pytest
import uvicorn
from uvicorn.server import ServerState

from lighthouse.api.asgi import read_body, send_json
from lighthouse.api.serving.connection import MAX_HEAD_BYTES, Connection
from tests.api.conftest import Hypercorn

GET = b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"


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
    connection.data_received(b"POST / HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (2 * MAX_HEAD_BYTES))
    assert await status() == 413
    connection.data_received(b"x" * 2 * MAX_HEAD_BYTES)
    connection.data_received(GET)
    assert await status() == 413


@pytest.mark.parametrize("earlier_requests", [0, 1])
async def test_headers_that_never_end_are_refused(connected, earlier_requests):
    connection, status = connected
    for _ in range(earlier_requests):
        connection.data_received(GET)
        assert await status() == 413
    connection.data_received(b"GET / HTTP/1.1\r\nlong: ".ljust(MAX_HEAD_BYTES, b"x"))
    assert not connection.transport.is_closing()
    connection.data_received(b"x")
    assert await status() == 400


UPGRADE = b"host: localhost\r\nconnection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"
SETTING = b'{"min_replicas": 7}'
FRAMINGS = [
    b"content-length: 19\r\n\r\n%b" % SETTING,
    b"transfer-encoding: chunked\r\n\r\n13\r\n%b\r\n0\r\n\r\n" % SETTING,
]


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("read_bytes", [1, 1000])
async def test_a_body_after_an_upgrade_header_arrives_and_so_does_the_next_request(framing, read_bytes):
    bodies = asyncio.Queue()

    async def app(scope, receive, send):
        bodies.put_nowait(await read_body(dict(scope["headers"]), receive, 100))
        await send_json(send, 200, {})

    config = uvicorn.Config(app, ws="none", lifespan="off", log_config=None, access_log=False)
    theirs, ours = socket.socketpair()
    with theirs:
        transport, connection = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: Connection(config, ServerState(), {}), ours
        )
        requests = 2 * (b"PUT / HTTP/1.1\r\n" + UPGRADE + framing)
        for start in range(0, len(requests), read_bytes):
            connection.data_received(requests[start : start + read_bytes])
            await asyncio.sleep(0)
        assert [await asyncio.wait_for(bodies.get(), 30) for _ in range(2)] == [SETTING, SETTING]
        transport.abort()


def test_curl_with_http2_preempts_only_the_replica_that_it_names(lighthouse, job):
    def curl(path, body, *flags):
        command = [
            "curl",
            "--http2",
            "--noproxy",
            "*",
            "-sf",
            *flags,
            "-d",
            body,
            f"{lighthouse.url}/v1/jobs/{job}{path}",
        ]
        subprocess.run(command, check=True, capture_output=True, timeout=60)

    curl("", '{"heartbeat_timeout_s": 600}', "-X", "PUT")
    for name in "ab":
        curl("/heartbeat", f'{{"replica_id": "{name}", "step": 0}}')
    curl("/preempt", '{"replica_id": "a"}')
    status = lighthouse.status(job)
    assert status["settings"]["heartbeat_timeout_s"] == 600
    assert [each["order"] for each in status["replicas"]] == ["preempt", None]


class PlainUvicorn(Hypercorn):
    def command(self):
        return [sys.executable, "-m", "uvicorn", f"--port={self.port}", "--http=httptools", "lighthouse.asgi:app"]


def test_a_server_that_drops_the_body_makes_the_call_a_refusal(tmp_path):
    with PlainUvicorn(tmp_path, env={"LIGHTHOUSE_ALLOW_NO_TOKEN": "1"}) as server:
        for content in (SETTING, iter([SETTING])):
            answer = server.http.put("/v1/jobs/j", content=content, headers={"Connection": "Upgrade", "Upgrade": "h2c"})
            assert answer.status_code == 400 and "Upgrade" in answer.json()["detail"]
        assert server.http.get("/v1/jobs/j").status_code == 404
