"""A restart from a standby, with stand-ins for slow libraries. Each says in which process it was imported, and when."""

import json
import os
import signal
import sys
import textwrap

import psutil
import pytest

from tests.launch.launcher import is_gone, standbys
from tests.support.waiting import wait_until

OTHER_FILES = ("script.py", "../site-packages/first.py")
LIBRARY = """
import os
SETTING, EARLY = os.environ.get("SETTING"), "__file__" not in vars(__import__("__main__"))
os.environ["FROM_" + __name__] = "set"
print("importing", __name__)
def function(): return "stock"
def other(): return "other"
class Kind:
    flag = False
"""
REPORT = """
import json
from importlib.util import find_spec
find_spec("only_searched")
getattr(sys.modules.get("_lighthouse_start"), "finish_record", int)()  # As a Replica does, which would bring torch.
with open(os.environ["LIGHTHOUSE_REPORT_FILE"], "a") as file:
    print(json.dumps({"kind": "run", "pid": os.getpid(), "job": "j", "step": 0, "total": 1}), file=file)
libraries = {name: [each.SETTING, each.function()] for name, each in sys.modules.items() if hasattr(each, "EARLY")}
state = [dict(os.environ), sys.orig_argv, sys.argv, sys.path, os.getcwd(), sys.stdin.read(), __name__, libraries]
early = sorted(name for name in libraries if sys.modules[name].EARLY)
print("seen", json.dumps({"state": state, "early": early, "pid": os.getpid()}), flush=True)
time.sleep(300)
"""


@pytest.fixture
def start(launch, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "torch").mkdir()
    (site / "torch/_C.py").write_text("def _cuda_init(): open(f'cuda-{__import__(\"os\").getpid()}', 'w')")
    (site / "torch/__init__.py").write_text("from torch import _C, cuda" + LIBRARY)
    (site / "torch/cuda.py").touch()
    (site / "sitecustomize.py").write_text("import os; os.environ['CUSTOMIZED'] = 'yes'")
    ends = {
        "copier": "from first import function, Kind; SETTING = Kind.flag",
        "patcher": "import first\ndef patch(): first.function = first.other",
        "fallback": "import first, sys; SETTING = [hasattr(first, 'extra'), 'fast' in sys.modules]",
        "eager": "import torch; torch._C._cuda_init()",
        "drawer": "import random; random.random()",
    }
    for name in ("first", "second", "only_searched", *ends):
        (site / f"{name}.py").write_text(LIBRARY + ends.get(name, ""))

    def start(head, *words):
        path = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
        script = textwrap.dedent(head) + REPORT
        return launch(*(words or ["script.py", "an argument"]), script=script, PYTHONPATH=path)

    return start


def seen(launcher, count):
    """The pattern has the line's end, since the log may hold half a line of the output and then one of the errors."""
    return json.loads(launcher.await_lines(r'seen (.*"pid": \d+\})\n', count)[count - 1])


def standby_of(launcher):
    return wait_until(lambda: standbys(launcher), launcher.log)[0]


def restart(launcher, meanwhile=lambda standby: None):
    first = seen(launcher, 1)
    meanwhile(standby_of(launcher))
    os.kill(first["pid"], signal.SIGKILL)
    return first, seen(launcher, 2)


def test_a_restart_has_its_libraries_already_and_is_else_as_a_new_process(start):
    head = """
        import first
        os.environ["SETTING"] = os.environ.get("SETTING", "") + "by the script"
        sys.modules['only_searched'] = None
        import second, torch
        del sys.modules['only_searched']
        torch._C._cuda_init()
    """
    launcher = start(head, "--ranks=1", "script.py", "an argument")
    first, second = restart(launcher)
    assert (first["early"], second["early"]) == ([], ["first", "second", "torch"])
    assert first["state"][0].pop("MASTER_PORT") and second["state"][0].pop("MASTER_PORT")
    assert first["state"] == second["state"] and second["state"][-1]["second"] == ["by the script", "stock"]
    assert second["state"][0]["CUSTOMIZED"] == "yes" and "preload" not in json.dumps(second["state"]).lower()
    assert (launcher.directory / f"cuda-{second['pid']}").exists() and launcher.log().count("importing first") == 1

    standby = standby_of(launcher)
    launcher.process.kill()
    wait_until(lambda: is_gone(standby.pid))


def test_an_import_that_would_come_out_otherwise_waits_for_the_script(start):
    early_by_head = {
        "import first; first.function = lambda: 'patched'; import copier": ["first"],
        "import first; first.function = first.other; import copier": ["first"],
        "import first; first.Kind.flag = True; import copier": ["first"],
        "import patcher; patcher.patch(); import copier": ["first", "patcher"],
        "import first; first.extra = first.other; import fallback": ["first"],
        "import first; sys.modules['fast'] = type(sys)('fast'); import fallback": ["first"],
        "import first, eager": ["first"],
        "import first, random; random.seed(1); import drawer; first.SETTING = random.random()": ["first"],
        "import first, drawer": ["drawer", "first"],
    }
    for launcher, early in [(start(head), early) for head, early in early_by_head.items()]:
        first, second = restart(launcher)
        assert second["early"] == early and first["state"] == second["state"]


@pytest.mark.parametrize("edited", ["own.py", *(pytest.param(each, marks=pytest.mark.long) for each in OTHER_FILES)])
def test_an_edit_takes_effect(start, edited):
    def edit(standby):
        wait_until(lambda: standby.status() == "sleeping")
        path = launcher.directory / edited
        path.write_text("import os; os.environ['SETTING'] = 'edited'\n" + path.read_text())

    launcher = start("open('own.py', 'a').close(); import own, first")
    assert restart(launcher, edit)[1]["state"][-1] == {"first": ["edited", "stock"]}


def test_a_standby_that_has_died_is_done_without(start):
    def kill(standby):
        standby.kill()
        wait_until(lambda: not psutil.pid_exists(standby.pid))

    first, second = restart(launcher := start("import first"), kill)
    assert first["state"] == second["state"] and "restart 2" not in launcher.log()


def test_there_is_none_if_it_is_turned_off_or_python_would_not_wait(start):
    runs_python = "import subprocess; subprocess.run([sys.executable, '-c', ''])"
    without = [start("", "--no-standby", "script.py"), start(runs_python, sys.executable, "-E", "script.py")]
    trainers = [seen(each, 1) for each in without]
    standby_of(start(""))
    for launcher, trainer in zip(without, trainers, strict=True):
        scripts = [each for each in psutil.Process(launcher.process.pid).children() if "script.py" in each.cmdline()]
        assert [each.pid for each in scripts] == [trainer["pid"]]
