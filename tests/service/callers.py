"""Callers of an in-process `Service`, and a store that tests can slow down or cut off."""

import asyncio
import math

from lighthouse.core.model.calls import Heartbeat, QuorumRequest
from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.settings import SettingsUpdate
from lighthouse.core.views import status
from lighthouse.store.base import Store, StoreUnavailable
from tests.support.waiting import eventually


def request(replica_id, step=0, **fields):
    return QuorumRequest(replica_id=replica_id, step=step, **{"timeout_s": 60, **fields})


def beat(replica_id, step=0, **fields):
    return Heartbeat(replica_id=replica_id, step=step, **fields)


async def configure(service, job, **settings):
    """Unless a test is about it, the heartbeat timeout is too long to pass."""
    return await service.configure(job, SettingsUpdate(**{"heartbeat_timeout_s": 600, **settings}))


async def roles(service, job):
    view = await service.read(job, lambda job, now_ms: status.status(job, now_ms, 1000))
    return {replica.replica_id: replica.role for replica in view.replicas}


async def has_role(service, job, replica_id, role):
    async def reached():
        return (await roles(service, job)).get(replica_id) == role

    await eventually(reached, f"{replica_id} to be {role}")


async def until(condition, what="the condition"):
    async def check():
        return condition()

    return await eventually(check, what)


async def refusal(call):
    """The code with which the call is refused, or None."""
    try:
        await call
    except Refusal as error:
        return error.code
    return None


class Link(Store):
    """The way from one instance to a real store."""

    def __init__(self, store, *, delay_s=0, deaf=False):
        self.store, self.delay_s, self.deaf = store, delay_s, deaf
        self.description = store.description
        self.down = False
        self.unhealthy = False  # Only the health check fails.
        self.answers_to_lose = 0
        self.resends = False  # Each guarded write goes twice, as when a connection drops before the answer.
        self.last_sync = math.inf  # The number of the last that gets through.
        self.open = asyncio.Event()
        self.open.set()
        self.syncs = self.checks = 0

    async def sync(self, job, cursor, write, promise_ms):
        self.syncs += 1
        await self.open.wait()
        if self.down or self.syncs > self.last_sync:
            raise StoreUnavailable("the link is down")
        await asyncio.sleep(self.delay_s)
        if self.resends and write and write.guarded:
            await self.store.sync(job, cursor, write, promise_ms)
        synced = await self.store.sync(job, cursor, write, promise_ms)
        if synced.written and write.guarded and self.answers_to_lose:
            self.answers_to_lose -= 1
            raise StoreUnavailable("the answer was lost")
        return synced

    async def born_ms(self):
        self.checks += 1
        if self.down or self.unhealthy:
            raise StoreUnavailable("the link is down")
        return await self.store.born_ms()

    async def jobs(self):
        return await self.store.jobs()

    async def hints(self):
        async for job in self.store.hints():
            if not self.deaf:
                yield job

    async def close(self):
        await self.store.close()
