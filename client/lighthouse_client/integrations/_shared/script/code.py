"""Which code is the script's, and which names it uses."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

# They are libraries also where they are installed from a checkout.
_FRAMEWORKS = {
    *("accelerate", "datasets", "lighthouse_client", "lightning", "peft", "sentence_transformers"),
    *("torch", "torchmetrics", "transformers", "trl"),
}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Code:
    """These functions, and those of the script that they may call: by a variable, or as a method of one of `kinds`."""

    def __init__(self, functions: Iterable[FunctionType], kinds: Iterable[type] = ()) -> None:
        self.reads: set[str] = set()
        """The attributes and variables that it loads."""
        self.texts: set[str] = set()
        self.sets: set[str] = set()
        """The attributes and global variables that it assigns."""
        self.computes: set[str] = set()
        """Those of them to which it assigns more than a constant."""
        self.builds: set[str] = set()
        """Those that a function loads before it assigns them."""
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
        self._note_names(steps, function.__code__)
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

    def _note_names(self, steps: list[dis.Instruction], code: CodeType) -> None:
        constants = (each.argval for each in steps if each.opname == "LOAD_CONST")
        texts = {each for one in constants for each in _items(one) if isinstance(each, str)}
        reads = set() if {"getattr", "hasattr"}.isdisjoint(code.co_names) else set(texts)
        for at, each in enumerate(steps):
            if each.opcode not in dis.hasname and each.argval not in (
                code.co_freevars if "DEREF" in each.opname else ()
            ):
                continue
            if not each.opname.startswith("STORE"):
                reads.add(each.argval)
                continue
            self.sets.add(each.argval)
            self.builds.update(reads & {each.argval})
            if all(one.opname != "LOAD_CONST" for one in steps[max(at - 2, 0) : at - 1]):
                self.computes.add(each.argval)
        self.reads |= reads
        self.texts |= texts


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


def hooks_on(module: object) -> list[FunctionType]:
    """The script's, which torch calls in a pass."""
    hooks = (each for name in _HOOKS for each in vars(module)[name].values())
    return [function for each in hooks for function in _own_function(each) or _own_function(type(each).__call__)]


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
    elif isinstance(member, functools.partial):
        return _own_function(member.func)
    elif isinstance(member, staticmethod | classmethod | MethodType):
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
