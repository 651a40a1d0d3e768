"""Marks of a script's values, which differ once a value has changed."""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lighthouse_client.training.state.fingerprints import fingerprints
from lighthouse_client.training.state.tensors import local
from lighthouse_client.training.state.tree import tensors_by_path

_DEPTH, _ITEMS = 4, 100  # How far a mark looks into what a value holds.
_VALUES, _ARRAY_VALUES = 64, 1 << 16
# They are libraries also where they are installed from a checkout.
_FRAMEWORKS = {
    *("accelerate", "datasets", "lighthouse_client", "lightning", "peft", "sentence_transformers"),
    *("torch", "torchmetrics", "transformers", "trl"),
}

Marks = dict[str, list[Any]]


def glances(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """Of each one's first values. Its version counter would miss a change through `.data`."""
    return fingerprints([local(each).detach().flatten()[:_VALUES] for each in tensors])


def glances_into(values: Iterable[Any]) -> list[bytes]:
    """At all tensors in these modules and containers."""
    tree = [list(each.parameters()) if isinstance(each, torch.nn.Module) else each for each in values]
    return glances(each for _, each in tensors_by_path(tree))


def marks_of(values: Mapping[str, Any], *, all_objects: bool = False, by_value: bool = False) -> Marks:
    """Libraries keep caches in their objects, so only `all_objects` looks into every one.

    A tensor has changed once it has been written or replaced. With `by_value`, only if it then holds other values.
    """
    seen: set[int] = set()

    def parts(value: Any, depth: int) -> Iterator[Any]:
        is_container = isinstance(value, dict | list | tuple | set | deque)
        if isinstance(value, torch.Tensor):
            if value.layout == torch.strided and not (value.is_meta or isinstance(value, torch.nn.Parameter)):
                yield value
        elif isinstance(value, int | float | str | np.generic | None):
            yield repr(value)
        elif isinstance(value, np.ndarray):
            yield value.shape, value.flat[:_ARRAY_VALUES].tobytes()
        elif depth and id(value) not in seen and not isinstance(value, torch.nn.Module):
            if not (is_container or all_objects or is_from_the_script(value) or has_own_state(value)):
                return
            seen.add(id(value))
            yield len(value) if is_container else type(value)
            held = value if is_container else getattr(value, "__dict__", {})
            for item in itertools.islice(held.values() if isinstance(held, dict) else held, _ITEMS):
                yield from parts(item, depth - 1)

    found = {name: list(parts(value, _DEPTH)) for name, value in values.items()}
    places = [(mark, at) for mark in found.values() for at, each in enumerate(mark) if isinstance(each, torch.Tensor)]
    tensors = [local(mark[at]).detach() for mark, at in places]
    for (mark, at), read in zip(places, fingerprints(tensors) if by_value else glances(tensors), strict=True):
        mark[at] = read if by_value else (id(mark[at]), mark[at].is_inference() or mark[at]._version, read)
    return found


def changed(before: Marks, after: Marks) -> list[str]:
    return [name for name, mark in after.items() if mark and before.get(name) != mark]


def has_own_state(value: object) -> bool:
    """Such as a library's moving average. The job has optimizers, schedulers and the place in the data already."""
    kind = type(value)
    is_known = isinstance(value, torch.nn.Module | torch.optim.Optimizer | Dataset | DataLoader)
    has_methods = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    return has_methods and not is_known and not hasattr(value, "optimizer")


def is_from_the_script(value: object) -> bool:
    """Any base counts, since FSDP2 puts a class of its own in front of a module's."""
    return not all(map(is_from_a_library, type(value).__mro__))


@functools.cache
def is_from_a_library(kind: type) -> bool:
    package, path = kind.__module__.partition(".")[0], getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(path or "").parts)
    return is_installed or package in _FRAMEWORKS or package in sys.stdlib_module_names
