"""Notices the files to which the script appends, and says where each write goes."""

import atexit
import builtins
import contextlib
import functools
import io
import os
import stat
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch

from lighthouse_client.integrations._shared.logs import finding, notices, replacing
from lighthouse_client.integrations._shared.logs.aside import Aside
from lighthouse_client.integrations._shared.logs.backup import spool
from lighthouse_client.integrations._shared.logs.early import Early
from lighthouse_client.integrations._shared.logs.locks import Rewrites
from lighthouse_client.integrations._shared.logs.log import Log, Moment
from lighthouse_client.integrations._shared.logs.notes import START, Turn
from lighthouse_client.integrations._shared.logs.standing import Outside, Standing
from lighthouse_client.integrations._shared.logs.stream import Stream
from lighthouse_client.integrations._shared.logs.wrapping import Wrapped, stock_open
from lighthouse_client.integrations._shared.script.places import Places


class Files:
    """There is one in a process. It goes on after the job, since every replica also runs the rest of the script."""

    def __init__(self) -> None:
        self._member: Standing | Outside = Outside(None)
        self._folder: Path | None = None
        self._is_in_job = False
        self._logs: dict[str, Log] = {}
        self._holding: set[Log] = set()
        self._written: set[Stream] = set()  # Since the last `look`.
        self._opened = weakref.WeakSet[Any]()  # For writing. A file that stays open may be a log all the same.
        self._sizes: dict[str, tuple[Turn, int]] = {}  # What this process has left of the files that it has emptied.
        self._thread, self._quorum = (0, 0), ""
        self._early, self._rewrites = Early(), Rewrites()
        self._finished_jobs = 0
        self.aside: Aside | None = None
        """Until the replica has joined."""

    def install(self) -> None:
        atexit.register(self.settle)
        atexit.register(lambda: self.end_aside(keeps=not hasattr(sys, "last_value")))  # The script has not raised.
        for module in (builtins, io):  # pathlib and pandas come here too.
            Wrapped(module, "open", self._open).install()
        if of_numpy := sys.modules.get("numpy.lib._datasource"):  # loadtxt and savetxt have kept the stock one.
            Wrapped(of_numpy, "open", self._open).install()
        replacing.notice(lambda: self._logs, self.before_reading, self.note_replaced, self._emptied)

    def expect(self, folder: str) -> None:
        """The script has made its trainer. If the job has begun, the weights that it saves are not to be replaced."""
        if not (self._folder or self.aside) and (logs := Path(f"{folder}.logs").absolute()).is_dir():
            self.aside = Aside(logs)

    @contextlib.contextmanager
    def noticing(self, folder: str) -> Iterator[None]:
        """From the script's first hooks to the job's end. `folder` is the job's."""
        if self._is_in_job:
            yield
            return
        self.settle()
        # A replica that starts late passes through the script's earlier jobs, and must leave this one's notes alone.
        self._folder = Path(f"{folder}.logs", f"run-{self._finished_jobs + 1}").absolute()
        if "://" not in folder:
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)  # It tells a later process that the job has begun.
        self._member = Outside(Moment("", uuid.uuid4().hex, START))
        self._logs, self._holding, self._thread, self._quorum = {}, set(), _this_thread(), ""
        try:
            self._is_in_job, self.aside = True, self.aside or Aside(self._folder)
            self.aside.takes_binaries = True
            yield
            self.end_aside(keeps=True)
        finally:
            self.end_aside(keeps=False)
            self.look()
            self._finished_jobs += self._member.has_finished
            if (last := self._member.last_moment()) is None:
                self.settle()
            self._is_in_job, self._member = False, Outside(last)

    def join(self, member: Standing, places: Places) -> None:
        self._member = member
        self._opened.update(self.aside.give_back_logs() if self.aside else ())
        self.find(places)
        early, self._early = self._early, Early()
        for path in early.appended():
            notices.say(notices.EARLY, path)
        for path in early.of_one_process:
            notices.say(notices.OF_EACH, path)
        for file, path in early.open_files():
            if finding.is_a_text_file(file):
                self._adopt(file, is_own=True)
            else:
                notices.say(notices.OF_EACH, path)

    def end_aside(self, *, keeps: bool, is_late: bool = False) -> None:
        aside, self.aside = self.aside, None
        if aside is not None:
            aside.end(keeps=keeps, is_late=is_late)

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
        self._rewrites.release()
        written = [self._written.pop() for _ in range(len(self._written))]  # Another thread may be adding one.
        for stream in written:
            stream.flush()
        if (moment := self._member.moment()) is None or self._folder is None:
            return
        logs = {each.log for each in written}
        self._sizes = {path: each for path, each in self._sizes.items() if each[0] == moment.turn}
        # Only a replica that has joined gives a reason to put a file back, and it may have emptied any.
        if restores := moment.is_writer and moment.turn[0] != self._quorum:
            self._quorum = moment.turn[0]
            logs.update(filter(None, map(self._log_at, Log.paths_in(self._folder))))
        for log in logs:
            with contextlib.suppress(OSError):
                log.level(moment, restores=restores)

    def settle(self) -> None:
        """After a commit, the other members have written all that they will of the turns before."""
        while self._holding and (moment := self._moment()):
            self._holding.pop().settle(moment)

    def before_reading(self, log: Log) -> None:
        if moment := self._moment():
            with contextlib.suppress(OSError):
                log.complete(moment)

    def note_replaced(self, log: Log) -> None:
        """Before that, if it can be known."""
        self.before_reading(log)
        if self._thread[0] == os.getpid() and (moment := self._member.moment()) and not self._member.repeats:
            with contextlib.suppress(OSError):
                log.forget(moment)

    def _moment(self) -> Moment | None:
        """Other threads, and a loader's workers, do not go in step with the other replicas."""
        return self._member.moment() if self._thread == _this_thread() else None

    def _open(self, stock: Callable[..., Any], file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        open_it = functools.partial(stock, file, mode, *arguments, **keywords)
        if not ((self._folder or self.aside or "r" not in mode) and (path := finding.path_of(file))):
            return open_it()
        if self.aside and (
            opened := self.aside.open(path, mode, sys._getframe(2), lambda at: stock(at, mode, *arguments, **keywords))
        ):
            if "w" in mode and "b" in mode:
                self._early.add(path, opened, mode)
            return opened
        if (log := self._logs.get(path)) and "a" not in mode:
            self.note_replaced(log) if "w" in mode or "+" in mode else self.before_reading(log)
        is_noticed = ("a" in mode or "w" in mode or path in self._rewrites) and _is_plain(path)
        if not (is_noticed and (site := finding.site_in_script(frame := sys._getframe(2)))):
            return open_it()
        if finding.is_of_one_process(frame) or (self._folder and self._thread != _this_thread()):
            if "a" in mode and (self._folder or torch.utils.data.get_worker_info()):
                notices.say(notices.OF_EACH, path)
            elif "a" in mode:
                self._early.of_one_process.add(path)
            return open_it()
        if not self._folder:
            self._early.add(path, opened := open_it(), mode)
            return opened
        if (moment := self._moment()) is None:
            return open_it()
        if "a" in mode:
            return self._open_to_append(path, mode, open_it, moment, site)
        takes_turns = stock is stock_open and len(arguments) < 5 and "opener" not in keywords
        opened = self._rewrites.open(path, open_it) if takes_turns else open_it()
        if "w" in mode:
            self._note_rewrite(path, opened, moment)
        return opened

    def _open_to_append(self, path: str, mode: str, open_it: Callable[[], Any], moment: Moment, site: str) -> Any:
        if "b" in mode:  # numpy and others write part of such a file through its descriptor.
            notices.say(notices.BINARY, path)
            return open_it()
        if (log := self._log_at(path)) is None:
            return open_it()
        if self._member.works_alone or self._member.repeats:
            Stream(opened := open_it(), log, self)
            return opened
        # Before the file is there, since the script may write a header only if it was not.
        instead = self._enter(log, moment, site, opens=True)
        stream = Stream(opened := open_it(), log, self)
        stream.turn, stream.instead, stream.is_marked = (moment.turn, moment.place), instead, instead is None
        return opened

    def _note_rewrite(self, path: str, file: Any, moment: Moment) -> None:
        if moment.run and not (moment.is_writer or self._member.works_alone or self._member.repeats):
            notices.say(notices.REWRITTEN, path)
        if finding.is_a_text_file(file):
            self._opened.add(file)
            replacing.tell_size(file, functools.partial(self._emptied, path))
        elif not moment.run:
            self._early.add(path, file, "wb")

    def _emptied(self, path: str, size: int) -> None:
        if not self._folder:
            self._early.note_emptied(path)
        if (moment := self._moment()) and not (self._member.works_alone or self._member.repeats):
            self._sizes[path] = moment.turn, size

    def _adopt(self, file: Any, *, is_own: bool = False) -> None:
        if file.closed or Stream.is_before(file) or not (path := finding.path_of(file.name)):
            return
        if (log := self._log_at(path)) and (moment := self._member.moment()):
            (stream := Stream(file, log, self)).flush()
            stream.is_own = is_own
            if is_own:
                notices.say(notices.OF_EACH, path)
            self._written.add(stream)
            with contextlib.suppress(OSError):
                log.record(moment, b"")

    def take(self, stream: Stream, data: bytes) -> bytes:
        moment = self._moment()
        is_own = stream.is_own or moment is None or finding.is_of_one_process(sys._getframe(1))
        if is_own and self._is_in_job:
            notices.say(notices.OF_EACH, stream.log.path)
        if moment:
            stream.log = self._log_at(stream.log.path) or stream.log  # It may have been open since an earlier job.
            if not is_own and (instead := self._instead(stream, moment)):
                instead.write(data)
                return b""
            if not (is_own or self._member.works_alone):
                data = stream.log.new_part(data)
            with contextlib.suppress(OSError):
                stream.log.record(moment, data)
        if self._is_in_job:
            self._written.add(stream)
        return data

    def _instead(self, stream: Stream, moment: Moment) -> IO[bytes] | None:
        member = self._member
        if member.repeats:
            return spool()
        if member.divides_work:
            notices.say(notices.IN_DIVIDED_WORK, stream.log.path)
        if member.works_alone:
            return None
        if stream.turn != (turn := (moment.turn, moment.place)):
            stream.turn, stream.instead = turn, self._enter(stream.log, moment, finding.site_of_open_files())
        return stream.instead

    def _enter(self, log: Log, moment: Moment, site: str, *, opens: bool = False) -> IO[bytes] | None:
        self._holding.add(log)
        if self._member.reads_unseen and moment.run and not moment.is_writer:
            notices.say(notices.READ_UNSEEN, log.path)
        turn, size = self._sizes.pop(log.path, (None, None))
        with contextlib.suppress(OSError):  # Without the notes, a line had better come twice than never.
            return log.enter(moment, site, size if turn == moment.turn else None, opens=opens)
        return None

    def _log_at(self, path: str) -> Log | None:
        if path not in self._logs and self._folder and _is_plain(path):
            with contextlib.suppress(OSError):
                self._logs[path] = Log(self._folder, path)
        return self._logs.get(path)


def _is_plain(path: str) -> bool:
    """Or missing. It looks once, since another replica may be making or removing the file."""
    with contextlib.suppress(OSError):
        return stat.S_ISREG(os.stat(path).st_mode)
    return True


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


FILES = Files()
FILES.install()  # With the integration, so that what the script appends before training can be named.
