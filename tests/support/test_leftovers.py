import subprocess
import sys
from pathlib import Path

from tests.support.servers import clean_environment

TESTS = """
import multiprocessing, subprocess
from tests.support import leftovers

leftovers._DYING_S = 0

def test_tidy():
    subprocess.run(["true"])
    multiprocessing.get_context("forkserver").Lock()

def test_child():
    subprocess.Popen(["sleep", "171"])

def test_daemon():
    subprocess.run(["sh", "-c", "env -i setsid sleep 172 &"])
"""


def test_a_child_and_a_daemon_that_are_left_fail_the_run_and_are_named(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    env = clean_environment(PYTHONPATH=str(Path(__file__).parents[2]), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.leftovers", "-rN"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    named = {line.split()[0] for line in done.stdout.splitlines() if " left process " in line}
    assert (done.returncode, named) == (1, {"test_it.py::test_child", "test_it.py::test_daemon"}), done.stdout
