"""Who may not join: trainers of another release, and anyone after a script has finished the job."""

import pytest

from lighthouse.core.model.errors import Refusal
from tests.core.story import Story


def refused(story, name, step, **fields):
    with pytest.raises(Refusal) as refusal:
        story.ask(name, step, **fields)
    return refusal.value


@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1)])
def test_two_releases_cannot_share_a_job_but_one_may_follow_the_other(first, second):
    story = Story(min_replicas=2)
    story.ask("a", 0, protocol=first)
    assert refused(story, "c", 0, protocol=second).code == "mixed_releases"
    story.ask("b", 0, protocol=first)
    story.reload()
    assert "trainers of different releases cannot share a job" in refused(story, "c", 0, protocol=second).detail

    state = {"step": 9, "committed_quorum_id": story.quorum_id}
    story.leave("a", **state)
    assert refused(story, "c", protocol=second, **state).code == "mixed_releases"
    story.wait(6)  # b is silent.
    story.gather("c d", protocol=second, **state)
    assert (story.results["c"].max_step, story.total("lost_steps")) == (9, 0)
    assert refused(story, "b", protocol=first, **state).code == "mixed_releases"


def test_after_a_loss_of_the_store_the_members_release_wins_though_a_newcomer_asked_first():
    story = Story()
    quorum_id = story.gather("a b", 0)
    story.wipe()
    memory = {"committed_quorum_id": quorum_id, "last_quorum_id": quorum_id, "last_world_size": 2}
    story.keep_beating("a b", 5, **memory)
    story.wait(1)
    story.ask("c", 0, protocol=2)
    story.ask("a b", 5, **memory)
    story.wait(2)
    assert story.refusals == {"c": "mixed_releases"}
    story.leave("c")
    story.wait(1)
    assert story.results["a"].replica_world_size == 2


def test_a_job_that_a_script_has_finished_stays_so_until_a_reset():
    story = Story(max_replicas=2)
    state = {"step": 7, "committed_quorum_id": story.gather("a b", 0, target_step=100)}
    story.ask("spare", 0, target_step=100)
    story.leave("a", announced=True, finished=True, early=True, **state)
    story.reload()
    story.wait(1)
    assert story.refusals == {"spare": "finished"}
    story.leave("spare")

    story.ask("b", target_step=100, **state)
    assert story.results["b"].closing
    story.leave("b", finished=True, **state)
    assert [event.detail for event in story.events("finished")] == ["the job finished early, at step 7"]
    for target_step in (100, None):
        assert refused(story, "a", target_step=target_step, **state).code == "finished"
    assert (story.status.reason.code, story.status.finished_step) == ("finished", 7)

    story.reset()
    story.gather("a", 0, target_step=100)
    assert not story.results["a"].closing and story.status.finished_step is None


def test_a_member_that_was_still_healing_is_told_so_when_its_source_finishes_the_job_and_leaves():
    story = Story()
    state = {"step": 7, "committed_quorum_id": story.gather("a b", 0)}
    story.leave("a", announced=True, finished=True, early=True, **state)
    assert refused(story, "b", has_state=False, **state).code == "finished"


def test_a_spare_does_not_keep_the_members_quorum_from_closing():
    story = Story(max_replicas=2)
    state = {"step": 7, "committed_quorum_id": story.gather("a b", 0)}
    story.ask("spare", 0)
    story.ask("a b", target_step=7, **state)
    assert story.results["a"].closing


def test_only_a_member_can_finish_a_job_early():
    story = Story()
    story.gather("a", 0)
    story.beat("b", 0)
    story.leave("b", finished=True, early=True)
    assert story.status.finished_step is None
