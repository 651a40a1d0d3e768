"""Files that the script writes anew before the replica has joined, when it has an untrained model and fresh state.

If the job turns out to be under way, those would replace its own, such as the best weights so far. So what would
replace a file goes aside, and takes its place only in a job that begins. Removing weights is put off likewise.
"""

import contextlib
import io
import os
import shutil
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

from lighthouse_client.integrations._shared.logs.finding import path_of, site_in_script
from lighthouse_client.integrations._shared.logs.wrapping import Wrapped, stock_unlink

# These use a path without Python's `open`: the writers their second argument, and the readers their first.
_WRITERS = (("torch", "save"), ("safetensors.torch", "serialize_file"))
_READERS = (("torch", "load"), ("safetensors.torch", "safe_open"), ("transformers.modeling_utils", "safe_open"))
_MOVERS, _REMOVERS = (("os", "replace"), ("os", "rename")), (("os", "remove"), ("os", "unlink"))


class Aside:
    """At first it takes only weights, since a script that prepares data may read that in ways which are not seen."""

    def __init__(self, folder: Path) -> None:
        self.takes_binaries = self._takes_texts = False
        self._folder, self._places = folder, dict[str, str]()
        self._made: dict[str, int | None] = {}  # The weights that it has saved under a new name, and when.
        self._removed: set[str] = set()
        self._texts = weakref.WeakKeyDictionary[Any, str]()
        self._stack = contextlib.ExitStack()
        wrappers: list[Callable[..., Any]] = [self._write, self._read, self._move, self._remove]
        for functions, wrapper in zip((_WRITERS, _READERS, _MOVERS, _REMOVERS), wrappers, strict=True):
            for module, name in ((sys.modules[at], name) for at, name in functions if at in sys.modules):
                (wrapped := Wrapped(module, name, wrapper)).install()
                self._stack.callback(wrapped.remove)

    def open(self, path: str, mode: str, caller: FrameType, open_at: Callable[[str], Any]) -> Any:
        """None unless that file is aside."""
        if "w" in mode and (self.takes_binaries if "b" in mode else self._takes_texts) and site_in_script(caller):
            self.place_to_write(path)
        if path not in self._places:
            return None
        if isinstance(file := open_at(self._places[path]), io.TextIOWrapper) and file.writable():
            self._texts[file] = path
        return file

    def place_to_write(self, path: str) -> str:
        """An empty file has nothing to lose, and may be the script's own temporary one."""
        self._removed.discard(path)
        if path not in {*self._places, *self._made} and os.path.isfile(path) and os.path.getsize(path):
            self._folder.mkdir(parents=True, exist_ok=True)
            own = self._stack.enter_context(tempfile.TemporaryDirectory(dir=self._folder))
            self._places[path] = os.path.join(own, os.path.basename(path))
        return self._places.get(path, path)

    def taking_texts(self) -> contextlib.AbstractContextManager[object]:
        """Otherwise a text file is left to the logs, which put it back if the script appends to it."""
        return patch.object(self, "_takes_texts", True)

    def give_back_logs(self) -> list[Any]:
        """The text files that the script has kept open, which from now on stand under their own names."""
        logs = [file for file, path in self._texts.items() if not file.closed and path in self._places]
        for file in logs:
            file.flush()
            with open(self._places.pop(path := self._texts.pop(file)), "rb") as aside, io.FileIO(path, "w+") as real:
                shutil.copyfileobj(aside, real)
                os.dup2(real.fileno(), file.fileno(), inheritable=False)
            file.buffer.raw.name = path
        return logs

    def end(self, *, keeps: bool, is_late: bool) -> None:
        """`is_late`: the job is under way. What was to succeed its removed weights under another name goes too."""
        places, self._places = self._places, {}
        folders = set(map(os.path.dirname, self._removed if is_late else ()))
        unwanted = [at for at, time in self._made.items() if os.path.dirname(at) in folders and _time_of(at) == time]
        with self._stack:
            for path in self._removed if keeps else unwanted:
                with contextlib.suppress(FileNotFoundError):
                    stock_unlink(path)
            for path, place in places.items() if keeps else ():
                with contextlib.suppress(FileNotFoundError):
                    shutil.move(place, os.path.realpath(path))

    def _write(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not (len(arguments) > 1 and (path := path_of(arguments[1]))):
            return stock(*arguments, **keywords)
        place = self.place_to_write(path)
        result = stock(arguments[0], place, *arguments[2:], **keywords)
        if place == path:
            self._made[path] = _time_of(path)
        return result

    def _read(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        first = [self._places.get(path_of(each), each) for each in arguments[:1]]
        return stock(*first, *arguments[1:], **keywords)

    def _move(self, stock: Callable[..., Any], src: Any, dst: Any, **keywords: Any) -> None:
        source, target = path_of(src), path_of(dst)
        is_taken = (self.takes_binaries and os.path.isfile(source)) or source in {*self._places, *self._made}
        if keywords or not (is_taken and site_in_script(sys._getframe(2))):
            stock(src, dst, **keywords)
            return
        own, place = self._places.pop(source, source), self.place_to_write(target)
        if (own, place) == (source, target):
            stock(src, dst)
        else:
            shutil.copyfile(own, place)
            stock_unlink(own)
        if own != source:
            self._removed.add(source)
        if self._made.pop(source, None) and place == target:
            self._made[target] = _time_of(target)

    def _remove(self, stock: Callable[..., Any], path: Any, **keywords: Any) -> None:
        named = "" if keywords else path_of(path)
        may_be_the_jobs = self._made.pop(named, None) is None and site_in_script(sys._getframe(2))
        if may_be_the_jobs and (self._places.pop(named, None) or _holds_weights(named)):
            self._removed.add(named)
        else:
            stock(path, **keywords)


def _holds_weights(path: str) -> bool:
    return os.path.isfile(path) and (path.endswith(".safetensors") or zipfile.is_zipfile(path))


def _time_of(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None
