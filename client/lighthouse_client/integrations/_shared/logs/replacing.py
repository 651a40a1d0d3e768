"""Tells when this process removes, moves or empties a log, which must then not be put back."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Collection, Iterator
from typing import Any

from lighthouse_client.integrations._shared.logs.finding import path_of
from lighthouse_client.integrations._shared.logs.wrapping import Wrapped

_ON_PATHS = ("remove", "unlink", "rmdir", "truncate", "rename", "replace")  # In `os`. shutil and pathlib call them.
_COMMANDS = ((os, "system"), (subprocess, "run"), (subprocess, "call"))


@contextlib.contextmanager
def noticing(paths: Collection[str], on_replacing: Callable[[str], None]) -> Iterator[None]:
    """`paths` are the logs', and may grow."""

    def on_paths(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        for named in filter(None, map(path_of, arguments if paths else ())):
            for path in [each for each in list(paths) if each == named or each.startswith(named + os.sep)]:
                on_replacing(path)
        return stock(*arguments, **keywords)

    def command(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        sizes = {each: _size_of(each) for each in list(paths)}
        try:
            return stock(*arguments, **keywords)
        finally:
            for path in (path for path, size in sizes.items() if _size_of(path) < size):
                on_replacing(path)

    with contextlib.ExitStack() as stack:
        for name in _ON_PATHS:
            stack.callback(Wrapped(os, name, on_paths).install())
        for module, name in _COMMANDS:
            stack.callback(Wrapped(module, name, command).install())
        yield


def _size_of(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.path.getsize(path)
    return -1
