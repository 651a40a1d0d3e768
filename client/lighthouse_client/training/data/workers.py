"""Setting up the processes that load data ahead of the trainer."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data._utils import worker as torch_worker

# Schedulers warn a whole job with these. They would kill a worker, whose trainer needs it for one more step.
_WARNINGS = ("SIGUSR1", "SIGUSR2")


def start_worker(trainer_pid: int, own_setup: Callable[[int], None] | None, worker_id: int) -> None:
    """Make this worker ignore a request to stop that was sent to the whole process group, and run `own_setup`."""

    def exit_on_the_trainers_sigterm() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != trainer_pid:
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        for name in _WARNINGS:
            signal.signal(getattr(signal, name), signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=exit_on_the_trainers_sigterm, daemon=True).start()
    if own_setup is not None:
        own_setup(worker_id)


def pose_as(worker_id: int, workers: int, seed: int, dataset: Any) -> None:
    """Have `get_worker_info()` say what it would in a worker of the script's own loader."""
    torch_worker._worker_info = torch_worker.WorkerInfo(id=worker_id, num_workers=workers, seed=seed, dataset=dataset)


def stop_workers(iterator: object) -> None:
    """Of a DataLoader's iterator, if it has any."""
    if shut_down := getattr(iterator, "_shutdown_workers", None):
        shut_down()


def unchanged(value: Any) -> Any:
    """A collate function that worker processes can be sent."""
    return value
