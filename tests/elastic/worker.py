"""A torch-free worker. It notes its environment in the directory that it is given, and does what files there say."""

import json
import os
import signal
import sys
import time
from pathlib import Path

directory = Path(sys.argv[1])
agent = int(os.environ["AGENT_PID"])  # It may have been killed already, and the parent is then another process.
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
with (directory / "starts").open("a") as starts:
    starts.write(json.dumps({**os.environ, "pid": os.getpid()}) + "\n")

while os.getppid() == agent:
    if stopping:
        (directory / "stopping").touch()
        if not (directory / "linger").exists():
            break
    if (directory / "crash").exists():
        (directory / "crash").unlink()
        sys.exit(1)
    if (directory / "finish").exists():
        break
    time.sleep(0.02)
