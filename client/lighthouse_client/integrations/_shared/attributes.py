"""What a script keeps in plain attributes of its modules, its trainer and its callbacks, where no checkpoint has it.

Those that have changed are part of the job's state. One that cannot be sent is named when a replica goes on without it.
"""

import dis
import functools
import inspect
import itertools
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.marks import (
    Marks,
    changed,
    has_own_state,
    is_from_a_library,
    is_from_the_script,
    marks_of,
)
from lighthouse_client.integrations._shared.reports import bytes_in, can_be_sent
from lighthouse_client.training.state.outline import LARGE_BYTES
from lighthouse_client.training.state.tensors import CPU
from lighthouse_client.training.state.training_state import capture_value, restore_value
from lighthouse_client.training.state.tree import rebuild_state, split_state, tensors_by_path
from lighthouse_client.training.sync.buckets import RUNNING_STATISTICS

_OF_EVERY_MODULE = set(vars(torch.nn.Module())) - {"training"}
_NUMBERS, _SCALARS = {int, float}, {int, float, bool, str}
_GENERATORS = (torch.Generator, random.Random, np.random.Generator)

Places = dict[str, tuple[dict[str, Any], str]]
"""By a value's full name: the dict that holds it, and its key there."""


class _Owner(NamedTuple):
    thing: Any
    passed_over: Collection[str]
    is_the_scripts: bool


class Attributes:
    """`models` and `others` go by name. `passed_over` are the framework's attributes of a module."""

    def __init__(
        self,
        models: Mapping[str, torch.nn.Module],
        others: Mapping[str, Any],
        passed_over: Collection[str] = (),
        has_own_books: Callable[[object], bool] = lambda module: False,
    ) -> None:
        self.of_passes: set[str] = set()
        """The names of those that a training pass has changed."""
        self.healed_elsewhere: Callable[[], Collection[str]] = tuple
        passed_over = {*_OF_EVERY_MODULE, *passed_over}
        modules = (each for name, model in models.items() for each in model.named_modules(prefix=name))
        by_id = {id(each): (path, each) for path, each in reversed(list(modules)) if not has_own_books(each)}
        self._modules = {path: _Owner(each, passed_over, is_from_the_script(each)) for path, each in by_id.values()}
        self._owners = self._modules | {
            name: _Owner(each, _set_by_libraries(each.__class__), True)
            for name, each in others.items()
            if is_from_the_script(each) and hasattr(each, "__dict__")
        }
        self._ids = {id(each.thing) for each in self._owners.values()}
        self._device = next((each.device for one in models.values() for each in one.parameters() if each.is_cuda), CPU)
        self._first_scalars = self._values()[0]
        self._first_set = {name for name, each in self._values()[1].items() if each is not None}
        self._lost: set[str] = set()
        self._start_anew(())

    def state_dict(self) -> dict[str, Any]:
        (scalars, rest), buffers = self._values(), self._unsaved_buffers()
        moved = self._moved(rest, buffers)
        rest |= buffers
        values, lost = {}, []
        for name in sorted(moved.difference(self.healed_elsewhere())):
            value = capture_value(rest[name]) if _is_object(rest[name]) else rest[name]
            tensors = [each for _, each in tensors_by_path(value)]
            # What a pass leaves behind is seldom needed again, and a large value would slow every heal and snapshot.
            is_large = name in self.of_passes and bytes_in(value) > LARGE_BYTES
            if any(each.grad_fn is not None for each in tensors):
                continue
            if is_large or not can_be_sent(value):
                lost.append(name)
            else:
                values[name] = value
        opened = {name for name, each in rest.items() if each is not None}.difference(values, buffers, self._first_set)
        values |= self._scalars_to_send(scalars, {name.rpartition(".")[0] for name in (*lost, *opened)})
        on_gpu = [name for name, value in values.items() if any(each.is_cuda for _, each in tensors_by_path(value))]
        objects = [name for name in values if _is_object(rest.get(name))]
        return {"values": values, "on_gpu": on_gpu, "objects": objects, "lost": lost[:1]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        lost = set(state["lost"])
        for name, value in (self._first_scalars | state["values"]).items():
            fields, key = self.place(name)
            own = fields.get(key)
            if name in state["objects"] and not _is_object(own):  # The script makes it later.
                lost.add(name)
                continue
            if name in state["on_gpu"] and not any(tensors_by_path(capture_value(own))):  # A save is read to the host.
                skeleton, tensors = split_state(value)
                value = rebuild_state(skeleton, [each.to(self._device) for each in tensors], value)
            fields[key] = restore_value(own, value)
        self._start_anew(state["values"])
        for name in lost - self._lost:
            self._lost.add(name)
            logger.warning(
                "%s has changed during training, and is not part of the job's state, so this replica goes on without "
                "that change. If training depends on it, make it before training, and give it a state_dict()",
                name,
            )

    def places(self) -> Places:
        """Of all that a pass should leave alone. BatchNorm's statistics bear on no gradient."""
        names = (name for part in self._values() for name in part if not name.endswith(".training"))
        found = {name: self.place(name) for name in names}
        for path, owner in self._modules.items():
            buffers = owner.thing._buffers
            found |= {f"{path}.{name}": (buffers, name) for name in buffers if name not in RUNNING_STATISTICS}
        return found

    def marks(self) -> Marks:
        """Of all the model's attributes and buffers, whoever has written its modules."""
        values = {
            f"{path}.{name}": value
            for path, owner in self._modules.items()
            for name, value in (*_fields(owner), *owner.thing._buffers.items())
        }
        return marks_of(values, all_objects=True)

    def _moved(self, rest: Mapping[str, Any], buffers: Mapping[str, Any]) -> set[str]:
        # Reading the values of a library's buffers would wait for the GPU in every step.
        moved = {name for name, each in buffers.items() if self._first_buffers.get(name) != _version_of(each)}
        moved |= {name for name, each in rest.items() if isinstance(each, _GENERATORS)}
        return moved.union(changed(self._first_marks, marks_of(rest)), self._loaded & {*rest, *buffers})

    def _scalars_to_send(self, scalars: Mapping[str, Any], partial: Collection[str]) -> dict[str, Any]:
        """`partial`: owners with a value that is not sent. A flag or a length may say that this is there.

        So may a text that a pass sets, as BigBird's does when it swaps its modules.
        """

        def describes(name: str, value: Any) -> bool:
            if name.rpartition(".")[0] in partial:
                return name in self.of_passes or type(value) not in _NUMBERS
            return name in self.of_passes and type(value) is str

        first = self._first_scalars
        moved = ((name, each) for name, each in scalars.items() if name not in first or first[name] != each)
        return {name: each for name, each in moved if not describes(name, each)}

    def _start_anew(self, loaded: Collection[str]) -> None:
        self._loaded, self._first_marks = set(loaded), marks_of(self._values()[1])
        self._first_buffers = {name: _version_of(each) for name, each in self._unsaved_buffers().items()}

    def place(self, name: str) -> tuple[dict[str, Any], str]:
        path, _, key = name.rpartition(".")
        fields = vars(self._owners[path].thing) if path in self._owners else {}
        return fields["_buffers"] if key in fields.get("_buffers", ()) else fields, key

    def _unsaved_buffers(self) -> dict[str, Any]:
        modules = ((path, owner.thing) for path, owner in self._modules.items())
        return {f"{at}.{key}": one._buffers.get(key) for at, one in modules for key in one._non_persistent_buffers_set}

    def _values(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The scalars of all owners, and the other values of the script's own."""
        scalars, rest = {}, {}
        for path, owner in self._owners.items():
            for name, value in _fields(owner):
                if type(value) in _SCALARS:
                    scalars[f"{path}.{name}"] = value
                elif owner.is_the_scripts and id(value) not in self._ids:
                    rest[f"{path}.{name}"] = value
        return scalars, rest


def _is_object(value: object) -> bool:
    return has_own_state(value) or isinstance(value, _GENERATORS)


def _version_of(tensor: torch.Tensor | None) -> object:
    return tensor is not None and (id(tensor), tensor.is_inference() or tensor._version)


def _fields(owner: _Owner) -> list[tuple[str, Any]]:
    """The names with two underscores are FSDP2's."""
    fields = vars(owner.thing)
    return [(name, fields[name]) for name in sorted(fields.keys() - owner.passed_over) if not name.startswith("__")]


@functools.cache
def _set_by_libraries(kind: type) -> set[str]:
    """The attributes that the methods of its libraries' base classes assign."""
    methods = (each for base in kind.__mro__ if is_from_a_library(base) for each in vars(base).values())
    functions = (inspect.unwrap(each) for each in methods if inspect.isfunction(each))
    pairs = (each for function in functions for each in itertools.pairwise(dis.get_instructions(function)))
    return {store.argval for load, store in pairs if store.opname == "STORE_ATTR" and load.argrepr.endswith("self")}
