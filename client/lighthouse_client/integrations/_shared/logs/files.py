"""Notices the files to which the script appends, and says where each write goes."""

import atexit
import builtins
import contextlib
import io
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.logs import finding, replacing
from lighthouse_client.integrations._shared.logs.backup import spool
from lighthouse_client.integrations._shared.logs.log import Log, Moment
from lighthouse_client.integrations._shared.logs.notes import START
from lighthouse_client.integrations._shared.logs.standing import Outside, Standing
from lighthouse_client.integrations._shared.logs.stream import Stream
from lighthouse_client.integrations._shared.logs.wrapping import Wrapped
from lighthouse_client.integrations._shared.script.places import Places

_IN_DIVIDED_WORK = (
    "a training pass or an evaluation's batch adds to %s. Each process runs some of those, and some are run again, so "
    "the file will not be that of one process. Write it after the step or the evaluation"
)


class Files:
    """There is one in a process. It goes on after the job, since every replica also runs the rest of the script."""

    def __init__(self) -> None:
        self._member: Standing | Outside = Outside(None)
        self._folder: Path | None = None
        self._is_in_job = self._has_warned = False
        self._logs: dict[str, Log] = {}
        self._holding: set[Log] = set()
        self._written: set[Stream] = set()  # Since the last `look`.
        self._opened = weakref.WeakSet[Any]()  # For writing. A file that stays open may be a log all the same.
        self._thread, self._quorum = (0, 0), ""

    @contextlib.contextmanager
    def noticing(self, folder: str) -> Iterator[None]:
        """From the script's first hooks to the job's end. `folder` is the job's."""
        if self._is_in_job:
            yield
            return
        if self._folder is None:
            atexit.register(self.settle)
            for module in (builtins, io):  # pathlib and pandas come here too.
                Wrapped(module, "open", self._open).install()
        self.settle()
        self._member, self._folder = Outside(Moment("", uuid.uuid4().hex, START)), Path(f"{folder}.logs").absolute()
        self._logs, self._holding, self._thread, self._quorum = {}, set(), _this_thread(), ""
        with replacing.noticing(self._logs, lambda path: self._note_replaced(self._logs[path])):
            try:
                self._is_in_job = True
                yield
            finally:
                self.look()
                last = self._member.last_moment()
                if last is None:
                    self.settle()
                self._is_in_job, self._member = False, Outside(last)

    def join(self, member: Standing, places: Places) -> None:
        self._member = member
        self.find(places)

    def find(self, places: Places) -> None:
        """The files that the script keeps open."""
        for file in finding.files_in(places):
            self._adopt(file)
        for file in finding.files_of_loggers():
            self._adopt(file, is_own=True)

    def look(self) -> None:
        """As a step begins."""
        for file in list(self._opened):
            self._adopt(file)
        self._opened.clear()
        written = [self._written.pop() for _ in range(len(self._written))]  # Another thread may be adding one.
        for stream in written:
            stream.flush()
        if (moment := self._member.moment()) is None or self._folder is None:
            return
        logs = {each.log for each in written}
        if moment.is_writer and moment.turn[0] != self._quorum:  # A replica that has joined may have emptied any.
            self._quorum = moment.turn[0]
            logs.update(filter(None, map(self._log_at, Log.paths_in(self._folder))))
        for log in logs:
            with contextlib.suppress(OSError):
                log.level(moment)

    def settle(self) -> None:
        """After a commit, the other members have written all that they will of the turns before."""
        if self._thread == _this_thread() and (moment := self._member.moment()):
            while self._holding:
                self._holding.pop().settle(moment)

    def _open(self, stock: Callable[..., Any], file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        is_of_note = (self._logs or "r" not in mode) and self._thread == _this_thread()
        if not (is_of_note and (moment := self._member.moment()) and (path := finding.path_of(file))):
            return stock(file, mode, *arguments, **keywords)
        if "a" not in mode:
            if (log := self._logs.get(path)) and {"w", "x", "+"} & set(mode):
                self._note_replaced(log)
            elif log:
                log.before_reading(moment)
            opened = stock(file, mode, *arguments, **keywords)
            if "w" in mode and "b" not in mode and self._is_in_job and finding.site_in_script(sys._getframe(2)):
                self._opened.add(opened)
            return opened
        if not ((site := finding.site_in_script(sys._getframe(2))) and (log := self._log_at(path))):
            return stock(file, mode, *arguments, **keywords)
        # Before the file is there, since the script may write a header only if it was not.
        is_common = not (self._member.works_alone or self._member.repeats)
        instead = self._enter(log, moment, site, opens=True) if is_common else None
        opened = stock(file, mode, *arguments, **keywords)
        stream = Stream(opened, log, self._take, self._note_replaced)
        if is_common:
            stream.turn, stream.instead, stream.is_marked = moment.turn, instead, instead is None
        return opened

    def _adopt(self, file: Any, *, is_own: bool = False) -> None:
        if file.closed or Stream.is_before(file) or not (path := finding.path_of(file.name)):
            return
        if (log := self._log_at(path)) and (moment := self._member.moment()):
            (stream := Stream(file, log, self._take, self._note_replaced)).flush()
            stream.is_own = is_own
            self._written.add(stream)
            with contextlib.suppress(OSError):
                log.record(moment, b"")

    def _take(self, stream: Stream, data: bytes) -> bool:
        """Returns whether it goes to the file."""
        if self._thread == _this_thread() and (moment := self._member.moment()):
            stream.log = self._log_at(stream.log.path) or stream.log  # It may have been open since an earlier job.
            if not stream.is_own and (instead := self._instead(stream, moment)):
                instead.write(data)
                return False
            with contextlib.suppress(OSError):
                stream.log.record(moment, data)
        if self._is_in_job:
            self._written.add(stream)
        return True

    def _instead(self, stream: Stream, moment: Moment) -> IO[bytes] | None:
        member = self._member
        if member.repeats:
            return spool()
        if member.divides_work and not self._has_warned:
            self._has_warned = True
            logger.warning(_IN_DIVIDED_WORK, stream.log.path)
        if member.works_alone:
            return None
        if stream.turn != moment.turn:
            stream.turn, stream.instead = moment.turn, self._enter(stream.log, moment, finding.site_of_open_files())
        return stream.instead

    def _enter(self, log: Log, moment: Moment, site: str, *, opens: bool = False) -> IO[bytes] | None:
        self._holding.add(log)
        with contextlib.suppress(OSError):  # Without the notes, a line had better come twice than never.
            return log.enter(moment, site, opens=opens)
        return None

    def _log_at(self, path: str) -> Log | None:
        if path not in self._logs and self._folder and (not os.path.exists(path) or os.path.isfile(path)):
            with contextlib.suppress(OSError):
                self._logs[path] = Log(self._folder, path)
        return self._logs.get(path)

    def _note_replaced(self, log: Log) -> None:
        if self._thread == _this_thread() and (moment := self._member.moment()) and not self._member.repeats:
            log.settle(moment)
            with contextlib.suppress(OSError):
                log.forget(moment)


def _this_thread() -> tuple[int, int]:
    """A loader's workers are forked from it."""
    return os.getpid(), threading.get_ident()


FILES = Files()
