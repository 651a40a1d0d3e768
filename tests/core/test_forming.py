"""Who gets a seat, when, and under which quorum id."""

import pytest

from lighthouse.core.model.errors import Refusal
from tests.core.story import Story


def test_the_first_quorum_needs_min_replicas():
    story = Story(min_replicas=2)
    story.ask("a", 0)
    story.wait(100)
    assert story.waits("a") == "below_min_replicas"
    story.ask("b", 0)
    assert story.members == ["a", "b"]


def test_the_last_members_go_on_at_once_though_a_live_newcomer_has_not_asked():
    story = Story()
    first = story.gather("a b", 0)
    story.beat("c d e", 0)
    story.ask("a b", 1)
    assert story.results["a"].quorum_id == story.results["b"].quorum_id == first


def test_a_newcomer_gets_in_when_the_members_next_ask():
    story = Story()
    first = story.gather("a b", 0)
    assert not story.signal.wanted
    story.ask("c", 0)
    assert story.signal.wanted and not story.signal.broken
    story.ask("a b", 7)
    assert story.members == ["a", "b", "c"] and story.quorum_id > first
    assert story.source("c") == "a" and not story.signal.wanted


@pytest.mark.parametrize(("join_s", "heartbeat_s"), [(60, 5), (0.3, 5), (0.3, 0.5), (2, 0.5)])
def test_a_majority_waits_for_a_working_replica_until_the_join_timeout(join_s, heartbeat_s):
    story = Story(join_timeout_s=join_s, heartbeat_timeout_s=heartbeat_s)
    story.keep_beating("c", 0, working=True)
    story.ask("a b", 0)
    story.wait(join_s - 0.001)
    assert story.waits("a") == "waiting_for_replicas"
    story.wait(0.001)
    assert story.members == ["a", "b"]


def test_half_of_the_live_replicas_are_no_majority():
    story = Story(join_timeout_s=3)
    story.keep_beating("c d", 0, working=True)
    story.ask("a b", 0)
    story.wait(30)
    assert story.waits("a") == "no_majority"
    story.ask("c", 0)
    assert story.members == ["a", "b", "c"]


def test_survivors_go_on_as_soon_as_a_silent_member_is_dead():
    story = Story(heartbeat_timeout_s=0.5)
    first = story.gather("a b c", 0)
    story.ask("a b", 1)
    story.wait(0.499)
    assert story.waits("a") == "waiting_for_replicas"
    story.wait(0.001)
    assert story.members == ["a", "b"] and story.quorum_id > first
    assert story.total("failures:silent") == story.total("quorums:failure") == 1


def test_nobody_waits_for_a_replica_that_has_left():
    story = Story()
    story.gather("a b", 0)
    story.ask("a", 1)
    story.leave("b")
    assert story.members == ["a"]


def test_a_replica_that_asks_and_hangs_up_counts_toward_no_quorum():
    story = Story(min_replicas=2)
    story.ask("a", 0)
    story.hang_up("a")
    story.ask("b", 0)
    assert story.waits("b") == "below_min_replicas"


def test_a_replica_that_asks_and_dies_counts_toward_no_later_quorum_and_leaves_the_status():
    story = Story(min_replicas=2, heartbeat_timeout_s=0.5)
    story.poll("a", 0)
    story.wait(0.5)
    story.ask("b", 0)
    assert story.waits("b") == "below_min_replicas" and story.roles["a"] == "dead"
    story.wait(3)
    assert story.roles == {"b": "waiting"}


def test_a_spare_that_has_waited_for_hours_evicts_nobody():
    story = Story(max_replicas=2, heartbeat_timeout_s=600)
    first = story.gather("a b", 0)
    story.keep_beating("a b", 5)
    story.ask("spare", 0)
    story.wait(3 * 3600)
    assert story.waits("spare") == "spare" and not story.signal.wanted
    story.ask("a", 5)
    story.wait(59)
    story.ask("b", 5)
    assert story.members == ["a", "b"] and story.quorum_id == first


def test_newcomers_during_a_step_longer_than_the_join_timeout_evict_nobody():
    story = Story(join_timeout_s=0.3)
    story.gather("a b", 0)
    story.keep_beating("a b", 0)
    story.ask("c d e", 0)
    story.wait(30)
    story.ask("a", 1)
    story.wait(0.2)
    story.ask("b", 1)
    assert story.members == ["a", "b", "c", "d", "e"]


@pytest.mark.parametrize("restart", [{}, {"incarnation": "second"}])
def test_a_member_that_restarts_during_a_long_step_evicts_nobody(restart):
    story = Story(join_timeout_s=0.3)
    story.gather("a b c", 5)
    story.keep_beating("a b", 5)
    story.ask("c", 0, **restart)
    story.wait(30)
    story.ask("a b", 6)
    assert story.members == ["a", "b", "c"] and not story.total("failures:hung")


def test_shrink_only_admits_no_newcomer():
    story = Story()
    first = story.gather("a b", 0)
    story.ask("c", 0)
    story.ask("a", 1, shrink_only=True)
    assert story.waits("c") == "shrink_only"
    story.ask("b", 1)
    assert story.quorum_id == first and story.waits("c") == "shrink_only" and not story.signal.wanted
    story.ask("a b", 2)
    assert story.members == ["a", "b", "c"]


def test_newcomers_that_shrink_only_keeps_out_do_not_count_for_or_against():
    story = Story(min_replicas=2)
    story.gather("a b c", 0)
    story.keep_beating("x y z", 0, working=True)
    story.ask("d", 0)
    story.leave("c")
    story.ask("a b", 1, shrink_only=True)
    assert story.members == ["a", "b"]
    story.leave("b")
    story.ask("a", 2, shrink_only=True)
    assert story.waits("a") == "below_min_replicas"


def test_members_keep_their_seats_and_the_longest_waiting_spare_takes_a_freed_one():
    story = Story(max_replicas=2)
    first = story.gather("x y", 0)
    story.ask("b", 0)
    story.wait(1)
    story.ask("a", 0)
    story.ask("x y", 1)
    assert story.quorum_id == first and story.roles["a"] == story.roles["b"] == "spare"
    story.leave("y")
    story.ask("x", 2)
    assert story.members == ["b", "x"] and story.waits("a") == "spare"


def test_a_full_quorum_waits_for_no_live_replica_that_could_not_be_seated():
    story = Story(max_replicas=2)
    story.keep_beating("c d e", 0, working=True)
    story.ask("a b", 0)
    assert story.members == ["a", "b"]


def test_lowering_max_replicas_shrinks_the_quorum():
    story = Story()
    story.gather("a b c", 0)
    story.configure(max_replicas=2)
    assert story.signal.wanted
    story.ask("a b c", 1)
    assert story.members == ["a", "b"] and story.waits("c") == "spare"


def test_seats_come_in_units():
    story = Story(replica_unit=2)
    story.ask("a", 0)
    assert story.waits("a") == "below_min_replicas"
    story.ask("b c", 0)
    assert story.members == ["a", "b"] and story.waits("c") == "spare" and not story.signal.wanted
    story.ask("d", 0)
    assert story.signal.wanted
    story.ask("a b", 3)
    assert story.members == ["a", "b", "c", "d"]
    story.leave("a")
    story.ask("b c d", 4)
    assert len(story.members) == 2


def test_the_last_call_runs_from_when_min_replicas_had_asked():
    story = Story(min_replicas=2, last_call_s=10)
    story.ask("a", 0)
    story.wait(20)
    story.ask("b", 0)
    story.wait(9)
    story.ask("c", 0)
    assert story.waits("a") == "last_call"
    story.wait(1)
    assert story.members == ["a", "b", "c"]


def test_there_is_no_last_call_for_a_full_quorum_or_for_survivors():
    story = Story(max_replicas=2, last_call_s=10)
    story.ask("a b", 0)
    assert story.members == ["a", "b"]
    story.leave("b")
    story.ask("a", 1)
    assert story.members == ["a"]


def test_a_commit_failure_gives_the_same_members_a_new_id():
    story = Story()
    first = story.gather("a b", 0)
    story.ask("a", 0, commit_failures=1)
    assert story.signal.broken
    story.ask("b", 0)
    assert story.quorum_id == first + 1 and not story.signal.broken


def test_a_new_id_is_the_time_or_above_any_id_reported():
    story = Story()
    story.wait(1)
    assert story.gather("a", 0) == story.now_ms
    story.ask("a", 0, last_quorum_id=2 * story.now_ms)
    assert story.quorum_id == 2 * story.now_ms + 1


@pytest.mark.parametrize("sign", [{"step": 0}, {"step": 5, "store_address": "new:1"}, {"step": 5, "incarnation": "2"}])
def test_a_restart_gives_a_new_id(sign):
    story = Story()
    first = story.gather("a b", 5)
    story.ask("a", **sign)
    story.ask("b", 5)
    assert story.quorum_id > first and story.total("quorums:restart") == 1


def test_a_restart_shows_by_a_step_below_what_heartbeats_had_reported():
    story = Story()
    first = story.gather("a b", 0)
    story.beat("a b", 50)
    story.beat("a", 0)
    story.ask("a", 0)
    story.ask("b", 50)
    assert story.quorum_id > first and story.source("a") == "b"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"min_replicas": 4, "max_replicas": 3}, "3.*4"),
        ({"min_replicas": 5, "max_replicas": 7, "replica_unit": 4}, "5.*7"),
    ],
)
def test_settings_that_cannot_work_together_are_refused_with_both_values(settings, named):
    story = Story()
    with pytest.raises(Refusal, match=named):
        story.configure(**settings)
    assert not story.job.exists
