"""What a script's value consists of, and marks of it, which differ once it has changed."""

import itertools
import math
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

from lighthouse_client.integrations._shared.script.source.code import methods_of
from lighthouse_client.integrations._shared.script.source.origins import is_from_the_script
from lighthouse_client.integrations._shared.script.values.kinds import (
    CONTAINERS,
    LEAVES,
    NAMESPACES,
    SCALARS,
    box_of,
    digest_of,
    is_metric,
    is_record,
    items_of,
    may_hold_state,
)
from lighthouse_client.training.state.fingerprints import fingerprints
from lighthouse_client.training.state.tensors import local
from lighthouse_client.training.state.tree import Path

GLANCED_VALUES = 64
_DEPTH, _ITEMS, _ARRAY_VALUES = 5, 100, 1 << 16  # How far a mark looks into what a value holds.
_DIGESTED_BYTES = 16 << 20
K = TypeVar("K")


class Opaque(NamedTuple):
    """A library's object that cannot be sent, such as a table, an index or a metric that writes to a file."""

    thing: Any


class OpaqueMark(NamedTuple):
    outline: object
    digest: int
    """It changes also if compiled code only counts its calls."""
    size: float
    """Of the pickle. It is infinite if that is unfinished."""


class _Size(int):
    """Of a pickle, in which a counter takes a few more bytes now and then."""

    __hash__ = None  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int) and abs(self - other) <= 8


class Reader:
    """`known` are the ids of the objects that are looked after elsewhere, such as the model's modules."""

    def __init__(self, known: Collection[int]) -> None:
        self._known = set(known)
        self._trained: set[int] | None = None

    def pass_over(self, parts: Collection[object]) -> None:
        """The job's optimizers and schedulers. From now on, any others are the script's state."""
        self._known.update(map(id, parts))
        self._trained = {id(each) for one in parts if isinstance(one, Optimizer) for each in _parameters_of(one)}

    def parts(
        self, value: Any, path: Path = (), *, all_objects: bool = False, opaque: bool = False
    ) -> Iterator[tuple[Path, Any]]:
        """Plain values, tensors, containers, and objects' classes and dicts. Libraries keep caches in their objects."""
        seen: set[int] = set()

        def walk(value: Any, path: Path, depth: int) -> Iterator[tuple[Path, Any]]:
            if isinstance(value, torch.Tensor):
                if is_plain(value) and not isinstance(value, torch.nn.Parameter):
                    yield path, value
            elif isinstance(value, LEAVES):
                yield path, value
            elif not depth or id(value) in seen or id(value) in self._known:
                return
            elif isinstance(value, torch.nn.Module) and not is_metric(value):
                tensors = [*value.named_parameters(), *value.named_buffers()] if self.has_own_state(value) else ()
                yield from (((*path, name), each) for name, each in tensors if is_plain(each))
            elif isinstance(value, Optimizer):
                if self.has_own_state(value):
                    yield from (((*path, at), each) for at, each in enumerate(tree_leaves(value.state_dict())))
            elif isinstance(value, CONTAINERS) or all_objects or self.is_open(value) or self.has_own_state(value):
                seen.add(id(value))
                box = box_of(value)
                yield from [(path, box)] if box is value else [(path, type(value)), (path, box)]
                for key, item in list(itertools.islice(items_of(value), _ITEMS)):
                    yield from walk(item, (*path, key), depth - 1)
            elif opaque and self.is_opaque(value):
                yield path, Opaque(value)

        return walk(value, path, _DEPTH)

    def marks(
        self,
        values: Mapping[K, Any],
        whole: Collection[K] = (),
        *,
        all_objects: bool = False,
        by_value: bool = False,
        opaque: bool = False,
    ) -> dict[K, list[Any]]:
        """A tensor has changed once it has been written or replaced. With `by_value`, only if it then holds others.

        Long lists and large arrays are read to their end in the values that `whole` names.
        """
        found = {
            name: [
                self._mark(each, None if name in whole else _ARRAY_VALUES)
                for _, each in self.parts(value, all_objects=all_objects, opaque=opaque)
            ]
            for name, value in values.items()
        }
        spots = [(one, at) for one in found.values() for at, each in enumerate(one) if isinstance(each, torch.Tensor)]
        tensors = [local(mark[at]).detach() for mark, at in spots]
        for (mark, at), read in zip(spots, fingerprints(tensors) if by_value else glances(tensors), strict=True):
            mark[at] = read if by_value else (id(mark[at]), mark[at].is_inference() or mark[at]._version, read)
        return found

    def has_own_state(self, value: Any) -> bool:
        """As a library's moving average has. The job has the place in the data already."""
        kind: type = type(value)
        if isinstance(value, torch.nn.Module):
            return not (is_metric(value) or any(id(each) in self._known for each in value.modules()))
        has_methods = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
        is_inherited = is_from_the_script(value) and "state_dict" not in dict(methods_of(kind))
        return has_methods and not (is_inherited or isinstance(value, Dataset) or self._is_elsewhere(value))

    def is_open(self, value: Any) -> bool:
        """An object whose state is in its attributes: the script's, or a library's that holds nothing but values."""
        if isinstance(value, torch.nn.Module | Enum | type | torch.Tensor) or self._is_elsewhere(value):
            return is_metric(value) and id(value) not in self._known
        return is_from_the_script(value) or isinstance(value, NAMESPACES) or is_record(value)

    def is_opaque(self, value: Any) -> bool:
        is_known = self._is_elsewhere(value) or self.is_open(value) or self.has_own_state(value)
        return may_hold_state(value) and not is_known

    def digest_of(self, value: Any) -> tuple[int, int] | None:
        """Of an opaque object."""
        return digest_of(value, self._known)[:2] if self.is_opaque(value) else None

    def _mark(self, part: Any, limit: int | None) -> Any:
        if not isinstance(part, Opaque):
            return _mark(part, limit)
        # Its attributes show what the pickle leaves out or does not reach, and the pickle what compiled code keeps.
        fields = self.marks({0: part.thing}, all_objects=True, by_value=True)
        digest, size, is_whole = digest_of(part.thing, self._known, _DIGESTED_BYTES)
        outline = fields, isinstance(part.thing, Sized) and len(part.thing), _Size(size)
        return OpaqueMark(outline, digest, size if is_whole else math.inf)

    def _is_elsewhere(self, value: Any) -> bool:
        if isinstance(value, Optimizer):  # The script may hold the job's in a wrapper.
            return self._trained is None or not self._trained.isdisjoint(map(id, _parameters_of(value)))
        return id(value) in self._known or isinstance(value, DataLoader)


def changed(before: Mapping[K, list[Any]], after: Mapping[K, list[Any]]) -> list[K]:
    return [name for name, mark in after.items() if mark and before.get(name) != mark]


def glances(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """Of each one's first values. Its version counter would miss a change through `.data`."""
    return fingerprints([local(each).detach().flatten()[:GLANCED_VALUES] for each in tensors])


def _parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _mark(part: Any, limit: int | None) -> Any:
    if isinstance(part, torch.Tensor):
        return part
    if isinstance(part, np.ndarray):
        is_whole = limit is None or part.nbytes <= _DIGESTED_BYTES
        return part.shape, zlib.crc32((part if is_whole else part.flat[:limit]).tobytes())
    if not isinstance(part, (*CONTAINERS, Mapping)):
        return repr(part)
    rest = itertools.islice(part.values() if isinstance(part, Mapping) else part, _ITEMS, limit)
    return len(part), hash(tuple(each for each in list(rest) if type(each) in SCALARS))


def is_plain(tensor: torch.Tensor) -> bool:
    has_memory = type(local(tensor)).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_strange = tensor.is_meta or tensor.is_nested or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor)
    return has_memory and tensor.layout == torch.strided and not is_strange
