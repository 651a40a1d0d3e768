"""`lighthouse serve`."""

import asyncio
import logging

import click
import uvicorn
import uvloop

from lighthouse.api.app import App
from lighthouse.core.job import Policy
from lighthouse.service.service import Service
from lighthouse.store.base import Store
from lighthouse.store.memory import MemoryStore
from lighthouse.store.redis import RedisStore


@click.command()
@click.option("--host", default="127.0.0.1")
@click.option("--port", default=29510)
@click.option("--redis-url")
@click.option("--founding-delay-s", default=3.0)
def serve(host: str, port: int, redis_url: str | None, founding_delay_s: float) -> None:
    """Run an instance of the service."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")

    async def run() -> None:
        store: Store = RedisStore(redis_url) if redis_url else MemoryStore()
        async with Service(store, Policy(founding_delay_s=founding_delay_s)) as service:
            config = uvicorn.Config(
                App(service), host, port, access_log=False, lifespan="off", timeout_graceful_shutdown=1
            )
            await uvicorn.Server(config).serve()

    asyncio.Runner(loop_factory=uvloop.new_event_loop).run(run())
