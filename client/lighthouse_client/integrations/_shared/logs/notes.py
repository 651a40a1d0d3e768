"""What the replicas tell each other of one log, in a small file beside the job's checkpoints."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lighthouse_client.integrations._shared.logs.locks import lock
from lighthouse_client.integrations._shared.logs.wrapping import stock_open

Turn = tuple[str, int]
"""A quorum, and how many steps have been committed."""
START = ("start", 0)
"""The turn before a replica has joined. It is noted for good, since each replica that starts comes to it."""
_KEPT = 4  # Quorums, and turns of each. A writer that has hung wakes up in one of its quorum's last.


class Entry(NamedTuple):
    turn: Turn
    site: str
    number: int
    place: int
    is_retried: bool


class Notes:
    """Those that a dying process has left unreadable count as empty."""

    def __init__(self, text: bytes = b"") -> None:
        self.address: list[str] = []
        self.run = self.writer = ""
        """The writer is the last that has appended to the log."""
        self.version = 0
        """It goes up whenever the log is begun anew."""
        self.turns: dict[str, Any] = {}
        self.place, self.quorum = -1, ""
        """Of the furthest entry."""
        self.latest, self.latest_offset = "", 0
        """The entry that was begun last. Its owner may have died in the middle of it."""
        self.overtaken: list[Any] = []
        """The last turn in which another replica than the writer has written, and from which offset."""
        with contextlib.suppress(ValueError):
            vars(self).update(json.loads(text))

    @classmethod
    def read(cls, path: Path) -> "Notes":
        with stock_open(path, "rb", buffering=0) as file:
            return cls(file.readall())

    def of_turn(self, turn: Turn) -> dict[str, Any]:
        """Its owner, and how many entries of each site have been written."""
        found = self.turns
        for key in map(str, turn):
            outer, found = found, found.setdefault(key, {})
            for old in [each for each in outer if each != START[0]][:-_KEPT]:
                del outer[old]
        return found

    def has(self, entry: Entry) -> bool:
        return bool(self.of_turn(entry.turn).get(entry.site, 0) >= entry.number)

    def is_latest(self, entry: Entry) -> bool:
        return self.latest == str(entry[:3])

    def claim(self, entry: Entry) -> bool:
        """Returns False if it has been written, or if a process that has begun the file anew has yet to come to it."""
        numbers = self.of_turn(entry.turn)
        if is_next := bool(numbers.get(entry.site, 0) + 1 == entry.number):
            numbers[entry.site] = entry.number
        return is_next


@contextlib.contextmanager
def editing(path: Path) -> Iterator[Notes]:
    with stock_open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
        lock(file.fileno())
        yield (notes := Notes(text := file.readall()))
        # Shortening a file makes ext4 write it out.
        if (new := json.dumps(vars(notes)).encode().ljust(len(text))) != text:
            os.pwrite(file.fileno(), new, 0)
