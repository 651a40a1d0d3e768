"""Each mechanism once, with real processes. Events show which rule acted, so no test measures a time."""

import signal
import subprocess
import sys

import psutil
import pytest

from lighthouse_client import ConfigurationError
from lighthouse_client.training.options import Options, hang_limit_s
from tests.diagnosis import loop
from tests.support.waiting import wait_until


def await_pace(run, lighthouse, *processes):
    """Until then only the timeouts apply."""
    run.together(*processes, steps=12)
    wait_until(lambda: all(each["computing_s"] for each in lighthouse.status(run.job)["replicas"]))


def failures(run, lighthouse):
    return [each["detail"] for each in lighthouse.events(run.job, "failure") if "collective" not in each["detail"]]


def test_a_straggler_is_named_and_a_hung_member_is_left_behind_shown_and_ended(run, lighthouse):
    a, b, c = run.launch()
    await_pace(run, lighthouse, a, b, c)
    loop.slow_down(b, 5)
    wait_until(lambda: (lighthouse.status(run.job)["straggler"] or {}).get("ratio", 0) > 2.5)
    assert f'straggler_ratio{{training_job="{run.job}",replica="b"}}' in lighthouse.http.get("/metrics").text
    wait_until(lambda: lighthouse.status(run.job)["goodput"] < 0.7)
    assert lighthouse.http.get(f"/v1/jobs/{run.job}/steps").json()["steps"][-1]["loss"] >= 0

    b.set_trap("forward", "block")
    b.await_trap()
    run.together(a, c)
    assert failures(run, lighthouse)[0].startswith("b stood idle for")
    command = [sys.executable, "-m", "lighthouse", "stacks", run.job, "--url", lighthouse.url]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert shown.startswith("== b: stuck at step") and "in read_batch" in shown and "in read_batch" in b.log()
    assert "hunter2" not in shown + b.log() and "password" not in shown

    (sentinel,) = psutil.Process(b.process.pid).children()
    b.send(signal.SIGTERM)
    assert b.exit_code() == 143
    wait_until(lambda: not sentinel.is_running() or sentinel.status() == psutil.STATUS_ZOMBIE)


def test_a_held_gil_keeps_its_seat_on_any_rank_and_a_frozen_or_killed_rank_is_named(run, lighthouse):
    a, b = run.start_ranks("a", 2), run.start_ranks("b", 2)
    await_pace(run, lighthouse, *a, *b)
    for rank in (a[0], b[1]):
        rank.set_trap("forward", "hold 7")
    b[1].await_trap()
    run.together(*a, *b)
    assert failures(run, lighthouse) == []

    b[1].send(signal.SIGSTOP)
    run.together(*a)
    assert failures(run, lighthouse) == ["b lost its rank 1, which fell silent"]
    b[1].send(signal.SIGCONT)
    run.together(*a, *b)

    b[1].kill()
    run.together(*a)
    wait_until(lambda: failures(run, lighthouse)[-1] == "b lost its rank 1, whose process ended")
    assert b[0].exit_code() == 1 and lighthouse.events(run.job, "left") == []


def test_a_freeze_is_found_early_and_sigterm_shows_during_long_work(run, lighthouse):
    a, b, c = run.launch()
    for _ in range(4):  # A service that has just been starved of the CPU leaves it to the timeout.
        b.send(signal.SIGCONT)
        await_pace(run, lighthouse, a, b, c)
        b.send(signal.SIGSTOP)
        run.together(a, c)
        if early := failures(run, lighthouse)[-1].startswith("b was silent for"):
            break
    assert early

    c.set_trap("forward", "await 600")
    c.await_trap()
    c.send(signal.SIGTERM)
    wait_until(lambda: lighthouse.status(run.job)["totals"].get("preemptions") == 1)
    assert c.process.is_alive()


def test_when_all_hang_they_exit_by_the_option_and_resume_from_a_save(run, lighthouse, tmp_path):
    arguments = {"checkpoint_dir": tmp_path / "saves", "checkpoint_every": 5, "progress_grace_s": 0}
    run.env["LIGHTHOUSE_EXIT_WHEN_HUNG_S"] = "8"
    call = (loop.train, 0.05, 1, None, arguments)
    a, b = run.start("a", *call), run.start("b", *call)
    await_pace(run, lighthouse, a, b)
    wait_until(lambda: lighthouse.status(run.job)["saved"])
    a.set_trap("forward", "block")
    b.set_trap("forward", "hold 600")
    assert (a.exit_code(), b.exit_code()) == (1, -signal.SIGKILL)
    assert "in read_batch" in a.log() and "in misbehave" in b.log()

    again = run.start("a", *call)
    run.together(again)
    assert again.records("commit")[0]["step"] >= 5


@pytest.mark.parametrize(("text", "limit_s"), [(" 90 ", 90), ("inf", None), ("", None), ("10m", ...), ("0", ...)])
def test_the_variable_takes_seconds_and_the_option_overrides_it(monkeypatch, text, limit_s):
    monkeypatch.setenv("LIGHTHOUSE_EXIT_WHEN_HUNG_S", text)
    assert hang_limit_s(Options(exit_when_hung_s=5)) == 5
    if limit_s is ...:
        with pytest.raises(ConfigurationError, match="LIGHTHOUSE_EXIT_WHEN_HUNG_S"):
            hang_limit_s(Options())
    else:
        assert hang_limit_s(Options()) == limit_s
