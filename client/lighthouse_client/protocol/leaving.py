"""Every way out of a job. Each sets a `Farewell`, and `depart` alone acts on it."""

from lighthouse_client.protocol import saving, stepping
from lighthouse_client.protocol.actions import (
    Action,
    Discard,
    End,
    KeepResult,
    Leave,
    Load,
    Merge,
    Receive,
    Skip,
    StopReason,
)
from lighthouse_client.protocol.events import Exit, Interrupted
from lighthouse_client.protocol.position import Position
from lighthouse_client.protocol.trainer import Farewell, Stage, Trainer, Transition, Weights, break_seat, is_sound


def depart(trainer: Trainer) -> Transition:
    farewell = trainer.farewell
    assert farewell is not None
    if farewell.saves:
        return trainer._replace(farewell=farewell._replace(saves=False)), saving.save_alone(trainer)
    for_good = trainer.exiting and trainer.finishing  # The script has called finish(), and then left its loop.
    # With local steps, the script has left before the sync that would have made the job's result.
    has_result = for_good and trainer.seat is not None and is_sound(trainer) and not trainer.config.local_steps
    reason = farewell.reason or ("finished" if has_result else None)
    return _leave(trainer, Leave(farewell.announced, finished=for_good, for_good=for_good), reason)


def bow_out(trainer: Trainer, reason: StopReason | None) -> Transition:
    """For a replica that stops on its own account. It stands in for one step, so that the others need not redo it."""
    seat, opened, config = trainer.seat, trainer.deal is not None, trainer.config
    trainer = trainer._replace(deal=None)
    if seat is None or trainer.asks_next or config.local_steps or seat.stage is not Stage.READY:
        # After finish() the others may all be leaving too, and no closing quorum would make the last save.
        saves = seat is not None and (trainer.raised or (trainer.finishing and not opened))
        farewell = Farewell(reason, announced=trainer.asks_next, saves=saves)
        return trainer._replace(farewell=farewell), [Discard()] if opened else []
    # Without salvage, its samples could be trained on only if the whole step is dealt again.
    has_samples = config.deals_data or trainer.raised
    discard = trainer.finishing or (has_samples and not (config.deals_data and config.salvage))
    # After an exception it saves by itself, unless the ballots tell it who else goes.
    trainer = trainer._replace(farewell=Farewell(reason, announced=True, saves=trainer.raised))
    return stepping.stand_in(trainer, discard=discard, opened=opened)


def close_down(trainer: Trainer) -> Transition:
    """This replica has reached its last step, and has asked for a quorum since."""
    if not trainer.seated.quorum.closing:
        if trainer.data_ended:  # Some members asked before they learnt that the data had run out, so ask again.
            return trainer._replace(wanted=True), []
        if trainer.save_due:
            return saving.start_if_saver(trainer)
        trainer, actions = bow_out(trainer, "finished")
        return trainer, [KeepResult(), *actions]
    return saving.all_wait(trainer._replace(closed=True)), [KeepResult()]


def finish(trainer: Trainer) -> Transition:
    """The last save is done. The replica keeps its seat, in case the script asks for more steps."""
    return trainer._replace(closed=False, wanted=True), [End("finished")]


def on_exit(trainer: Trainer, event: Exit) -> Transition:
    finishing = trainer.finishing or event.finish
    if trainer.awaiting == End("finished"):
        return _leave(trainer, Leave(announced=True, finished=True, for_good=finishing), "finished")
    if not event.orderly:
        return _leave(trainer, Leave(announced=False), None)
    weights = trainer.weights if event.whole else Weights.PARTIAL
    trainer = trainer._replace(exiting=True, raised=event.raised, finishing=finishing and not event.raised)
    return trainer._replace(weights=weights, data_ended=event.data_ended), []


def on_interrupted(trainer: Trainer, event: Interrupted) -> Transition:
    """The members are no longer at one point of the protocol, so the group is given up."""
    actions: list[Action] = [Discard()] if trainer.deal else []
    if event.spoiled or isinstance(trainer.awaiting, Load | Receive | Merge | Skip):
        trainer = trainer._replace(weights=Weights.PARTIAL, overwriting=False)
    if trainer.seat is not None and trainer.seat.stage is not Stage.BROKEN:
        trainer, retiring = break_seat(trainer, "this replica has met an error")
        actions = retiring + actions
    trainer = trainer._replace(deal=None, save_turn=None, farewell=None, closed=False, futile_heals=0)
    return trainer, [*actions, End(None)]


def _leave(trainer: Trainer, leave: Leave, reason: StopReason | None) -> Transition:
    if trainer.weights is Weights.CATCHING_UP:  # The script must not take half-healed weights for those of a step.
        trainer = trainer._replace(position=Position(), weights=Weights.PARTIAL)
    trainer = trainer._replace(seat=None, deal=None, farewell=None, wanted=False, in_flight=False, save_turn=None)
    return trainer, [leave, End(reason)]
