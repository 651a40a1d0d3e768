"""Notices, and the step at which everyone saves."""

import pytest

from lighthouse.core.model.errors import Refusal
from tests.core.story import Story


def syncing(names):
    story = Story()
    story.keep_beating(names, 0, observer=True, preemption={})
    return story


def report(story, name, notice_id, step, reached=0):
    preemption = {"notice_id": notice_id, "step": step, "reached_notice_id": reached}
    story.keep_beating(name, step, observer=True, preemption=preemption)


def test_the_notice_goes_out_at_once_and_the_sync_step_is_the_highest_report_plus_one():
    story = syncing("a b")
    notice = story.preempt("a")
    assert story.signal.notice.notice_id == notice
    report(story, "a", notice, 7)
    assert story.signal.notice.sync_step is None
    report(story, "b", notice, 9)
    assert story.signal.notice.sync_step == 10
    report(story, "a b", notice, 9, reached=notice)
    assert story.signal.notice is None


def test_the_living_agree_when_a_member_dies_before_it_reports_and_again_on_a_later_notice():
    story = syncing("a b c")
    first = story.preempt("c")
    story.silence("c")
    report(story, "a b", first, 7)
    story.wait(5)
    assert story.signal.notice.sync_step == 8
    report(story, "a b", first, 7, reached=first)
    second = story.preempt("b")
    assert second > first and story.signal.notice.sync_step is None
    report(story, "a b", second, 20, reached=first)
    assert [event.step for event in story.events("sync_point")] == [8, 21]


def test_notices_that_come_together_share_a_sync_point_and_the_nearer_deadline():
    story = syncing("a b")
    assert story.preempt("a", deadline_s=10) == story.preempt("b", deadline_s=30)
    assert story.signal.notice.deadline_ms == story.now_ms + 10_000


def test_a_notice_for_a_replica_that_is_past_the_sync_point_waits_its_turn():
    story = syncing("a b")
    first = story.preempt("b")
    report(story, "a b", first, 7)
    report(story, "a", first, 7, reached=first)
    second = story.preempt("a")
    assert story.signal.notice.notice_id == first != second
    report(story, "b", first, 7, reached=first)
    assert story.signal.notice.notice_id == second


def test_a_replica_that_arrives_after_the_step_is_fixed_holds_nothing_up():
    story = syncing("a")
    notice = story.preempt()
    report(story, "a", notice, 7)
    story.keep_beating("late", 0, observer=True, preemption={})
    report(story, "a", notice, 7, reached=notice)
    assert story.signal.notice is None


def test_a_missed_deadline_is_reported_once_and_names_who_is_not_ready():
    story = syncing("quick slow")
    notice = story.preempt(deadline_s=2)
    report(story, "quick slow", notice, 7)
    report(story, "quick", notice, 7, reached=notice)
    story.wait(1.999)
    assert not story.signal.notice.missed
    story.wait(10)
    assert story.signal.notice.missed and story.total("missed_deadlines") == 1
    assert story.events("deadline_missed")[0].detail.endswith("not ready: slow")


def test_a_preempted_trainer_that_leaves_in_time_closes_the_notice_and_the_others_go_on():
    story = Story()
    story.gather("a b", 0)
    story.preempt("b", deadline_s=2)
    assert [each.order for each in story.status.replicas] == [None, "preempt"]
    story.leave("b", announced=True)
    story.ask("a", 3)
    story.wait(3)
    assert story.members == ["a"] and story.signal.notice is None and not story.total("missed_deadlines")


def test_a_notice_for_an_unknown_replica_is_refused():
    with pytest.raises(Refusal, match="no live replica z"):
        syncing("a").preempt("z")
