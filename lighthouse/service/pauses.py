"""Whether this process was frozen a moment ago, or has been too busy to read its sockets. A late timer shows both.

An order may lie unread in the socket of a frozen instance for hours. By the time that the instance thaws, its sender
has given up, or has had it carried out elsewhere. Nothing in the order tells how old it is.

A heartbeat may lie unread too, or be lost when its sender gives up. So the time that an instance spends behind must
not count as a replica's silence.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable

from lighthouse.core.model.errors import Refusal

_TICK_S = 0.25
_LATE_S = 0.1  # If a tick is this late, the instance was behind for all the time since the last one.
_PAUSE_S = 4.0  # Between two ticks. It is below the 5 s after which a client tries the next instance.
_TICKS_TO_CATCH_UP = 8  # After a pause, for reading what has piled up in the sockets.
_TICKS_TO_CALL_AGAIN = 20  # After this many on time, every caller that gave up has tried again.
_SHORTEST_BACKLOG_S = 1.0  # No caller gives up on a stream sooner.
_LONGEST_BACKLOG_S = 60.0  # An instance that never catches up must still find the dead in the end.


class Pauses:
    def __init__(self) -> None:
        self._clock: Callable[[], float] = time.monotonic  # The loop's, once the ticks have begun.
        self._ticked_at = math.inf
        self._caught_up_at = -math.inf
        self.crowded_jobs = 0  # Those with more calls than a batch takes, as when the store is slow.
        # The time spent behind, after each of the last ticks that were on time.
        self._behind_s = deque([0.0], maxlen=_TICKS_TO_CALL_AGAIN)

    async def watch(self) -> None:
        self._clock, ticks_left = asyncio.get_running_loop().time, 0
        while True:
            self._ticked_at = self._clock()
            await asyncio.sleep(_TICK_S)
            if behind_s := self._behind_since_tick_s():
                self._behind_s[-1] += behind_s
            else:
                self._behind_s.append(0.0)
            if behind_s > _PAUSE_S:
                self._caught_up_at, ticks_left = math.inf, _TICKS_TO_CATCH_UP
            elif ticks_left:
                ticks_left -= 1
                self._caught_up_at = math.inf if ticks_left else self._clock()

    def backlog_ms(self) -> int:
        """How long this instance has been behind of late, which is how much longer its callers get."""
        backlog_s = sum(self._behind_s, self._behind_since_tick_s())
        return round(1000 * min(backlog_s, _LONGEST_BACKLOG_S)) if backlog_s >= _SHORTEST_BACKLOG_S else 0

    def check_order(self, read_at: float) -> None:
        """Refuse an order that may have been sent before or during a pause. `read_at` is by the loop's clock."""
        if read_at < self._caught_up_at or self._behind_since_tick_s() > _PAUSE_S:
            why = "this instance has just been frozen, so it cannot tell how old the order is"
            raise Refusal("unavailable", f"{why}; the order was not carried out: send it again")

    def _behind_since_tick_s(self) -> float:
        since_s = max(self._clock() - self._ticked_at, 0.0)
        return since_s if self.crowded_jobs or since_s > _TICK_S + _LATE_S else 0.0
