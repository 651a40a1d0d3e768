"""An event loop whose time jumps to whatever is due next."""

import asyncio

EPOCH_MS = 1_800_000_000_000


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector = self

    def time(self):
        return self._now

    def now_ms(self):
        return EPOCH_MS + int(self._now * 1000)

    def select(self, timeout):
        assert timeout is not None, "everything waits, and nothing is due"
        self._now += timeout + 1e-6  # Work takes time too, or a task that keeps yielding would stop the clock.
        return ()

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def settle(future, outcome):
    if not future.done():
        future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)
