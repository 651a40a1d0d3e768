"""The real service and in-process store, behind a network that delays, loses and repeats."""

import asyncio
import contextvars
import copy
import dataclasses
import math

from lighthouse.core.model.errors import Refusal
from lighthouse.service.service import Service
from lighthouse.store.base import StoreUnavailable
from lighthouse.store.memory import Memory, MemoryStore
from tests.simulation.clock import OWNER, settle

JOB = "simulated"
ECHO_S = 2.5  # How long after a call its copy may still be open.
MARKED_DOWN_S = 4.5  # How long the proxy's checks take to find a frozen instance.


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
            self.world.referee.note_amnesia(known & self.world.referee.known)
            self.world.referee.lost_writes_ms.append(range(taken_ms - 100, self.world.loop.now_ms()))

        return roll_back

    def wipe(self):
        self.memory.jobs, self.memory.born_ms = {}, None
        self.world.referee.note_amnesia(set())
        self.world.referee.wiped_ms = self.world.loop.now_ms()


class Connection(MemoryStore):
    """One instance's way to Redis."""

    def __init__(self, instance):
        super().__init__(instance.world.redis.memory)
        self.instance, self.world, self.severed = instance, instance.world, False

    async def sync(self, job, cursor, write, promise_ms):
        if freezes := self.instance.freezes_in_a_sync:
            self.instance.freeze()
        if freezes and self.world.chance.random() < 0.5:  # Before the call has gone out, or else before the answer.
            await asyncio.sleep(0)
        self._check()
        synced = await super().sync(job, cursor, write, promise_ms)
        if synced.written:
            self.world.referee.read_write(write, synced.missed)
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
        self.frozen_at, self.thawed_at, self.freezes_in_a_sync = None, -math.inf, False
        self._losses_before = 0  # Of the store, when this instance froze.
        self._context = contextvars.Context()
        self._context.run(OWNER.set, self)

    def start(self):
        self.task = self.task or self.world.loop.create_task(self._live(), context=self._context)

    async def _live(self):
        async with Service(Connection(self), observer=Quiet()) as self.service:
            await self.world.loop.create_future()

    def serve(self, make):
        return self.world.loop.create_task(make(self.service), context=self._context)

    def freeze(self):
        """Its connections stay open, and the calls that come meanwhile are read when it thaws."""
        self.world.note(f"* instance {self.world.instances.index(self)} freezes")
        self.frozen_at, self.freezes_in_a_sync = self.world.loop.time(), False
        self._losses_before = self.world.referee.store_losses
        self.world.loop.freeze(self)

    def thaw(self):
        if self.frozen_at is not None:
            self.world.note(f"* instance {self.world.instances.index(self)} thaws")
            self.thawed_at = self.world.loop.time()
            # A stream that closes now passes for its replica's latest if it is a copy, or the store has lost that.
            forgot = self.world.referee.store_losses > self._losses_before
            if forgot or self.world.lossy_at > self.frozen_at - ECHO_S:
                self.world.lossy_at = self.thawed_at
        self.frozen_at, self.freezes_in_a_sync = None, False
        self.world.loop.thaw(self)

    def stop(self, *, drain):
        self.thaw()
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


class Proxy:
    """It deals calls to the instances in turn, as deploy/compose/haproxy.cfg has it."""

    def __init__(self, world):
        self.world, self._turn = world, 0

    def choose(self, but=None):
        late_at = self.world.loop.time() - MARKED_DOWN_S
        up = [each for each in self.world.instances if each.service and (each.frozen_at or math.inf) > late_at]
        up = [each for each in up if each is not but] or self.world.instances
        self._turn += 1
        return up[self._turn % len(up)]


def proxy_patience_s():
    """How long an instance has to answer a heartbeat, before the proxy gives that to another."""
    return 0.5


async def call(caller, make, timeout_s, *, held=False, heartbeat=False):
    """One try of `make(service)`. A `held` call is cancelled at the service when its caller hangs up."""
    world = caller.world
    loop, chance, answer = world.loop, world.chance, world.loop.create_future()
    number, proxy = caller.instance, world.job.proxied and world.proxy

    def lost():
        return caller.cuts or (world.lossy and chance.random() < 0.2)

    def arrive(instance, answer):
        if instance.service is None:
            settle(answer, Refusal("unavailable", "connection refused"))
            return
        task = instance.serve(make)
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
            answer.add_done_callback(lambda _: caller.cuts or task.cancel())
        if proxy and heartbeat:
            loop.call_later(proxy_patience_s(), lambda: task.done() or answer.done() or pass_on(instance, answer))

    def pass_on(instance, answer):
        arrive(proxy.choose(but=instance), answer)

    if lost():
        timeout_s = min(timeout_s, 1.5)
    else:
        loop.call_later(world.latency_s(), arrive, proxy.choose() if proxy else world.instances[number], answer)
        if world.lossy and chance.random() < 0.2:  # A proxy sends it again, late, and nobody reads the answer.
            echo, delay_s = loop.create_future(), chance.uniform(0, ECHO_S - 0.5)
            loop.call_later(delay_s, arrive, chance.choice(world.instances), echo)
            loop.call_later(delay_s + 0.5, echo.cancel)
    timer = loop.call_later(timeout_s, lambda: settle(answer, Refusal("unavailable", "timed out")))
    try:
        return await answer
    except Refusal as refusal:
        if refusal.code in ("unavailable", "draining") and caller.instance == number and not proxy:
            caller.instance = (number + 1) % len(world.instances)
        raise
    finally:
        timer.cancel()
