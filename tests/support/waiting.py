"""Tests wait for conditions, not for seconds."""

import asyncio
import time


def wait_until(condition, what="the condition", timeout_s=60):
    """Returns the condition's first true value. `what` may be a function, for a message made at the end."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return value


async def eventually(condition, what="the condition", timeout_s=60):
    """The same, for a condition that is a coroutine function."""
    deadline = time.monotonic() + timeout_s
    while not (value := await condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        await asyncio.sleep(0.02)
    return value
