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
    Pool,
    Retire,
    Step,
)
from lighthouse_client.protocol.events import Commit, Compared, Done, Exit, Failed, Passed, Pooled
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
    replica.on(Passed(), Pool)
    replica.on(Pooled(more=False), Step)
    replica.on(Commit(), Exchange)
    replica.on(tallied(), Apply, Answer(True))


def test_survivors_go_on_with_the_step_in_their_new_places():
    replica = pooling()
    replica.on(Passed(), Pool)
    assert regroups(replica).resumes
    replica.on(Compared(Reading(), (0, 1), 3, resumable=True), Step(Deal(3, 1, 2)))
    assert replica.on(Passed(), Pool).dealt_to == 2
    replica.hears(Pooled(more=False), Commit())
    replica.on(tallied(), Apply(salvaged=True), Answer(True))


def test_after_the_first_sum_survivors_only_decide_again():
    replica = pooling()
    replica.hears(Passed(), Pooled(more=False), Commit())
    assert not regroups(replica).resumes
    assert replica.on(Compared(Reading(), (0, 1), 3), Exchange).dealt_to == 3


def test_a_step_is_dropped_if_only_some_survivors_got_the_first_sum():
    rows = [Row(deal_id=2, dealt_to=3, resumes=each) for each in (True, False)]
    assert not salvageable(rows) and not resumable(rows) and resumable(rows[:1])


def test_without_salvage_the_loader_hears_that_the_step_is_dropped():
    replica = pooling(salvage=False)
    replica.on(Passed(), Pool)
    replica.on(Failed(), Retire, Discard, Answer(False))


@pytest.mark.parametrize("event", [Commit(ok=False), Exit()])
def test_a_member_that_discards_or_leaves_takes_part_in_every_sum(event):
    replica = pooling()
    first = replica.on(event, Pool)
    replica.on(Pooled(more=True), first)
    assert replica.on(Pooled(more=False), Exchange).vote == first.vote
