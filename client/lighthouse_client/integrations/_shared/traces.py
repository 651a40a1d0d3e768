"""What a training pass leaves behind in the script's attributes and buffers, which only one replica gets.

A value that each pass only overwrites does no harm to the model. One that builds on itself, such as a count, a moving
average or a queue, or that keeps something of the first batch, is not that of one process, so the job is refused.
Running one batch again tells these apart.
"""

import contextlib
import copy
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.attributes import Attributes
from lighthouse_client.integrations._shared.marks import Marks, changed, glances, marks_of
from lighthouse_client.training.state.outline import LARGE_BYTES
from lighthouse_client.training.state.training_state import restore_value

_ABSENT = object()


class Traces:
    def __init__(self, attributes: Attributes) -> None:
        self.has_looked = False
        """At a pass, since the job last asked for `untried`."""
        self.untried: dict[str, Any] = {}
        """What a pass has changed, each with the object that it was before."""
        self._attributes = attributes
        self._has_warned = False

    @contextlib.contextmanager
    def in_pass(self, *, looks: bool) -> Iterator[None]:
        if not looks:
            yield
            return
        marks = marks_of(before := self._values(), by_value=True)  # DDP writes every buffer in every pass.
        yield
        for name in set(changed(marks, marks_of(self._values(), by_value=True))) - self._attributes.of_passes:
            self._attributes.of_passes.add(name)
            self.untried[name] = before.get(name, _ABSENT)
        self.has_looked = True

    @contextlib.contextmanager
    def taken_back_by(self, stack: contextlib.ExitStack) -> Iterator[None]:
        """What this block changes in attributes is undone when `stack` ends."""
        before = self._values()
        copies = {name: _copy_if_small(each) for name, each in before.items()}
        marks = marks_of({name: before[name] for name, each in copies.items() if each is not None})
        yield
        for name, value in self._values().items():
            if value is not before.get(name, _ABSENT):
                stack.callback(self._put, {name: before.get(name, _ABSENT)})
        for name in changed(marks, marks_of({name: before[name] for name in marks})):
            stack.callback(restore_value, before[name], copies[name])

    def trial(self, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """The caller runs the same batch, with the same seed, at each yield."""
        unset, self.untried = self.untried, {}

        def now() -> tuple[dict[str, Any], Marks]:
            values = {name: each for name, each in self._values().items() if name in unset}
            return values, marks_of(values, by_value=True)

        own, at_first = now()
        yield
        kept, once = now()
        yield
        replaced, twice = now()
        # A clock's reading, or a sum that a GPU rounds at random, differs between two runs from the same start too.
        self._put(kept)
        yield
        unsteady = changed(twice, now()[1])
        for name in changed(once, twice):
            if kept.get(name) is replaced[name] or name not in unsteady:
                raise _refusal(f"each training pass changes {name} further")
        # Those that stand still now were set once. A cache comes out the same for any batch, or has another size.
        settled = {name: each for name, each in own.items() if at_first[name] == once[name] == twice[name]}
        if any(unset[name] is each for name, each in settled.items()):  # It has been set in place.
            settled = {}
        looks, anew = glances(weights.values()), []
        for _ in range(2):  # Twice, since the time of the first pass would differ too.
            self._put({name: unset[name] for name in settled})
            yield
            anew.append(now())
        for name, before, after in zip(weights, looks, glances(weights.values()), strict=True):
            if before != after:
                raise _refusal(f"the first training pass sets {name}")
        (again, third), (_, fourth) = anew
        self._put(settled)
        for name, value in settled.items():
            if _are_floats_alike(value, again.get(name)) and at_first[name] != third[name] == fourth[name]:
                raise _refusal(f"the first training pass sets {name} from its batch")
        if unset and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "a training pass sets %s, so between passes it holds what this replica's batches have left", min(unset)
            )

    def _values(self) -> dict[str, Any]:
        return {name: fields[key] for name, (fields, key) in self._attributes.places().items()}

    def _put(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            fields, key = self._attributes.place(name)
            fields[key] = value
            if value is _ABSENT:
                del fields[key]


def _copy_if_small(value: Any) -> Any:
    """Of what can be changed in place. None for anything else."""
    if isinstance(value, torch.Tensor):
        return value.clone() if value.nbytes <= LARGE_BYTES and not value.requires_grad else None
    return copy.copy(value) if isinstance(value, list | dict | set | deque) else None


def _are_floats_alike(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.is_floating_point() and one.shape == other.shape
    return isinstance(one, float) and isinstance(other, float)


def _refusal(what: str) -> ConfigurationError:
    return ConfigurationError(
        f"{what}, and each process runs only some of the passes, so the result would not be that of one process. "
        "Change it in a hook that runs after the step, or use the framework's step count and metrics in its place. "
        "To accept the difference, as under DDP, give Lighthouse the argument per_replica_state=True"
    )
