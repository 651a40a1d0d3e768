"""The latest entry of a log, in the middle of which its owner may have died."""

import io

from lighthouse_client.integrations._shared.logs import notices
from lighthouse_client.integrations._shared.logs.locks import wait_until
from lighthouse_client.integrations._shared.logs.redo import size_of
from lighthouse_client.integrations._shared.logs.wrapping import stock_open

_POLL_S = 0.01


def rest_of(content: bytes, path: str, offset: int) -> bytes:
    """What the file lacks of the entry that begins there. Lines are counted, since they may hold a process's time."""
    try:
        with stock_open(path, "rb") as file:
            file.seek(offset)
            *whole, begun = file.read().split(b"\n")
    except FileNotFoundError:
        return b""
    if size_of(path) < offset:
        return b""
    lines, count = io.BytesIO(content).readlines(), len(whole)
    if whole and (last := whole[-1] + b"\n") in (first := lines[:count]):  # The owner may have added a header.
        count = len(first) - first[::-1].index(last)
    if (rest := b"".join(lines[count:])).startswith(begun):
        return rest[len(begun) :]
    return b"".join(rest.partition(b"\n")[1:])


def await_rest(content: bytes, path: str, offset: int) -> None:
    """After the last commit, nothing tells an owner that has died from one that is slow."""
    if content and not wait_until(lambda: not rest_of(content, path, offset), poll_s=_POLL_S):
        notices.say(notices.UNFINISHED, path)
