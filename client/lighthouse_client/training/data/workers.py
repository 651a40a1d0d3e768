"""Setting up the processes that load data ahead of the trainer."""

import os
import signal
import threading
from collections.abc import Callable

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
