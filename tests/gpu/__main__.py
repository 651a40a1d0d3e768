"""Checks Lighthouse on this machine's GPUs, with no Redis and no network beyond loopback. See docs/gpu.md."""

import argparse
import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACKAGES = ["torch", "numpy", "pytest", "pytest_timeout", "psutil", "httpx", "click", "fastapi", "httptools", "msgspec"]
PACKAGES += ["prometheus_client", "pydantic", "redis", "tqdm", "uvicorn", "uvloop"]
GROUPS = ["tests/training/test_group_contract.py", "tests/training/test_gpu.py", "tests/training/test_digests.py"]
NOTHING_MATCHED = 5  # pytest's exit status
TRAINERS = ["tests/gpu/test_trainers.py", "tests/gpu/test_scripts.py", "tests/gpu/test_one_copy.py"]
FRAMEWORKS = ["tests/gpu/test_frameworks.py", "tests/gpu/test_readme.py"]
MEASURING = ["tests/gpu/test_faults.py", "tests/gpu/test_resources.py"]


def main():
    flags = argparse.ArgumentParser(prog="make test-gpu", description=__doc__, epilog="Other flags go to pytest.")
    flags.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: on a model of a GPU")
    flags.add_argument("-k", default="test", help="only the checks whose names match, as for pytest")
    arguments, extra = flags.parse_known_args()
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        flags.error(f"{sys.executable} lacks these packages: {' '.join(missing)}")
    import torch

    from tests.gpu.jobs import DEVICE_VARIABLE

    on_gpu = arguments.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        flags.error(f"torch {torch.__version__} sees no GPU. `make test-gpu DEVICE=cpu` runs the check on a model")
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())] if on_gpu else []
    print(f"torch {torch.__version__} on {', '.join(gpus) or 'a CPU model of a GPU, which says nothing of a real one'}")
    os.environ[DEVICE_VARIABLE] = arguments.device

    def part(paths, names="test"):
        return [*paths, "-k", f"({names}) and ({arguments.k})", *extra]

    # Most of a check is waiting, so on a GPU they overlap. Those that measure the device have it to themselves.
    first = [part(TRAINERS, "nccl"), part(TRAINERS, "not nccl")]
    stages = [[*first, part(GROUPS)]] if on_gpu else [[each] for each in first]
    started = time.monotonic()
    codes = [code for stage in [*stages, [part(FRAMEWORKS)], [part(MEASURING)]] for code in run_together(stage)]
    passed = set(codes) - {NOTHING_MATCHED} == {0}
    print(f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s")
    return 0 if passed else 1


def run_together(parts):
    """Each part's exit status. The first one prints as it goes, and the others when they are done."""
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "-rfEs", "--no-header", "-p", "no:cacheprovider"]
    with contextlib.ExitStack() as stack:
        logs = [None, *(stack.enter_context(tempfile.TemporaryFile("w+")) for _ in parts[1:])]
        root = Path(__file__).parents[2]
        sys.stdout.flush()
        runs = [subprocess.Popen([*pytest, *each], cwd=root, stdout=log) for each, log in zip(parts, logs, strict=True)]
        codes = [each.wait() for each in runs]
        for log in filter(None, logs):
            log.seek(0)
            print(log.read())
    return codes


if __name__ == "__main__":
    sys.exit(main())
