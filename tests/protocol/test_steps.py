"""Steps, failures within them, and salvage."""

from lighthouse_client.protocol.actions import (
    Answer,
    Apply,
    Ask,
    BackOff,
    Compare,
    Connect,
    Deal,
    Discard,
    End,
    Exchange,
    GiveUp,
    Heal,
    Offer,
    Open,
    Poke,
    Receive,
    Retire,
    SaveAlone,
    Step,
)
from lighthouse_client.protocol.ballot import Stop
from lighthouse_client.protocol.events import Commit, Done, Failed, Interrupted, Next, Stopped
from lighthouse_client.protocol.position import Position
from lighthouse_client.protocol.roll_call import NO_DIGEST, Row, salvageable
from tests.protocol.stories import AT_4, Story, compared, granted, member, tallied


def test_a_steady_quorum_commits_without_asking_the_lighthouse():
    replica = member()
    replica.trains(3)
    assert replica.trainer.offer == Offer((2, 7), has_state=True)


def test_the_lighthouse_hears_of_a_quorums_first_commit_at_once():
    replica = member()
    replica.commits()
    assert Poke() in replica.actions
    replica.hears(Next())
    replica.commits()
    assert Poke() not in replica.actions


def test_all_ask_before_the_same_step_and_an_unchanged_quorum_keeps_its_group():
    replica = member()
    replica.commits(wanted=1)
    assert replica.on(Next(), Ask).commit_failures == 0
    replica.on(granted(2, at=replica.trainer.position), Open, Step)


def test_a_failed_step_is_dropped_and_its_group_is_never_used_again():
    replica = member()
    replica.hears(Commit())
    replica.on(Failed(), Retire, Discard, Answer(False))
    request = replica.on(Next(), Ask)
    assert (request.commit_failures, request.offer.state_id) == (1, AT_4.state_id)


def test_failures_in_a_row_slow_the_asking_down():
    replica = member()
    replica.hears(Commit(), Failed(), Next(), granted(3), Failed(), granted(4))
    replica.on(Failed(), Retire, BackOff(1), Ask)


def test_a_step_that_any_member_discards_comes_again_for_all():
    replica = member()
    replica.hears(Commit())
    replica.on(tallied(discard=1), Discard, Answer(False))
    replica.on(Next(), Open, Step)
    assert replica.trainer.position == AT_4


def test_a_script_that_keeps_discarding_gives_up():
    replica = member(max_discards=2)
    replica.hears(Commit(ok=False), tallied(discard=1), Next())
    assert replica.on(Commit(ok=False), Exchange).vote.discard
    replica.on(tallied(discard=1), Discard, GiveUp("discards"))


def test_a_warm_up_step_comes_before_joining_and_is_never_committed():
    replica = Story(warm_ups=1)
    replica.on(Next(), Open, Step(Deal(quorum_id=0, rank=0, size=1)))
    replica.on(Commit(), Discard, Answer(False))
    assert replica.on(Next(), Ask).offer.state_id == (0, 0)


def survivor():
    """The third of three members waits in commit() for a new quorum."""
    replica = member(rank=2, size=3, salvage=True)
    replica.hears(Commit())
    replica.on(Failed(), Retire, Ask)
    return replica


def test_survivors_send_their_gradients_again_under_the_ranks_that_they_were_dealt():
    replica = survivor()
    replica.on(granted(3, rank=1), Connect)
    row = replica.on(Done(), Compare).row
    assert (row.deal_id, row.dealt_to, row.weights) == (2, 3, NO_DIGEST)
    exchange = replica.on(compared(salvageable=3), Exchange)
    assert (exchange.rank, exchange.dealt_to) == (2, 3)
    replica.on(tallied(), Apply(salvaged=True), Answer(True))
    replica.on(Next(), Open, Step(Deal(quorum_id=3, rank=1, size=2)))


def test_a_step_is_salvaged_only_if_all_holders_have_gradients_of_one_deal():
    held = Row(deal_id=2, dealt_to=3)
    assert salvageable([held, held, Row(heals=True)]) == 3
    assert salvageable([held, Row()]) == salvageable([held, Row(deal_id=1, dealt_to=3)]) == 0

    replica = survivor()
    replica.hears(granted(3), Done())
    replica.on(compared(salvageable=0), Discard, Answer(False))


def test_a_survivor_that_missed_the_commit_drops_its_gradients_before_it_heals():
    replica = survivor()
    replica.hears(granted(3, at=Position(2, 5, 5), heal=True), Done())
    replica.on(compared(1, must_block=True), Discard, Answer(False))
    replica.on(Next(), Receive(Heal.BLOCKING, in_place=True))


def test_a_discarded_step_is_not_salvaged():
    replica = member(salvage=True)
    replica.hears(Commit(ok=False))
    replica.on(Failed(spoiled=True), Retire, Discard, Answer(False))


def test_a_survivor_that_is_told_to_stop_saves_only_once_its_step_is_dropped():
    replica = member(salvage=True, save_every=100)
    replica.hears(Commit(), Failed())
    replica.on(Stopped(Stop.PREEMPTED), Discard, Answer(False))
    replica.on(Next(), SaveAlone)


def test_after_an_error_in_the_update_the_replica_offers_no_state():
    replica = member()
    replica.commits()
    replica.on(Interrupted(spoiled=True), Retire, End(None))
    assert not replica.on(Next(), Ask).offer.has_state
