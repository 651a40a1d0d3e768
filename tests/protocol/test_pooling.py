"""Steps whose gradients are summed while the script is still in its loader."""

import pytest

from lighthouse_client.protocol.actions import (
    Answer,
    Apply,
    Ask,
    Compare,
    Connect,
    Deal,
    Discard,
    Exchange,
    Retire,
    Step,
    Sum,
)
from lighthouse_client.protocol.events import Commit, Compared, Done, Exit, Failed, Passed
from lighthouse_client.protocol.roll_call import Reading, Row, resumable, salvageable
from tests.protocol.stories import granted, member, tallied


def pooling(**config):
    return member(rank=2, size=3, deals_data=True, pools=True, **{"salvage": True, **config})


def regroups(replica):
    """Returns its row in the roll call."""
    replica.on(Failed(), Retire, Ask)
    replica.on(granted(3, rank=1), Connect)
    return replica.on(Done(), Compare).row


def test_a_calm_step_has_two_sums_and_the_second_decides():
    replica = pooling()
    assert replica.on(Passed(), Exchange).sum is Sum.POOL
    replica.on(tallied(), Step)
    assert replica.on(Commit(), Exchange).sum is Sum.VOTES
    replica.on(tallied(), Apply, Answer(True))


def test_survivors_go_on_with_the_step_in_their_new_places():
    replica = pooling()
    replica.on(Passed(), Exchange)
    assert regroups(replica).resumes
    replica.on(Compared(Reading(), (0, 1), 3, resumable=True), Step(Deal(3, 1, 2)))
    assert replica.on(Passed(), Exchange).dealt_to == 2
    replica.hears(tallied(), Commit())
    replica.on(tallied(), Apply(salvaged=True), Answer(True))


def test_after_the_first_sum_survivors_only_decide_again():
    replica = pooling()
    replica.hears(Passed(), tallied(), Commit())
    assert not regroups(replica).resumes
    assert replica.on(Compared(Reading(), (0, 1), 3), Exchange).dealt_to == 3


def test_a_step_is_dropped_if_only_some_survivors_got_the_first_sum():
    rows = [Row(deal_id=2, dealt_to=3, resumes=each) for each in (True, False)]
    assert not salvageable(rows) and not resumable(rows) and resumable(rows[:1])


def test_without_salvage_the_loader_hears_that_the_step_is_dropped():
    replica = pooling(salvage=False)
    replica.on(Passed(), Exchange)
    replica.on(Failed(), Retire, Discard, Answer(False))


@pytest.mark.parametrize("event", [Exit(), Exit(raised=True)])
def test_a_member_that_leaves_takes_part_in_every_sum(event):
    replica = pooling()
    first = replica.on(event, Exchange)
    replica.on(tallied(found={"lacks_batches": True}), first)
    assert replica.on(tallied(), Exchange).vote == first.vote


def test_a_discard_in_the_first_sum_ends_the_step():
    replica = pooling()
    assert replica.on(Commit(ok=False), Exchange).sum is Sum.POOL
    replica.on(tallied(discard=1), Discard, Answer(False))
