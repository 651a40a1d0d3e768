"""One file, each of whose entries the replicas write once.

An entry is what the script writes after one `open`, or within one turn if it keeps the file open. Each turn has an
owner, who writes at once: the writer, or whoever makes the file, or comes first to one that no writer appends to. The
others hold their entries back until the next commit, and then write those that the owner has not, as when it has died.
"""

import contextlib
import hashlib
import io
import json
import os
import socket
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.logs import notices, unfinished
from lighthouse_client.integrations._shared.logs.backup import Backup, spool
from lighthouse_client.integrations._shared.logs.locks import wait_until
from lighthouse_client.integrations._shared.logs.notes import START, Entry, Notes, Turn, editing
from lighthouse_client.integrations._shared.logs.redo import Redo, size_of
from lighthouse_client.integrations._shared.logs.transcript import Transcript, content_of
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
    place: int = -1
    """Twice the committed steps, and one more once the next has begun. A checkpoint lies between those two."""
    is_retried: bool = False
    """The step has begun in another quorum."""
    has_guards: bool = False
    """The script asks for the main process here, so the writer may have more lines than the others."""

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
        self._backup, self._redo = Backup(path, folder / name), Redo(path, folder / f"{name}.steps")
        self._held: list[tuple[Entry, IO[bytes]]] = []
        self._turn, self._numbers = START, Counter[str]()
        self._turns_alone: set[Turn] = set()
        self._writer = ""  # As in the notes, when this process last read them.
        self._version = 0
        self._owned: Turn | None = None
        self._has_written = False  # Since it has joined.
        self._transcript: Transcript | None = None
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
        entry = Entry(moment.turn, site, self._numbers[site] + 1, moment.place, moment.is_retried)
        may_take_over = moment.may_take_over and (left is not None or not os.path.exists(self.path))
        try:
            if moment.is_writer or may_take_over or not self._writer or self._owned == moment.turn:
                with self._notes(moment) as notes:
                    if notes and may_take_over:
                        self._take_over(notes, moment, left)
                    if notes and moment.is_writer and not self._transcript and notes.overtaken[:-1] == [*moment.turn]:
                        self._transcript = Transcript(self.path, notes.overtaken[-1])
                    if notes and self._owns(notes, moment):
                        return self._begin(notes, moment, entry, opens=opens)
        finally:
            self._numbers[site] += 1
        if not moment.may_take_over and self._writer != moment.member:
            return spool()
        self._held.append((entry, held := self._transcribed()))
        return held

    def new_part(self, data: bytes) -> bytes:
        """Of an entry's bytes."""
        return self._redo.new_part(data)

    def record(self, moment: Moment, data: bytes) -> None:
        """Before this process writes that."""
        if not (self._backup.has_begun or moment.is_over or self._is_busy):
            with self._notes(moment) as notes:
                if notes:
                    self._prepare(moment)
        self._backup.record(data)
        if self._transcript and data:
            self._transcript.entries.append(io.BytesIO(data))

    def settle(self, moment: Moment) -> None:
        """Write what has been held back, unless another process has."""
        try:
            if self._held and (seen := Notes.read(self._notes_path)).run == moment.run:  # Mostly no lock is needed.
                if moment.is_over:
                    latest = next((content_of(data) for entry, data in self._held if seen.is_latest(entry)), b"")
                    unfinished.await_rest(latest, self.path, seen.latest_offset)
                self._held = [each for each in self._held if not seen.has(each[0]) or _is_cut(seen, each[0], moment)]
            if self._held:
                with self._notes(moment) as notes:
                    if self._write_held(notes, moment) and notes and notes.writer == moment.member:
                        self._writer = notes.writer = moment.member if moment.is_writer else ""  # It is its own.
        except OSError as error:
            self._held = []
            logger.error("%s may lack lines that another replica was to write: %s", self.path, error)
        transcript, self._transcript = self._transcript, None
        if transcript:
            transcript.check()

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

    def level(self, moment: Moment, *, restores: bool) -> None:
        with self._notes(moment) as notes:
            if notes and self._backup.exists():
                self._backup.level(restores=restores)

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
        notes.overtaken, self._transcript = [], None
        turn.update(done if self._turn == moment.turn else {}, owner=moment.member)

    def _begin(self, notes: Notes, moment: Moment, entry: Entry, *, opens: bool) -> IO[bytes] | None:
        self._write_held(notes, moment)
        self._prepare(moment)
        if notes.has(entry):
            return self._transcribed()
        notes.of_turn(entry.turn)[entry.site] = entry.number
        self._begin_writing(notes, moment, entry)
        notes.latest, notes.latest_offset = "" if self._redo.is_comparing else str(entry[:3]), size_of(self.path)
        if opens:
            stock_open(self.path, "ab").close()  # Or another process would take it for moved.
            self._open_mark.touch()
        return None

    def _begin_writing(self, notes: Notes, moment: Moment, entry: Entry) -> None:
        self._redo.begin(notes, entry)
        self._has_written |= bool(moment.run)
        if not (moment.is_writer or self._redo.is_comparing or notes.overtaken[:-1] == [*entry.turn]):
            notes.overtaken = [*entry.turn, size_of(self.path)]

    def _transcribed(self) -> IO[bytes]:
        instead = spool()
        if self._transcript:
            self._transcript.entries.append(instead)
        return instead

    def _wait_for_owner(self) -> None:
        if not wait_until(lambda: not self._open_mark.exists()):  # It has died, or keeps the file open.
            self.unmark()

    def _drop_backup(self, notes: Notes, *, keeps_steps: bool = False) -> None:
        notes.version, notes.latest, notes.overtaken = notes.version + 1, "", []
        self._backup.drop()
        if not keeps_steps:
            self._redo.drop()
        self._begin_anew(notes)

    def _begin_anew(self, notes: Notes) -> None:
        self._version, self._transcript = notes.version, None
        self._backup.begin_anew()
        self._redo.begin_anew()

    def _owns(self, notes: Notes, moment: Moment) -> bool:
        if moment.is_writer:
            notes.writer = moment.member
        self._writer, turn = notes.writer, notes.of_turn(moment.turn)
        if moment.is_writer or not (self._writer or (moment.has_guards and not self._has_written)):
            turn.setdefault("owner", moment.member)
        self._owned = moment.turn if turn.get("owner") == moment.member else None
        if self._owned:
            self._warn_if_alone(moment)
        return self._owned is not None

    def _write_held(self, notes: Notes | None, moment: Moment) -> bool:
        """Returns whether any was missing."""
        held, self._held = self._held, []
        missing = [(entry, content_of(data)) for entry, data in held if notes is None or notes.claim(entry)]
        for entry, data in held:
            if not (notes and _is_cut(notes, entry, moment)):
                continue
            if rest := unfinished.rest_of(content_of(data), self.path, notes.latest_offset):
                missing.insert(0, (entry, rest))
                notices.say(notices.COMPLETED, self.path)
        if missing and notes:
            self._wait_for_owner()
            self._prepare(moment)
            notes.latest = ""
        for entry, content in missing:
            if notes:
                self._begin_writing(notes, moment, entry)
            self._backup.record(new := self._redo.new_part(content))
            with stock_open(self.path, "ab") as file:
                file.write(new)
        if missing and notes and not moment.is_over:
            self._backup.level()
        return bool(missing)

    def _prepare(self, moment: Moment) -> None:
        if not (moment.is_over or self._backup.has_begun):
            self._backup.level()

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
                    goes_on = moment.turn[1] > 0  # From a checkpoint that the script has named.
                    self._drop_backup(notes, keeps_steps=goes_on)
                    notes.writer, notes.turns, notes.place = "", {}, notes.place if goes_on else -1
                if self._version != notes.version:
                    self._begin_anew(notes)
                notes.address, notes.run = self._address, moment.run or notes.run
                yield notes if notes.run == moment.run else None
        finally:
            self._is_busy = was_busy


def _is_cut(notes: Notes, entry: Entry, moment: Moment) -> bool:
    """Perhaps. An owner that is still a member has finished it before the members changed."""
    return moment.is_writer and entry.turn[0] != moment.turn[0] and notes.is_latest(entry)
