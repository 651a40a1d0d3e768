"""Who saves, and when.

One member saves in the background. If its write fails or hangs, it says so in its ballot, and the next takes over.
When too few members will remain, all wait for a save: one that left and restarted sooner would find an older one.
"""

from lighthouse_client.protocol.actions import Action, GiveUp, SaveAlone, SaveTogether, StartSave
from lighthouse_client.protocol.ballot import Ballot
from lighthouse_client.protocol.events import Failed, Saved
from lighthouse_client.protocol.trainer import Trainer, Transition, break_seat, is_sound


def falls_due(trainer: Trainer) -> bool:
    """Whether the present step is one of those that are saved."""
    step, every = trainer.position.step, trainer.config.save_every
    return every > 0 and step % every == 0 and step > trainer.position.origin[0]


def make_due(trainer: Trainer) -> Trainer:
    return trainer._replace(save_due=True, seat=trainer.seated._replace(handovers=0))


def heed(trainer: Trainer, sums: Ballot) -> Trainer:
    if not trainer.config.save_every:
        return trainer
    if sums.save_due:
        trainer = make_due(trainer)
    if sums.save_failed:
        seat = trainer.seated._replace(saver=trainer.seated.saver + 1, handovers=trainer.seated.handovers + 1)
        # Once every member has tried, the save waits until the next is due: a copy in each step would slow the job.
        trainer = trainer._replace(seat=seat, save_due=trainer.save_due or seat.handovers < len(seat.trainers))
    return all_wait(trainer) if sums.too_few_stay else trainer


def all_wait(trainer: Trainer) -> Trainer:
    return trainer._replace(save_turn=0) if trainer.config.save_every else trainer


def start_if_saver(trainer: Trainer) -> Transition:
    seat = trainer.seat
    saves = seat is not None and seat.has_turn(seat.saver) and is_sound(trainer)
    return trainer._replace(save_due=False), [StartSave()] if saves else []


def take_turn(trainer: Trainer) -> Transition:
    seat, turn = trainer.seated, trainer.save_turn or 0
    writes = seat.has_turn(seat.saver + turn) and is_sound(trainer) and not seat.behind
    return trainer, [SaveTogether(writes, last_turn=turn + 1 >= len(seat.trainers))]


def on_turn_ended(trainer: Trainer, event: Saved) -> Transition:
    turn = (trainer.save_turn or 0) + 1
    if not event.ok and turn < len(trainer.seated.trainers):
        return trainer._replace(save_turn=turn), []
    trainer = trainer._replace(save_turn=None, save_due=False)
    if event.ok or not is_sound(trainer):
        return trainer, []
    # A member that is behind has passed on its turn, but its state is better than none.
    return trainer, [SaveAlone() if trainer.seated.behind else GiveUp("unsaved")]


def on_turn_failed(trainer: Trainer, event: Failed) -> Transition:
    """The member whose turn it was may have died before its save was whole."""
    trainer, actions = break_seat(trainer._replace(save_turn=None), event.why)
    return trainer, actions + save_alone(trainer)


def save_alone(trainer: Trainer) -> list[Action]:
    return [SaveAlone()] if trainer.config.save_every and is_sound(trainer) else []


def on_saved_alone(trainer: Trainer, event: Saved) -> Transition:
    return trainer, [] if event.ok else [GiveUp("unsaved")]
