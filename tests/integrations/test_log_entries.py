"""Orders in which two processes may come to one log, which real replicas meet only by chance."""

import functools
import threading
import time
import types

import pytest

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


def write(process, text, **changes):
    process.moment = process.moment._replace(**changes)
    if instead := process.log.enter(process.moment, "site", None, opens=False):
        instead.write(text.encode())
    else:
        with process.path.open("ab") as file:
            file.write(process.log.new_part(text.encode()))


@pytest.mark.parametrize(
    ("begun", "own", "expected"),
    [
        ("head\n1\n", "1\n2\n3\n", "head\n1\n2\n3\n"),
        ("\n1", "\n1\n2", "\n1\n2"),
        ("1 at noon\n2 at no", "1 at one\n2 at one\n3 at one\n", "1 at noon\n2 at no\n3 at one\n"),
        ("\nwhole at noon", "\nwhole at one", "\nwhole at noon"),
    ],
)
def test_the_next_writer_finishes_an_entry(tmp_path, begun, own, expected):
    write(Process(tmp_path, "writer"), begun, place=2)
    write(other := Process(tmp_path, "other"), own, place=2)
    other.log.settle(other.moment._replace(turn=("next", 2), is_writer=True))
    assert other.path.read_text() == expected


@pytest.mark.parametrize("run", ["run", "from a named checkpoint"])
@pytest.mark.parametrize(
    ("old", "new", "added"),
    [
        ("head\n1\n", "1\n", ""),
        ("1\n2 ha", "1\n2 half\n3\n", "lf\n3\n"),
        ("{\n noon\n}\n", "{\n one\n}\n", "{\n one\n}\n"),
        ("\nat noon", "\nat one", "\nat one"),
        ("noon: ", "one: done\n", "\none: done\n"),
    ],
)
def test_an_entry_that_is_done_again_is_left_out_or_whole(tmp_path, run, old, new, added):
    write(Process(tmp_path, "writer"), old, place=2)
    write(again := Process(tmp_path, "writer"), new, place=2, turn=("next", 1), run=run)
    assert again.path.read_text() == old + added
