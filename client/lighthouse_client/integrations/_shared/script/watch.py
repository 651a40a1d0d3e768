"""Notices which places have changed, by comparing pointers and tensors' version counters. It never waits for a GPU."""

import contextlib
import copy
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._shared.script.places import ABSENT, BUFFERS, Places, get, name_of, put
from lighthouse_client.training.state.training_state import restore_value
from lighthouse_client.training.state.tree import Path
from lighthouse_client.training.sync.buckets import RUNNING_STATISTICS

_OWNERS_IN_A_GROUP, _VISITED_GROUPS = 16, 16
COMPARED_ITEMS = 1000  # Of a longer container only the length is watched.
_VERSION = operator.attrgetter("_version")


class Change(NamedTuple):
    path: Path
    box: Any
    """What holds the place. None if a tensor or an array has been written, which is then `before`."""
    before: Any

    @property
    def now(self) -> Any:
        return self.before if self.box is None else get(self.box, self.path[-1])

    @property
    def is_opaque(self) -> bool:
        """Only the digest of a library's object has shown it."""
        return self.box is None and not isinstance(
            self.before, torch.Tensor | np.ndarray | Mapping | list | set | deque
        )

    @property
    def stands(self) -> bool:
        """It has not been taken back since."""
        if self.box is None or self.path[-1] is not None or isinstance(self.box, Mapping):
            return self.box is None or not _is_same(self.before, self.now)
        return len(self.box) != len(self.before) or not all(map(operator.is_, self.box, self.before))


class Watch:
    """It always looks at the script's own owners, and at those of libraries in which it has once seen a change."""

    def __init__(self, places: Places) -> None:
        def groups(*, of_script: bool) -> list[_Group]:
            names = [name for name, owner in places.owners.items() if owner.is_the_scripts == of_script]
            return [
                _Group(places, names[at : at + _OWNERS_IN_A_GROUP]) for at in range(0, len(names), _OWNERS_IN_A_GROUP)
            ]

        self.replaced: dict[Path, Any] = {}
        """The places in which it has seen another value, each with the first. `Lead` clears this."""
        self.written: set[Path] = set()
        """Likewise, the tensors and arrays that have been written into."""
        self._places = places
        self._close, self._far = groups(of_script=True), groups(of_script=False)
        self._visited = 0  # So many of the far ones, from the first.

    def visit(self, *, everything: bool) -> None:
        """Look at more of the libraries' until `leave`. They take turns, since a model may have thousands."""
        self._far = self._far[_VISITED_GROUPS:] + self._far[:_VISITED_GROUPS]
        self._visited = len(self._far) if everything else _VISITED_GROUPS

    def leave(self) -> None:
        self._visited = 0

    def changes(self) -> list[Change]:
        """Since the last call."""
        found = [change for group in self._close if not group.is_same() for change in group.changes()]
        for group in self._far[: self._visited]:
            if not group.is_same() and (changes := group.changes()):
                found += changes
                self._close.append(group)
                self._far.remove(group)
                self._visited -= 1
        for each in found:
            self.written.add(each.path) if each.box is None else self.replaced.setdefault(each.path, each.before)
        return found

    def values(self) -> dict[Path, Any]:
        """The tensors and arrays, as at the last call of `changes`."""
        return {path: each for group in (*self._close, *self._far) for path, each in group.values}

    def tables(self) -> dict[Path, Any]:
        """The containers that are too long to be compared each time."""
        return {each.path: each.box for group in self._close for each in group.boxes if len(each.copy) > COMPARED_ITEMS}

    def holds(self, value: object) -> bool:
        """Whether that container or tensor is in one of the script's places."""
        return any(id(value) in group.ids for group in self._close)

    def undo(self, changes: Iterable[Change]) -> list[Change]:
        """But for writes into tensors. Returns the changes that this has made."""
        made = []
        for change in reversed([each for each in changes if each.box is not None]):
            made.append(change._replace(before=change.now))
            put(change.box, change.path[-1], change.before)
        if made:
            self.changes()
        return made

    @contextlib.contextmanager
    def taken_back_by(self, stack: contextlib.ExitStack, limit: int) -> Iterator[list[Change]]:
        """What this block changes is undone when `stack` ends, if it writes into no more than `limit` bytes of a value.

        If the block asks for changes, it must add them to the list, and it may take some out.
        """
        self.changes()
        own = {id(each): each for path, each in self.values().items() if self._places.owners[path[0]].is_the_scripts}
        copies = {key: _copy_of(each) for key, each in own.items() if each.nbytes <= limit}
        yield (changes := list[Change]())
        changes += self.changes()
        stack.callback(self.undo, changes)
        for each in (each for each in changes if each.box is None and id(each.before) in own):
            if id(each.before) in copies:
                stack.callback(restore_value, each.before, copies[id(each.before)])
            elif self._places.is_the_scripts(each.path):
                stack.callback(_refuse, each.path)


class _Box:
    def __init__(self, path: Path, box: Any) -> None:
        self.path, self.box = path, box
        self.copy: Any = dict(box.items()) if isinstance(box, Mapping) else list(box)
        self.view, self.items = _items(box), list(_items(self.copy))

    def is_same(self) -> bool:
        return len(self.box) == len(self.copy) and all(map(operator.is_, self.view, self.items))

    def changes(self) -> list[Change]:
        box, then = self.box, self.copy
        if isinstance(box, Mapping):
            pairs = [(key, then.get(key, ABSENT), box.get(key, ABSENT)) for key in dict.fromkeys([*then, *box])]
        elif len(box) == len(then) and not isinstance(box, set):
            pairs = list(zip(range(len(box)), then, box, strict=True))
        else:
            return [Change((*self.path, None), box, then)]
        return [Change((*self.path, key), box, old) for key, old, new in pairs if not _is_same(old, new)]


class _Group:
    """Some owners. One comparison covers them all, and only what differs is read anew."""

    def __init__(self, places: Places, names: list[str]) -> None:
        self._places = places
        self._roots = [_Box((name,), places.owners[name].fields) for name in names]
        self._boxes: dict[Path, list[_Box]] = {}  # By the attribute in which they are.
        self._values: dict[Path, list[tuple[Path, Any]]] = {}
        for name in names:
            owner = places.owners[name]
            may_have_buffers = owner.is_module and (owner.is_the_scripts or bool(owner.fields[BUFFERS]))
            for key in (*(key for key, _ in owner.items()), *[BUFFERS] * may_have_buffers):
                self._read((name, key))
        self._gather()

    def is_same(self) -> bool:
        return (
            all(map(operator.is_, chain.from_iterable(self._views), self._items))
            and list(map(len, self._containers)) == self._lengths
            and list(map(_VERSION, self._tensors)) == self._versions
            and all(first_bytes(each) == then for _, each, then in self._arrays)
        )

    def changes(self) -> list[Change]:
        found = []
        for number, root in enumerate(self._roots):
            if not root.is_same():
                owner, self._roots[number] = self._places.owners[root.path[0]], _Box(root.path, root.box)
                found += [each for each in root.changes() if owner.keeps(each.path[1], each.now)]
        differing = [box for box in chain(*self._boxes.values()) if not box.is_same()]
        found += [each for box in differing for each in box.changes()]
        written = {id(each) for each, then in zip(self._tensors, self._versions, strict=True) if each._version != then}
        written |= {id(each) for _, each, then in self._arrays if first_bytes(each) != then}
        found += [Change(path, None, each) for path, each in self.values if id(each) in written]
        filled = {id(box.box): box for box in differing}
        found = [_with_first_contents(each, filled.get(id(each.before))) for each in found]
        replaced = {each.path for each in found if each.box is not None}
        for attribute in {box.path[:2] for box in filled.values()} | {path[:2] for path in replaced}:
            self._read(attribute)
        self._gather()
        # What was in a value that has been replaced is no longer at its place.
        return [each for each in found if replaced.isdisjoint(_holders(each)) and not _is_ignored(each.path)]

    def _read(self, attribute: Path) -> None:
        parts = list(self._places.reader.parts(self._places.get(attribute), attribute))
        self._boxes[attribute] = [_Box(*each) for each in parts if isinstance(each[1], Mapping | list | set | deque)]
        values = (each for each in parts if isinstance(each[1], torch.Tensor | np.ndarray))
        self._values[attribute] = [each for each in values if not _is_ignored(each[0])]
        if not (self._boxes[attribute] or self._values[attribute]):
            del self._boxes[attribute], self._values[attribute]

    def _gather(self) -> None:
        self.boxes = boxes = [*self._roots, *chain(*self._boxes.values())]
        self._views, self._items = [each.view for each in boxes], [item for each in boxes for item in each.items]
        self._containers, self._lengths = [each.box for each in boxes], [len(each.copy) for each in boxes]
        self.values = list(chain(*self._values.values()))
        self._tensors = [each for _, each in self.values if isinstance(each, torch.Tensor) and not each.is_inference()]
        self.ids = {*map(id, self._containers), *map(id, self._tensors)}
        self._versions = list(map(_VERSION, self._tensors))
        self._arrays = [(path, each, first_bytes(each)) for path, each in self.values if isinstance(each, np.ndarray)]


def _with_first_contents(change: Change, box: _Box | None) -> Change:
    """A pass may fill a container, and then put an empty one in its place."""
    if box is None:
        return change
    (before := copy.copy(change.before)).clear()
    before.extend(box.copy) if isinstance(before, list | deque) else before.update(box.copy)
    return change._replace(before=before)


def _copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()


def _refuse(path: Path) -> None:
    raise ConfigurationError(
        f"the script writes into {name_of(path)} in code that this process has had to run twice, and that is too large "
        "to be taken back. Write into it in a hook that runs after the step"
    )


def _holders(change: Change) -> list[Path]:
    return [change.path[:end] for end in range(2, len(change.path) + (change.box is None))]


def _items(box: Any) -> Iterable[Any]:
    return () if len(box) > COMPARED_ITEMS else box.values() if isinstance(box, Mapping) else box


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, str) and old == new)


def _is_ignored(path: Path) -> bool:
    """BatchNorm's statistics bear on no gradient, and the framework sets the mode."""
    return (type(path[-1]) is str and path[-1].rpartition(".")[2] in RUNNING_STATISTICS) or path[1:] == ("training",)


def first_bytes(array: np.ndarray) -> bytes:
    return array.flat[:COMPARED_ITEMS].tobytes()
