"""Who ends up with which state, when heals are slow or cut, members disagree on a commit, or the job ends."""

import signal

import pytest

from tests.harness.run import Run
from tests.support.waiting import wait_until

BALLAST = 1_500_000  # Some twenty chunks.


@pytest.mark.parametrize("http", [False, True])
@pytest.mark.parametrize("action", ["kill", "freeze"])
def test_when_the_source_fails_in_mid_transfer_another_is_used(run, settings, http, action):
    run.configure(ballast=BALLAST, http=http)
    a, b = run.launch("ab")
    settings(heartbeat_timeout_s=3)
    a.set_trap("send", action)
    c = run.start("c")
    a.await_trap()
    run.together(b, c)


@pytest.mark.parametrize("http", [False, True])
def test_a_healer_that_dies_in_mid_transfer_holds_nobody_up(run, http):
    run.configure(ballast=BALLAST, http=http)
    a, b = run.launch("ab")
    run.start("c", traps=[("receive", "kill")]).await_trap()
    run.together(a, b)


def test_a_partial_state_is_never_trained_on(run, lighthouse):
    run.configure(ballast=BALLAST)
    (a,) = run.launch("a")
    b = run.start("b", traps=[("receive", "hang")])
    b.await_trap()
    a.kill()
    b.clear_trap("receive")
    wait_until(lambda: b.records("commit") or lighthouse.status(run.job)["reason"]["code"] == "no_state", run.logs)
    # The last bytes may have been on their way already. Then it has the whole state, and goes on from there.
    assert all(commit["step"] > a.last()["step"] for commit in b.records("commit"))


def test_a_heal_that_takes_many_join_timeouts_happens_once(run, settings, lighthouse):
    run.configure(ballast=BALLAST)
    a, b = run.launch("ab")
    settings(join_timeout_s=1, heartbeat_timeout_s=3)
    c = run.start("c", traps=[("receive", "crawl")])
    run.together(a, b, c)
    pauses = c.records("trap")
    assert pauses[-1]["at"] - pauses[0]["at"] > 5
    assert len(c.records("healed")) == 1
    assert lighthouse.events(run.job, "failure") == []


@pytest.mark.parametrize("http", [False, True])
def test_many_newcomers_heal_at_once(run, http):
    run.configure(ballast=BALLAST // 4, http=http)
    (a,) = run.launch("a")
    newcomers = [run.start(name) for name in "bcde"]
    run.together(a, *newcomers)
    assert [len(each.records("healed")) for each in newcomers] == [1] * 4


@pytest.mark.parametrize("step", [12, 19])
def test_when_only_one_member_sees_a_commit_the_others_heal_from_it_on_the_last_step_too(run, step):
    run.configure(steps=20, replica={"min_replicas": 3})
    run.allow(10)
    a, b, c = (run.start(name) for name in "abc")
    run.reach(10, a, b, c)
    for each in (a, c):
        each.set_trap("result", "lose", step)
    run.allow(20)

    assert [each.exit_code() for each in (a, b, c)] == [0, 0, 0]
    assert {(each.last("end")["reason"], each.last("end")["step"]) for each in (a, b, c)} == {("finished", 20)}
    heals = [each.last("healed") for each in (a, c)]
    assert {heal["step"] for heal in heals} == {step + 1}
    assert sorted(heal["in_place"] for heal in heals) == [False, True]  # One keeps its copy until the new one is whole.


def test_a_step_committed_alone_does_not_pass_for_the_same_step_of_the_others(run, settings):
    run.allow(10)
    settings(min_replicas=3)
    a, b, c = (run.start(name) for name in "abc")
    run.reach(10, a, b, c)
    settings(min_replicas=2, heartbeat_timeout_s=2)
    a.set_trap("optimizer", "freeze", 12)
    for each in (b, c):
        each.set_trap("result", "lose", 12)
    run.allow(13)
    run.reach(13, b, c)

    a.send(signal.SIGCONT)
    wait_until(lambda: a.last("healed").get("step") == 13, run.logs)
    wait_until(lambda: "last 1 steps are not in the job's history" in a.log(), a.log)
    assert a.last()["step"] == b.last()["step"] == 13 and a.last()["digest"] != b.last()["digest"]
    run.allow(10**6)
    run.together(a, b, c)


def test_fresh_replicas_wait_for_frozen_holders_and_then_heal_from_them(run, settings, lighthouse):
    old = run.launch("ab")
    settings(heartbeat_timeout_s=2)
    for each in old:
        each.send(signal.SIGSTOP)
    fresh = [run.start(name) for name in "cd"]
    wait_until(lambda: lighthouse.status(run.job)["reason"]["code"] == "would_lose_progress")
    step = old[0].last()["step"]

    for each in old:
        each.send(signal.SIGCONT)
    run.together(*old, *fresh)
    assert all(each.records("begin")[0]["step"] >= step for each in fresh)


def test_after_losing_everyone_step_0_goes_on_only_after_a_reset(run, lighthouse):
    (a,) = run.launch("a")
    wait_until(lambda: lighthouse.status(run.job)["max_step"])
    a.kill()
    again = run.start("a")
    wait_until(lambda: f"lighthouse reset {run.job}" in again.log(), again.log)
    assert again.records("begin") == []

    lighthouse.http.post(f"/v1/jobs/{run.job}/reset").raise_for_status()
    run.together(again)


def test_a_replica_that_comes_after_the_last_step_is_told_so_and_exits_0(run):
    run.configure(steps=5)
    assert run.start("a").exit_code() == 0
    late = run.start("b")
    assert late.exit_code() == 0
    assert late.last("end")["reason"] == "already_finished"
    assert "finished at step 5" in late.log()


@pytest.mark.parametrize("heal", [True, False])
def test_drift_is_logged_counted_and_by_default_healed(lighthouse, job, tmp_path, heal):
    with Run(lighthouse.url, job, tmp_path) as run:
        run.configure(options={"digest_every": 5, "heal_mismatch": heal})
        a, b, c = run.launch()
        a.set_trap("forward", "drift")
        wait_until(lambda: lighthouse.status(job)["totals"].get("digest_mismatches"), run.logs)
        assert "among the odd ones" in a.log()
        run.together(a, b, c, steps=10)
        step = min(each.last()["step"] for each in (a, b, c))
        digests = [
            commit["digest"] for each in (a, b, c) for commit in each.records("commit") if commit["step"] == step
        ]
        assert digests[1] == digests[2]
        assert (digests[0] == digests[1]) == heal
