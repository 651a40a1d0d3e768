"""A pytest plugin that fails the run, and names the test, if a process outlives the session that started it.

Each test's processes carry its mark in their limit on file locks, which Linux does not enforce. Unlike a parent, a
session or a variable, that survives a double fork, `setsid` and an emptied environment. Other systems go unchecked.
"""

import contextlib
import os
import secrets
import time

import psutil
import pytest

_DYING_S = 30  # For a process that was killed, or has lost its parent, to end on a loaded machine.
_FIRST_MARK = (1 + secrets.randbits(40)) << 20  # Differs between runs, and between xdist's workers.
_tests = {}  # By mark.


def mark_of(process):
    return process.rlimit(psutil.RLIMIT_LOCKS)[0] if psutil.LINUX else None


def set_mark(mark):
    if psutil.LINUX:
        own = psutil.Process()
        own.rlimit(psutil.RLIMIT_LOCKS, (mark, own.rlimit(psutil.RLIMIT_LOCKS)[1]))


def _serves_pytest(process):
    """multiprocessing's fork server and resource tracker end with their parent."""
    helpers = ("from multiprocessing.forkserver import", "from multiprocessing.resource_tracker import")
    return process.ppid() == os.getpid() and any(each in " ".join(process.cmdline()) for each in helpers)


def _leftovers():
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            test = _tests.get(mark_of(process))
            if test and process.pid != os.getpid() and process.status() != "zombie" and not _serves_pytest(process):
                found[process] = f"{test} left process {process.pid} running: {' '.join(process.cmdline())[:300]}"
    return found


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    _tests[mark := _FIRST_MARK + len(_tests)] = item.nodeid
    set_mark(mark)


@pytest.fixture(scope="session", autouse=True)
def no_process_is_left():
    """It is set up before any other fixture, and so ends after all of them."""
    yield
    deadline = time.monotonic() + _DYING_S
    while (left := _leftovers()) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    if left:
        pytest.fail("\n".join(left.values()), pytrace=False)
