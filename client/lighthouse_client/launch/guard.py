"""A process that outlives the launcher by a moment, to kill its children however it ended.

It reads `+GROUP` and `-GROUP` lines. When the launcher's end of the pipe closes, it kills the process groups that are
left, and removes the directory that it was given. It is run as a file, and imports nothing of the client.
"""

import contextlib
import os
import shutil
import signal
import sys

if __name__ == "__main__":
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):  # Slurm signals every process of a job.
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line.startswith("+") else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
