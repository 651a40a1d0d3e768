"""An event loop whose time jumps to whatever is due next. It has no I/O, and so costs far less than asyncio's own."""

import asyncio
import itertools
from collections import deque
from heapq import heappop, heappush

EPOCH_MS = 1_800_000_000_000


class Handle:
    __slots__ = ("arguments", "callback")

    def __init__(self, callback, arguments):
        self.callback, self.arguments = callback, arguments

    def cancel(self):
        self.callback = None


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self):
        self._now, self._ready, self._timers, self._order = 0.0, deque(), [], itertools.count()

    def time(self):
        return self._now

    def now_ms(self):
        return EPOCH_MS + int(self._now * 1000)

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(handle := Handle(callback, arguments))
        return handle

    def call_later(self, delay_s, callback, *arguments, context=None):
        heappush(self._timers, (self._now + delay_s, next(self._order), handle := Handle(callback, arguments)))
        return handle

    def call_at(self, when, callback, *arguments, context=None):
        return self.call_later(when - self._now, callback, *arguments)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, work, *, name=None, context=None):
        return asyncio.Task(work, loop=self)

    def run_until_complete(self, work):
        future, ready, timers = asyncio.ensure_future(work, loop=self), self._ready, self._timers
        asyncio._set_running_loop(self)
        try:
            while not future.done():
                assert ready or timers, "everything waits, and nothing is due"
                # Work takes time too, or a task that keeps yielding would stop the clock.
                now = self._now = (self._now if ready else max(self._now, timers[0][0])) + 1e-6
                while timers and timers[0][0] <= now:
                    ready.append(heappop(timers)[2])
                for _ in range(len(ready)):
                    if (handle := ready.popleft()).callback is not None:
                        handle.callback(*handle.arguments)
        finally:
            asyncio._set_running_loop(None)
        return future.result()

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        """Only for errors that nobody awaited. The world hears of each that matters from its task's callback."""


def settle(future, outcome):
    if not future.done():
        future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)
