"""The kinds of value that a script keeps, and how to get at what each holds."""

import contextlib
import csv
import inspect
import io
import itertools
import logging
import math
import pickle
import random
import sys
import threading
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping
from datetime import date, timedelta
from enum import Enum
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch.distributions import Distribution
from torch.utils.data import Dataset

from lighthouse_client.integrations._shared.script.source.origins import is_from_the_script, is_of_frameworks
from lighthouse_client.training.state.tensors import checksum

CSV_WRITER = type(csv.writer(io.StringIO()))
CONTAINERS = (dict, list, tuple, set, deque)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
NAMESPACES = (Namespace, SimpleNamespace)
TEXTS = (PurePath, date, timedelta)
SCALARS = {int, float, bool, str}
LEAVES = (int, float, str, type(None), np.generic, np.ndarray, Enum, *TEXTS)
_RECORD_DEPTH, _RECORD_ITEMS = 4, 100
_BYTES_LIKE_AN_OBJECT = 1000  # They take as long to digest.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LEFT_OUT = (torch.nn.Parameter, FunctionType, ModuleType, type, io.IOBase, *GENERATORS, *_LOCKS)
_IN_A_RECORD = (
    *LEAVES,
    *GENERATORS,
    *(torch.Tensor, torch.device, torch.dtype, torch.nn.Module, torch.optim.Optimizer, type),
)


def is_metric(value: object) -> bool:
    """Its state is in plain attributes, and not in its `state_dict()`."""
    bases = (base.__module__ for base in type(value).__mro__)
    return isinstance(value, torch.nn.Module) and any(each.startswith("torchmetrics.") for each in bases)


def is_a_resource(value: Any) -> bool:
    """Each process has its own, as of a progress bar or a tracker, also while that is closed or turned off."""
    is_a_log = isinstance(value, logging.Logger | logging.LoggerAdapter | csv.DictWriter | CSV_WRITER)
    return is_a_log or any(hasattr(type(value), name) for name in ("close", "flush", "__exit__"))


def has_fields(value: Any) -> bool:
    is_of_a_library = isinstance(value, Distribution) or not is_of_frameworks(type(value))
    return is_of_a_library and hasattr(value, "__dict__") and not is_a_resource(value)


def may_hold_state(value: Any) -> bool:
    """An object of a library or of Python, such as an `array` or a `Queue`, that is no tensor, code or resource."""
    is_of_python = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_other = isinstance(value, (*_IN_A_RECORD, *CONTAINERS, ModuleType, Iterator, Dataset)) or inspect.isroutine(
        value
    )
    return (is_of_python or not is_of_frameworks(type(value))) and not (is_other or is_a_resource(value))


def is_record(value: Any) -> bool:
    """A library's object that holds a modest number of values, and no file, thread or compiled code."""
    level = [value] if has_fields(value) else []
    for _ in range(_RECORD_DEPTH * bool(level)):
        objects = [each for each in level if not isinstance(each, CONTAINERS)]
        if not all(has_fields(each) and cast(Any, type(each)).__new__ is object.__new__ for each in objects):
            return False
        items = (item for each in level for _, item in itertools.islice(items_of(each), _RECORD_ITEMS))
        level = [each for each in items if not (isinstance(each, _IN_A_RECORD) or inspect.isroutine(each))]
        if not 0 < len(level) <= _RECORD_ITEMS:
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


def digest_of(value: Any, known: Container[int], limit: float = math.inf) -> tuple[int, int, bool]:
    """Of its pickle, up to `limit` bytes, with the size of that and whether it is whole. It is never loaded.

    It is without the objects whose ids are `known`, and without code, generators and locks, which no process shares.
    """
    digest = size = 0
    objects = itertools.count()

    def write(data: Any) -> None:
        nonlocal digest, size
        digest, size = zlib.crc32(data := pickle.PickleBuffer(data).raw(), digest), size + len(data)
        if size > limit:
            raise OverflowError

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> object:
            if next(objects) * _BYTES_LIKE_AN_OBJECT > limit:
                raise OverflowError
            if type(each) in SCALARS:
                return None
            if id(each) in known or isinstance(each, _LEFT_OUT):
                return 0
            return checksum(each) if type(each) is torch.Tensor else None  # Its pickle holds its address.

    with contextlib.suppress(Exception):
        Pickler(SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL).dump(value)
        return digest, size, True
    return digest, size, False
