"""The real service and in-process store, behind a network that delays, loses and repeats."""

import copy
import dataclasses

from lighthouse.core.model.errors import Refusal
from lighthouse.service.service import Service
from lighthouse.store.base import StoreUnavailable
from lighthouse.store.memory import Memory, MemoryStore
from tests.simulation.clock import settle

JOB = "simulated"


class Redis:
    """The data that the instances share, and the ways of losing it."""

    def __init__(self, world):
        self.world = world
        self.memory = Memory(world.loop.now_ms)
        self.memory.born_ms = world.loop.now_ms() - 60_000
        self.outages = 0

    def snapshot(self):
        """Returns the function that loses every write from now on."""
        jobs = {
            name: dataclasses.replace(job, rows=dict(job.rows), log=copy.copy(job.log))
            for name, job in self.memory.jobs.items()
        }
        born_ms, known, taken_ms = self.memory.born_ms, set(self.world.referee.known), self.world.loop.now_ms()

        def roll_back():
            self.memory.jobs, self.memory.born_ms = jobs, born_ms
            self.world.referee.note_amnesia(known)
            self.world.referee.lost_writes_ms.append(range(taken_ms - 100, self.world.loop.now_ms()))

        return roll_back

    def wipe(self):
        self.memory.jobs, self.memory.born_ms = {}, None
        self.world.referee.note_amnesia(set())


class Connection(MemoryStore):
    """One instance's way to Redis."""

    def __init__(self, world):
        super().__init__(world.redis.memory)
        self.world, self.severed = world, False

    async def sync(self, job, cursor, write, promise_ms):
        self._check()
        synced = await super().sync(job, cursor, write, promise_ms)
        if synced.written:
            self.world.referee.read_write(write)
        await self.world.loop.sleep(self.world.latency_s())
        self._check()  # The write stands, though its answer is lost.
        return synced

    async def born_ms(self):
        self._check()
        return await super().born_ms()

    def _check(self):
        if self.severed or self.world.redis.outages:
            raise StoreUnavailable("Redis is away")


class Quiet:
    def event(self, job, event):
        pass

    def store_call(self, seconds, failed):
        pass


class Instance:
    def __init__(self, world):
        self.world, self.service, self.task = world, None, None
        self.calls = {}  # Each task that serves a call, and where its answer goes.

    def start(self):
        self.task = self.task or self.world.loop.create_task(self._live())

    async def _live(self):
        async with Service(Connection(self.world), observer=Quiet()) as self.service:
            await self.world.loop.create_future()

    def stop(self, *, drain):
        if (service := self.service) is None:
            return
        if drain:
            service.drain()
        else:
            service.store.severed = True
            for answer in self.calls.values():
                settle(answer, Refusal("unavailable", "connection reset"))
        self.world.loop.call_later(0.1 * drain, self.task.cancel)
        self.service = self.task = None


async def call(process, make, timeout_s, *, held=False):
    """One try of `make(service)`. A `held` call is cancelled at the service when its caller hangs up."""
    world = process.world
    loop, chance, answer = world.loop, world.chance, world.loop.create_future()
    number = process.instance

    def lost():
        return process.cuts or (world.lossy and chance.random() < 0.2)

    def arrive(instance, answer):
        if instance.service is None:
            settle(answer, Refusal("unavailable", "connection refused"))
            return
        task = loop.create_task(make(instance.service))
        instance.calls[task] = answer

        def reply(_):
            del instance.calls[task]
            if task.cancelled():
                return
            outcome = task.exception() or task.result()
            if isinstance(outcome, Exception) and not isinstance(outcome, Refusal):
                world.fail(outcome)
            elif not lost():
                loop.call_later(world.latency_s(), settle, answer, outcome)

        task.add_done_callback(reply)
        if held:
            answer.add_done_callback(lambda _: process.cuts or task.cancel())

    if lost():
        timeout_s = min(timeout_s, 1.5)
    else:
        loop.call_later(world.latency_s(), arrive, world.instances[number], answer)
        if world.lossy and chance.random() < 0.2:  # A proxy sends it again, late, and nobody reads the answer.
            echo, delay_s = loop.create_future(), chance.uniform(0, 2)
            echo.add_done_callback(lambda _: echo.cancelled() or echo.exception())
            loop.call_later(delay_s, arrive, chance.choice(world.instances), echo)
            loop.call_later(delay_s + 0.5, echo.cancel)
    timer = loop.call_later(timeout_s, lambda: settle(answer, Refusal("unavailable", "timed out")))
    try:
        return await answer
    except Refusal as refusal:
        if refusal.code in ("unavailable", "draining"):
            process.instance = (number + 1) % len(world.instances)
        raise
    finally:
        timer.cancel()
