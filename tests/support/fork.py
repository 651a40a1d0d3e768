"""Starts test processes that already have torch imported.

Importing torch takes seconds. A fork server pays that once, and unlike a plain fork of the test
process it hands its children no threads, sockets or process groups.
"""

import multiprocessing
import os
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from tests.support import leftovers

context = multiprocessing.get_context("forkserver")
"""Make the queues, pipes and events that a child receives from this context."""

# The first optimizer that a process builds imports torch._dynamo, which costs as much as torch itself.
context.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.fsdp", "lighthouse_client.training", "psutil", "pytest"]
)


def start(
    function: Callable[..., object],
    *args: Any,
    env: Mapping[str, str] | None = None,
    log: str | os.PathLike[str] | None = None,
) -> BaseProcess:
    """Run `function(*args)` in a new process, which the caller must end and join.

    The function must be importable by the name of its module. The child has the caller's present
    environment plus `env`, and appends its stdout and stderr to the file `log` if one is given.
    Like any multiprocessing child, it ends without running `atexit` handlers.
    """
    environment = {**os.environ, **(env or {})}
    log_path, mark = None if log is None else os.fspath(log), leftovers.mark_of(psutil.Process())
    process = context.Process(target=_run, args=(function, args, environment, log_path, mark))
    process.start()
    return process


def _run(
    function: Callable[..., object], args: tuple[Any, ...], environment: dict[str, str], log: str | None, mark: int
) -> None:
    import torch

    leftovers.set_mark(mark)
    os.environ.clear()
    os.environ.update(environment)
    if log is not None:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(descriptor)
    multiprocessing.set_start_method("fork", force=True)  # As in a script of its own, for a DataLoader's workers.
    torch.set_num_threads(1)
    function(*args)
