"""Files to which the script's own code adds. They are no part of a replica's state, so the user is told."""

import builtins
import contextlib
import csv
import gc
import io
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.script.places import Places
from lighthouse_client.integrations._shared.script.sizes import Sizes
from lighthouse_client.integrations._shared.script.source.origins import is_a_framework, is_library

_CSV_WRITER = type(csv.writer(io.StringIO()))
_IN_A_PASS = (
    "a training pass adds to %s. Each process runs some of the passes, and some are run again, so the file will not be "
    "that of one process. Write it after the step, on the main process"
)
_ON_EVERY_REPLICA = (
    "the script adds to %s, and this is not the main process, so the file will not be that of one process. Test "
    "is_main_process, is_world_process_zero or is_global_zero each time. Neither a rank nor a flag from before "
    "training tells the replicas apart"
)
_OVERWRITTEN = (
    "the script keeps %s open, and not for appending. A replica that starts later or becomes the main process will "
    'write over it. Open it with mode "a"'
)
_EMPTIED = (
    "%s has lost lines that the script had added to it. Each replica runs the script from its start, also in the "
    'middle of the job, so do not empty the file there: open it with mode "a", and write a header only if it is empty'
)


class Files:
    """`leads()`: this is the main process. `record` is where it notes the files' sizes."""

    def __init__(self, leads: Callable[[], bool], is_in_shared_pass: Callable[[], bool], record: Path) -> None:
        self._sizes = Sizes(record)
        self._leads, self._is_in_shared_pass = leads, is_in_shared_pass
        self._positions: dict[Any, int | None] = {}  # Of the files that the script keeps open.
        self._has_led = False  # As the last step began.
        self._stock_open = open
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def noticing(self, *, has_trained: bool) -> Iterator[None]:
        """Of each file that is opened for appending. pathlib and pandas come here too.

        The replica has just joined, and the script has run up to there. `has_trained`: the job has.
        """
        if has_trained:
            self._check_sizes(is_new=True)
        elif self._leads():
            self._sizes.drop_record()
        with patch.object(builtins, "open", self._open), patch.object(io, "open", self._open):
            yield

    def find(self, places: Places) -> None:
        """Those that the script keeps open."""
        owners = (each for each in places.owners.values() if each.is_the_scripts)
        for file in filter(None, (_file_in(value) for each in owners for _, value in each.items())):
            self._positions.setdefault(file, _position_in(file))

    def look(self) -> None:
        """As a step begins."""
        has_led, self._has_led = self._has_led, self._leads()
        for file, before in list(self._positions.items()):
            if (position := _position_in(file)) is None:
                del self._positions[file]
            elif position != before:
                self._positions[file] = position
                if not (has_led or self._has_led):
                    self._warn(_ON_EVERY_REPLICA, file.name)
                elif "a" not in file.mode:
                    self._warn(_OVERWRITTEN, file.name)
                else:
                    self._sizes.follow(file.name)
        if self._has_led:
            self._check_sizes(is_new=not has_led)
            self._sizes.record()

    def _check_sizes(self, *, is_new: bool) -> None:
        if is_new:
            self._sizes.load()
        for name in self._sizes.shrunken():
            self._warn(_EMPTIED, name)

    def _open(self, file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        opened = self._stock_open(file, mode, *arguments, **keywords)
        if "w" in mode:
            self._sizes.forget(opened.name)
        elif "a" in mode and _is_the_scripts_call():
            if self._is_in_shared_pass():
                self._warn(_IN_A_PASS, file)
            elif not self._leads():
                self._warn(_ON_EVERY_REPLICA, file)
            else:
                self._sizes.follow(opened.name)
        return opened

    def _warn(self, text: str, name: object) -> None:
        if text not in self._warned:  # A script may have a file for each step.
            self._warned.add(text)
            logger.warning(text, name)


def _is_the_scripts_call() -> bool:
    """Frameworks keep locks and caches, also when the script has called them."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return not is_library(next((each for each in modules if is_a_framework(each) or not is_library(each)), "sys"))


def _file_in(value: Any) -> Any:
    if isinstance(value, csv.DictWriter):
        value = value.writer
    if isinstance(value, _CSV_WRITER):  # It shows its file nowhere, and holds that file's `write`.
        value = next((each.__self__ for each in gc.get_referents(value) if hasattr(each, "__self__")), None)
    is_file = isinstance(value, io.TextIOWrapper | io.BufferedWriter | io.FileIO) and hasattr(value, "mode")
    return (
        value if is_file and value not in (sys.stdout, sys.stderr) and not value.closed and value.writable() else None
    )


def _position_in(file: Any) -> int | None:
    """None once it is closed, or if it is a pipe or a terminal."""
    with contextlib.suppress(OSError, ValueError):
        return int(file.tell())
    return None
