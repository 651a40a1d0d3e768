"""An event loop whose time jumps to whatever is due next. It has no I/O, and so costs far less than asyncio's own."""

import asyncio
import itertools
from collections import deque
from contextvars import ContextVar
from functools import partial
from heapq import heappop, heappush

EPOCH_MS = 1_800_000_000_000
OWNER = ContextVar("owner")
"""Whose a task is. The tasks that it starts inherit this."""


class Timer(list):
    """When it is due, its number, its callback and the arguments. As a list, it is made and ordered in C."""

    __slots__ = ()

    def cancel(self):
        self[2] = None


class VirtualLoop(asyncio.AbstractEventLoop):
    get_debug = bool  # Every new future asks, and this says False without a Python call.

    def __init__(self):
        self._now, self._ready, self._timers, self._order = 0.0, deque(), [], itertools.count()
        self._held = {}  # By frozen owner, the calls that wait for its thaw.
        self.create_future = partial(asyncio.Future, loop=self)
        self.create_task = partial(asyncio.Task, loop=self)

    def time(self):
        return self._now

    def now_ms(self):
        return EPOCH_MS + int(self._now * 1000)

    def call_soon(self, *call, context):
        """Only futures and tasks call this, and they cancel nothing."""
        self._ready.append((context, call))

    def call_later(self, delay_s, callback, *arguments):
        heappush(self._timers, timer := Timer((self._now + delay_s, next(self._order), callback, arguments)))
        return timer

    def call_at(self, when, callback, *arguments):
        return self.call_later(when - self._now, callback, *arguments)

    def sleep(self, delay_s):
        """Cheaper than asyncio's."""
        future = self.create_future()
        heappush(self._timers, Timer((self._now + delay_s, next(self._order), settle, (future, None))))
        return future

    def freeze(self, owner):
        self._held[owner] = []

    def thaw(self, owner):
        self._ready.extend(self._held.pop(owner, ()))

    def run_until_complete(self, work):
        future = asyncio.ensure_future(work, loop=self)
        ready, timers, held = self._ready, self._timers, self._held
        asyncio._set_running_loop(self)
        try:
            while not future.done():
                assert ready or timers, "everything waits, and nothing is due"
                # Work takes time too, or a task that keeps yielding would stop the clock.
                now = self._now = (self._now if ready or self._now > timers[0][0] else timers[0][0]) + 1e-6
                for _ in range(len(ready)):
                    context, call = ready.popleft()
                    if held and context.get(OWNER) in held:
                        held[context[OWNER]].append((context, call))
                    else:
                        context.run(*call)
                while timers and timers[0][0] <= now:
                    _, _, callback, arguments = heappop(timers)
                    if callback is not None:
                        callback(*arguments)
        finally:
            asyncio._set_running_loop(None)
        return future.result()

    def call_exception_handler(self, context):
        """Only for errors that nobody awaited. The world hears of each that matters from its task's callback."""


def settle(future, outcome):
    if not future.done():
        future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)
