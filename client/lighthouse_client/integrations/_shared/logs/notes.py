"""What the replicas tell each other of one log, in a small file beside the job's checkpoints."""

import contextlib
import json
import math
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
AFTER_COMMIT, BEGUN, FINISHED = "abc"
"""The parts of a turn, in order. A checkpoint lies after the first. Each site ends with its entries' part."""
_KEPT = 4  # Quorums, and turns of each. A writer that has hung wakes up in one of its quorum's last.


class Entry(NamedTuple):
    turn: Turn
    site: str
    number: int


class Notes:
    """Those that a dying process has left unreadable count as empty."""

    def __init__(self, text: bytes = b"") -> None:
        self.address: list[str] = []
        self.run = self.writer = ""
        """The writer is the last that has appended to the log."""
        self.version = 0
        """It goes up whenever the log is begun anew."""
        self.turns: dict[str, Any] = {}
        self.last: dict[str, list[int]] = {}
        """The step and the number of each site's furthest entry."""
        self.copied: dict[str, list[int]] = {}
        """Likewise, of the entries that the backup has."""
        self.size, self.recipe, self.launch = 0, "", ""
        """As the latest entry began."""
        self.quorum, self.first_step = "", 0
        self.found: dict[str, list[int]] = {}
        """`last`, as that quorum has found it at that step. It may have gone back to a checkpoint."""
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
        return self._count(entry) >= entry.number

    def add(self, entry: Entry) -> None:
        self.of_turn(entry.turn)[entry.site] = entry.number
        if entry.turn != START:
            self.last[entry.site] = max(self.last.get(entry.site, []), [entry.turn[1], entry.number])

    def claim(self, entry: Entry) -> bool:
        """Returns False if it has been written, or if a process that has begun the file anew has yet to come to it."""
        if is_next := self._count(entry) + 1 == entry.number:
            self.add(entry)
        return is_next

    def has_reached(self, step: int, part: str) -> bool:
        return any((at, site[-1]) >= (step, part) for site, (at, _) in self.last.items())

    def forget_entries(self) -> None:
        """Of earlier quorums, so that steps which are done again add theirs."""
        self.last, self.copied, self.found = {}, {}, {}

    def _count(self, entry: Entry) -> float:
        """How many entries of its site and its turn have been written."""
        step, count = entry.turn[1], int(self.of_turn(entry.turn).get(entry.site, 0))
        last_step, last_count = self.found.get(entry.site, (-1, 0))
        if entry.turn == START or not self.first_step <= step <= last_step:
            return count
        return max(count, last_count) if step == last_step else math.inf


@contextlib.contextmanager
def editing(path: Path) -> Iterator[Notes]:
    with stock_open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
        lock(file.fileno())
        yield (notes := Notes(text := file.readall()))
        # Shortening a file makes ext4 write it out.
        if (new := json.dumps(vars(notes)).encode().ljust(len(text))) != text:
            os.pwrite(file.fileno(), new, 0)
