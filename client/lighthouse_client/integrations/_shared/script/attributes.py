"""The script's attributes and variables as an entry of the job's state. It holds those that have changed."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.reports import can_be_sent
from lighthouse_client.integrations._shared.script.keeper import Keeper
from lighthouse_client.integrations._shared.script.places import ABSENT, BUFFERS, VARIABLES, name_of
from lighthouse_client.integrations._shared.script.plain import Missing, Restorer, is_left_out, plain
from lighthouse_client.integrations._shared.script.structure import HOOKS, Structure
from lighthouse_client.integrations._shared.script.traces import MAX_BYTES, UNNAMED_BYTES
from lighthouse_client.integrations._shared.script.trial import ACCEPTING
from lighthouse_client.integrations._shared.script.values.forms import stand_in_for
from lighthouse_client.integrations._shared.script.values.kinds import (
    CONTAINERS,
    GENERATORS,
    LEAVES,
    SCALARS,
    is_a_resource,
)
from lighthouse_client.integrations._shared.script.values.marks import changed
from lighthouse_client.integrations._shared.script.values.withheld import Missed
from lighthouse_client.training.state.tensors import CPU
from lighthouse_client.training.state.tree import Path, rebuild_state, split_state, tensors_by_path

_FOR_VALUES = "Keep tensors and plain values in it, or make it before training and give it a state_dict()"
_FOR_HOOKS = "Register them before training, and let a flag say when they act"


class Attributes:
    def __init__(self, keeper: Keeper) -> None:
        self.begin(keeper)

    def begin(self, keeper: Keeper) -> None:
        """Changes count from here on."""
        self._keeper, self._places = keeper, keeper.places
        parameters = (each for model in self._places.models.values() for each in model.parameters())
        self._device = next((each.device for each in parameters if each.is_cuda), CPU)
        self._first_scalars, self._first = self._values()
        self._first_tensors = [each for each in keeper.watch.values().values() if isinstance(each, torch.Tensor)]
        self._large = {id(each): each for each in self._first_tensors if each.nbytes > MAX_BYTES}
        self._large_marks = self._places.reader.marks(self._large)
        self._first_digests = self._digests(self._first)
        self._structure = Structure(keeper)
        self._lost: list[Path] = []
        self._waiting: dict[Path, Any] = {}  # For variables of a loop that this process has yet to enter.
        self._start_anew(self._first, ())

    def state_dict(self) -> dict[str, Any]:
        places, (scalars, rest), buffers = self._places, self._values(), self._unsaved_buffers()
        # Reading the values of a library's buffers would wait for the GPU.
        moved = {path for path, each in buffers.items() if self._first_buffers.get(path) != _version_of(each)}
        moved |= {
            path for path, each in rest.items() if isinstance(each, GENERATORS) or each is not self._first.get(path)
        }
        moved = moved.union(changed(self._first_marks, places.marks_of(rest)), self._loaded & {*rest, *buffers})
        rest |= buffers
        marks = places.reader.marks(self._large)
        unchanged = {key for key, mark in self._large_marks.items() if marks[key] == mark}
        aliases = self._aliases({path: rest[path] for path in moved})
        paths = sorted(moved.difference(places.kept_elsewhere(), aliases))
        values = {path: plain(places, rest[path], unchanged) for path in paths if not self._is_made_anew(path)}
        values = {path: each for path, each in values.items() if not is_left_out(each)}
        opened = [path for path in paths if path not in values and not isinstance(rest[path], Missed)]
        lost = [*(path for path in opened if self._is_input(path)), *places.iterators(places.of_hooks)]
        digests = self._digests({path: each for path, each in self._first.items() if rest.get(path) is each})
        lost += [path for path, each in digests.items() if self._first_digests.get(path) != each]
        replaced = [path for path in values if path in self._first and rest[path] is not self._first[path]]
        values |= self._scalars_to_send(scalars, {path[0] for path in opened}) | self._waiting
        return {
            "changed": values,
            "replaced": replaced,
            "aliases": aliases,
            "deleted": [
                path for path in (*self._first_scalars, *self._first) if path not in scalars and path not in rest
            ],
            "on_gpu": [each.is_cuda for each in split_state(values)[1]],
            "lost": lost,
            **self._structure.state(),
            "missed": self._keeper.lead.missed(),
            "announced": self._keeper.announced,
            "of_passes": sorted(self._keeper.traces.attributes),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        places, self._lost = self._places, list(state["lost"])
        skeleton, tensors = split_state(state["changed"])  # A save is read to the host.
        moved = [each.to(self._device) if is_on else each for each, is_on in zip(tensors, state["on_gpu"], strict=True)]
        values = rebuild_state(skeleton, moved, state["changed"])
        absent = (path for path in values if path[0] == VARIABLES and path[1] not in places.variables)
        self._waiting = {path: values[path] for path in absent}
        present = {path: each for path, each in values.items() if path not in self._waiting}
        self._restore(self._first_scalars | present, state["replaced"], moved)
        for path, first in state.get("aliases", {}).items():
            places.put(path, self._first[first]) if first in self._first else self._lost.append(path)
        for path in (path for path in values if path[1] == BUFFERS and path[0] in places.owners):
            places.owners[path[0]].thing._non_persistent_buffers_set.add(path[2])
        self._lost += self._structure.load(state)
        self._keeper.announced = state["announced"]
        for path in state["deleted"]:
            places.put(path, ABSENT)
        self._keeper.traces.attributes.update(state["of_passes"])
        self._keeper.traces.readings.forget()
        self._keeper.lead.note_heal(state["missed"])
        self._start_anew(self._values()[1], values)

    def catch_up(self) -> None:
        """The script has entered a loop, and given its variables their first values."""
        waiting, self._waiting = self._waiting, {}
        self._restore(waiting, (), [])

    def check(self) -> None:
        """Before this replica trains on with what it has loaded."""
        self._lost += self._structure.missing_hooks()
        while self._lost:
            path = self._lost.pop()
            text = (
                f"{name_of(path)} has changed during training, and cannot be sent, so this replica would go on without "
                f"that change. {_FOR_HOOKS if path[1:] == (HOOKS,) else _FOR_VALUES}"
            )
            if not self._keeper.is_per_replica:
                raise ConfigurationError(f"{text}. {ACCEPTING}")
            logger.warning("%s", text)

    def _restore(self, values: Mapping[Path, Any], replaced: Collection[Path], loaded: list[torch.Tensor]) -> None:
        places, restorer = self._places, Restorer(self._places, self._first_tensors, loaded)
        for path, value in values.items():
            # What it held at first may have another name too, such as the first of a list of stages.
            for own in (None, stand_in_for(places.get(path))) if path in replaced else (places.get(path),):
                with contextlib.suppress(Missing):
                    places.put(path, restorer.restored(own, value))
                    break
            else:
                self._lost.append(path)

    def _aliases(self, values: Mapping[Path, Any]) -> dict[Path, Path]:
        """The places that now hold an object which another held at first, such as a stronger transform."""
        firsts = {id(each): path for path, each in self._first.items() if callable(each) or _is_data(each)}
        moved = ((path, each) for path, each in values.items() if each is not self._first.get(path))
        return {path: firsts[id(each)] for path, each in moved if id(each) in firsts}

    def _is_made_anew(self, path: Path) -> bool:
        """By a pass, as an activation or a cache is, and too large or too strange to be worth sending."""
        places, value = self._places, self._places.get(path)
        if path not in self._keeper.traces.attributes or value is self._first.get(path):
            return False
        if not places.owners[path[0]].is_the_scripts and path[1] != BUFFERS:
            beside = (each for each in self._keeper.traces.attributes if each[0] == path[0])
            if any(type(places.get(each)) in SCALARS for each in beside):  # Such as its length, which is not sent.
                return True
        is_read = places.bears_on_passes(path) or places.is_named_by(places.of_hooks, path)
        is_small = sum(each.nbytes for _, each in tensors_by_path(value)) <= (MAX_BYTES if is_read else UNNAMED_BYTES)
        return not (places.is_built_on(path) or (is_small and can_be_sent(value)))

    def _is_input(self, path: Path) -> bool:
        """Passes depend on it, or hooks build on it. One that was not there at first is opened on demand."""
        places, first = self._places, self._first.get(path)
        owner, hooks = places.owners[path[0]], places.of_hooks
        if owner.only is not None:
            return not is_a_resource(places.get(path))
        if first is None or is_a_resource(first) or path in self._keeper.traces.attributes:
            return False
        if not owner.is_the_scripts:
            return callable(first) and path[1] in hooks.sets
        return path[1] in hooks.builds or ((owner.is_module or callable(first)) and places.bears_on_passes(path))

    def _digests(self, values: Mapping[Path, Any]) -> dict[Path, tuple[int, int]]:
        """Of what cannot be sent, if the script assigns something in it, or both its hooks and its passes use it."""
        places = self._places
        own = (path for path in values if places.is_the_scripts(path) and path not in self._keeper.traces.attributes)
        paths = (path for path in own if places.is_assigned_in(path) or places.joins_hooks_and_passes(path))
        found = {path: places.reader.digest_of(values[path]) for path in paths}
        return {path: each for path, each in found.items() if each is not None}

    def _scalars_to_send(self, scalars: Mapping[Path, Any], partial: Collection[str]) -> dict[Path, Any]:
        """`partial`: owners with a value that is not sent. A flag or a length may say that this is there.

        So may what a pass sets in a library's module, which has caches of its own, or swaps its parts as BigBird does.
        """

        def describes(path: Path, value: Any) -> bool:
            owner, is_of_passes = self._places.owners[path[0]], path in self._keeper.traces.attributes
            if is_of_passes and not owner.is_the_scripts:
                return owner.is_module and (type(value) is str or any(map(torch.is_tensor, owner.fields.values())))
            return path[0] in partial and owner.thing is not None and (is_of_passes or type(value) is bool)

        first = self._first_scalars
        moved = ((path, each) for path, each in scalars.items() if path not in first or first[path] != each)
        return {path: each for path, each in moved if not describes(path, each)}

    def _start_anew(self, rest: Mapping[Path, Any], loaded: Collection[Path]) -> None:
        self._loaded, self._first_marks = set(loaded), self._places.marks_of(rest)
        self._first_buffers = {path: _version_of(each) for path, each in self._unsaved_buffers().items()}

    def _unsaved_buffers(self) -> dict[Path, Any]:
        modules = ((name, owner.thing) for name, owner in self._places.owners.items() if owner.is_module)
        return {
            (at, BUFFERS, key): one._buffers.get(key) for at, one in modules for key in one._non_persistent_buffers_set
        }

    def _values(self) -> tuple[dict[Path, Any], dict[Path, Any]]:
        """The scalars, and the other values."""
        scalars: dict[Path, Any] = {}
        rest: dict[Path, Any] = {}
        for name, owner in self._places.owners.items():
            for key, value in owner.items():
                (scalars if type(value) in SCALARS else rest)[name, key] = value
        return scalars, rest


def _is_data(value: Any) -> bool:
    return hasattr(type(value), "__getitem__") and not isinstance(value, (*CONTAINERS, *LEAVES, torch.Tensor))


def _version_of(tensor: torch.Tensor | None) -> object:
    return tensor is not None and (id(tensor), tensor.is_inference() or tensor._version)
