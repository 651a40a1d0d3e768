"""PreemptionSync in real processes, with real signals."""

import hashlib
import signal
import subprocess
import sys
import threading
import time

import httpx
import pytest

from lighthouse_client import LighthouseClient, PreemptionSync
from tests.harness import journal, trainer
from tests.harness.run import EXAMPLES, Run
from tests.support.servers import clean_environment
from tests.support.waiting import wait_until


def count_steps(first_step):
    signal.signal(signal.SIGTERM, lambda *_: journal.write("own_handler"))
    with PreemptionSync(deadline_s=600) as sync:
        for step in range(first_step, 10**6):
            if trainer.trap("forward") == "evaluate":
                hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # One call into C, during which no handler runs.
            if sync.reached_sync_point(step):
                journal.write("saved", step=step, preempted=sync.preempted)
            journal.write("passed", step=step)
            time.sleep(0.01)


@pytest.fixture
def members(lighthouse, job, tmp_path):
    """Three processes at different steps."""
    with Run(lighthouse.url, job, tmp_path) as run:
        processes = [run.start(name, count_steps, first) for name, first in zip("abc", (0, 40, 20), strict=True)]
        wait_until(lambda: all(each.last("passed") for each in processes), run.logs)
        yield processes


def saves(count, *processes):
    """The steps at which all have saved, once they have done it so many times and gone on."""
    wait_until(lambda: all(len(each.records("saved")) >= count for each in processes))
    wait_until(lambda: all(each.last("passed")["step"] > each.last("saved")["step"] + 5 for each in processes))
    (steps,) = {tuple(record["step"] for record in each.records("saved")) for each in processes}
    assert len(steps) == count
    return steps


def test_all_save_at_the_highest_step_plus_one_and_the_users_handler_still_runs(members, lighthouse, job):
    a, _, _ = members
    for each in members:
        each.set_trap("forward", "hang")
        each.await_trap()
    highest = max(each.last("passed")["step"] for each in members)
    a.send(signal.SIGTERM)
    wait_until(lambda: a.records("own_handler"))
    wait_until(lambda: lighthouse.events(job, "sync_point"))
    for each in members:
        each.clear_trap("forward")

    assert saves(1, *members) == (highest + 1,)
    assert [each.last("saved")["preempted"] for each in members] == [True, False, False]


def test_a_notice_goes_out_during_a_long_evaluation_and_a_missed_deadline_is_reported(members, lighthouse, job):
    a, _, _ = members
    a.set_trap("forward", "evaluate")
    a.await_trap()
    a.send(signal.SIGTERM)
    wait_until(lambda: lighthouse.events(job, "sync_point"))
    assert a.records("saved") == []

    lighthouse.http.post(f"/v1/jobs/{job}/preempt", json={"replica_id": "a", "deadline_s": 0.1}).raise_for_status()
    (missed,) = wait_until(lambda: lighthouse.events(job, "deadline_missed"))
    assert "not ready: a/" in missed["detail"]


def test_a_member_dies_before_it_reports_and_a_second_notice_comes_later(members, lighthouse, job):
    a, b, c = members
    b.send(signal.SIGSTOP)
    lighthouse.http.post(f"/v1/jobs/{job}/preempt", json={"replica_id": "c"}).raise_for_status()
    b.kill()
    saves(1, a, c)
    assert [each.last("saved")["preempted"] for each in (a, c)] == [False, True]

    a.send(signal.SIGTERM)
    first, second = saves(2, a, c)
    assert first < second


def test_off_it_takes_no_signal_and_on_it_makes_no_call_without_a_notice(lighthouse, job):
    calls, before = [], signal.getsignal(signal.SIGTERM)

    class Counting(httpx.HTTPTransport):
        def handle_request(self, request):
            calls.append(threading.current_thread())
            return super().handle_request(request)

    client = LighthouseClient(lighthouse.url, job, transport=Counting())
    sync = PreemptionSync(client, handle_sigterm=False)
    assert not sync.reached_sync_point(1)
    assert (calls, signal.getsignal(signal.SIGTERM)) == ([], before)
    with sync:
        calls.clear()
        assert not any(map(sync.reached_sync_point, range(1000)))
        assert threading.current_thread() not in calls
        client.close()
        assert not sync.reached_sync_point(1000)
    assert not sync.reached_sync_point(1001)


def activate_and_deactivate():
    signal.signal(signal.SIGTERM, own := lambda *_: None)
    sync = PreemptionSync()
    assert signal.getsignal(signal.SIGTERM) is own
    for _ in range(2):
        sync.activate()
        assert signal.getsignal(signal.SIGTERM) is not own
        sync.deactivate()
        assert signal.getsignal(signal.SIGTERM) is own


def test_deactivating_restores_the_earlier_handler(lighthouse, job, tmp_path):
    with Run(lighthouse.url, job, tmp_path) as run:
        assert run.start("a", activate_and_deactivate).exit_code() == 0, run.logs()


def test_the_example_saves_everywhere_at_one_step(lighthouse, job, tmp_path):
    env = clean_environment(LIGHTHOUSE_URL=lighthouse.url, LIGHTHOUSE_JOB=job)
    commands = [[sys.executable, EXAMPLES / "preemption.py", shard, "--steps=2000"] for shard in "ab"]
    processes = [subprocess.Popen(each, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        assert all("starts at step 0" in each.stdout.readline() for each in processes)
        lighthouse.http.post(f"/v1/jobs/{job}/preempt").raise_for_status()
        (said,) = {each.communicate(timeout=60)[0] for each in processes}
    finally:
        for each in processes:
            each.kill()
    assert said.startswith("saved step") and [each.returncode for each in processes] == [143, 143]
