"""One file, and the notes beside the job's checkpoints by which the replicas write each of its entries once.

An entry is what the script writes after one `open`, or within one turn if it keeps the file open. Each turn has an
owner, who writes at once: the writer, or whoever comes first if no writer has appended to the file. The others hold
their entries back until the next commit, and then write those that the owner has not, as when it has died.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.logs.backup import Backup, append, spool
from lighthouse_client.integrations._shared.logs.wrapping import stock_open

Turn = tuple[str, int]
"""A quorum, and how many steps have been committed."""
START = ("start", 0)
"""The turn before a replica has joined. It is noted for good, since each replica that starts comes to it."""
_KEPT = 4  # Quorums, and turns of each. A writer that has hung wakes up in one of its quorum's last.
_PATIENCE_S, _POLL_S = 2.0, 0.0005  # Another process may be frozen, and must not stop this one.

Notes = dict[str, Any]


class Moment(NamedTuple):
    run: str
    """Empty until the replica has joined."""
    member: str
    turn: Turn
    """The same on all members that come to the same code."""
    is_writer: bool = False
    is_new: bool = False
    """It has had no part in a commit yet, so the others have long been where it is."""
    is_over: bool = False


class Entry(NamedTuple):
    turn: Turn
    site: str
    number: int


class Log:
    def __init__(self, folder: Path, path: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self._folder = path, folder
        self._is_on_jobs_disk = os.stat(os.path.dirname(path)).st_dev == folder.stat().st_dev
        # Elsewhere, each machine may have a file of its own under that path.
        self._address = [os.path.relpath(path, folder), "" if self._is_on_jobs_disk else socket.gethostname()]
        name = hashlib.sha256(json.dumps(self._address).encode()).hexdigest()[:32]
        self._notes_path, self.open_mark = folder / f"{name}.json", folder / f"{name}.open"
        """It is there from an owner's `open` to its `close`."""
        self.backup = Backup(path, folder / name)
        self._held: list[tuple[Entry, IO[bytes]]] = []
        self._turn, self._numbers = START, Counter[str]()
        self._turns_alone: set[Turn] = set()
        self._writer: str | None = None  # The last that has appended to it, as far as this process knows.
        self._owned: Turn | None = None
        self._has_restored = False
        self._is_busy = False  # A message about this work may go to the file itself.

    @property
    def holds_back(self) -> bool:
        return bool(self._held)

    @staticmethod
    def paths_in(folder: Path) -> Iterator[str]:
        """Those that can be reached from this machine."""
        for each in folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, KeyError):
                path, host = json.loads(each.read_bytes())["address"]
                if host in ("", socket.gethostname()):
                    yield os.path.abspath(folder / path)

    def enter(self, moment: Moment, site: str, *, opens: bool) -> IO[bytes] | None:
        """Returns where the entry goes instead, unless this process is to write it now."""
        if moment.turn != self._turn:
            self._turn, self._numbers = moment.turn, Counter()
        self._numbers[site] += 1
        entry = Entry(moment.turn, site, self._numbers[site])
        if moment.is_writer or not self._writer or self._owned == moment.turn:
            with self._notes(moment) as notes:
                if self._owns(notes, moment):
                    self._write_held(notes, moment)
                    self._prepare(notes, moment)
                    if not _note(notes, entry):
                        return spool()
                    if opens:
                        self.open_mark.touch()
                    return None
        if moment.is_new and not moment.is_writer and self._writer != moment.member:
            return spool()
        self._held.append((entry, held := spool()))
        return held

    def record(self, moment: Moment, data: bytes) -> None:
        """Before this process writes that."""
        if self.backup.fresh is None and not (moment.is_over or self._is_busy):
            with self._notes(moment) as notes:
                self._prepare(notes, moment)
        if self.backup.fresh is not None:
            self.backup.fresh.write(data)

    def settle(self, moment: Moment) -> None:
        """Write what has been held back, unless another process has. A former writer may find the file its own."""
        if self._held:
            try:
                with self._notes(moment) as notes:
                    if self._write_held(notes, moment) and notes.get("writer") == moment.member:
                        self._writer = notes["writer"] = moment.member if moment.is_writer else None
            except OSError as error:
                logger.error("%s may lack lines that another replica was to write: %s", self.path, error)

    def before_reading(self, moment: Moment) -> None:
        """The script expects to find what it has appended, and the owner may be at work on that."""
        if self._held:
            self.settle(moment)
            _wait_until(lambda: not self.open_mark.exists())

    def level(self, moment: Moment) -> None:
        with self._notes(moment) as notes:
            if _apply(notes, moment) and self.backup.exists():
                self._level()

    def forget(self, moment: Moment) -> None:
        """The script replaces or removes the file. If it does so on every replica, only the writer's act counts."""
        with self._notes(moment) as notes:
            if _apply(notes, moment) and (moment.is_writer or notes.get("writer") in (None, moment.member)):
                self.backup.drop()

    def _owns(self, notes: Notes, moment: Moment) -> bool:
        if not _apply(notes, moment):
            return False
        if moment.is_writer:
            notes["writer"] = moment.member
        self._writer, turn = notes.get("writer"), _of_turn(notes, moment.turn)
        if moment.is_writer or not self._writer:
            turn.setdefault("owner", moment.member)
        if turn.get("owner") == moment.member:
            self._owned = moment.turn
            self._warn_if_alone(moment)
        return self._owned == moment.turn

    def _write_held(self, notes: Notes, moment: Moment) -> bool:
        """Returns whether any was missing."""
        held, self._held = self._held, []
        missing = [data for entry, data in held if not _apply(notes, moment) or _note(notes, entry)]
        for data in missing:
            self._prepare(notes, moment)
            with stock_open(self.path, "ab") as file:
                for target in filter(None, (file, self.backup.fresh)):
                    append(data, 0, target)
        return bool(missing)

    def _prepare(self, notes: Notes, moment: Moment) -> None:
        if self.backup.fresh is None and _apply(notes, moment) and not moment.is_over:
            self._level()
            self.backup.begin()

    def _level(self) -> None:
        if self.backup.level() and not self._has_restored:
            self._has_restored = True
            logger.warning(
                "%s had been emptied or removed, as by a replica that ran the script from its start, and is whole "
                "again. What it held instead is in %s",
                *(self.path, self.backup.replaced),
            )

    def _warn_if_alone(self, moment: Moment) -> None:
        if moment.run and not (self._is_on_jobs_disk or moment.is_writer) and len(self._turns_alone) < 2:
            self._turns_alone.add(moment.turn)
            if len(self._turns_alone) == 2:
                logger.warning(
                    "the script adds to %s, which is not on the output directory's disk. If the replicas' machines "
                    "share that file, each adds its lines. Put it in the output directory",
                    self.path,
                )

    @contextlib.contextmanager
    def _notes(self, moment: Moment) -> Iterator[Notes]:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_is_busy", self._is_busy)
            self._is_busy = True
            file = stack.enter_context(stock_open(self._notes_path, "a+b"))
            _wait_until(lambda: _lock(file))
            file.seek(0)
            text, notes = file.read(), {"address": self._address, "run": "", "turns": {}}
            with contextlib.suppress(ValueError):
                found = json.loads(text)
                if moment.run and found["run"] not in ("", moment.run):
                    self.backup.drop()
                else:
                    notes = found
            notes["run"] = moment.run or notes["run"]
            yield notes
            if (new := json.dumps(notes).encode()) != text:
                file.truncate(0)
                file.write(new)


def _lock(file: IO[bytes]) -> bool:
    """Until it is closed. Some disks have no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _apply(notes: Notes, moment: Moment) -> bool:
    """Only joining shows whether a run's notes are this one's."""
    return bool(moment.run or not notes["run"])


def _of_turn(notes: Notes, turn: Turn) -> Notes:
    found: Notes = notes["turns"]
    for key in map(str, turn):
        outer, found = found, found.setdefault(key, {})
        for old in [each for each in outer if each != START[0]][:-_KEPT]:
            del outer[old]
    return found


def _note(notes: Notes, entry: Entry) -> bool:
    """Returns False if it has been written before."""
    numbers = _of_turn(notes, entry.turn)
    is_new = numbers.get(entry.site, 0) < entry.number
    if is_new:
        numbers[entry.site] = entry.number
    return bool(is_new)
