"""The ways out of a job: the last step, finish(), break and SIGTERM."""

import pytest

from lighthouse_client.protocol.actions import (
    Ask,
    Check,
    Discard,
    End,
    Exchange,
    KeepResult,
    Leave,
    Open,
    SaveAlone,
    SaveTogether,
    StartSave,
)
from lighthouse_client.protocol.ballot import Stop
from lighthouse_client.protocol.events import (
    Commit,
    Done,
    Exit,
    Failed,
    JobOver,
    Next,
    Saved,
)
from tests.protocol.stories import Story, compared, granted, member, tallied


def test_the_last_step_is_followed_by_a_closing_quorum_and_a_save():
    replica = member(total=5, save_every=100)
    assert replica.on(Commit(), Exchange).vote.last
    replica.hears(tallied(wanted=2))
    assert replica.on(Next(5), Ask).target == 5
    replica.hears(granted(2, at=replica.trainer.position, closing=True), Done())
    replica.on(compared(), KeepResult, SaveTogether)
    replica.on(Saved(True), End("finished"))
    replica.on(Exit(), Leave(announced=True, finished=True), End("finished"))


def test_a_replica_with_a_lower_total_makes_its_save_stands_in_once_and_leaves():
    replica = member(total=5, save_every=5)
    replica.commits(wanted=1)
    replica.checks(Next(5), Ask)
    replica.on(granted(2, at=replica.trainer.position), StartSave)
    assert replica.on(Saved(True), KeepResult, Open(None), Exchange).vote.leaving
    replica.on(tallied(present=1), Discard, Leave(announced=True), End("finished"))
    assert replica.trainer.position.step == 5


def test_a_latecomer_is_told_that_the_job_is_over():
    replica = Story()
    replica.joins()
    replica.on(JobOver(), Leave, End("already_finished"))


def test_finish_on_another_member_ends_this_one_at_the_same_step():
    replica = member()
    replica.commits(finish=1)
    assert replica.on(Next(), Ask).target == 5
    replica.hears(granted(2, at=replica.trainer.position, closing=True), Done())
    replica.on(compared(), KeepResult, End("finished"))
    replica.on(Exit(), Leave(announced=True, finished=True, for_good=True), End("finished"))


def test_finish_between_steps_has_the_others_drop_the_step_that_they_have_begun():
    replica = member()
    replica.commits()
    vote = replica.on(Next(finish=True), Open(None), Exchange).vote
    assert vote.finish and vote.discard
    assert replica.on(tallied(finish=1, discard=1), Discard, Ask).target == 5


def test_finish_commit_and_break_saves_and_ends_the_job():
    replica = member(save_every=100)
    replica.hears(Commit(finish=True), tallied(finish=1))
    replica.on(Exit(finish=True), SaveAlone)
    replica.on(Saved(True), Leave(announced=True, finished=True, for_good=True), End("finished"))


def test_commit_finish_and_break_on_all_members_saves_and_ends_the_job():
    replica = member(save_every=100)
    replica.commits()
    vote = replica.on(Exit(finish=True), Open(None), Exchange).vote
    assert vote.finish and vote.discard and vote.leaving
    replica.on(tallied(present=0, finish=2, discard=2, leaving=2, min_replicas=1), Discard, Check)
    replica.on(compared(), SaveTogether)
    replica.on(Saved(True), Leave(announced=True, finished=True, for_good=True), End("finished"))


@pytest.mark.parametrize(("salvage", "discards"), [(False, True), (True, False)])
def test_after_a_break_the_others_keep_their_step_if_the_samples_can_be_given_back(salvage, discards):
    replica = member(deals_data=True, salvage=salvage)
    vote = replica.on(Exit(), Exchange).vote
    assert (vote.present, vote.leaving, vote.discard) == (False, True, discards)


def test_a_break_where_the_data_ends_stands_in_for_no_further_step():
    replica = member(deals_data=True)
    replica.commits()
    replica.on(Exit(data_ended=True), Leave(announced=True), End(None))


@pytest.mark.parametrize(
    ("outcome", "saves"),
    [
        (tallied(present=1, discard=1, leaving=1, staying=1, min_replicas=1), []),
        (tallied(present=0, discard=2, leaving=2, min_replicas=1), [Check]),
        (Failed(), [SaveAlone]),
    ],
)
def test_after_an_exception_a_replica_saves_unless_it_learns_that_others_stay(outcome, saves):
    replica = member(save_every=100)
    vote = replica.on(Exit(raised=True), Exchange).vote
    assert (vote.present, vote.leaving, vote.discard) == (False, True, True)
    assert type(replica.hears(outcome)) is [*saves, End][0]


def test_an_exception_in_an_update_leaves_at_once_and_saves_nothing():
    replica = member(save_every=5)
    replica.commits()
    replica.on(Exit(orderly=False, whole=False), Leave(announced=False), End(None))


def test_sigterm_is_announced_with_a_commit():
    replica = member(save_every=100)
    replica.commits(stop=Stop.PREEMPTED, leaving=1, staying=1, min_replicas=1, wanted=1)
    replica.on(Next(), Leave(announced=True), End("preempted"))


def test_sigterm_in_the_last_step_lets_the_replica_finish():
    replica = member(total=5)
    replica.commits(stop=Stop.PREEMPTED, wanted=2)
    assert replica.on(Next(5), Ask).awaited
