"""The store forgets a running job, and trainers' calls bring it back."""

from tests.core.story import Story


def wiped_job(names="a b", **settings):
    """Returns the story, the lost quorum's id, and what its members remember."""
    story = Story(**settings)
    first = story.gather(names, 0)
    memory = {
        "committed_quorum_id": first,
        "last_quorum_id": first,
        "last_world_size": len(story.members),
        "memo": story.signal.memo,
    }
    story.wipe()
    return story, first, memory


def test_heartbeats_bring_back_settings_members_and_progress_and_disturb_nobody():
    story, first, memory = wiped_job(min_replicas=2, join_timeout_s=7)
    for name in "ab":
        story.beat(name, 44, **memory)
        assert not (story.signal.wanted or story.signal.broken) and story.signal.quorum_id <= first
    status = story.status
    assert (status.quorum_id, story.members, status.max_step) == (first, ["a", "b"], 44)
    assert (status.settings.min_replicas, status.settings.join_timeout_s) == (2, 7)


def test_a_fresh_replica_that_calls_first_heals_from_the_job():
    story, first, memory = wiped_job()
    story.ask("fresh", 0)
    story.wait(2)
    assert story.waits("fresh") == "recovering"
    story.beat("a b", 44, **memory)
    assert story.signal.wanted
    story.ask("a b", 45, **memory)
    assert story.source("fresh") == "a" and story.quorum_id > first


def test_a_fresh_replica_heals_from_callers_that_remember_nothing_but_their_step():
    story, first, _ = wiped_job()
    story.ask("fresh", 0)
    story.keep_beating("a b", 44)
    story.wait(10)
    assert story.waits("fresh") == "waiting_for_replicas"
    story.ask("a b", 45)
    assert story.source("fresh") == "a" and story.quorum_id > first


def test_a_new_store_lets_a_job_be_founded_after_three_seconds():
    story, first, _ = wiped_job()
    story.ask("fresh", 0)
    story.wait(3)
    assert story.members == ["fresh"] and story.quorum_id > first


def test_the_first_member_back_does_not_leave_the_others_out():
    story, _, memory = wiped_job("a b c")
    story.ask("a", 44, **memory)
    story.wait(4)
    assert story.waits("a") == "recovering"
    story.ask("b", 44, **memory)
    story.wait(1)
    assert story.members == ["a", "b"] and story.quorum_id > memory["last_quorum_id"]


def test_a_rival_begun_at_step_0_does_not_displace_the_job_however_far_it_gets():
    story, first, memory = wiped_job("a")
    story.ask("rival", 0)
    story.wait(3)
    rival = story.quorum_id
    story.ask("a", 44, **memory)
    story.ask("rival", 90, committed_quorum_id=rival)
    assert story.source("rival") == "a" and story.total("lost_steps") == 90
    third = story.quorum_id
    story.ask("old-checkpoint", 40, committed_quorum_id=first)
    story.ask("rival-checkpoint", 80, committed_quorum_id=rival)
    story.ask("a rival", 45, committed_quorum_id=third)
    assert (story.results["a"].max_quorum_id, story.results["a"].max_step) == (third, 45)


def test_a_reset_outlives_the_store():
    story = Story()
    first = story.gather("old", 0)
    story.leave("old", step=44)
    story.reset()
    second = story.gather("new", 0)
    memo = story.signal.memo
    story.wipe()
    story.ask("old", 44, committed_quorum_id=first)
    story.ask("new", 2, committed_quorum_id=second, memo=memo)
    story.wait(3)
    assert story.source("old") == "new"


def test_settings_made_since_the_loss_win_over_remembered_ones():
    story, _, memory = wiped_job(min_replicas=2, join_timeout_s=7)
    story.configure(min_replicas=1)
    story.beat("a b", 44, **memory)
    assert (story.status.settings.min_replicas, story.status.settings.join_timeout_s) == (1, 7)


def test_an_old_memo_does_not_undo_a_change_of_settings():
    story = Story(min_replicas=2)
    old = story.signal.memo
    story.wait(1)
    story.configure(min_replicas=3)
    story.beat("a", 0, memo=old)
    assert story.status.settings.min_replicas == 3


def test_a_healer_that_alone_remembers_its_quorum_does_not_displace_the_missing_source():
    story = Story()
    story.beat("healer source", 0)
    story.ask("source", 6, committed_quorum_id=story.now_ms - 1000)
    story.ask("healer", 0)
    remembered = {"last_quorum_id": story.quorum_id, "last_world_size": 2}
    story.wipe()
    story.ask("healer", 0, **remembered)
    story.wait(10)
    story.ask("healer", 2, committed_quorum_id=story.quorum_id)
    story.ask("source", 6, committed_quorum_id=remembered["last_quorum_id"] - 1000, **remembered)
    story.ask("healer", 2, committed_quorum_id=story.quorum_id)
    assert story.source("healer") == "source"


def test_a_member_hears_that_its_lost_quorum_is_over_though_nobody_claims_the_later_one():
    story, first, memory = wiped_job()
    story.beat("passer-by", 0, last_quorum_id=first + 5)
    story.beat("a", 44, **memory)
    assert (story.signal.quorum_id, story.signal.broken) == (first, True)
