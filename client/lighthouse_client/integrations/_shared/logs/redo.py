"""Steps that are done again, from a checkpoint, do not add the lines that a log has of them already.

Only bytes that the file has at that very step are left out. So no line is lost, though the last attempt may have died
in the middle of one, or the script may write others this time.
"""

import contextlib
import io
import os
from itertools import pairwise
from pathlib import Path

from lighthouse_client.integrations._shared.logs import notices
from lighthouse_client.integrations._shared.logs.notes import Entry, Notes
from lighthouse_client.integrations._shared.logs.wrapping import stock_open, stock_unlink


class Redo:
    """`index` has a line for each place with entries: the place, the quorum that came there first, and the offset."""

    def __init__(self, path: str, index: Path) -> None:
        self._path, self._index = path, index
        self._quorum, self._place = "", -1
        self._parts: dict[int, tuple[str, int, int | None]] | None = None
        self._old, self._at = b"", 0  # The present place's lines, each after a line break, and how far they have come.
        self._begun = b""  # The script's present line, as long as an old one begins with it.
        self._left_out = bytearray()  # The present entry's lines before that.

    @property
    def is_comparing(self) -> bool:
        return self._at + 1 < len(self._old)

    def begin(self, notes: Notes, entry: Entry) -> None:
        """Before this process writes it."""
        quorum, place, self._left_out = entry.turn[0], entry.place, bytearray()
        if place == self._place and (quorum == self._quorum or entry.is_retried):
            return
        self._parts = self._parts if quorum == self._quorum else None
        self._quorum, self._place, self._old, self._at, self._begun = quorum, place, b"", 0, b""
        if place > notes.place:
            notes.place, notes.quorum = place, quorum
            with stock_open(self._index, "a") as index:
                index.write(f"{place} {quorum} {size_of(self._path)}\n")
        elif place >= 0 and quorum != notes.quorum and not entry.is_retried:
            self._parts = parts = self._read() if self._parts is None else self._parts
            if place in parts and parts[place][0] != quorum:
                _, start, end = parts[place]
                with contextlib.suppress(OSError), stock_open(self._path, "rb") as file:
                    file.seek(start)
                    self._old = b"\n" + file.read(None if end is None else max(end - start, 0))
            elif place < min(parts, default=place + 1):
                notices.say(notices.BEGUN_ANEW, self._path)

    def new_part(self, data: bytes) -> bytes:
        """Of what the script writes next."""
        if not self.is_comparing:
            return data
        lines, self._begun = io.BytesIO(self._begun + data), b""
        for line in lines:
            # Old lines may be passed over, such as a header that is written only into a new file.
            if (found := self._old.find(b"\n" + line, self._at)) < 0:
                return self._end_with(line) + lines.read()
            if line.endswith(b"\n"):
                self._at = found + len(line)
                self._left_out += line
            else:
                self._begun = line
        return b""

    def begin_anew(self) -> None:
        """After any process's `drop`."""
        self._parts, self._old = None, b""

    def drop(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            stock_unlink(self._index)

    def _end_with(self, line: bytes) -> bytes:
        """The first line that the file lacks. The last attempt may have died in the middle of it."""
        old, self._old = self._old, b""
        if (half := old.rpartition(b"\n")[2]) and line.startswith(half):
            return line[len(half) :]
        notices.say(notices.LOGGED_AGAIN, self._path)
        whole = bytes(self._left_out) + line  # The entry may be one record, which must not lack its beginning.
        return b"\n" + whole if half and not whole.startswith(b"\n") else whole

    def _read(self) -> dict[int, tuple[str, int, int | None]]:
        with contextlib.suppress(OSError, ValueError), stock_open(self._index) as index:
            rows = [(int(place), quorum, int(start)) for place, quorum, start in map(str.split, index)]
            ends = [*(each[2] for _, each in pairwise(rows)), None]
            return {place: (quorum, start, end) for (place, quorum, start), end in zip(rows, ends, strict=False)}
        return {}


def size_of(path: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        return os.path.getsize(path)
    return 0
