"""What a training pass leaves behind in the script's state, which at first only one process has.

It travels with the pass's report, and after the commit every member sets it, in the order of the batches. Until then,
and for good if it is too large, a value that depends on the batch is withheld, so that nothing can read a wrong one.
"""

import contextlib
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch

from lighthouse_client.integrations._shared.reports import copy_to_send
from lighthouse_client.integrations._shared.script.places import ABSENT, BUFFERS, Places, name_of
from lighthouse_client.integrations._shared.script.readings import Readings
from lighthouse_client.integrations._shared.script.trial import (
    ACCEPTING,
    Outputs,
    is_set_once,
    may_be_a_cache,
    may_be_state,
    trial,
)
from lighthouse_client.integrations._shared.script.values.kinds import SCALARS
from lighthouse_client.integrations._shared.script.values.withheld import Withheld
from lighthouse_client.integrations._shared.script.watch import Change, Watch
from lighthouse_client.training.state.tree import Path

MAX_BYTES, UNNAMED_BYTES = 4 << 20, 4 << 10  # The larger limit is for a value that a hook's code names.
_MAX_NAMES = 1000  # The keys of a table could give any number.
_OPAQUE_TRIALS = 2  # The first change may only have set the object up.
_TWINS = {kind: type(kind.__name__, (kind,), {}) for kind in (int, str)}

Left = list[tuple[Path, str, Any]]
"""Places, each with a kind and a value: "set", "once" if the first counts, "gone", or "withheld" and its outline."""


class Traces:
    def __init__(self, places: Places, watch: Watch) -> None:
        self.attributes: set[Path] = set()
        """Those that passes have changed, or changed something in."""
        self.last_set: list[Path] = []
        self.untried: dict[str, Change] = {}
        self.outputs: Outputs = {}
        self.readings = Readings(places, watch)
        self._places, self._watch = places, watch
        self._tried: set[str] = set()
        self._in_trial: Outputs | None = None
        self._last: list[Change] = []  # Of the last pass.
        self._losses: list[torch.Tensor] = []
        self._counts = True
        self._even: dict[Path, bool] = {}  # Whether all processes have set it to the same value in each step.
        self._of_step: dict[Path, list[Any]] = {}  # The values that the step's batches have reported.
        self._with_caches: set[str] = set()  # Owners.
        self._opaque_changes = Counter[str]()

    @contextlib.contextmanager
    def in_pass(self, *, is_shared: bool, counts: bool, reads_all: bool) -> Iterator[Left]:
        """The watch has just been asked."""
        places, left, self._counts, self._losses = self._places, Left(), counts, []
        if (outputs := self._in_trial) is None:
            outputs = {path: each and not self._even.get(path) for path, each in self.outputs.items() if is_shared}
        present = ((path, places.get(path)) for path in outputs)
        kept = {
            path: each for path, each in present if each is not ABSENT and (outputs[path] or self._has_twin(path, each))
        }
        stand_ins = {
            path: _withheld(path, _outline(each)) if outputs[path] else _TWINS[type(each)](each)
            for path, each in kept.items()
        }
        self._put(stand_ins)
        self._last = []
        self.readings.begin_pass(is_shared=is_shared, reads_all=reads_all)
        try:
            yield left
        finally:
            self.pause()
            changes = [each for each in {each.path: each for each in reversed(self._last)}.values() if each.stands]
            if stand_ins:
                self._put({path: kept[path] for path, each in stand_ins.items() if places.get(path) is each})
        self._last = changes = [each._replace(before=kept.get(each.path, each.before)) for each in reversed(changes)]
        if self._in_trial is not None or not (changes or self.attributes):
            return
        self.attributes.update(each.path[:2] for each in changes)
        if is_shared:
            self.note(changes)
        if is_shared and counts:
            left += self.left_by(changes)
            # The rest of a loop's body also runs if the commit fails, and no hook comes between its passes.
            hidden = (each for each in changes if outputs.get(each.path) and not places.has_own_loop)
            self._put({each.path: _withheld(each.path, _outline(each.now)) for each in hidden})
        elif is_shared:
            self._watch.undo(each for each in changes if places.owners[each.path[0]].is_the_scripts)

    def pause(self) -> None:
        """Within a pass, for a hook."""
        self._last += self._watch.changes() + self.readings.pause()

    def note_loss(self, loss: torch.Tensor) -> None:
        if not self._counts:
            self._losses.append(loss.detach())

    @property
    def loss(self) -> float:
        """Of all backward passes in the last pass, if that was thrown away."""
        return sum(float(each.float().sum()) for each in self._losses)

    def is_harmless(self, change: Change, others: list[Change]) -> bool:
        """A trial has shown that passes assign it, or keep a cache in it."""
        is_cache = name_of(change.path) in self._tried and not may_be_state(self._places, change, others)
        return change.path in self.outputs or (is_cache and change.box is not None and change.path[-1] is not None)

    def note(self, changes: list[Change]) -> None:
        """Passes of a divided step have made them."""
        for each in changes:
            if each.path in self.outputs:
                continue
            is_new = (name := name_of(each.path)) not in self._tried
            if each.is_opaque:
                self.readings.name(each.path)  # A trial cannot tell a cache from a set or a maximum.
                self._opaque_changes[name] += 1
                is_new = self._opaque_changes[name] <= _OPAQUE_TRIALS
            if (is_new or may_be_state(self._places, each, changes)) and len(self.untried) < _MAX_NAMES:
                self.untried.setdefault(name, each)

    def left_by(self, changes: list[Change]) -> Left:
        places, left = self._places, Left()
        changes = [each for each in changes if each.box is not None]
        inputs = Counter(each.path[0] for each in changes if places.bears_on_passes(each.path))
        caches = {each.path for each in changes if self._is_cache(each, is_alone=inputs[each.path[0]] == 1)}
        self._with_caches.update(path[0] for path in caches)
        for each in changes:
            path, value, is_named = each.path, each.now, places.is_named_by(places.of_hooks, each.path)
            is_length = type(value) in (int, str, bool) and len(path) == 2 and path[0] in self._with_caches
            is_own = is_named and not places.is_built_on(path)
            if path in caches or (is_length and places.bears_on_passes(path) and not is_own):
                continue  # Each process keeps its own.
            if not (is_named or places.is_the_scripts(path)):
                continue
            if value is ABSENT:
                left.append((path, "gone", None))
            elif type(value) in SCALARS and all(type(key) in SCALARS for key in path):
                left.append((path, "once" if is_set_once(places, each) else "set", value))
            elif sent := copy_to_send((path, value), MAX_BYTES if is_named else UNNAMED_BYTES):
                left.append((path, "once" if is_set_once(places, each) else "set", sent[1]))
            elif self.outputs.get(path) or (
                is_named and places.is_the_scripts(path) and not places.bears_on_passes(path)
            ):
                left.append((path, "withheld", _outline(value)))
        # It does not show when a pass assigns a flag the value that it has.
        computed = (path for path in self.attributes if path[1] in places.of_passes.computes)
        flags = {path: places.get(path) for path in computed if not places.is_built_on(path)}
        seen = {each.path for each in changes}
        return left + [(path, "set", each) for path, each in flags.items() if type(each) is bool and path not in seen]

    def set(self, left: Left) -> None:
        """Of any member's pass."""
        places, self.last_set = self._places, [path for path, _, _ in left]
        for path, kind, value in left:
            if (name := name_of(path)) not in self._tried and len(self.untried) < _MAX_NAMES:
                self.untried.setdefault(name, Change(path, places.box_at(path), places.get(path)))
            value = ABSENT if kind == "gone" else _withheld(path, value) if kind == "withheld" else value
            self._of_step.setdefault(path, []).append(ABSENT if kind == "withheld" else value)
            if kind != "once" or len(self._of_step[path]) == 1:
                places.put(path, value)
            self.attributes.add(path[:2])

    def conclude(self, processes: int) -> None:
        """All that so many processes have left has been set."""
        for path, values in self._of_step.items():
            if self._even.get(path, len(self._even) < _MAX_NAMES):
                first, *others = self._places.reader.marks(dict(enumerate(values)), by_value=True).values()
                self._even[path] = bool(first) and len(values) >= processes and all(each == first for each in others)
        self.forget_step()
        for name in self._tried & self.untried.keys():
            if self._even.get(path := self.untried[name].path) and not self._places.is_built_on(path):
                del self.untried[name]

    def finish(self) -> None:
        """No step is left in which to try what the last passes have written."""
        self.readings.finish()
        self._judge_writes(self.untried.values())

    def forget_step(self) -> None:
        self._of_step = {}

    def trial(self, weight: str | None) -> Iterator[None]:
        """The caller runs the same batch, with the same seed, at each yield."""
        suspects, self.untried = list(self.untried.values()), {}
        self._tried.update(name_of(each.path) for each in suspects)
        even = [path for path, is_even in self._even.items() if is_even]
        self.outputs |= yield from trial(self._places, self._watch, suspects, self._run, weight, even)
        again = {each.path for each in self._last}
        self._judge_writes(each for each in suspects if each.path not in again)

    def _judge_writes(self, changes: Iterable[Change]) -> None:
        """In place, which only some passes make, and which reach no other process."""
        for each in changes:
            if each.box is None and self._places.owners[each.path[0]].is_the_scripts:
                self.readings.judge(each.path, each.before)

    def _has_twin(self, path: Path, value: Any) -> bool:
        """An equal value of another class shows when a pass assigns the same again. torch.compile cannot read one."""
        places = self._places
        is_safe = not places.bears_on_passes(path) or places.is_named_by(places.of_hooks, path)
        return type(value) in _TWINS and is_safe and not places.is_built_on(path)

    def _is_cache(self, change: Change, *, is_alone: bool) -> bool:
        """`is_alone`: nothing that may describe it has changed with it."""
        places, path = self._places, change.path
        if is_alone and is_set_once(places, change):
            return False
        is_whole = (len(path) == 2 or path[1] == BUFFERS) and may_be_a_cache(change) and not self.outputs.get(path)
        return is_whole and places.bears_on_passes(path) and not places.is_named_by(places.of_hooks, path)

    def _run(self, outputs: Outputs) -> Generator[None, None, tuple[list[Change], float]]:
        self._in_trial, self._last = outputs, []
        try:
            yield
        finally:
            self._in_trial = None
        return self._last, self.loss

    def _put(self, values: dict[Path, Any]) -> None:
        for path, value in values.items():
            self._places.put(path, value)
        if values:
            self._watch.changes()


def _outline(value: Any) -> Any:
    """Of a list or a dict, which an evaluation may go on to fill."""
    if type(value) is dict and all(type(key) in SCALARS for key in value):
        return list(value)
    return len(value) if type(value) is list else None


def _withheld(path: Path, outline: Any) -> Any:
    one = Withheld(
        f"the script reads {name_of(path)}, which a training pass has set, and each process runs only some of "
        "the passes. Such a value reaches the others at the step's end, if it consists of tensors and plain values and "
        f"has at most {UNNAMED_BYTES >> 10} KiB, or {MAX_BYTES >> 20} MiB where a hook names it. {ACCEPTING}"
    )
    return one if outline is None else dict.fromkeys(outline, one) if isinstance(outline, list) else [one] * outline
