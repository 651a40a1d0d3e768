"""The versions of torchft that the gRPC front is tested and measured against.

torchft imports only with an old OpenTelemetry, with which the current FastAPI cannot be installed. So `make install`
puts each version in a folder of its own, with that OpenTelemetry and without torch. Only child processes add one to
their path.
"""

import asyncio
import inspect
import sys
import tempfile
from pathlib import Path

from tests.support import fork

RELEASE, NIGHTLY = VERSIONS = ("release", "nightly")


def folder(version=RELEASE):
    path = Path(sys.prefix, "torchft", version)
    assert path.is_dir(), f"torchft is not in {path}; `make install` puts it there"
    return path


def use(version=RELEASE):
    """Makes `import torchft` load this version."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "opentelemetry"]:
        del sys.modules[name]  # Importing redis loads the current one.
    sys.path[:0] = [str(folder(version)), str(folder("pins"))]


def run(version, function, *args):
    """Runs `function(*args)` in a new process that has this version, and fails with its output if it fails."""
    with tempfile.NamedTemporaryFile("r") as log:
        process = fork.start(_run, version, function, args, log=log.name)
        try:
            process.join(170)
            assert process.exitcode == 0, log.read()[-6000:]
        finally:
            process.kill()
            process.join()


def _run(version, function, args):
    use(version)
    if inspect.iscoroutine(outcome := function(*args)):
        asyncio.run(outcome)
