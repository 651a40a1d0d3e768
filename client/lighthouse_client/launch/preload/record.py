"""The record's file, and what a trainer and its standby both look at."""

import contextlib
import io
import json
import os
import random
import sys
import sysconfig
import zlib
from collections.abc import Collection, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

VARIABLE = "LIGHTHOUSE_PRELOAD"
PER_START = ("MASTER_ADDR", "MASTER_PORT")
"""A standby gets these variables only when it is released."""

_CLIENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_OWN_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, _CLIENT + os.sep, "<frozen")
# No import keeps what it finds in these, such as a script's own `print`, `excepthook` or `showwarning`.
_NOT_COMPARED = ("sys", "builtins", "warnings", "__main__", "__mp_main__", "lighthouse_client", "_lighthouse_start")
_OWN_WRAPPERS = "lighthouse_client.integrations._shared.logs.wrapping"  # No import depends on them.
_CALLABLES = {FunctionType, BuiltinFunctionType, staticmethod, classmethod, property}
_PLAIN = {bool, int, float, str, type(None)}


def append(record: str, **line: Any) -> None:
    # Not by `open`, or the integrations would take the record for a log of the script's.
    with contextlib.suppress(OSError), io.FileIO(record, "a") as file:
        file.write(f"{json.dumps(line, default=str)}\n".encode())


def read(record: str) -> list[dict[str, Any]]:
    with open(record) as file:
        return [json.loads(line) for line in file if line.endswith("}\n")]


def is_library(path: str) -> bool:
    return path.startswith(_OWN_LIBRARIES) or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def stamp(path: str) -> list[int] | None:
    with contextlib.suppress(OSError):
        return [(status := os.stat(path)).st_mtime_ns, status.st_size, status.st_ino]
    return None


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)}


def set_variables(wanted: Mapping[str, str | None]) -> None:
    for name, value in changes(os.environ, {name: text for name, text in wanted.items() if text is not None}).items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value


def generators() -> dict[str, object]:
    """The states of those global random generators that have been imported."""
    states: dict[str, object] = {"random": random.getstate()}
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):
        states["numpy"] = (state := get_state())[1].tobytes(), state[2]
    if get_state := getattr(sys.modules.get("torch"), "get_rng_state", None):
        states["torch"] = bytes(get_state().tolist())
    return states


def contents(words: Collection[str]) -> dict[str, dict[str, str]]:
    """By module and attribute, what the libraries hold, in terms that are the same in any process.

    It covers the functions and classes of modules, and the attributes named by `words`, of classes too. Other values
    are left out, since libraries keep counters and caches in them.
    """
    found = {}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _NOT_COMPARED:
            found[name] = dict(
                _attributes(name, object.__getattribute__(module, "__dict__"), words)
            )  # Wakes no lazy one.
    if get_default_dtype := getattr(sys.modules.get("torch"), "get_default_dtype", None):
        found["torch"]["default dtype"] = str(get_default_dtype())
    return found


def code_of(*texts: str) -> int:
    return zlib.crc32(" ".join(texts).encode(errors="replace"))


def _attributes(module: str, attributes: dict[str, Any], words: Collection[str]) -> Iterator[tuple[str, str]]:
    for name, value in list(attributes.items()):
        while vars(type(value)).get("__module__") == _OWN_WRAPPERS:
            value = value.__wrapped__
        is_class = issubclass(kind := type(value), type)
        if is_class or kind in _CALLABLES or name in words:
            yield str(name), _describe(value)
        if is_class and vars(value).get("__module__") == module:
            yield from ((f"{name}.{word}", _describe(vars(value)[word])) for word in vars(value).keys() & words)


def _describe(value: Any) -> str:
    """It begins with the package that a function's code is from, which `functools.wraps` does not hide."""
    kind = type(value)
    if kind is FunctionType:
        return f"{str(value.__globals__.get('__name__')).partition('.')[0]} {value.__module__} {value.__qualname__}"
    if kind is staticmethod or kind is classmethod or kind is property:
        return _describe(value.fget if kind is property else value.__func__)
    if kind is BuiltinFunctionType:
        return f"{value.__module__} {value.__name__}"
    if issubclass(kind, type):
        return f"{vars(value).get('__module__')} {type.__getattribute__(value, '__qualname__')}"
    return str(value) if kind in _PLAIN else kind.__name__
