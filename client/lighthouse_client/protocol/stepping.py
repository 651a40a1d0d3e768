"""Steps, and commits of gradients that are averaged in every step. local_steps.py has those of DiLoCo."""

from lighthouse_client.protocol import saving
from lighthouse_client.protocol.actions import (
    Action,
    Answer,
    Apply,
    Confer,
    Deal,
    Discard,
    Exchange,
    GiveUp,
    Open,
    Pool,
    StartPieces,
    Step,
)
from lighthouse_client.protocol.asking import reason_for
from lighthouse_client.protocol.ballot import Stop, Vote
from lighthouse_client.protocol.events import Commit, Failed, Passed, Pooled, Tallied
from lighthouse_client.protocol.roll_call import Row, Say
from lighthouse_client.protocol.seating import note_mismatch
from lighthouse_client.protocol.trainer import Farewell, Pooling, Trainer, Transition, break_seat

WARM_UP = Deal(quorum_id=0, rank=0, size=1)


def warm_up(trainer: Trainer) -> Transition:
    """A step that is thrown away, so that what a first pass compiles and allocates holds up nobody."""
    return trainer._replace(warm_ups=trainer.warm_ups - 1, deal=WARM_UP, pooling=Pooling.DONE), [
        Open(WARM_UP),
        Step(WARM_UP),
    ]


def begin(trainer: Trainer) -> Transition:
    deal = trainer.seated.deal
    if deal is None:
        return stand_in(trainer)
    actions = [Open(deal)] if trainer.config.local_steps else _open(trainer, deal)
    return used(trainer)._replace(deal=deal, pooling=Pooling.DUE), [*actions, Step(deal)]


def stand_in(trainer: Trainer, *, discard: bool = False, opened: bool = False) -> Transition:
    """Take part in the step that the others are doing, with no samples."""
    seat = trainer.seated
    vote = vote_of(trainer)._replace(present=False, discard=discard, leaving=trainer.farewell is not None)
    if seat.salvage:
        return trainer, [Open(None), _next_sum(trainer, vote, seat.salvage, None)]
    actions = [] if opened else _open(trainer, None)
    trainer = used(trainer if opened else trainer._replace(pooling=Pooling.DUE))
    return trainer, [*actions, _next_sum(trainer, vote, len(seat.trainers), None)]


def on_passed(trainer: Trainer, event: Passed) -> Transition:
    assert trainer.deal is not None
    if trainer.pooling is Pooling.DONE:
        return trainer, [Step(trainer.deal)]
    pool = Pool(vote_of(trainer)._replace(discard=False), trainer.deal.size, trainer.deal.rank)
    return trainer._replace(pooling=Pooling.AWAITED), [pool]


def on_pooled(trainer: Trainer, event: Pooled) -> Transition:
    pool, awaited = trainer.awaiting, trainer.pooling is Pooling.AWAITED
    assert isinstance(pool, Pool)
    trainer = trainer._replace(pooling=Pooling.DUE if event.more else Pooling.DONE)
    if awaited and trainer.deal is not None:
        return trainer, [Step(trainer.deal)]
    return trainer, [_next_sum(trainer, pool.vote, pool.dealt_to, pool.rank)]


def salvage(trainer: Trainer) -> Transition:
    """The members of a new quorum all hold gradients of one step. They run what is missing of it, if they still can."""
    if trainer.pooling is not Pooling.AWAITED:
        return trainer, [exchange(trainer)]
    deal = trainer.seated.deal
    assert deal is not None
    return trainer._replace(deal=deal, pooling=Pooling.DUE), [Step(deal)]


def on_commit(trainer: Trainer, event: Commit) -> Transition:
    assert trainer.deal is not None
    if trainer.deal == WARM_UP:
        return drop_step(trainer)
    discards = 0 if event.ok else trainer.discards + 1
    trainer = trainer._replace(discards=discards, finishing=trainer.finishing or event.finish)
    return trainer, [Confer(vote_of(trainer)._replace(first=True)) if trainer.config.local_steps else exchange(trainer)]


def exchange(trainer: Trainer) -> Exchange | Pool:
    assert trainer.deal is not None
    return _next_sum(trainer, vote_of(trainer), trainer.deal.size, trainer.deal.rank)


def _next_sum(trainer: Trainer, vote: Vote, dealt_to: int, rank: int | None) -> Exchange | Pool:
    """All members take part in both sums of a step, also one that discards it or has no batches."""
    return (Pool if trainer.config.pools and trainer.pooling is not Pooling.DONE else Exchange)(vote, dealt_to, rank)


def drop_step(trainer: Trainer) -> Transition:
    last = GiveUp("discards") if trainer.discards >= trainer.config.max_discards else Answer(False)
    return trainer._replace(deal=None), [Discard(), last]


def on_exchanged(trainer: Trainer, event: Tallied) -> Transition:
    seat, in_step, sums = trainer.seated, trainer.deal is not None, event.sums
    committed = sums.present > 0 and not sums.discard
    applies = committed and (in_step or seat.deal is None)
    trainer = trainer._replace(seat=seat._replace(salvage=0, unused=False, behind=committed and not applies))
    if applies:
        trainer = count_step(count_commit(trainer))
    if trainer.farewell is not None:  # The ballots decide who saves.
        trainer = trainer._replace(farewell=trainer.farewell._replace(saves=False))
    trainer, actions = heed(trainer, event)
    if applies:
        return trainer._replace(deal=None), [*actions, Apply(salvaged=seat.salvage > 0), Answer(True)]
    trainer, dropping = drop_step(trainer) if in_step else (trainer, [Discard()])
    return trainer, actions + dropping


def on_exchange_failed(trainer: Trainer, event: Failed) -> Transition:
    trainer, actions = break_seat(trainer, event.why)
    if trainer.deal is None:
        farewell = trainer.farewell and trainer.farewell._replace(announced=False)
        return trainer._replace(farewell=farewell), [*actions, Discard()]
    if trainer.config.salvage and not event.spoiled:  # The gradients are still good for the next quorum.
        return trainer, actions
    trainer, dropping = drop_step(trainer)
    return trainer, actions + dropping


def heed(trainer: Trainer, event: Tallied) -> Transition:
    """Act on what the ballots say, apart from the commit itself."""
    sums, seat = event.sums, trainer.seated
    caught_up = len(seat.trainers) < seat.quorum.replica_world_size and not sums.pieces_left
    if sums.wanted or caught_up or trainer.config.ask_every_step:
        trainer = trainer._replace(wanted=True)
    if sums.finish and trainer.final_step is None:
        trainer = trainer._replace(finishing=True, final_step=trainer.position.step)
    stop = Stop.JOB_PREEMPTED if sums.job_preempted else event.stop  # Its own heartbeat may not have brought that yet.
    if stop and trainer.farewell is None:
        trainer = trainer._replace(farewell=Farewell(reason_for(stop), announced=True, after_the_end=True))
    return note_mismatch(saving.heed(trainer, sums), event.reading)


def _open(trainer: Trainer, deal: Deal | None) -> list[Action]:
    seat, every = trainer.seated, trainer.config.digest_every
    row = None
    if every and trainer.position.commits % every == every - 1:
        row = Row(Say.TRUSTED, weights=0) if deal else Row()
    rolling = len(seat.trainers) < seat.quorum.replica_world_size
    return [Open(deal, row), StartPieces()] if rolling else [Open(deal, row)]


def vote_of(trainer: Trainer) -> Vote:
    seat = trainer.seated
    return Vote(
        catching_up=seat.quorum.replica_rank not in seat.trainers,
        discard=trainer.discards > 0,
        last=trainer.ends_within(1),
        finish=trainer.finishing,
        first=seat.has_turn(0),
        saver=seat.has_turn(seat.saver),
    )


def used(trainer: Trainer) -> Trainer:
    seat = trainer.seated
    return trainer._replace(seat=seat._replace(unused=False)) if seat.unused else trainer


def count_commit(trainer: Trainer) -> Trainer:
    return trainer._replace(position=trainer.position.committed_in(trainer.seated.quorum.quorum_id), failures=0)


def count_step(trainer: Trainer) -> Trainer:
    trainer = trainer._replace(position=trainer.position._replace(step=trainer.position.step + 1))
    return saving.make_due(trainer) if saving.falls_due(trainer) else trainer
