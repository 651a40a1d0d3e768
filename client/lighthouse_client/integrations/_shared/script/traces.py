"""What a training pass leaves behind in the script's state, which at first only one process has.

It travels with the pass's report, and after the commit every member sets it, in the order of the batches. Until then,
and for good if it is too large, a value that depends on the batch is withheld, so that nothing can read a wrong one.
"""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

from lighthouse_client.integrations._shared.reports import copy_to_send
from lighthouse_client.integrations._shared.script.marks import SCALARS, changed
from lighthouse_client.integrations._shared.script.places import ABSENT, Places, name_of
from lighthouse_client.integrations._shared.script.trial import ACCEPTING, Outputs, may_be_state, trial
from lighthouse_client.integrations._shared.script.watch import Change, Watch
from lighthouse_client.integrations._shared.script.withheld import Withheld
from lighthouse_client.training.state.tree import Path

MAX_BYTES, UNNAMED_BYTES = 4 << 20, 4 << 10  # The larger limit is for a value that a hook's code names.
_MAX_NAMES = 1000  # The keys of a table could give any number.
_TWINS = {kind: type(kind.__name__, (int if kind is bool else kind,), {}) for kind in SCALARS}

Left = list[tuple[Path, str, Any]]
"""Places, each with "set" and its value, with "gone" or with "withheld"."""


class Traces:
    def __init__(self, places: Places, watch: Watch) -> None:
        self.attributes: set[Path] = set()
        """Those that passes have changed, or changed something in."""
        self.last_set: list[Path] = []
        self.untried: dict[str, Change] = {}
        self.outputs: Outputs = {}
        self._places, self._watch = places, watch
        self._tried: set[str] = set()
        self._in_trial: Outputs | None = None
        self._last: list[Change] = []  # Of the last pass.
        self._reads_all = False

    @contextlib.contextmanager
    def in_pass(self, *, is_shared: bool, counts: bool, reads_all: bool) -> Iterator[Left]:
        """The watch has just been asked. `reads_all` finds a write to a few values through `.data`, or in an array."""
        places, left = self._places, Left()
        outputs = self._in_trial if self._in_trial is not None else self.outputs if is_shared else {}
        kept = {path: value for path in outputs if (value := places.get(path)) is not ABSENT}
        stand_ins = {path: _withheld(path) if outputs[path] else _twin(value) for path, value in kept.items()}
        self._put(stand_ins)
        self._last, self._reads_all = [], reads_all
        self.go_on()
        try:
            yield left
        finally:
            self.pause()
            changes = [each for each in {each.path: each for each in reversed(self._last)}.values() if each.stands]
            if stand_ins:
                self._put({path: kept[path] for path, each in stand_ins.items() if places.get(path) is each})
        self._last = changes = [each._replace(before=kept.get(each.path, each.before)) for each in reversed(changes)]
        if self._in_trial is not None or not changes:
            return
        self.note(changes)
        if is_shared and counts:
            left += self.left_by(changes)
            self._put({each.path: _withheld(each.path) for each in changes if outputs.get(each.path)})
        elif is_shared:
            self._watch.undo(each for each in changes if places.owners[each.path[0]].is_the_scripts)

    def pause(self) -> None:
        """Within a pass, for a hook."""
        self._last += self._watch.changes()
        if self._values:
            written = changed(self._marks, self._places.reader.marks(self._values, by_value=True))
            self._last += [Change(path, None, self._values[path]) for path in written]

    def go_on(self) -> None:
        self._values = self._watch.values() if self._reads_all else {}
        self._marks = self._places.reader.marks(self._values, by_value=True) if self._values else {}

    def is_harmless(self, change: Change, others: list[Change]) -> bool:
        """A trial has shown that passes assign it, or keep a cache in it."""
        is_cache = name_of(change.path) in self._tried and not may_be_state(self._places, change, others)
        return change.path in self.outputs or (is_cache and change.box is not None and change.path[-1] is not None)

    def note(self, changes: list[Change]) -> None:
        """Passes have made them."""
        for each in changes:
            if each.path in self.outputs:
                continue
            self.attributes.add(each.path[:2])
            is_new = (name := name_of(each.path)) not in self._tried
            if (is_new or may_be_state(self._places, each, changes)) and len(self.untried) < _MAX_NAMES:
                self.untried.setdefault(name, each)

    def left_by(self, changes: list[Change]) -> Left:
        places, left, scalars, partial = self._places, Left(), Left(), set[str]()
        for each in changes:
            path, value, is_named = each.path, each.now, places.is_named_by(places.of_hooks, each.path)
            if each.box is None or not (is_named or places.is_the_scripts(path)):
                continue
            if value is ABSENT:
                left.append((path, "gone", None))
            elif type(value) in SCALARS and len(path) == 2:
                (left if is_named or path in self.outputs else scalars).append((path, "set", value))
            elif sent := copy_to_send((path, value), MAX_BYTES if is_named else UNNAMED_BYTES):
                left.append((path, "set", sent[1]))
            elif self.outputs.get(path) or (
                is_named and places.is_the_scripts(path) and not places.bears_on_passes(path)
            ):
                left.append((path, "withheld", None))
            else:
                partial.add(path[0])
        partial |= {each.path[0] for each in changes if not places.is_the_scripts(each.path)}
        return left + [each for each in scalars if each[0][0] not in partial]  # Not a cache's length without the cache.

    def set(self, left: Left) -> None:
        """Of any member's pass."""
        places, changes = self._places, []
        for path, kind, value in left:
            changes.append(Change(path, places.box_at(path), places.get(path)))
            places.put(path, value if kind == "set" else ABSENT if kind == "gone" else _withheld(path))
        self.last_set = [each.path for each in changes]
        self.attributes.update(path[:2] for path in self.last_set)
        for each in changes:
            if (name := name_of(each.path)) not in self._tried and len(self.untried) < _MAX_NAMES:
                self.untried.setdefault(name, each)

    def trial(self, weight: str | None) -> Iterator[None]:
        """The caller runs the same batch, with the same seed, at each yield."""
        suspects, self.untried = list(self.untried.values()), {}
        self._tried.update(name_of(each.path) for each in suspects)
        self.outputs |= yield from trial(self._places, self._watch, suspects, self._run, weight)

    def _run(self, outputs: Outputs) -> Generator[None, None, list[Change]]:
        self._in_trial, self._last = outputs, []
        try:
            yield
        finally:
            self._in_trial = None
        return self._last

    def _put(self, values: dict[Path, Any]) -> None:
        for path, value in values.items():
            self._places.put(path, value)
        if values:
            self._watch.changes()


def _twin(value: Any) -> Any:
    """An equal value that is another object, so that it shows when a pass assigns the same again."""
    return _TWINS[type(value)](value) if type(value) in _TWINS else value


def _withheld(path: Path) -> Withheld:
    return Withheld(
        f"the script reads {name_of(path)}, which an earlier training pass has set, and each process runs only some of "
        "the passes. Such a value reaches the others at the step's end, if it consists of tensors and plain values and "
        f"has at most {UNNAMED_BYTES >> 10} KiB, or {MAX_BYTES >> 20} MiB where a hook names it. {ACCEPTING}"
    )
