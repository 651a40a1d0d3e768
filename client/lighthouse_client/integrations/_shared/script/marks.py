"""What a script's value consists of, and marks of it, which differ once it has changed."""

import contextlib
import inspect
import io
import itertools
import pickle
import random
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from datetime import date, timedelta
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.distributions import Distribution
from torch.utils.data import DataLoader, Dataset

from lighthouse_client.integrations._shared.script.code import methods_of
from lighthouse_client.integrations._shared.script.origins import is_from_the_script, is_of_frameworks
from lighthouse_client.training.state.fingerprints import fingerprints
from lighthouse_client.training.state.tensors import local
from lighthouse_client.training.state.tree import Path

CONTAINERS = (dict, list, tuple, set, deque)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
NAMESPACES = (Namespace, SimpleNamespace)
TEXTS = (PurePath, date, timedelta)
SCALARS = {int, float, bool, str}
GLANCED_VALUES = 64
_DEPTH, _ITEMS, _ARRAY_VALUES = 5, 100, 1 << 16  # How far a mark looks into what a value holds.
_LEAVES = (int, float, str, type(None), np.generic, np.ndarray, Enum, *TEXTS)
_RECORD_DEPTH = 4
_IN_A_RECORD = (
    *_LEAVES,
    *GENERATORS,
    *(torch.Tensor, torch.device, torch.dtype, torch.nn.Module, torch.optim.Optimizer, type),
)

K = TypeVar("K")


class Reader:
    """`known` are the ids of the objects that are looked after elsewhere, such as the model's modules."""

    def __init__(self, known: Collection[int]) -> None:
        self._known = known

    def parts(self, value: Any, path: Path = (), *, all_objects: bool = False) -> Iterator[tuple[Path, Any]]:
        """Plain values, tensors, containers, and objects' classes and dicts. Libraries keep caches in their objects."""
        seen: set[int] = set()

        def walk(value: Any, path: Path, depth: int) -> Iterator[tuple[Path, Any]]:
            if isinstance(value, torch.Tensor):
                if is_plain(value) and not isinstance(value, torch.nn.Parameter):
                    yield path, value
            elif isinstance(value, _LEAVES):
                yield path, value
            elif not depth or id(value) in seen or id(value) in self._known:
                return
            elif isinstance(value, torch.nn.Module) and not is_metric(value):
                tensors = [*value.named_parameters(), *value.named_buffers()] if self.has_own_state(value) else ()
                yield from (((*path, name), each) for name, each in tensors if is_plain(each))
            elif isinstance(value, CONTAINERS) or all_objects or self.is_open(value) or self.has_own_state(value):
                seen.add(id(value))
                box = box_of(value)
                yield from [(path, box)] if box is value else [(path, type(value)), (path, box)]
                for key, item in list(itertools.islice(items_of(value), _ITEMS)):
                    yield from walk(item, (*path, key), depth - 1)

        return walk(value, path, _DEPTH)

    def marks(
        self, values: Mapping[K, Any], *, all_objects: bool = False, by_value: bool = False
    ) -> dict[K, list[Any]]:
        """A tensor has changed once it has been written or replaced. With `by_value`, only if it then holds others."""
        found = {
            name: [_mark(each) for _, each in self.parts(value, all_objects=all_objects)]
            for name, value in values.items()
        }
        spots = [(one, at) for one in found.values() for at, each in enumerate(one) if isinstance(each, torch.Tensor)]
        tensors = [local(mark[at]).detach() for mark, at in spots]
        for (mark, at), read in zip(spots, fingerprints(tensors) if by_value else glances(tensors), strict=True):
            mark[at] = read if by_value else (id(mark[at]), mark[at].is_inference() or mark[at]._version, read)
        return found

    def has_own_state(self, value: Any) -> bool:
        """As a library's moving average has. The job has optimizers, schedulers and the place in the data already."""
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
        return is_from_the_script(value) or isinstance(value, NAMESPACES) or _is_record(value)

    def digest_of_closed(self, value: Any) -> int | None:
        """Of a library's object that is not open, such as a table or a configuration. The pickle is never loaded."""
        if not _has_fields(value) or self.is_open(value) or self.has_own_state(value) or self._is_elsewhere(value):
            return None
        pickler: Any = pickle.Pickler(data := io.BytesIO())
        pickler.persistent_id = lambda each: (
            0 if id(each) in self._known or isinstance(each, torch.nn.Parameter) else None
        )
        with contextlib.suppress(Exception):
            pickler.dump(value)
            return zlib.crc32(data.getbuffer())
        return None

    def _is_elsewhere(self, value: Any) -> bool:
        is_scheduler = hasattr(type(value), "get_last_lr")
        return id(value) in self._known or isinstance(value, torch.optim.Optimizer | DataLoader) or is_scheduler


def is_metric(value: object) -> bool:
    """Its state is in plain attributes, and not in its `state_dict()`."""
    bases = (base.__module__ for base in type(value).__mro__)
    return isinstance(value, torch.nn.Module) and any(each.startswith("torchmetrics.") for each in bases)


def is_a_resource(value: Any) -> bool:
    """Each process has its own, as of a progress bar or a tracker, also while that is closed or turned off."""
    return any(hasattr(type(value), name) for name in ("close", "flush", "__exit__"))


def _has_fields(value: Any) -> bool:
    is_of_a_library = isinstance(value, Distribution) or not is_of_frameworks(type(value))
    return is_of_a_library and hasattr(value, "__dict__") and not is_a_resource(value)


def _is_record(value: Any) -> bool:
    """A library's object that holds a modest number of values, and no file, thread or compiled code."""
    level = [value] if _has_fields(value) else []
    for _ in range(_RECORD_DEPTH * bool(level)):
        objects = [each for each in level if not isinstance(each, CONTAINERS)]
        if not all(_has_fields(each) and cast(Any, type(each)).__new__ is object.__new__ for each in objects):
            return False
        items = (item for each in level for _, item in itertools.islice(items_of(each), _ITEMS))
        level = [each for each in items if not (isinstance(each, _IN_A_RECORD) or inspect.isroutine(each))]
        if not 0 < len(level) <= _ITEMS:
            return not level
    return False


def box_of(value: Any) -> Any:
    """The container that holds what it holds."""
    if isinstance(value, CONTAINERS):
        return value
    return vars(value) if hasattr(value, "__dict__") else _Slots(value) if is_from_the_script(value) else {}


class _Slots(MutableMapping[str, Any]):
    def __init__(self, thing: object) -> None:
        members = (each for base in type(thing).__mro__ for each in vars(base).items())
        self._thing, self._names = thing, [name for name, each in members if inspect.ismemberdescriptor(each)]

    def __getitem__(self, name: str) -> Any:
        return getattr(self._thing, name, None)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._thing, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._thing, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """Of a dataset only the settings, since the rest is data or caches."""
    box = box_of(value)
    items = box.items() if isinstance(box, Mapping) else enumerate(box)
    return (each for each in items if type(each[1]) in SCALARS) if isinstance(value, Dataset) else items


def changed(before: Mapping[K, list[Any]], after: Mapping[K, list[Any]]) -> list[K]:
    return [name for name, mark in after.items() if mark and before.get(name) != mark]


def glances(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """Of each one's first values. Its version counter would miss a change through `.data`."""
    return fingerprints([local(each).detach().flatten()[:GLANCED_VALUES] for each in tensors])


def _mark(part: Any) -> Any:
    if isinstance(part, torch.Tensor):
        return part
    if isinstance(part, np.ndarray):
        return part.shape, part.flat[:_ARRAY_VALUES].tobytes()
    if not isinstance(part, (*CONTAINERS, Mapping)):
        return repr(part)
    rest = itertools.islice(part.values() if isinstance(part, Mapping) else part, _ITEMS, _ARRAY_VALUES)
    return len(part), hash(tuple(each for each in list(rest) if type(each) in SCALARS))


def is_plain(tensor: torch.Tensor) -> bool:
    has_memory = type(local(tensor)).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_strange = tensor.is_meta or tensor.is_nested or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor)
    return has_memory and tensor.layout == torch.strided and not is_strange
