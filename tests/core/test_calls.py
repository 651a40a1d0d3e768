"""Calls that are polled, repeated, late or refused."""

import pytest

from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.job import Policy
from tests.core.story import Story


def test_a_poller_with_no_request_id_gets_the_quorum_that_formed_between_its_polls():
    story = Story(min_replicas=2)
    assert story.poll("a", 0) is None
    formed = story.poll("b", 0)
    story.reload()
    assert story.poll("a", 0).quorum_id == formed.quorum_id
    assert story.poll("a", 0) is None, "having had its result, it now asks for the next quorum"


def test_pollers_that_never_overlap_train_in_one_quorum():
    story = Story(min_replicas=2, heartbeat_timeout_s=0.5, join_timeout_s=0.3)
    ids = set()
    for step in range(5):
        assert story.poll("a", step) is None
        story.wait(0.1)
        results = [story.poll("b", step), story.poll("a", step)]
        assert [(each.max_step, each.replica_world_size) for each in results] == [(step, 2)] * 2
        ids.update(each.quorum_id for each in results)
    assert len(ids) == 1


def test_a_poll_at_another_step_is_a_new_request():
    story = Story(min_replicas=2)
    story.poll("a", 0)
    story.poll("b", 0)
    assert story.poll("a", 1) is None


def test_the_join_timeout_runs_on_through_rare_polls():
    story = Story(join_timeout_s=3, heartbeat_timeout_s=0.5)
    story.keep_beating("a idle", 0)
    for _ in range(3):
        assert story.poll("a", 0) is None
        story.wait(1)
    assert story.poll("a", 0).replica_world_size == 1


def test_a_request_that_its_client_has_given_up_lapses():
    story = Story(min_replicas=2)
    story.poll("a", 0, sequence=1)
    story.keep_beating("a", 0)
    story.wait(6)
    story.ask("b", 0)
    assert story.waits("b") == "below_min_replicas"


def test_a_held_call_counts_as_a_heartbeat():
    story = Story(min_replicas=2, heartbeat_timeout_s=0.5)
    story.ask("a", 0)
    story.wait(10)
    assert story.roles == {"a": "waiting"} and not story.events("failure")


def test_a_retry_gets_the_same_result_even_after_a_later_quorum():
    story = Story(min_replicas=1)
    story.gather("a b", 0, request_id="first")
    first = story.results["a"]
    story.wait(5)
    story.ask("b", 0)
    story.wait(5)
    story.reload()
    assert story.members == ["b"]
    assert story.poll("a", 0, request_id="first") == first


def test_a_new_process_that_reuses_a_request_id_gets_a_new_quorum():
    story = Story()
    first = story.poll("a", 0, request_id="1", incarnation="old")
    assert story.poll("a", 0, request_id="1", incarnation="new").quorum_id > first.quorum_id


def test_a_new_process_takes_over_the_id_and_the_old_one_is_told():
    story = Story()
    story.gather("a b", 0, incarnation="old")
    story.beat("a", 0, incarnation="new")
    assert story.signal.broken
    for call in (story.beat, story.ask):
        with pytest.raises(Refusal, match="taken over") as refusal:
            call("a", 0, incarnation="old")
        assert refusal.value.code == "superseded"
    with pytest.raises(Refusal):
        story.leave("a", incarnation="old")
    assert story.job.replicas["a"].contested and len(story.events("duplicate_id")) == 1


def test_late_calls_undo_nothing():
    story = Story(min_replicas=2)
    story.beat("a", 9, sequence=5)
    story.beat("a", 8, sequence=4)
    assert story.status.replicas[0].step == 9
    story.leave("a", sequence=7)
    story.beat("a", 9, sequence=6)
    with pytest.raises(Refusal, match="later call"):
        story.ask("a", 9, sequence=6)
    assert story.roles == {"a": "left"}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"group_size": 2}, "group_size"),
        ({"last_quorum_id": 2**53 - 1}, "last_quorum_id"),
        ({"memo": "{"}, "memo"),
        ({"memo": '{"revision":1,"settings":{"min_replicas":0}}'}, "memo"),
        ({"memo": '{"revision":1,"origins":[-1]}'}, "memo"),
    ],
)
def test_a_refused_call_names_the_field_and_changes_nothing(fields, named):
    story = Story()
    story.gather("a", 0)
    before = story.job.rows()
    with pytest.raises(Refusal, match=f"^{named}"):
        story.ask("b", 0, **fields)
    assert story.job.rows() == before


def test_a_job_has_a_limit_on_replicas():
    story = Story(Policy(max_replicas_per_job=2))
    story.beat("a b", 0)
    with pytest.raises(Refusal, match="2 replicas at most"):
        story.beat("c", 0)
