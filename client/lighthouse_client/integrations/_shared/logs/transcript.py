"""What the writer would have put in a log, in a turn in which another replica has come first.

That one has not run the code that is for the main process alone, so its entries may lack lines, or stand too early.
"""

import contextlib
import io
import re
from typing import IO

from lighthouse_client.integrations._shared.logs import notices
from lighthouse_client.integrations._shared.logs.wrapping import stock_open

_NUMBER = re.compile(rb" *-?\d[\d.e+-]*")  # A time differs from one process to the next, and so may its padding.


class Transcript:
    """`offset` is where the other replica has begun."""

    def __init__(self, path: str, offset: int) -> None:
        self._path, self._offset = path, offset
        self.entries: list[IO[bytes]] = []

    def check(self) -> None:
        with contextlib.suppress(OSError), stock_open(self._path, "rb") as file:
            file.seek(self._offset)
            text, at = _NUMBER.sub(b"0", file.read()), 0
            for line in io.BytesIO(_NUMBER.sub(b"0", b"".join(map(content_of, self.entries)))):
                if line.endswith(b"\n") and (at := text.find(line, at) + len(line)) < len(line):
                    notices.say(notices.OVERTAKEN, self._path)
                    return


def content_of(held: IO[bytes]) -> bytes:
    held.seek(0)
    return held.read()
