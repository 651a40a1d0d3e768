"""Orders in which two processes may come to one log, which real replicas meet only by chance."""

import functools
import threading
import time
import types

from lighthouse_client.integrations._shared.logs import locks
from lighthouse_client.integrations._shared.logs.log import Log, Moment


class Process:
    def __init__(self, directory, name):
        self.path = directory / "log"
        self.log = Log(directory / "notes", str(self.path))
        self.moment = Moment("run", name, ("quorum", 1), is_writer=name == "writer")
        self.left = None

    def empty(self):
        self.left = self.path.write_text("header\n")

    def add(self, line):
        instead, self.left = self.log.enter(self.moment, "site", self.left, opens=False), None
        if instead is None:
            self.log.record(self.moment, line.encode())
            with self.path.open("a") as file:
                file.write(line)
        else:
            instead.write(line.encode())

    def script(self):
        yield self.empty()
        for line in ("1\n", "2\n", "3\n"):
            yield self.add(line)
        yield self.log.settle(self.moment)


def test_a_file_that_both_write_anew_is_whole_in_any_order(tmp_path):
    for order in (f"{each:010b}" for each in range(1024) if each.bit_count() == 5):
        (directory := tmp_path / order).mkdir()
        scripts = [Process(directory, name).script() for name in ("writer", "other")]
        for number in order:
            next(scripts[int(number)])
        assert (directory / "log").read_text() == "header\n1\n2\n3\n", order


def test_a_file_that_two_rewrite_at_once_has_the_text_of_one_and_is_read_whole(tmp_path, monkeypatch):
    def meanwhile(mode, act):
        """Returns once another replica has opened the file, or is waiting for its turn."""

        def run():
            with locks.Rewrites().open(path, functools.partial(open, path, mode)) as file:
                act(file)
            has_come.set()

        has_come.clear()
        (thread := threading.Thread(target=run)).start()
        assert has_come.wait(60)
        return thread

    path, has_come, read = str(tmp_path / "metrics"), threading.Event(), []
    monkeypatch.setattr(locks, "_TURN_S", 60)
    monkeypatch.setattr(locks, "time", types.SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: has_come.set()))
    for mode, act in (("r", lambda file: read.append(file.read())), ("w", lambda file: file.write("short"))):
        with locks.Rewrites().open(path, functools.partial(open, path, "w")) as own:
            own.write("a long")
            own.flush()
            other = meanwhile(mode, act)
            own.write(" text")
        other.join()
    assert (read, (tmp_path / "metrics").read_text()) == (["a long text"], "short")
