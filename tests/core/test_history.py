"""Which state wins, what it takes to lose progress, and how a job ends."""

import pytest

from lighthouse.core.model.errors import Refusal
from tests.core.story import Story


@pytest.fixture(params=["with ids", "inferred"])
def made_in(request):
    """A caller's word on the quorum that committed its step, which it may keep to itself."""
    return lambda quorum_id: {"committed_quorum_id": quorum_id} if request.param == "with ids" else {}


def trained(names, step, **settings):
    story = Story(**settings)
    first = story.gather(names, 0)
    story.ask(names, step)
    return story, first


@pytest.mark.parametrize("order", ["b c", "c b"])
def test_a_member_that_missed_one_commit_carries_the_job_beside_a_newcomer_at_its_step(order):
    story = Story(min_replicas=2)
    first = story.gather("a b", 0)
    story.ask("c", 0)
    story.ask("a", 1, committed_quorum_id=first)
    story.ask("b", 0, commit_failures=1)
    assert story.job.quorum.one_behind == ("b",)
    story.leave("a")
    story.ask(order, 0, commit_failures=1)
    assert story.members == ["b", "c"]


def test_falling_back_on_a_save_of_an_abandoned_history_counts_the_lost_steps():
    story, first = trained("a b", 12)
    story.leave("b")
    story.ask("a", 12, committed_quorum_id=first)
    story.beat("a", 14, committed_quorum_id=story.quorum_id)
    story.ask("a", 13, committed_quorum_id=first, commit_failures=1)
    assert story.members == ["a"] and story.total("lost_steps") == 2


def test_a_step_committed_alone_loses_to_the_same_step_redone(made_in):
    story, first = trained("a b c", 10)
    story.ask("b c", 10, commit_failures=1, **made_in(first))
    story.wait(5)
    second = story.quorum_id
    story.ask("a", 11, **made_in(first))
    story.ask("b c", 11, **made_in(second))
    assert story.source("a") == "b" and story.results["a"].max_quorum_id == second
    assert story.total("lost_steps") == 1


def test_a_history_that_trained_on_while_cut_off_is_healed_and_counted_once(made_in):
    story, first = trained("a b", 10)
    story.ask("b", 10, commit_failures=1, **made_in(first))
    story.wait(5)
    second = story.quorum_id
    for _ in range(2):
        story.ask("a", 30, commit_failures=1, **made_in(first))
        story.ask("b", 12, **made_in(second))
        assert story.source("a") == "b" and story.results["a"].max_step == 12
    assert story.total("lost_steps") == 20


def test_a_healer_inherits_its_sources_state():
    story, first = trained("a", 10)
    story.ask("b", 0)
    story.ask("a", 10)
    story.leave("a")
    story.ask("b", 10)
    assert story.results["b"].max_quorum_id == first and not story.total("lost_steps")


@pytest.mark.parametrize(("step", "healers"), [(9, ["new"]), (10, []), (11, ["a"])])
def test_steps_alone_decide_for_a_caller_that_never_sat_and_gives_no_id(step, healers):
    story, _ = trained("a", 10)
    story.ask("new", step)
    story.ask("a", 10)
    assert [name for name in story.members if story.results[name].heal] == healers


def test_fresh_replicas_wait_for_frozen_ones_and_heal_from_them(made_in):
    story, first = trained("a b", 44)
    story.ask("x y", 0)
    story.wait(120)
    assert story.waits("x") == "would_lose_progress"
    assert "lighthouse reset demo" in story.status.reason.detail
    story.ask("a b", 44, **made_in(first))
    assert (story.source("x"), story.source("y")) == ("a", "b") and not story.total("lost_steps")


def test_a_fast_quorum_of_restarted_members_does_not_drop_progress():
    story, _ = trained("a b", 44)
    story.ask("a b", 0)
    story.wait(120)
    assert story.waits("a") == story.waits("b") == "would_lose_progress"


def test_a_survivor_one_step_behind_a_dead_member_goes_on(made_in):
    story, first = trained("a b", 10)
    story.beat("a", 11, **made_in(first))
    story.ask("b", 10, **made_in(first))
    story.wait(5)
    assert story.members == ["b"] and story.events("step_redone") and not story.total("lost_steps")


def test_a_member_that_never_finished_healing_carries_nothing():
    story, _ = trained("a", 44)
    story.ask("b", 0)
    story.ask("a", 44)
    story.ask("b", 0, commit_failures=1)
    story.wait(120)
    assert story.waits("b") == "would_lose_progress"


def test_a_checkpoint_goes_on_once_the_holders_have_been_silent_for_the_grace_period(made_in):
    story, first = trained("a b", 44, progress_grace_s=20)
    story.ask("x", 40, **made_in(first))
    story.wait(19.999)
    assert story.waits("x") == "would_lose_progress"
    story.wait(0.001)
    assert story.members == ["x"] and story.total("lost_steps") == 4 and story.events("progress_lost")
    second = story.quorum_id
    story.ask("a", 44, **made_in(first))
    story.ask("x", 41, **made_in(second))
    assert story.source("a") == "x" and story.total("lost_steps") == 4


def test_a_checkpoint_goes_on_when_the_holder_hangs_and_no_seat_is_free_for_it():
    story = Story(max_replicas=1, join_timeout_s=10, progress_grace_s=20)
    story.keep_beating("a", 44, committed_quorum_id=7)
    story.ask("x", 40, committed_quorum_id=7)
    story.wait(29)
    assert story.waits("x") == "would_lose_progress"
    story.wait(2)
    assert story.members == ["x"] and story.total("lost_steps") == 4
    story.beat("a", 44, committed_quorum_id=7)
    assert not story.events("returned")


def test_a_checkpoint_goes_on_at_once_when_the_holders_have_left():
    story, first = trained("a b", 44)
    story.leave("a b", step=46)
    story.ask("x", 40, committed_quorum_id=first)
    assert story.members == ["x"] and story.total("lost_steps") == 6


def test_a_checkpoint_at_the_high_water_mark_waits_for_nobody(made_in):
    story, first = trained("a b", 44)
    story.wait(5)
    story.ask("x", 44, **made_in(first))
    assert story.members == ["x"] and not story.events("progress_lost")


def test_the_high_water_mark_outlives_its_holders_rows():
    story, _ = trained("a", 1, heartbeat_timeout_s=60)
    story.beat("a", 44)
    story.wait(1000)
    assert not story.job.replicas
    story.ask("x", 0)
    assert story.waits("x") == "would_lose_progress" and story.status.max_step == 44


def test_a_spare_that_alone_holds_the_newest_state_gets_a_seat():
    story, first = trained("a", 44, max_replicas=1)
    story.leave("a")
    story.ask("fresh", 0)
    story.wait(1)
    story.ask("restored", 44, committed_quorum_id=first)
    assert story.members == ["restored"]


def test_a_reset_lets_step_0_go_on_and_voids_what_was(made_in):
    story, first = trained("a", 44)
    story.ask("x", 0)
    story.wait(10)
    story.reset()
    assert story.members == ["x"] and story.status.max_step == 0
    story.ask("a", 44, **made_in(first))
    story.ask("x", 2)
    assert story.source("a") == "x" and story.results["a"].max_step == 2


def test_a_reset_ends_a_running_quorum_whose_members_cannot_go_on_alone(made_in):
    story, first = trained("a b", 44)
    story.reset()
    assert story.signal.broken and story.signal.quorum_id >= first
    story.ask("a b", 45, **made_in(first))
    assert story.waits("a") == "state_void"


def test_a_spare_hears_that_its_checkpoint_is_void_when_void_members_fill_the_seats():
    story, first = trained("a b", 44, max_replicas=2)
    story.reset()
    story.ask("a b", 45, committed_quorum_id=first)
    story.ask("c", 40, committed_quorum_id=first)
    assert story.waits("c") == "state_void"
    story.ask("c", 0)
    assert story.source("a") == "c"


def test_a_partly_overwritten_state_is_never_a_source():
    story, first = trained("a b", 10)
    story.ask("a", 10, committed_quorum_id=first, has_state=False)
    story.ask("b", 10, committed_quorum_id=first)
    assert story.source("a") == "b"
    story.leave("b")
    story.ask("a", 10, committed_quorum_id=first, has_state=False)
    assert story.waits("a") == "no_state"


def test_while_one_replica_holds_the_newest_state_one_holder_of_the_step_before_stages():
    story, _ = trained("a b c", 10)
    story.ask("fresh", 0)
    story.ask("a", 11)
    story.ask("b c", 10, commit_failures=1)
    assert [name for name in story.members if story.results[name].stage] == ["b"]
    story.ask("b", 10, commit_failures=1)
    story.ask("c fresh", 10, commit_failures=1, has_state=False)
    story.wait(5)
    assert story.source("c") == story.source("fresh") == "b" and not story.total("lost_steps")


def test_nobody_stages_while_two_hold_the_newest_state():
    story, _ = trained("a b c", 10)
    story.ask("a b", 11)
    story.ask("c", 10, commit_failures=1)
    assert story.results["c"].heal and not story.results["c"].stage


def test_a_failed_heal_moves_on_to_another_source_and_a_diverged_member_heals():
    story, _ = trained("a b c", 10)
    story.ask("a b", 10)
    story.ask("c", 10, diverged=True)
    assert story.source("c") == "a"
    story.ask("a b", 10)
    story.ask("c", 10, has_state=False, heal_failures=1)
    assert story.source("c") == "b"


def finished_job():
    story, first = trained("a b", 99)
    story.ask("a b", 100, target_step=100)
    story.leave("a", finished=True, announced=True)
    return story, first


def test_the_closing_quorum_needs_no_min_replicas_and_heals_who_missed_the_last_commit():
    story, _ = trained("a b c", 99, min_replicas=3)
    story.leave("c")
    story.ask("a", 100, target_step=100)
    story.ask("b", 99, target_step=100, commit_failures=1)
    assert story.results["b"].closing and story.source("b") == "a"
    assert story.status.finished_step is None
    story.leave("a b", finished=True, step=100)
    assert (story.status.finished_step, story.status.reason.code) == (100, "finished")


def test_a_replica_that_arrives_after_the_last_step_is_told_so():
    story, _ = finished_job()
    story.leave("b", finished=True)
    with pytest.raises(Refusal, match="finished at step 100"):
        story.ask("late", 0, target_step=100)


@pytest.mark.parametrize("ending", ["leaves", "dies"])
def test_a_replica_that_arrives_while_the_job_closes_is_told_so(ending):
    story, _ = finished_job()
    story.ask("late", 0, target_step=100)
    if ending == "leaves":
        story.leave("b", finished=True)
    story.wait(7)
    assert story.refusals == {"late": "finished"}


def test_a_holder_with_a_larger_target_goes_on_from_a_finished_job():
    story, first = finished_job()
    story.leave("b", finished=True)
    story.ask("fresh", 0, target_step=200)
    assert story.waits("fresh") == "would_lose_progress"
    story.ask("x", 100, committed_quorum_id=first, target_step=200)
    assert story.source("fresh") == "x" and not story.results["x"].closing and story.status.finished_step is None


def test_a_finished_job_runs_again_after_a_reset():
    story, _ = finished_job()
    story.leave("b", finished=True)
    story.reset()
    story.gather("a b", 0, target_step=100)
    assert not story.results["a"].closing
