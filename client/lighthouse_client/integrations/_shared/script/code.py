"""Which code is the script's, and which names it uses."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

# They are libraries also where they are installed from a checkout.
_FRAMEWORKS = {
    *("accelerate", "datasets", "lighthouse_client", "lightning", "peft", "sentence_transformers"),
    *("torch", "torchmetrics", "transformers", "trl"),
}


class Code:
    """These functions, and those of the script that they may call: by a variable, or as a method of one of `kinds`."""

    def __init__(self, functions: Iterable[FunctionType], kinds: Iterable[type] = ()) -> None:
        self.reads: set[str] = set()
        """The attributes and variables that it loads, and its texts."""
        self.sets: set[str] = set()
        """The attributes and global variables that it assigns."""
        self.variables: list[tuple[str, Any]] = []
        """The global and enclosing ones that it names, each with its module's dict or its cell."""
        self.kinds = dict.fromkeys(kinds)
        """With the script's classes that it names."""
        self._seen: set[FunctionType] = set()
        waiting = list(functions)
        while waiting := [each for each in dict.fromkeys(waiting) if each not in self._seen]:
            self._seen.update(waiting)
            waiting = [called for each in waiting for called in self._read(each)]
            waiting += [each for kind in self.kinds for name, each in methods_of(kind) if name in self.reads]

    def _read(self, function: FunctionType) -> Iterator[FunctionType]:
        steps = list(_instructions(function.__code__))
        names = [each.argval for each in steps if each.opcode in dis.hasname]
        stores = [each.opname.startswith("STORE") for each in steps if each.opcode in dis.hasname]
        constants = (each.argval for each in steps if each.opname == "LOAD_CONST")
        self.sets.update(itertools.compress(names, stores))
        self.reads.update(name for name, is_store in zip(names, stores, strict=True) if not is_store)
        self.reads.update(each for one in constants for each in _items(one) if isinstance(each, str))
        self.reads.update(function.__code__.co_freevars)
        found: list[tuple[str, Any]] = list(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        found += [(each.argval, function.__globals__) for each in steps if each.opname.endswith("_GLOBAL")]
        for name, holder in found:
            value = value_of(name, holder, None)
            if isinstance(value, ModuleType):
                fields = {} if _is_library(value.__name__) else vars(value)
                found += [(each, fields) for each in names if not isinstance(fields.get(each, value), ModuleType)]
            elif inspect.isfunction(value):
                yield from _own_function(value)
            elif isinstance(value, type):
                self.kinds.setdefault(value)
            elif value is not None or name in self.sets or not isinstance(holder, dict):
                self.variables.append((name, holder))
                self.kinds.setdefault(type(value))


def value_of(name: str, holder: Any, default: object) -> Any:
    """Of a variable in a dict, a class or a cell."""
    if isinstance(holder, dict | type):
        return (holder if isinstance(holder, dict) else vars(holder)).get(name, default)
    try:
        return holder.cell_contents
    except ValueError:
        return default


@functools.cache
def methods_of(kind: type) -> list[tuple[str, FunctionType]]:
    """Those that the script has written."""
    members = (each for base in bases_in_script(kind) for each in vars(base).items())
    return [(name, each) for name, member in members for each in _own_function(member)]


def functions_in(thing: object) -> list[tuple[str, FunctionType]]:
    """The script's, in the object's attributes."""
    return [(name, each) for name, value in getattr(thing, "__dict__", {}).items() for each in _own_function(value)]


def is_from_the_script(value: object) -> bool:
    return bool(bases_in_script(cast(type, type(value))))


@functools.cache
def bases_in_script(kind: type) -> list[type]:
    """Any base counts, since FSDP2 puts a class of its own in front of a module's."""
    return [base for base in kind.__mro__ if not _is_library(base.__module__)]


@functools.cache
def set_by_libraries(kind: type) -> set[str]:
    """The attributes that the methods of its libraries' base classes assign."""
    methods = (each for base in kind.__mro__ if _is_library(base.__module__) for each in vars(base).values())
    functions = (inspect.unwrap(each) for each in methods if inspect.isfunction(each))
    pairs = (each for function in functions for each in itertools.pairwise(dis.get_instructions(function)))
    return {store.argval for load, store in pairs if store.opname == "STORE_ATTR" and load.argrepr.endswith("self")}


def _own_function(member: Any) -> list[FunctionType]:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    function = inspect.unwrap(member) if inspect.isfunction(member) else None
    return [function] if inspect.isfunction(function) and not _is_library(function.__module__ or "builtins") else []


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        yield from _instructions(each) if isinstance(each, CodeType) else ()


def _items(constant: object) -> Iterable[object]:
    return constant if isinstance(constant, tuple | frozenset) else [constant]


@functools.cache
def _is_library(module: str) -> bool:
    package, path = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(path or "").parts)
    return is_installed or package in _FRAMEWORKS or package in sys.stdlib_module_names
