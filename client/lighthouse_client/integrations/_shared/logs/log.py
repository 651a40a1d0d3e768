"""One file, each of whose entries the replicas write once.

An entry is what the script writes after one `open`, or within one turn if it keeps the file open. Each turn has an
owner, who writes at once: the writer, or whoever comes first if no writer has appended to the file. The others hold
their entries back until the next commit, and then write those that the owner has not, as when it has died.
"""

import contextlib
import hashlib
import json
import os
import socket
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.logs import notices
from lighthouse_client.integrations._shared.logs.backup import Backup, spool
from lighthouse_client.integrations._shared.logs.locks import wait_until
from lighthouse_client.integrations._shared.logs.notes import AFTER_COMMIT, FINISHED, START, Entry, Notes, Turn, editing
from lighthouse_client.integrations._shared.logs.wrapping import stock_open, stock_unlink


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
    part: str = AFTER_COMMIT
    recipe: str = ""
    launch: str = ""

    @property
    def may_take_over(self) -> bool:
        return self.is_writer or not self.is_new


class Log:
    def __init__(self, folder: Path, path: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._is_on_jobs_disk = os.stat(os.path.dirname(path)).st_dev == folder.stat().st_dev
        # Elsewhere, each machine may have a file of its own under that path.
        self._address = [os.path.relpath(path, folder), "" if self._is_on_jobs_disk else socket.gethostname()]
        name = hashlib.sha256(json.dumps(self._address).encode()).hexdigest()[:32]
        self._notes_path, self._open_mark = folder / f"{name}.json", folder / f"{name}.open"
        """It is there from an owner's `open` to its `close`."""
        self._backup = Backup(path, folder / name)
        self._held: list[tuple[Entry, IO[bytes]]] = []
        self._turn, self._numbers = START, Counter[str]()
        self._turns_alone: set[Turn] = set()
        self._writer = ""  # As in the notes, when this process last read them.
        self._version = 0
        self._owned: Turn | None = None
        self._is_busy = False  # A message about this work may go to the file itself.

    @staticmethod
    def paths_in(folder: Path) -> Iterator[str]:
        """Those that can be reached from this machine."""
        for each in folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError):
                path, host = Notes.read(each).address
                if host in ("", socket.gethostname()):
                    yield os.path.abspath(folder / path)

    def enter(self, moment: Moment, site: str, left: int | None, *, opens: bool) -> IO[bytes] | None:
        """Returns where the entry goes instead, unless this process is to write it now.

        `left`: this process has just emptied the file, and has then written so many bytes.
        """
        if moment.turn != self._turn:
            self._turn, self._numbers = moment.turn, Counter()
        site += moment.part
        entry = Entry(moment.turn, site, self._numbers[site] + 1)
        may_take_over = moment.may_take_over and (left is not None or not os.path.exists(self.path))
        try:
            if moment.is_writer or may_take_over or not self._writer or self._owned == moment.turn:
                with self._notes(moment) as notes:
                    if notes and may_take_over:
                        self._take_over(notes, moment, left)
                    if notes and self._owns(notes, moment):
                        return self._begin(notes, moment, entry, opens=opens)
        finally:
            self._numbers[site] += 1
        if not moment.may_take_over and self._writer != moment.member:
            return spool()
        self._held.append((entry, held := spool()))
        return held

    def record(self, moment: Moment, data: bytes) -> None:
        """Before this process writes that."""
        if not (self._backup.has_begun or moment.is_over or self._is_busy):
            with self._notes(moment) as notes:
                if notes:
                    self._prepare(notes, moment)
        self._backup.record(data)

    def settle(self, moment: Moment) -> None:
        """Write what has been held back, unless another process has."""
        try:
            if self._held and (seen := Notes.read(self._notes_path)).run == moment.run:  # Mostly no lock is needed.
                self._held = [each for each in self._held if not seen.has(each[0])]
            if self._held:
                with self._notes(moment) as notes:
                    if self._write_held(notes, moment) and notes and notes.writer == moment.member:
                        self._writer = notes.writer = moment.member if moment.is_writer else ""  # It is its own.
        except OSError as error:
            self._held = []
            logger.error("%s may lack lines that another replica was to write: %s", self.path, error)

    def complete(self, moment: Moment) -> None:
        """The script expects to find what it has appended. The owner may be at work on that, or have moved the file."""
        if self._held:
            with self._notes(moment) as notes:
                if notes and moment.may_take_over:
                    self._take_over(notes, moment, None)
                self._write_held(notes, moment)
            self._wait_for_owner()

    def unmark(self) -> None:
        """The entry that its owner had opened is whole."""
        with contextlib.suppress(FileNotFoundError):
            stock_unlink(self._open_mark)

    def meet(self, moment: Moment) -> str | None:
        """As a quorum begins. Returns a warning if the file has lines of steps that are still to come."""
        (quorum, step), seen = moment.turn, Notes.read(self._notes_path)
        if seen.quorum == quorum:
            return None
        with self._notes(moment) as notes:
            if notes is None or notes.quorum == quorum:
                return None
            if _size_of(self.path) <= notes.size:  # A replica has emptied it, and the backup will be put there.
                notes.last = notes.copied.copy()
            is_rerun = moment.part == FINISHED and not (moment.launch and moment.launch == notes.launch)
            if is_other := is_rerun or (seen.run, notes.recipe) != (moment.run, moment.recipe):
                notes.forget_entries()
            notes.quorum, notes.first_step, notes.found = quorum, step, notes.last.copy()
        if is_other:
            return notices.LOGGED_AGAIN if step and seen.has_reached(step, moment.part) else None
        return notices.LOGGED_ALREADY if notes.has_reached(step + 1, AFTER_COMMIT) else None

    def level(self, moment: Moment, *, restores: bool) -> None:
        with self._notes(moment) as notes:
            if notes and self._backup.exists():
                self._level(notes, restores=restores)

    def forget(self, moment: Moment) -> None:
        """The script replaces or removes the file. If it does so on every replica, only the writer's act counts."""
        with self._notes(moment) as notes:
            if notes and (moment.is_writer or notes.writer in ("", moment.member)):
                self._drop_backup(notes)

    def _take_over(self, notes: Notes, moment: Moment, left: int | None) -> None:
        """What the owner has written is gone if this process has emptied the file, or if the owner has moved it."""
        turn, is_there = notes.of_turn(moment.turn), os.path.exists(self.path)
        has_other_owner = turn.get("owner", moment.member) != moment.member
        if is_there and not (has_other_owner and left is not None):
            return
        if has_other_owner:
            self._wait_for_owner()
            if left is not None:
                self._drop_backup(notes)
                with stock_open(self.path, "ab") as file:
                    file.truncate(left)
        done = self._numbers - Counter(entry.site for entry, _ in self._held if entry.turn == self._turn)
        turn.clear()
        notes.forget_entries()
        turn.update(done if self._turn == moment.turn else {}, owner=moment.member)

    def _begin(self, notes: Notes, moment: Moment, entry: Entry, *, opens: bool) -> IO[bytes] | None:
        self._write_held(notes, moment)
        self._prepare(notes, moment)
        if notes.has(entry):
            return spool()
        notes.add(entry)
        self._stamp(notes, moment)
        if opens:
            stock_open(self.path, "ab").close()  # Or another process would take it for moved.
            self._open_mark.touch()
        return None

    def _wait_for_owner(self) -> None:
        if not wait_until(lambda: not self._open_mark.exists()):  # It has died, or keeps the file open.
            self.unmark()

    def _drop_backup(self, notes: Notes) -> None:
        self._version = notes.version = notes.version + 1
        notes.forget_entries()
        self._backup.drop()
        self._backup.begin_anew()

    def _owns(self, notes: Notes, moment: Moment) -> bool:
        if moment.is_writer:
            notes.writer = moment.member
        self._writer, turn = notes.writer, notes.of_turn(moment.turn)
        if moment.is_writer or not self._writer:
            turn.setdefault("owner", moment.member)
        self._owned = moment.turn if turn.get("owner") == moment.member else None
        if self._owned:
            self._warn_if_alone(moment)
        return self._owned is not None

    def _write_held(self, notes: Notes | None, moment: Moment) -> bool:
        """Returns whether any was missing."""
        held, self._held = self._held, []
        missing = [data for entry, data in held if notes is None or notes.claim(entry)]
        if missing and notes:
            self._wait_for_owner()
            self._prepare(notes, moment)
            self._stamp(notes, moment)
        for data in missing:
            data.seek(0)
            self._backup.record(content := data.read())
            with stock_open(self.path, "ab") as file:
                file.write(content)
        if missing and notes and not moment.is_over:
            self._level(notes)
        return bool(missing)

    def _stamp(self, notes: Notes, moment: Moment) -> None:
        if moment.run:
            notes.size, notes.recipe, notes.launch = _size_of(self.path), moment.recipe, moment.launch

    def _prepare(self, notes: Notes, moment: Moment) -> None:
        if not (moment.is_over or self._backup.has_begun):
            self._level(notes)

    def _level(self, notes: Notes, *, restores: bool = False) -> None:
        self._backup.level(restores=restores)
        notes.copied = notes.last.copy()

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
    def _notes(self, moment: Moment) -> Iterator[Notes | None]:
        """None if they are a run's, and this replica has yet to learn whether that is its own."""
        was_busy, self._is_busy = self._is_busy, True
        try:
            with editing(self._notes_path) as notes:
                if moment.run and notes.run not in ("", moment.run):
                    self._drop_backup(notes)
                    notes.writer, notes.turns = "", {}
                if self._version != notes.version:
                    self._version = notes.version
                    self._backup.begin_anew()
                notes.address, notes.run = self._address, moment.run or notes.run
                yield notes if notes.run == moment.run else None
        finally:
            self._is_busy = was_busy


def _size_of(path: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        return os.path.getsize(path)
    return 0
