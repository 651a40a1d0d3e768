"""The status says who holds a job up, who died and how."""

from lighthouse.core.rules import control
from tests.core.story import Story


def awaited(story):
    return [each.replica_id for each in story.status.replicas if each.awaited]


def test_a_frozen_member_is_named_though_its_last_heartbeat_said_that_it_was_waiting():
    story = Story()
    story.gather("a b c", 5)
    story.beat("c", 5, blocked_s=0.001)
    story.keep_beating("a b", 5, blocked_s=3)
    story.wait(3)
    assert story.status.reason.detail == "members have waited 3 s for c"
    assert story.status.replicas[0].replica_id == "c"


def test_a_heartbeat_from_before_the_wait_accuses_nobody():
    story = Story(heartbeat_timeout_s=60)
    story.gather("a b c", 5)
    story.wait(3)
    story.beat("a", 5, blocked_s=3)
    assert story.status.delay is None
    story.beat("c", 5)
    assert awaited(story) == ["c"]
    story.beat("b c", 5, blocked_s=1)
    assert story.status.reason.detail == "members have waited 3 s for each other, in a collective"


def test_a_healer_is_not_blamed_for_a_member_that_is_still_at_work():
    story = Story()
    story.gather("a b c", 5)
    story.beat("a", 5, blocked_s=4)
    story.beat("b", 5, has_state=False, blocked_s=4)
    assert awaited(story) == ["c"]


def test_a_round_waits_for_the_member_that_has_not_asked_and_a_newcomer_holds_nobody_up():
    story = Story()
    story.gather("a b c", 5)
    story.keep_beating("a b c", 5, working=True)
    story.ask("newcomer", 0)
    story.wait(3)
    assert story.status.delay is None
    story.ask("a b", 5)
    story.wait(3)
    assert story.status.delay.replica_ids == awaited(story) == ["c"]


def test_a_kill_is_named_as_such_and_a_survivor_is_not_blamed():
    story = Story()
    quorum_id = story.gather("a b", 5)
    close = story.open_stream("b", 5)
    story.do(lambda job, now_ms: control.order(job, now_ms, "b", "kill"))
    close()
    story.keep_beating("a", 5, failed_quorum_id=quorum_id)
    story.wait(1)
    assert [event.replica_id for event in story.events("failure")] == [None, "b"]
    assert story.total("failures:killed") == 1 and not story.total("failures:disconnected")

    story.wait(120)  # Its row stays until the job goes on without it.
    assert [(each.replica_id, each.cause) for each in story.status.replicas] == [("b", "killed"), ("a", None)]
    story.ask("a", 5)
    assert story.roles == {"a": "training"}


def test_a_job_that_lost_all_members_says_when_even_after_their_rows_have_gone():
    story = Story()
    story.gather("a b", 5)
    story.wait(6)
    failed_at = story.status.failed_at
    assert failed_at == story.events("failure")[-1].time
    story.wait(700)
    assert (story.status.replicas, story.status.failed_at) == ([], failed_at)
    assert story.status.reason.detail == "every member was lost at step 5"
    story.gather("c", 5)
    story.leave("c", announced=True)
    assert story.status.failed_at is None
