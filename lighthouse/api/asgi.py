"""Small helpers for speaking ASGI directly."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

import msgspec
from starlette.types import Receive, Scope, Send

from lighthouse.api.errors import STATUS
from lighthouse.core.errors import Refusal

T = TypeVar("T")

encode_json = msgspec.json.Encoder().encode


class HungUp(Exception):
    """The caller closed its connection."""


def header(scope: Scope, name: bytes) -> bytes | None:
    for key, value in scope["headers"]:
        if key == name:
            return bytes(value)
    return None


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    length = header(scope, b"content-length")
    chunks, size = [], 0
    while size <= limit and int(length or 0) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise HungUp
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size <= limit and not message.get("more_body"):
            return b"".join(chunks)
    raise Refusal("body_too_large", f"body: is larger than the limit of {limit} bytes")


async def send_json(send: Send, status: int, content: object, *headers: tuple[bytes, bytes]) -> None:
    body = encode_json(content)
    fields = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": status, "headers": fields})
    await send({"type": "http.response.body", "body": body})


async def send_refusal(send: Send, refusal: Refusal) -> None:
    status = STATUS[refusal.code]
    headers = [(b"retry-after", b"1")] if status in (429, 503) else []
    if refusal.code in ("draining", "body_too_large"):
        headers.append((b"connection", b"close"))
    await send_json(send, status, {"code": refusal.code, "detail": refusal.detail}, *headers)


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Await `work`, but cancel it and raise HungUp if the caller goes. The body must have been read."""
    task = asyncio.current_task()
    assert task is not None
    hung_up = False

    async def watch() -> None:
        nonlocal hung_up
        while (await receive())["type"] != "http.disconnect":
            pass
        hung_up = True
        task.cancel()

    watcher = asyncio.ensure_future(watch())
    try:
        return await work
    except asyncio.CancelledError:
        if hung_up and task.uncancel() == 0:
            raise HungUp from None
        raise
    finally:
        watcher.cancel()
