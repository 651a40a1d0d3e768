"""Files that hooks write anew before the replica has joined, when they have an untrained model and fresh state.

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

# The second argument of these is a path, which they write without Python's `open`.
_WRITERS = (("torch", "save"), ("safetensors.torch", "serialize_file"))


class Aside:
    def __init__(self, folder: Path) -> None:
        self._takes_texts = False
        self._folder, self._places = folder, dict[str, str]()
        self._stack = contextlib.ExitStack()
        for module, name in ((sys.modules.get(module), name) for module, name in _WRITERS):
            if module is not None:
                self._stack.enter_context(patch.object(module, name, self._redirecting(getattr(module, name))))
        self._stack.enter_context(patch.object(os, "replace", self._moving(os.replace)))

    def place_to_open(self, path: str, mode: str, caller: FrameType) -> str | None:
        if "w" in mode and ("b" in mode or self._takes_texts) and site_in_script(caller):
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

    def _redirecting(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def write(*arguments: Any, **keywords: Any) -> Any:
            if len(arguments) > 1 and (path := path_of(arguments[1])):
                arguments = (arguments[0], self.place_to_write(path), *arguments[2:])
            return stock(*arguments, **keywords)

        return write

    def _moving(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def move(source: Any, target: Any, **keywords: Any) -> None:
            if keywords or not site_in_script(sys._getframe(1)):
                stock(source, target, **keywords)
            elif (place := self.place_to_write(path := path_of(target))) == path:
                stock(source, target)
            else:
                shutil.move(source, place)

        return move
