"""Tells when this process removes, moves or rewrites a file, or hands it to another program."""

import contextlib
import functools
import os
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from lighthouse_client.integrations._shared.logs.backup import COMPARED_BYTES
from lighthouse_client.integrations._shared.logs.finding import path_of
from lighthouse_client.integrations._shared.logs.log import Log
from lighthouse_client.integrations._shared.logs.wrapping import Wrapped, stock_open

# In `os`, which shutil and pathlib call. Each with whether no file is left under the first path.
_ON_PATHS = {"remove": True, "unlink": True, "rename": True, "replace": True, "rmdir": False, "truncate": False}
_COMMANDS = ((os, "system"), (subprocess, "run"), (subprocess, "call"))


def notice(
    logs: Callable[[], Mapping[str, Log]],
    on_reading: Callable[[Log], None],
    on_replacing: Callable[[Log], None],
    on_emptied: Callable[[str, int], None],
) -> None:
    """The first two hear of the `logs()`, which go by path. `on_emptied` hears of any file, with the size left."""

    def on_paths(removes: bool, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        paths = [] if keywords.get("dir_fd") else list(filter(None, map(path_of, arguments)))
        for named in paths:
            for log in list(logs().values()):
                if log.path == named or log.path.startswith(named + os.sep):
                    on_replacing(log)
        if removes and paths:
            on_emptied(paths[0], 0)
        return stock(*arguments, **keywords)

    def command(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        before = {}
        for log in list(logs().values()):
            if os.path.basename(log.path) in str(arguments or keywords.get("args")):
                on_reading(log)
            before[log] = _state_of(log.path)
        try:
            return stock(*arguments, **keywords)
        finally:
            for log, (size, head) in before.items():
                # Another replica may have appended to it meanwhile.
                if (now := _state_of(log.path))[0] < size or not now[1].startswith(head):
                    on_replacing(log)

    for name, removes in _ON_PATHS.items():
        Wrapped(os, name, functools.partial(on_paths, removes)).install()
    for module, name in _COMMANDS:
        Wrapped(module, name, command).install()


def tell_size(file: Any, on_closing: Callable[[int], None]) -> None:
    """Of a text file that has been opened for writing: how much this process has written."""
    buffer = file.buffer

    def close() -> None:
        with contextlib.suppress(OSError, ValueError):
            on_closing(buffer.tell())
        type(buffer).close(buffer)

    buffer.close = close


def _state_of(path: str) -> tuple[int, bytes]:
    with contextlib.suppress(OSError), stock_open(path, "rb") as file:
        head = file.read(COMPARED_BYTES)
        return file.seek(0, os.SEEK_END), head
    return 0, b""
