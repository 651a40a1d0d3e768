"""The service for any ASGI server on asyncio, as `lighthouse.asgi:app`. It reads `lighthouse serve`'s variables."""

import contextlib

import click
from starlette.types import ASGIApp, Receive, Scope, Send

from lighthouse.api.asgi import send_refusal
from lighthouse.cli import logs
from lighthouse.cli.serve import plan, serve
from lighthouse.core.model.errors import Refusal

__all__ = ["app"]


class _Application:
    def __init__(self) -> None:
        self._running: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        elif scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif self._running is None:
            await send_refusal(send, Refusal("unavailable", "the service is not running: turn on ASGI's lifespan"))
        else:
            await self._running(scope, receive, send)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        async with contextlib.AsyncExitStack() as stack:
            try:
                self._running = await _open(stack)
            except click.ClickException as error:
                await send({"type": "lifespan.startup.failed", "message": error.format_message()})
                return
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})


async def _open(stack: contextlib.AsyncExitStack) -> ASGIApp:
    with serve.make_context("serve", []) as context:
        logs.configure(context.params["log_format"], context.params["log_level"])
        instance = plan(context.params)
    if not (instance.access.tokens.required or instance.allow_no_token):
        raise click.ClickException(
            "no token is set, and only the ASGI server knows who can reach it: "
            "set LIGHTHOUSE_TOKEN or LIGHTHOUSE_TOKEN_FILE, or LIGHTHOUSE_ALLOW_NO_TOKEN=1"
        )
    return await instance.open(stack)


app = _Application()
