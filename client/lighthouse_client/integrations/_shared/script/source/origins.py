"""Which code is the script's, a framework's, or another library's."""

import functools
import sys
import traceback
from collections.abc import Callable, Collection
from pathlib import PurePath
from typing import Any, TypeVar, cast

# They are libraries also where they are installed from a checkout.
_FRAMEWORKS = {
    *("accelerate", "datasets", "lighthouse_client", "lightning", "peft", "sentence_transformers"),
    *("torch", "torchmetrics", "transformers", "trl"),
    *sys.stdlib_module_names,
}
_adopted: set[str] = set()
_caches: list[Any] = []

F = TypeVar("F", bound=Callable[..., Any])


def until_adoption(function: F) -> F:
    _caches.append(functools.cache(function))
    return cast(F, _caches[-1])


def adopt(module: str) -> None:
    """Its package is the script's, though it may be installed, as in many images."""
    _adopted.add(package_of(module))
    for each in _caches:
        each.cache_clear()


def adopt_caller(models: Collection[object], others: Collection[object]) -> None:
    """Unless a model is the script's, adopt the outermost installed caller that defines one of these classes."""
    modules = (base.__module__ for each in (*models, *others) for base in type(each).__mro__)
    makers = set(map(package_of, filter(is_library, modules))) - _FRAMEWORKS
    callers = [package_of(frame.f_globals.get("__name__", "")) for frame, _ in traceback.walk_stack(None)]
    if not any(map(is_from_the_script, models)) and (found := [each for each in callers if each in makers]):
        adopt(found[-1])


@until_adoption
def is_library(module: str) -> bool:
    package, path = package_of(module), getattr(sys.modules.get(module), "__file__", None)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(path or "").parts)
    return package in _FRAMEWORKS or (is_installed and package not in _adopted and package != "__main__")


def is_a_framework(module: str) -> bool:
    return package_of(module) in _FRAMEWORKS and package_of(module) not in sys.stdlib_module_names


def is_from_the_script(value: object) -> bool:
    return bool(bases_in_script(type(value)))


@until_adoption
def bases_in_script(kind: type) -> list[type]:
    """Any base counts, since FSDP2 puts a class of its own in front of a module's."""
    return [base for base in kind.__mro__ if not is_library(base.__module__)]


@until_adoption
def is_of_frameworks(kind: type) -> bool:
    """Or of Python. What such a class keeps for itself is known, and none of it is the script's state."""
    return all(package_of(base.__module__) in _FRAMEWORKS for base in kind.__mro__)


def package_of(module: str) -> str:
    return module.partition(".")[0]
