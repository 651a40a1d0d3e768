"""Writes that the watch cannot see: to a few entries of a long list or array, through `.data`, or in an opaque object.

Only reading a value before and after a pass finds them. That is done in every pass for the values that the passes' code
writes into. The others are read now and then, and each such reading is also compared with the last. Small ones are
also compared before each commit, since the only sign of a write would be lost with this process.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.script.places import ABSENT, Places, name_of
from lighthouse_client.integrations._shared.script.source.code import Code
from lighthouse_client.integrations._shared.script.trial import refusal
from lighthouse_client.integrations._shared.script.values.marks import OpaqueMark, changed
from lighthouse_client.integrations._shared.script.watch import COMPARED_ITEMS, Change, Watch, first_bytes
from lighthouse_client.training.state.tree import Path

_SHARE_OF_TIME = 0.005
_SMALL_BYTES, _SMALL_ITEMS = 1 << 20, 1 << 14  # Either takes about a millisecond to read.
_PAST_VERSIONS = ("data", "numpy")  # A write through these moves no version counter.
_BY_PASSES = (
    "training passes seem to write into %(name)s, and each process runs only some of them. A cache does no harm. If it "
    "gathers results, they are not those of one process: write into it %(advice)s"
)
_BY_EITHER = (
    "%(name)s has changed, and cannot be sent to another replica. A cache does no harm. But what a training pass "
    "writes there stays in one process, and what a hook writes cannot be healed. Keep such state in plain values"
)


class Readings:
    def __init__(self, places: Places, watch: Watch) -> None:
        self._places, self._watch = places, watch
        self._is_shared = self._reads_all = False
        self._next = 0.0
        self._values: dict[Path, Any] = {}
        self._marks: dict[Path, list[Any]] = {}
        self._in_every_pass: set[Path] = set()
        self._caches: set[Path] = set()  # Perhaps. They may grow, so they are not read in every pass.
        self._last: dict[Path, tuple[object, list[Any]]] = {}  # What the watch sees of each value, and its mark.
        self._small: set[Path] = set()  # Of those.
        self._named: set[str] = set()
        self._has_named_large = False

    def begin_pass(self, *, is_shared: bool, reads_all: bool) -> None:
        """Without `reads_all`, all values are read if that has had less than its share of the time."""
        self._is_shared, self._reads_all = is_shared, is_shared and (reads_all or time.monotonic() > self._next)
        if not is_shared:
            self.forget()
        self.go_on()

    def go_on(self) -> None:
        """As a pass begins, or after a hook within it."""
        if self._reads_all:
            with self._timed():
                self._values = self._watch.values() | self._watch.tables() | self._places.opaque(self._places.of_passes)
                self._marks = self._places.marks_of(self._values, by_value=True, opaque=True)
                self._compare(self._marks)
                self._in_every_pass.update(filter(self._may_be_written, self._values))
        elif self._is_shared and self._in_every_pass:
            self._values = {at: each for at in self._in_every_pass if (each := self._places.get(at)) is not ABSENT}
            self._marks = self._places.marks_of(self._values, by_value=True, opaque=True)

    def pause(self) -> list[Change]:
        """What has been written since `go_on`."""
        values, self._values = self._values, {}
        if not values:
            return []
        with self._timed() if self._reads_all else contextlib.nullcontext():
            marks = self._places.marks_of(values, by_value=True, opaque=True)
            if self._reads_all:
                self._last, self._small = {}, set()
                self._remember({path: each for path, each in values.items() if self._is_hidden(path, each)}, marks)
        written = changed(self._marks, marks)
        self._caches.update(path for path in written if not isinstance(values[path], torch.Tensor | np.ndarray))
        self._in_every_pass -= self._caches
        return [Change(path, None, values[path]) for path in written]

    def before_commit(self) -> None:
        self._read_again(self._small - self._in_every_pass)

    def finish(self) -> None:
        """This process will run no more passes."""
        self._read_again(self._last)

    def forget(self) -> None:
        """The values may change for a good reason, such as a heal."""
        self._last, self._small, self._next = {}, set(), 0.0

    def judge(self, path: Path, value: Any) -> None:
        """Of a write in place that only some passes make. It reaches no other process, which only a cache can bear."""
        is_of_numbers = isinstance(value, list) and all(isinstance(each, Number) for each in value)
        is_known = name_of(path) in self._named  # A list that has had gaps.
        if isinstance(value, torch.Tensor | np.ndarray) or (is_of_numbers and not is_known):
            raise refusal(self._places, f"a training pass writes into {name_of(path)}")
        self.name(path)

    def name(self, path: Path, text: str = _BY_PASSES) -> None:
        """Once, where no trial can tell what has written into it, or why."""
        if (name := name_of(path)) not in self._named:
            self._named.add(name)
            logger.warning(text, {"name": name, "advice": self._places.advice})

    def written_by_hooks(self) -> list[Path]:
        """What a new writer may lack: opaque objects, and long lists and arrays if the writer alone may fill them."""
        hooks = self._places.of_hooks
        values = self._watch.values() | self._watch.tables() if hooks.asks_for_writer else {}
        paths = (*self._places.opaque(hooks), *(path for path, each in values.items() if _is_long(each)))
        return [path for path in paths if self._is_target(hooks, path)]

    def _read_again(self, paths: Iterable[Path]) -> None:
        if values := {path: self._places.get(path) for path in paths if name_of(path) not in self._named}:
            self._compare(marks := self._places.marks_of(values, by_value=True, opaque=True))
            self._remember(values, marks)

    def _remember(self, values: Mapping[Path, Any], marks: Mapping[Path, list[Any]]) -> None:
        for path, outline in self._outlines(values).items():
            self._last[path] = outline, marks[path]
            if _is_small(values[path], marks[path]):
                self._small.add(path)
            else:
                self._small.discard(path)
                self._name_large(path, values[path])

    def _compare(self, marks: Mapping[Path, list[Any]]) -> None:
        """From now on, a pass that writes there is caught in the act."""
        places, last = self._places, {path: self._last.pop(path) for path in marks.keys() & self._last}
        paths = (path for path in last.keys() - self._in_every_pass if marks[path] != last[path][1])
        for path, outline in self._outlines(values := {path: places.get(path) for path in paths}).items():
            if outline != last[path][0]:
                continue
            if places.reader.is_opaque(values[path]):
                self.name(path, _BY_EITHER if places.is_named_by(places.of_hooks, path) else _BY_PASSES)
                continue
            self._in_every_pass.add(path)
            if not places.is_written_by(places.of_hooks, path):
                self.judge(path, values[path])

    def _name_large(self, path: Path, value: Any) -> None:
        is_read_only = isinstance(value, np.ndarray) and not value.flags.writeable
        if not (self._has_named_large or is_read_only or path in self._in_every_pass):
            self._has_named_large = True
            logger.warning(
                "training passes use %s, which is too large to be checked in each step, or cannot be read. If they "
                "only read it, all is well. A write there reaches no other process, and may go unnoticed",
                name_of(path),
            )

    def _may_be_written(self, path: Path) -> bool:
        is_hidden = self._is_hidden(path, self._values[path])
        return is_hidden and self._is_target(self._places.of_passes, path) and path not in self._caches

    def _is_target(self, code: Code, path: Path) -> bool:
        """And no mere part of one, such as what a library's metric keeps for itself."""
        return self._places.is_written_by(code, path) and self._places.is_named_by(code, path)

    def _is_hidden(self, path: Path, value: Any) -> bool:
        """The script's passes name it, and could write into it without the watch's notice."""
        places = self._places
        if places.reader.is_opaque(value):
            return True
        is_tensor = isinstance(value, torch.Tensor) and not places.of_passes.reads.isdisjoint(_PAST_VERSIONS)
        is_own = places.owners[path[0]].is_the_scripts
        return is_own and (is_tensor or _is_long(value)) and places.is_named_by(places.of_passes, path)

    def _outlines(self, values: Mapping[Path, Any]) -> dict[Path, object]:
        """A change to one of these has been noticed when it was made."""
        tensors = self._places.reader.marks({path: each for path, each in values.items() if torch.is_tensor(each)})
        long = {
            path: (id(each), first_bytes(each) if isinstance(each, np.ndarray) else len(each))
            for path, each in values.items()
            if _is_long(each)
        }
        return {
            **tensors,
            **long,
            **{at: id(each) for at, each in values.items() if self._places.reader.is_opaque(each)},
        }

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._next = max(self._next, start) + (time.monotonic() - start) / _SHARE_OF_TIME


def _is_long(value: Any) -> bool:
    size = value.size if isinstance(value, np.ndarray) else len(value) if isinstance(value, Mapping | list) else 0
    return size > COMPARED_ITEMS


def _is_small(value: Any, mark: list[Any]) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.nbytes <= _SMALL_BYTES
    if mark and isinstance(mark[0], OpaqueMark):
        return mark[0].size <= _SMALL_BYTES
    return len(value) <= _SMALL_ITEMS
