"""Tells when this process removes, moves or rewrites a file."""

import contextlib
import functools
import os
import subprocess
from collections.abc import Callable, Collection
from typing import Any

from lighthouse_client.integrations._shared.logs.backup import COMPARED_BYTES
from lighthouse_client.integrations._shared.logs.finding import path_of
from lighthouse_client.integrations._shared.logs.wrapping import Wrapped, stock_open

# In `os`, which shutil and pathlib call. Each with whether no file is left under the first path.
_ON_PATHS = {"remove": True, "unlink": True, "rename": True, "replace": True, "rmdir": False, "truncate": False}
_COMMANDS = ((os, "system"), (subprocess, "run"), (subprocess, "call"))


def notice(
    logs: Callable[[], Collection[str]], on_replacing: Callable[[str], None], on_emptied: Callable[[str, int], None]
) -> None:
    """`on_replacing` hears of the `logs()` among them. `on_emptied` hears of any file, with the size that is left."""

    def on_paths(removes: bool, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        paths = [] if keywords.get("dir_fd") else list(filter(None, map(path_of, arguments)))
        for named in paths:
            for path in [each for each in logs() if each == named or each.startswith(named + os.sep)]:
                on_replacing(path)
        if removes and paths:
            on_emptied(paths[0], 0)
        return stock(*arguments, **keywords)

    def command(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        before = {each: _state_of(each) for each in logs()}
        try:
            return stock(*arguments, **keywords)
        finally:
            for path, (size, head) in before.items():
                # Another replica may have appended to it meanwhile.
                if (now := _state_of(path))[0] < size or not now[1].startswith(head):
                    on_replacing(path)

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
