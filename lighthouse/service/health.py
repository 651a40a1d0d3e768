"""Whether the store is within reach, as one instance sees it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from lighthouse.store.base import StoreUnavailable

logger = logging.getLogger("lighthouse")

_CHECK_S = 1.0
_RECHECK_S = 0.1


class Health:
    """Any failed call to the store begins an outage. Only a successful check by `Service` ends it."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.outage: str | None = None  # Why the store is out of reach.
        self._on_change = on_change
        self._doubted = asyncio.Event()
        self.reached_at = 0.0  # By the loop's clock: when this instance started, or its last outage ended.

    def doubt(self) -> None:
        """Have the store checked now."""
        self._doubted.set()

    def fail(self, error: StoreUnavailable) -> None:
        was, self.outage = self.outage, str(error)
        if was is None:
            logger.warning("the store is unavailable, so calls get 503: %s", error)
            self.doubt()
            self._on_change()

    def recover(self, description: str) -> None:
        self.reached_at = asyncio.get_running_loop().time()
        if self.outage is not None:
            logger.info("%s is available", description)
            self.outage = None
            self._on_change()

    async def until_check(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CHECK_S if self.outage is None else _RECHECK_S):
                await self._doubted.wait()
        self._doubted.clear()
