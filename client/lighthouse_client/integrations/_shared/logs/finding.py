"""Which files the script keeps open, and from where in its code it opens one."""

import csv
import gc
import io
import logging
import os
import re
import sys
import traceback
import zlib
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist
import torch.utils.data

import lighthouse_client.training.data
from lighthouse_client.integrations._shared.script.places import Places
from lighthouse_client.integrations._shared.script.source.origins import is_a_framework, is_library
from lighthouse_client.integrations._shared.script.values.kinds import CSV_WRITER

_OF_ONE_PROCESS = tuple(
    each.__path__[0] + os.sep for each in (torch.utils.data, lighthouse_client.training.data, logging)
)
_EVALUATORS = re.compile(r"sentence_transformers\..*\bevaluation\b")  # They append their rows as a script does.


def path_of(file: Any) -> str:
    """Empty for a descriptor or a device."""
    path = os.path.abspath(os.fsdecode(file)) if isinstance(file, str | bytes | os.PathLike) else ""
    return "" if path.startswith(("/dev/std", "/dev/fd/", "/proc/")) else path


def site_in_script(frame: FrameType) -> str | None:
    """The same where other replicas make this call. Frameworks keep locks and caches, also if the script calls them."""
    lines = [(each.f_globals.get("__name__", ""), line) for each, line in traceback.walk_stack(frame)]
    caller = next((module for module, _ in lines if is_a_framework(module) or not is_library(module)), "sys")
    if is_library(caller) and not _EVALUATORS.match(caller):
        return None
    return f"{site_of_open_files()} {zlib.crc32(repr([each for each in lines if not is_library(each[0])]).encode())}"


def is_of_one_process(frame: FrameType | None) -> bool:
    """Each process loads batches of its own, and has its own messages."""
    while frame and not frame.f_code.co_filename.startswith(_OF_ONE_PROCESS):
        frame = frame.f_back
    return frame is not None


def site_of_open_files() -> str:
    """A replica's ranks each write for themselves, as under DDP."""
    return str(dist.get_rank() if dist.is_initialized() else 0)


def files_in(places: Places) -> Iterator[Any]:
    owners = (each for each in places.owners.values() if each.is_the_scripts)
    return filter(None, (_file_in(value) for each in owners for _, value in each.items()))


def files_of_loggers() -> Iterator[Any]:
    """And those that get a copy of what is printed."""
    loggers = (logging.root, *logging.root.manager.loggerDict.values())
    handlers = (each for one in loggers for each in getattr(one, "handlers", ()))
    copies = (each for one in (sys.stdout, sys.stderr) for each in (one, *getattr(one, "__dict__", {}).values()))
    return filter(is_a_text_file, (*copies, *(getattr(each, "stream", None) for each in handlers)))


def _file_in(value: Any) -> Any:
    if isinstance(value, csv.DictWriter):
        value = value.writer
    if isinstance(value, CSV_WRITER):  # It shows its file nowhere, and holds that file's `write`.
        value = next((each.__self__ for each in gc.get_referents(value) if hasattr(each, "__self__")), None)
    return value if is_a_text_file(value) and value not in (sys.stdout, sys.stderr) else None


def is_a_text_file(value: Any) -> bool:
    is_plain = isinstance(value, io.TextIOWrapper) and "r" not in getattr(value, "mode", "r")
    return is_plain and not value.closed and os.path.isfile(path_of(value.name))
