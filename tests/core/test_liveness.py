"""Who is dead, hung or forgotten, and what the others are told."""

import pytest

from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.job import Policy
from lighthouse.core.rules import control
from lighthouse.core.views import signals
from tests.core.story import Story


def test_silence_breaks_the_quorum_though_nobody_asks():
    story = Story()
    story.gather("a b", 0)
    story.keep_beating("a", 3)
    story.wait(4.999)
    assert not story.signal.broken
    story.wait(0.001)
    assert story.signal.broken and story.roles == {"a": "training", "b": "dead"}


@pytest.mark.parametrize("announced", [True, False])
def test_only_an_unannounced_leave_aborts_a_collective(announced):
    story = Story()
    story.gather("a b", 0)
    story.leave("b", announced=announced)
    assert story.signal.wanted and story.signal.broken != announced


def test_a_failed_collective_breaks_only_the_quorum_that_it_names():
    story = Story()
    first = story.gather("a b", 0)
    story.beat("a", 0, failed_quorum_id=first)
    assert story.signal.broken
    story.ask("a b", 0)
    story.beat("a", 0, failed_quorum_id=first)
    assert story.quorum_id > first and not story.signal.broken


@pytest.mark.parametrize("join_s", [0.3, 20])
def test_one_hung_replica_of_two_does_not_block_the_job(join_s):
    story = Story(join_timeout_s=join_s)
    story.gather("a b", 5)
    story.keep_beating("b", 5)
    story.ask("a", 5)
    story.wait(join_s)
    assert story.members == ["a"]
    story.wait(1)
    assert story.roles["b"] == "hung"
    story.beat("b", 5, progress=1)
    assert story.roles["b"] == "starting"


def test_a_member_whose_inner_steps_go_on_is_not_hung():
    story = Story(join_timeout_s=3)
    story.gather("a b", 5)
    story.keep_beating("b", 5, working=True)
    story.ask("a", 5)
    story.wait(30)
    assert story.waits("a") == "no_majority"


def test_deadlines_pause_while_a_heal_makes_progress():
    story = Story(join_timeout_s=6)
    story.gather("a b c", 5)
    story.keep_beating("c", 0, working=True, healing=True, has_state=False)
    story.ask("a b", 5)
    story.wait(30)
    assert story.waits("a") == "waiting_for_replicas" and story.roles["c"] == "healing"
    story.keep_beating("c", 0, healing=True, has_state=False)
    story.wait(6)
    assert story.members == ["a", "b"]


def test_a_member_that_is_catching_up_does_not_go_with_a_hung_one():
    story = Story(join_timeout_s=10)
    story.gather("a b c", 5)
    story.keep_beating("b", 5)
    story.keep_beating("c", 5, has_state=False)
    story.keep_beating("a", 5, blocked_s=11)
    story.wait(12)
    assert story.roles["b"] == "hung" and story.roles["c"] != "hung"


def test_members_blocked_on_a_hung_one_are_released():
    story = Story(join_timeout_s=10)
    story.gather("a b c", 5)
    story.keep_beating("c", 5)
    story.keep_beating("a b", 5, blocked_s=9)
    story.wait(11)
    assert not story.signal.broken
    story.keep_beating("a b", 5, blocked_s=10)
    story.wait(0.5)
    assert story.signal.broken and story.roles["c"] == "hung"


@pytest.mark.parametrize("healing", [True, False])
def test_members_blocked_on_a_working_one_wait(healing):
    story = Story(join_timeout_s=10)
    story.gather("a b", 5)
    story.keep_beating("a", 5, blocked_s=100)
    story.keep_beating("b", 5, working=True, healing=healing)
    story.wait(50)
    assert not story.signal.broken


def test_members_that_all_wait_for_each_other_are_released_and_none_is_blamed():
    story = Story(join_timeout_s=10)
    story.gather("a b", 5)
    story.keep_beating("a b", 5, blocked_s=10)
    story.wait(10.5)
    assert story.signal.broken and story.total("failures:stalled") == 1 and set(story.roles.values()) == {"training"}


def streaming(names):
    story = Story()
    story.gather(names, 0)
    return story, {name: story.open_stream(name) for name in names.split()}


def test_a_stream_that_stays_closed_means_a_dead_replica():
    story, close = streaming("a b c")
    close["c"]()
    story.wait(0.199)
    assert not story.signal.broken
    story.wait(0.001)
    assert story.signal.broken and story.total("failures:disconnected") == 1


@pytest.mark.parametrize("then", ["reopens", "had reopened", "heartbeats"])
def test_a_closed_stream_is_forgiven_if_its_replica_shows_that_it_lives(then):
    story, close = streaming("a b c")
    if then == "had reopened":
        story.open_stream("c")
    close["c"]()
    story.wait(0.15)
    if then == "reopens":
        story.open_stream("c")
    elif then == "heartbeats":
        story.beat("c", 0)
    story.wait(1)
    assert not story.signal.broken


def test_most_streams_closing_at_once_evicts_nobody_until_a_survivor_complains():
    story, close = streaming("a b c")
    close["b"]()
    close["c"]()
    story.wait(1)
    assert not story.signal.broken
    story.ask("a", 0, commit_failures=1)
    story.wait(0.001)
    assert story.members == ["a"]


def test_after_an_outage_everyone_has_a_full_heartbeat_timeout_to_call_in():
    story = Story(join_timeout_s=0.3)
    story.gather("a b", 0)
    story.outage(60)
    story.ask("a", 9)
    story.wait(4.999)
    assert story.waits("a") == "waiting_for_replicas" and not story.signal.broken
    story.wait(0.001)
    assert story.members == ["a"]


def test_when_all_fell_silent_the_first_one_back_waits_a_little_for_the_rest():
    story = Story()
    story.gather("a b c", 5)
    story.wait(10)
    story.ask("a b", 5)
    assert story.waits("a") == "recovering"
    story.wait(5)
    assert story.members == ["a", "b"]


def test_no_quorum_waits_for_an_observer():
    story = Story()
    story.beat("watcher", 7, observer=True)
    story.ask("a", 0)
    assert story.members == ["a"] and story.roles["watcher"] == "observer"


def test_dead_replicas_expire_but_their_totals_stay():
    story = Story(Policy(replica_ttl_s=60))
    story.beat("a", 0, totals={"heals": 2})
    story.wait(70)
    assert not story.job.replicas and not story.job.beats and story.total("heals") == 2


@pytest.mark.parametrize(("finished", "ttl_s"), [(True, 100), (False, 1000)])
def test_a_job_expires_once_nobody_is_left(finished, ttl_s):
    story = Story(Policy(job_ttl_s=1000, finished_job_ttl_s=100), heartbeat_timeout_s=60)
    story.gather("a", 5, target_step=5)
    story.keep_beating("a", 5)
    story.wait(1100)
    story.leave("a", finished=finished)
    story.wait(ttl_s - 1)
    assert story.job.exists
    story.wait(1)
    assert story.job.rows() == {}


def test_an_order_reaches_one_process_and_not_its_successor():
    story = Story()
    story.gather("a b", 0, incarnation="old")

    def order_of(name):
        return signals.for_replica(story.job, story.now_ms, name, story.signal).order

    story.do(lambda job, now_ms: control.order(job, now_ms, "a", "drain"))
    assert (order_of("a"), order_of("b")) == ("drain", None)
    story.beat("a", 0, incarnation="new")
    assert order_of("a") is None
    with pytest.raises(Refusal, match="no replica z"):
        story.do(lambda job, now_ms: control.order(job, now_ms, "z", "kill"))


def test_the_status_names_whom_the_members_wait_for():
    story = Story()
    story.gather("a b c", 5)
    story.beat("a b", 5, blocked_s=12)
    assert story.status.reason.detail == "members have waited 12 s for c"
    story.beat("c", 5, has_state=False, blocked_s=12)
    assert story.status.reason.detail == "members have waited 12 s for c to heal"


def test_members_that_wait_in_a_collective_for_one_that_is_asking_are_released():
    story = Story()
    story.gather("a b", 5)
    story.keep_beating("b", 5, blocked_s=6)
    story.ask("a", 5)
    story.wait(4)
    assert not story.signal.broken
    story.wait(2)
    assert story.signal.broken and story.roles["b"] == "training"


def test_time_spent_waiting_for_peers_does_not_make_a_member_hung():
    story = Story(join_timeout_s=10)
    story.gather("a b", 5)
    story.keep_beating("a", 5, working=True)
    story.keep_beating("b", 5, blocked_s=1)
    story.wait(20)
    story.keep_beating("b", 5)
    story.keep_beating("a", 5, blocked_s=20)
    story.wait(2)
    assert story.events("failure") == []


def test_the_end_of_a_long_heal_is_no_stall():
    story = Story(join_timeout_s=10)
    story.gather("a b", 5)
    story.keep_beating("b", 5, working=True, healing=True, blocked_s=20)
    story.keep_beating("a", 5, blocked_s=20)
    story.wait(20)
    story.keep_beating("b", 5, blocked_s=20)
    story.wait(2)
    assert not story.signal.broken


@pytest.mark.parametrize(("away_s", "newcomer", "evicted"), [(2.9, False, 0), (3.1, False, 1), (1, True, 1)])
def test_a_lone_member_outlasts_a_proxys_restart_unless_another_replica_waits(away_s, newcomer, evicted):
    story, close = streaming("a")
    close["a"]()
    if newcomer:
        story.beat("b", 0)
    story.wait(away_s)
    assert story.total("failures:disconnected") == evicted
