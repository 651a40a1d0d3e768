"""The launcher, with scripts that need no torch."""

import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from lighthouse_client import settings
from lighthouse_client.launch import cli, placement, service
from lighthouse_client.launch.watch import Snapshot
from tests.launch.launcher import is_gone
from tests.support.servers import free_port
from tests.support.waiting import wait_until

FIRST = "first = os.environ['LIGHTHOUSE_REPLICA_ID'].endswith('/0')\n"

# Steps in lockstep through the lighthouse. A file named after its process makes it hang, or fail.
MEMBER = """
from lighthouse_client import Heartbeats, LighthouseClient

with LighthouseClient() as client:
    client.configure(min_replicas=2, join_timeout_s=2, heartbeat_timeout_s=3)
    step = 0
    with Heartbeats(client, lambda: {"step": step}):
        while not os.path.exists(f"fail-{os.getpid()}"):
            quorum = client.quorum(step)
            step = quorum.max_step + 1
            print("step", step, "quorum", quorum.quorum_id)
            time.sleep(600 if os.path.exists(f"hang-{os.getpid()}") else 0.2)
        os._exit(1)
"""


def test_each_process_gets_its_id_rank_and_gpus_and_its_output_is_prefixed(launch):
    script = """
    names = "LIGHTHOUSE_REPLICA_ID CUDA_VISIBLE_DEVICES RANK LOCAL_RANK WORLD_SIZE MASTER_PORT".split()
    print(*map(os.environ.get, names), sys.argv[1:])
    sys.stderr.buffer.write(b"10%\\r\\xff no end")
    """
    arguments = ["--replicas=2", "--ranks", "2", "script.py", "--replicas", "a b", "--", "$HOME"]
    launcher = launch(*arguments, script=script, CUDA_VISIBLE_DEVICES="4, 5,6,7", LIGHTHOUSE_REPLICA_ID="n", RANK="9")
    assert launcher.status() == 0
    lines = sorted(line.split(maxsplit=7) for line in launcher.read("out").splitlines())
    assert [line[:6] for line in lines] == [
        ["[0.0]", "n/0", "4,5", "0", "0", "2"],
        ["[0.1]", "n/0", "4,5", "1", "1", "2"],
        ["[1.0]", "n/1", "6,7", "0", "0", "2"],
        ["[1.1]", "n/1", "6,7", "1", "1", "2"],
    ]
    assert lines[0][6] == lines[1][6] != lines[2][6] == lines[3][6]
    assert {line[7] for line in lines} == {str(arguments[4:])}
    assert "[1.1] 10%\r" in launcher.read("err") and "[1.1] \ufffd no end\n" in launcher.read("err")


def test_a_replica_that_fails_is_restarted_whole_with_a_back_off_up_to_the_limit(launch):
    script = "sys.exit(3) if os.environ['RANK'] == '1' else time.sleep(0 if os.path.exists('quick') else 600)"
    launcher = launch("--ranks=2", "--max-restarts=3", "--backoff-s=0.01", "script.py", script=script)
    waiting_rank = launcher.pid(0)
    wait_until(lambda: psutil.Process(waiting_rank).status() == psutil.STATUS_SLEEPING)
    launcher.await_lines("restart 1")
    (launcher.directory / "quick").touch()
    assert launcher.status() == 1 and is_gone(waiting_rank)
    assert re.findall("exited with status 3 in rank 1[;,] (.*)", launcher.log()) == [
        "restart 1 of 3",
        "restart 2 of 3 in 0.01 s",
        "restart 3 of 3 in 0.02 s",
        "and is given up after 3 restarts in a row (--max-restarts)",
    ]


HANDLERS = """
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"got USR1\\n"))
signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"got TERM\\n") and first and sys.exit(0))
print("ready")
while True:
    time.sleep(0.05)
"""


def test_signals_are_passed_on_and_a_second_ctrl_c_kills(launch):
    launcher = launch("--replicas=2", "script.py", script=FIRST + HANDLERS)
    launcher.await_lines("ready", 2)
    launcher.process.send_signal(signal.SIGUSR1)
    launcher.await_lines("got USR1", 2)
    launcher.process.send_signal(signal.SIGINT)
    launcher.await_lines("got TERM", 2)
    launcher.await_lines("replica 0 has ended: preempted")
    assert not is_gone(launcher.pid(1))
    launcher.process.send_signal(signal.SIGINT)
    assert launcher.status() == 75 and is_gone(launcher.pid(1))


def test_a_replica_that_outstays_its_grace_is_killed(launch):
    launcher = launch("--grace-s=0.2", "script.py", script=FIRST.replace("/0", "/never") + HANDLERS)
    launcher.await_lines("ready")
    launcher.process.terminate()
    assert launcher.status() == 75
    assert "was killed before it had stopped" in launcher.log()


@pytest.mark.parametrize("kill_the_launcher", [True, False])
def test_nothing_outlives_the_launcher(launch, kill_the_launcher):
    launcher = launch("--no-python", "sh", "-c", "sleep 600 & echo ready; while ! test -e go; do sleep 0.1; done")
    launcher.await_lines("ready")
    family = [each.pid for each in psutil.Process(launcher.process.pid).children(recursive=True)]
    assert len(family) >= 3
    snapshots = psutil.Process(family[-1]).environ()["LIGHTHOUSE_SNAPSHOTS"].split()[0]
    assert (os.stat(snapshots).st_mode & 0o777, os.stat(snapshots).st_nlink) == (0o600, 0), "others could reach them"
    launcher.process.kill() if kill_the_launcher else (launcher.directory / "go").touch()
    assert launcher.status() == (-9 if kill_the_launcher else 0)
    wait_until(lambda: all(map(is_gone, family)))


def test_a_replica_that_hangs_or_freezes_is_restarted(launch):
    launcher = launch("--replicas=2", "--hung-s=0.5", "--backoff-s=0", "--max-restarts=9", "script.py", script=MEMBER)
    launcher.await_lines(r"\[1\] step 3 ")
    (launcher.directory / f"hang-{launcher.pid(1)}").touch()
    launcher.await_lines("replica 1 was evicted as hung")
    launcher.await_lines(r"\[1\] step", launcher.log().count("[1] step") + 3)
    os.kill(frozen := launcher.pid(0), signal.SIGSTOP)
    launcher.await_lines("replica 0 was evicted as (silent|hung)")
    launcher.await_lines(r"\[0\] step", launcher.log().count("[0] step") + 3)
    assert is_gone(frozen)


def test_an_eviction_counts_only_for_this_life_and_while_another_holds_the_state():
    def eviction(age_s, other_step, known=None, name="a"):
        rows = [
            {"replica_id": "a", "role": "dead", "step": 7, "heartbeat_age_s": age_s},
            {"replica_id": "b", "role": "waiting", "step": other_step, "heartbeat_age_s": 0},
        ]
        return Snapshot(100, {"replicas": rows, "roles": {"dead": 1, "waiting": 1}}).eviction(name, 90, known)

    assert [eviction(6, 7), eviction(11, 7), eviction(6, 0)] == ["dead", None, None]
    assert [eviction(6, 7, "dead", name) for name in ("b", "no longer listed")] == [None, "dead"]
    assert Snapshot(100, None).eviction("a", 90, "dead") is None


@pytest.mark.parametrize(
    ("failing", "restarts", "message"), [((0, 1), 1, "there is no checkpoint"), ((0,), 0, "left cannot go on")]
)
def test_without_a_url_a_lighthouse_is_started_and_a_job_that_cannot_go_on_fails(launch, failing, restarts, message):
    flags = ["--replicas=2", "--hung-s=2", "--backoff-s=1", f"--max-restarts={restarts}", "script.py"]
    port = free_port()
    ignored = {"LIGHTHOUSE_REDIS_URL": "unix:///nonexistent", "LIGHTHOUSE_TLS_CERT": "nonexistent.pem"}
    launcher = launch(
        *flags, script=MEMBER, LIGHTHOUSE_URL=" ", LIGHTHOUSE_JOB="", LIGHTHOUSE_PORT=str(port), **ignored
    )
    launcher.await_lines(r"step 3 ")
    assert f"dashboard is http://127.0.0.1:{port}" in launcher.log()
    family = psutil.Process(launcher.process.pid).children()
    for pid in [launcher.pid(replica) for replica in failing]:
        os.kill(pid, signal.SIGKILL)
    assert launcher.status() == 1 and message in launcher.log()
    assert all(is_gone(each.pid) for each in family)


def test_a_launch_never_takes_another_lighthouse_for_its_own(monkeypatch, capfd, lighthouse):
    monkeypatch.setattr(settings, "DEFAULT_PORT", port := free_port())
    with service._reserve_port() as first, service._reserve_port() as second:  # Before either service listens.
        assert first.getsockname()[1] == port != second.getsockname()[1]
    monkeypatch.setenv("LIGHTHOUSE_PORT", lighthouse.url.rpartition(":")[2])
    assert cli.main(["--no-python", "true"]) == 2
    assert "To use one that runs already, set LIGHTHOUSE_URL" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("variables", "host", "ids"),
    [
        ({}, "box", [f"box/{os.getpid()}/0"]),
        ({"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}, "box", ["slurm-7_0"]),
        (
            {"SLURM_JOB_ID": "9", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2"},
            "box",
            ["slurm-9/2/0", "slurm-9/2/1"],
        ),
        ({"JOB_COMPLETION_INDEX": "3"}, "train-3", ["train-3"]),
        ({"JOB_COMPLETION_INDEX": "3"}, "node", ["node/3"]),
        ({"PET_NODE_RANK": "3"}, "train-worker-2", ["train-worker-2/3"]),
        ({"KUBERNETES_SERVICE_HOST": "kubernetes"}, "train-12", ["train-12"]),
        ({"LIGHTHOUSE_DEPLOYMENT": "train"}, "train-5d9c7b6f4-x2k9p", ["train-5d9c7b6f4-x2k9p"]),
        ({"JOB_COMPLETION_INDEX": "3", "LIGHTHOUSE_REPLICA_ID": " mine "}, "train-3", ["mine"]),
    ],
)
def test_the_id_comes_from_the_scheduler(monkeypatch, variables, host, ids):
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    assert placement.replica_ids(variables, len(ids)) == ids


@pytest.mark.parametrize(
    ("processes", "gpus", "replicas", "ranks"),
    [("", "0,1", 1, None), ("4", "", 1, 4), ("4", "", 2, 2), ("auto", "0,1", 1, 2), ("auto", "", 3, 1)],
)
def test_kubeflows_processes_are_divided_among_the_replicas(processes, gpus, replicas, ranks):
    variables = {"PET_NPROC_PER_NODE": processes, "CUDA_VISIBLE_DEVICES": gpus}
    assert placement.ranks_from_scheduler(variables, replicas) == ranks


def test_every_start_of_every_replica_gets_the_launchs_id_and_its_resume(launch, tmp_path):
    script = """
    print(*(os.environ.get(f"LIGHTHOUSE_{name}") for name in ("LAUNCH", "RESUME", "OWN_SERVICE")))
    sys.exit(1)
    """

    def seen(*flags, **variables):
        launcher = launch(
            "--replicas=2", "--max-restarts=1", "--backoff-s=0", *flags, "script.py", script=script, **variables
        )
        assert launcher.status() == 1
        lines = [line.split()[1:] for line in launcher.read("out").splitlines()]
        assert lines == lines[:1] * 4
        return lines[0]

    first, second = seen("--resume=.."), seen(LIGHTHOUSE_URL="", LIGHTHOUSE_PORT=str(free_port()))
    assert (first[1:], second[1:]) == ([str(tmp_path), "None"], ["None", "1"]) and first[0] != second[0]
    assert seen("--resume=never", LIGHTHOUSE_LAUNCH="mine")[:2] == ["mine", "never"]


def test_the_tasks_of_a_slurm_job_share_a_launch_id_and_typed_commands_do_not():
    task = {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2", "SLURM_RESTART_COUNT": "1"}
    assert placement.shared_launch_id(task, [], interactive=False) == "slurm-7"
    job = {"SLURM_JOB_ID": "9"}
    first, requeued, second = (placement.shared_launch_id(job, [each], interactive=False) for each in "aab")
    assert first == requeued != second and placement.shared_launch_id(job, ["a"], interactive=True) is None


def test_gpus_are_found_with_nvidia_smi_and_shared_with_a_warning(tmp_path, capfd):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)

    def gpus(replicas, **variables):
        places = placement.places({"PATH": str(tmp_path), **variables}, replicas, None)
        return [place.environment.get("CUDA_VISIBLE_DEVICES") for place in places]

    assert [gpus(1), gpus(2), gpus(2, CUDA_VISIBLE_DEVICES="")] == [[None], ["0", "1"], ["", ""]]
    assert capfd.readouterr().err == ""
    assert gpus(3) == ["0", "1", "0"]
    assert "3 processes have to share 2 GPUs" in capfd.readouterr().err
    for replicas, hosts in ((2, 1), (3, 3)):
        places = placement.places({"PATH": str(tmp_path)}, replicas, None)
        assert len({place.environment.get("NCCL_HOSTID") for place in places}) == hosts


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {}, "name the script"),
        (["trian.py"], {}, "no file 'trian.py'"),
        (["sh", "-c", "true"], {}, "add --no-python"),
        (["--resume=nevr", __file__], {}, "same, edited, never or a save's folder, and there is no folder 'nevr'"),
        (
            ["--resume=never", "--url=127.0.0.1:1", "--job=j", __file__],
            {"JOB_COMPLETION_INDEX": "0"},
            "set LIGHTHOUSE_LAUNCH",
        ),
        (["--per-replica-state", __file__], {}, "needs --auto"),
        (["--auto", "python", __file__], {}, "name a Python file or -m MODULE"),
        (["--replicas=2", __file__], {"PET_NPROC_PER_NODE": "3"}, "PET_NPROC_PER_NODE is '3'"),
        ([__file__], {"PET_NPROC_PER_NODE": "gpu", "CUDA_VISIBLE_DEVICES": ""}, "or pass --ranks"),
        (["--url=127.0.0.1:1", "--job=j", __file__], {"LIGHTHOUSE_DEPLOYMENT": "j"}, "no pod with a service account"),
        (["--nodes=2", __file__], {}, "a lighthouse that all reach"),
        (["--nodes=2", "--replicas=2", "--url=127.0.0.1:1", __file__], {}, "leave out --replicas"),
        (["--replicas=2000", __file__], {}, "1024 at most"),
        ([__file__], {"LIGHTHOUSE_URL": "127.0.0.1:1"}, "no job is named"),
        (["--job=j", "--url=ftp://x", __file__], {}, "must look like"),
        ([__file__], {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}, "train apart: set LIGHTHOUSE_URL"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_with_the_reason(monkeypatch, capfd, arguments, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cli.main(arguments) == 2
    assert message in capfd.readouterr().err


def test_the_launcher_loads_no_torch():
    check = "import sys, lighthouse_client.launch.cli; sys.exit(bool({'torch', 'numpy'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
