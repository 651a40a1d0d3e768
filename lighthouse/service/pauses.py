"""Whether this process was frozen a moment ago.

An order may lie unread in the socket of a frozen instance for hours. By the time that the instance thaws, its sender
has given up, or has had it carried out elsewhere. Nothing in the order tells how old it is.
"""

import asyncio
import math

from lighthouse.core.model.errors import Refusal

_TICK_S = 1.0
_PAUSE_S = 4.0  # Between two ticks. It is below the 5 s after which a client tries the next instance.
_TICKS_TO_CATCH_UP = 2  # After a pause, for reading what has piled up in the sockets.


class Pauses:
    def __init__(self) -> None:
        self._ticked_at = math.inf
        self._caught_up_at = -math.inf

    async def watch(self) -> None:
        clock, ticks_left = asyncio.get_running_loop().time, 0
        while True:
            self._ticked_at = clock()
            await asyncio.sleep(_TICK_S)
            if clock() - self._ticked_at > _PAUSE_S:
                self._caught_up_at, ticks_left = math.inf, _TICKS_TO_CATCH_UP
            elif ticks_left:
                ticks_left -= 1
                self._caught_up_at = math.inf if ticks_left else clock()

    def check_order(self, read_at: float) -> None:
        """Refuse an order that may have been sent before or during a pause. `read_at` is by the loop's clock."""
        if read_at < self._caught_up_at or asyncio.get_running_loop().time() - self._ticked_at > _PAUSE_S:
            why = "this instance has just been frozen, so it cannot tell how old the order is"
            raise Refusal("unavailable", f"{why}; the order was not carried out: send it again")
