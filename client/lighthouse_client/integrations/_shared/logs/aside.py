"""Files that the script writes anew before the replica has joined, when it has an untrained model and fresh state.

If the job turns out to be under way, those would replace its own, such as the best weights so far. So what would
replace a file goes aside, and takes its place only in a job that begins.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

from lighthouse_client.integrations._shared.logs.finding import path_of, site_in_script

# These use a path without Python's `open`: the writers their second argument, and the readers their first.
_WRITERS = (("torch", "save"), ("safetensors.torch", "serialize_file"))
_READERS = (("torch", "load"), ("safetensors.torch", "safe_open"), ("transformers.modeling_utils", "safe_open"))


class Aside:
    """At first it takes only weights, since a script that prepares data may read that in ways which are not seen."""

    def __init__(self, folder: Path) -> None:
        self.takes_binaries = self._takes_texts = False
        self._folder, self._places, self._weights = folder, dict[str, str](), set[str]()
        self._stack = contextlib.ExitStack()
        for functions, wrap in ((_WRITERS, self._writing), (_READERS, self._reading)):
            for module, name in ((sys.modules[at], name) for at, name in functions if at in sys.modules):
                self._stack.enter_context(patch.object(module, name, wrap(getattr(module, name))))
        self._stack.enter_context(patch.object(os, "replace", self._moving(os.replace)))

    def place_to_open(self, path: str, mode: str, caller: FrameType) -> str | None:
        if "w" in mode and (self.takes_binaries if "b" in mode else self._takes_texts) and site_in_script(caller):
            self.place_to_write(path)
        return self._places.get(path)

    def place_to_write(self, path: str) -> str:
        if path not in self._places and os.path.isfile(path):
            self._folder.mkdir(parents=True, exist_ok=True)
            own = self._stack.enter_context(tempfile.TemporaryDirectory(dir=self._folder))
            self._places[path] = os.path.join(own, os.path.basename(path))
        return self._places.get(path, path)

    def taking_texts(self) -> contextlib.AbstractContextManager[object]:
        """Otherwise a text file is left to the logs, which put it back if the script appends to it."""
        return patch.object(self, "_takes_texts", True)

    def end(self, *, keeps: bool) -> None:
        places, self._places = self._places, {}
        with self._stack:
            for path, place in places.items() if keeps else ():
                with contextlib.suppress(FileNotFoundError):
                    shutil.move(place, os.path.realpath(path))

    def _writing(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def write(*arguments: Any, **keywords: Any) -> Any:
            if len(arguments) > 1 and (path := path_of(arguments[1])):
                self._weights.add(path)
                arguments = (arguments[0], self.place_to_write(path), *arguments[2:])
            return stock(*arguments, **keywords)

        return write

    def _reading(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def read(*arguments: Any, **keywords: Any) -> Any:
            first = [self._places.get(path_of(each), each) for each in arguments[:1]]
            return stock(*first, *arguments[1:], **keywords)

        return read

    def _moving(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def move(source: Any, target: Any, **keywords: Any) -> None:
            is_taken = self.takes_binaries or path_of(source) in self._weights
            if keywords or not (is_taken and site_in_script(sys._getframe(1))):
                stock(source, target, **keywords)
            elif (place := self.place_to_write(path := path_of(target))) == path:
                stock(source, target)
            else:
                shutil.move(source, place)

        return move
