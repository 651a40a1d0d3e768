"""Taking a seat: from the lighthouse's answer until every member that trains holds the same state."""

from lighthouse_client.protocol import asking, saving, snapshots
from lighthouse_client.protocol.actions import (
    Action,
    Compare,
    Connect,
    Heal,
    ListSaves,
    Load,
    Receive,
    ReportMismatch,
    ReportSeat,
    Serve,
    Sit,
)
from lighthouse_client.protocol.events import Compared, Done, Event, Failed, Granted, Loaded
from lighthouse_client.protocol.roll_call import NO_DIGEST, Reading, Row, Say
from lighthouse_client.protocol.trainer import (
    Attempt,
    Pooling,
    Seat,
    Stage,
    Trainer,
    Transition,
    Weights,
    break_seat,
)


def on_granted(trainer: Trainer, event: Granted) -> Transition:
    quorum, old = event.quorum, trainer.seat
    kept = old is not None and old.quorum.quorum_id == quorum.quorum_id
    seat = Seat(quorum, Stage.CONNECT, tuple(range(quorum.replica_world_size)), kept)
    seat = seat._replace(asked_to_close=trainer.target is not None and trainer.target <= quorum.max_step)
    if old is not None and kept:
        seat = seat._replace(compared=old.compared, audit_due=old.audit_due, audited=old.audited)
        seat = seat._replace(seen_idle=old.seen_idle)
    trainer = saving.on_granted(trainer, quorum, kept=kept)
    if trainer.claim is not None and not quorum.heal:
        seat = seat._replace(stage=Stage.RECHECK)
    elif kept and _is_level(seat) and not quorum.closing:
        seat = seat._replace(stage=Stage.READY)
    if not kept and not quorum.closing:
        trainer = trainer._replace(ending=trainer.ending.among_new_members())
    trainer = trainer._replace(seat=seat, wanted=False)
    is_left_alone = quorum.max_world_size == 1 and not (kept or quorum.heal)
    trainer, taking = (is_left_alone and snapshots.take_now(trainer)) or (trainer, [])
    return trainer, [Sit(quorum, kept), *taking]


def needs_state_between_steps(seat: Seat) -> bool:
    """Whether the next stage reads or replaces the state in a way that a step under way would spoil."""
    return seat.stage is Stage.LOAD or (seat.stage is Stage.HEAL and (seat.quorum.heal or not seat.salvage))


def take_next_stage(trainer: Trainer) -> Transition:
    seat = trainer.seated
    match seat.stage:
        case Stage.RECHECK:
            return trainer, [ListSaves()]
        case Stage.LOAD:
            assert trainer.claim is not None
            return trainer, [Load(trainer.claim)]
        case Stage.CONNECT:
            return trainer, [Connect()]
        case Stage.PLAN:
            return trainer, [Compare(_row_before_heal(trainer), plans_heal=True)]
        case Stage.HEAL if seat.quorum.heal:
            return trainer, [Receive(seat.heal, in_place=not keeps_its_copy(trainer))]
        case Stage.HEAL:
            return trainer, [Serve(seat.heal)]
    return trainer, [Compare(_row_after_heal(trainer))]


def keeps_its_copy(trainer: Trainer) -> bool:
    """This healer's state is the next best should the only source die, so it stays until the new one is whole."""
    return trainer.seated.quorum.stage and trainer.claim is None


def has_followed(trainer: Trainer) -> bool:
    """This healer has applied every commit since its rolling heal began, so the pieces that it has are still good."""
    quorum = trainer.seated.quorum
    current = trainer.position.state_id == (quorum.max_quorum_id, quorum.max_step)
    return current and trainer.weights is Weights.CATCHING_UP


def on_connected(trainer: Trainer, event: Done) -> Transition:
    seat = trainer.seated
    if seat.quorum.max_world_size < seat.quorum.replica_world_size and seat.quorum.max_step > 0:
        return trainer.with_seat(stage=Stage.PLAN), []
    return trainer.with_seat(stage=Stage.COMPARE if _is_level(seat) else Stage.HEAL), []


def on_served(trainer: Trainer, event: Done) -> Transition:
    return trainer.with_seat(stage=Stage.COMPARE), []


def on_loaded(trainer: Trainer, event: Loaded) -> Transition:
    seat, claim = trainer.seated, trainer.claim
    partly = seat.heal is Heal.OUTLINE
    trainer = trainer._replace(
        position=event.position,
        ending=trainer.ending.with_data(ended=event.data_ended),
        weights=Weights.CATCHING_UP if partly else Weights.WHOLE,
        claim=None,
        heal_failures=0,
    )
    trainer = saving.after_loading(trainer, claim if seat.stage is Stage.LOAD else None)
    return trainer.with_seat(stage=Stage.CONNECT if seat.stage is Stage.LOAD else Stage.COMPARE), []


def on_load_failed(trainer: Trainer, event: Failed) -> Transition:
    seat = trainer.seated
    trainer = trainer._replace(
        weights=Weights.PARTIAL if event.spoiled else trainer.weights,
        heal_failures=trainer.heal_failures + seat.quorum.heal,
        roll_failed=trainer.roll_failed or (seat.heal is Heal.LAST_OUTLINE and event.spoiled),
    )
    return break_seat(trainer, event.why)


def on_failed(trainer: Trainer, event: Failed) -> Transition:
    """A healer that could not even connect moves on to another source too."""
    heals = trainer.seated.quorum.heal and trainer.seated.stage is not Stage.COMPARE
    return break_seat(trainer._replace(heal_failures=trainer.heal_failures + heals), event.why)


def on_compared(trainer: Trainer, event: Compared) -> Transition:
    seat, reading = trainer.seated, event.reading
    if seat.stage is Stage.PLAN:
        kind = Heal.OUTLINE if reading.pieces_left or event.salvageable else Heal.LAST_OUTLINE
        if not reading.must_block:
            seat = seat._replace(heal=kind, salvage=event.salvageable)
        return trainer._replace(seat=seat._replace(stage=Stage.HEAL)), []

    seat = seat._replace(stage=Stage.READY, trainers=event.trainers, salvage=event.salvageable)
    if event.data_ended is not None:
        trainer = trainer._replace(ending=trainer.ending.with_data(ended=event.data_ended))
    if event.resumable:
        seat = seat._replace(salvage=len(event.trainers))
    if seat.deal is None:  # A member that is catching up joins the others wherever they are in their step.
        trainer = trainer._replace(attempt=Attempt(Pooling.DUE if event.resumable else Pooling.DONE))
    audit_due = (seat.audit_due or reading.wary > 0) and len(event.trainers) > 1
    seat = seat._replace(compared=not (reading.unchecked or reading.mismatch), audit_due=audit_due)
    trainer = trainer._replace(seat=seat, wanted=trainer.wanted or reading.not_done > 0)
    trainer, actions = note_mismatch(trainer, reading)
    if event.repeaters and not reading.mismatch:  # Only a heal takes those steps back.
        weights = Weights.ODD if seat.quorum.replica_rank in event.repeaters else trainer.weights
        trainer = trainer._replace(weights=weights, wanted=True)
    if trainer.wanted:
        futile = seat.quorum.heal and trainer.weights is Weights.ODD
        return trainer._replace(futile_heals=trainer.futile_heals + futile), actions
    if seat.deal is None:
        return trainer, actions
    if seat.deal != trainer.place or seat.quorum.heal:
        actions.append(ReportSeat(seat.deal))
    return trainer._replace(futile_heals=0, place=seat.deal), actions


def note_mismatch(trainer: Trainer, reading: Reading) -> Transition:
    if not reading.mismatch:
        return trainer, []
    heal = bool(reading.unusable) or trainer.config.heal_mismatch
    # Before the first commit there is nothing to damage, and members may simply have been seeded differently.
    if heal and reading.disputed and trainer.position.commits:
        trainer = trainer._replace(weights=Weights.DISPUTED, disputes=trainer.disputes + 1, wanted=True)
        return trainer, [ReportMismatch(odd=True, heals=False, disputed=True)]
    odd = bool(reading.odd)
    actions: list[Action] = [ReportMismatch(odd, odd and heal)]
    if odd and heal:
        trainer = trainer._replace(weights=Weights.ODD)
    return trainer._replace(wanted=trainer.wanted or heal), actions


def note_unsettled(trainer: Trainer, event: Event) -> Transition:
    """The first member to read a dispute may give up, and so break the group. The other must not finish alone."""
    is_disputed = isinstance(event, Failed) and event.disputed
    return note_mismatch(trainer, Reading(mismatch=1, disputed=1)) if is_disputed else (trainer, [])


def _is_level(seat: Seat) -> bool:
    """At step 0, members may copy from the first although the lighthouse counts them all as holders."""
    return seat.quorum.max_world_size == seat.quorum.replica_world_size and seat.quorum.max_step > 0


def _held(trainer: Trainer) -> Row:
    if trainer.deal is None:
        return Row()
    return Row(
        deal_id=trainer.deal.quorum_id, dealt_to=trainer.deal.size, resumes=trainer.attempt.pooling is Pooling.AWAITED
    )


def _row_before_heal(trainer: Trainer) -> Row:
    quorum = trainer.seated.quorum
    able = trainer.config.rolls and not (quorum.closing or trainer.ending.finishing or trainer.ending.data_ended)
    # Weights that are odd show that something is amiss in the script, which a rolling heal would only repeat.
    willing = not (trainer.roll_failed or trainer.weights in (Weights.ODD, Weights.DISPUTED) or keeps_its_copy(trainer))
    # A replica at its last step hands the state to its script, so it cannot wait for pieces.
    has_steps_left = trainer.target is None or trainer.target > quorum.max_step
    return _held(trainer)._replace(
        heals=quorum.heal,
        follows=has_followed(trainer),
        # A holder that has just started, such as from disk, has no training under way that a blocking heal would stall.
        rolls=able and has_steps_left and (willing if quorum.heal else trainer.place is not None),
    )


def _row_after_heal(trainer: Trainer) -> Row:
    seat, catching_up = trainer.seated, trainer.weights is Weights.CATCHING_UP
    # A rolling healer was checked against its source, whose group has not changed since. A save needs more.
    checked = seat.kept and seat.heal is Heal.LAST_OUTLINE and not saving.falls_due(trainer)
    # Before DiLoCo's first sync, only digests tell apart members that began from different weights.
    wanted = trainer.config.digest_every or asking.has_local_steps_only(trainer)
    return _held(trainer)._replace(
        say=Say.CHECKED if trainer.seated.quorum.heal else Say.TRUSTED,
        # In the middle of a step, buffers and generators rightly differ.
        weights=NO_DIGEST if not wanted or catching_up or checked or trainer.deal else 0,
        heals=catching_up,
        wary=trainer.wary,
        # Under DiLoCo, a state may have had more syncs than its steps alone would give.
        not_done=seat.asked_to_close and seat.quorum.closing and not trainer.ends_within(0),
    )
