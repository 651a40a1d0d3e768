"""The trainer's protocol: a state and an event go in, and a state and actions come out.

Invariants:
1. Members of a quorum commit only from one state, and read one sum of ballots, so they decide alike.
2. A state is saved or served only between steps, and only if `is_sound`. The lighthouse is offered no other.
   The members have just compared it, or else the save is marked. A snapshot is of the last commit, whenever taken.
3. A group that has failed is never used again, and the next request says so.
4. The position changes only by a commit, a local step, a heal or a resume.
5. The script's gradients change only once their step is committed, so a step can always be sent again.
6. The script gets a step only with a sound state, or to warm up. A rank or world size that it has read lasts
   for the whole step.
7. Every rank of a replica runs this machine on the same events, so all take every branch together.

The machine always waits for the outcome of one blocking action, which is `Trainer.awaiting`. `TRANSITIONS` says what
an outcome does to the state, and `decide` what to do next.
"""

from collections.abc import Callable
from typing import Any

from lighthouse_client.protocol import actions as act
from lighthouse_client.protocol import (
    asking,
    averaging,
    checking,
    events,
    leaving,
    local_steps,
    saving,
    seating,
    snapshots,
    steps,
)
from lighthouse_client.protocol.trainer import Stage, Trainer, Transition

MAX_FUTILE_HEALS = 3


def advance(trainer: Trainer, event: events.Event) -> Transition:
    """The last of the actions is a blocking one."""
    kind = type(event)
    handle = TRANSITIONS.get((type(trainer.awaiting), kind)) or TRANSITIONS[act.Blocking, kind]
    after, noting = seating.note_unsettled(trainer, event)
    after, actions = handle(after, event)
    after, dropping = snapshots.drop_if_stale(after._replace(awaiting=act.Blocking()))  # The last one is over.
    actions = dropping + noting + actions
    while not (actions and isinstance(awaited := actions[-1], act.Blocking)):
        after, more = decide(after)
        actions = actions + more
    after = after._replace(awaiting=awaited)
    return after, [act.Poke(), *actions] if is_urgent(trainer.offer, after.offer) else actions


def is_urgent(before: act.Offer, after: act.Offer) -> bool:
    """Until the lighthouse hears of a quorum's first commit, an abandoned history could still pass for the newest."""
    return before.state_id[0] != after.state_id[0] or before.has_state != after.has_state


def decide(trainer: Trainer) -> Transition:
    """What comes next, in order of urgency."""
    ending, algorithm = trainer.ending, trainer.config.algorithm
    if trainer.deal is not None and not ending.exiting:
        return _salvage(trainer)
    if first := checking.check_if_due(trainer) or algorithm.first(trainer):
        return first
    if trainer.saves.turn is not None:
        return saving.take_turn(trainer)
    done = trainer.ends_within(0)
    if ending.farewell is not None:
        if done and ending.farewell.after_the_end and not ending.exiting:
            return trainer._replace(ending=ending.staying()), []
        return snapshots.before_asking_or_leaving(trainer) or leaving.depart(trainer)
    if ending.exiting:
        return (trainer.deal is None and saving.start_if_due(trainer)) or leaving.bow_out(trainer, None)
    if trainer.warm_ups and not done:
        return steps.warm_up(trainer)
    if ending.way_out == "closing":
        return leaving.finish(trainer)
    if trainer.futile_heals >= MAX_FUTILE_HEALS:
        return trainer, [act.GiveUp("futile_heals")]
    if trainer.asks_next:
        return snapshots.before_asking_or_leaving(trainer) or asking.ask(trainer)
    if trainer.seated.stage is not Stage.READY:
        return seating.take_next_stage(trainer)
    return leaving.close_down(trainer) if done or trainer.seated.quorum.closing else algorithm.train(trainer)


def _salvage(trainer: Trainer) -> Transition:
    """The group has failed while the script waits for a sum. Its gradients go to the next, unless that is of no use."""
    seat = trainer.seated
    if trainer.ending.farewell or trainer.wanted or seat.quorum.closing or seating.needs_state_between_steps(seat):
        return steps.drop_step(trainer)
    if seat.stage is Stage.BROKEN:
        return asking.ask(trainer)
    if seat.stage is not Stage.READY:
        return seating.take_next_stage(trainer)
    return averaging.salvage(trainer) if seat.salvage else steps.drop_step(trainer)


def _on_next(trainer: Trainer, event: events.Next) -> Transition:
    ending = trainer.ending.up_to(event.total).with_data(ended=event.data_ended).finish_called(event.finish)
    return trainer._replace(ending=ending), []


def _on_failed(trainer: Trainer, event: events.Failed) -> Transition:
    return trainer.config.algorithm.on_failed(trainer, event)


TRANSITIONS: dict[tuple[type[act.Blocking], type[events.Event]], Callable[[Trainer, Any], Transition]] = {
    (act.End, events.Next): _on_next,
    (act.Answer, events.Next): _on_next,
    (act.ListSaves, events.Listed): asking.on_listed,
    (act.ListSaves, events.Failed): asking.on_listing_failed,
    (act.ListSaves, events.Stopped): asking.on_stopped,
    (act.Ask, events.StateLacking): asking.on_state_lacking,
    (act.Ask, events.TooFew): asking.on_too_few,
    (act.Ask, events.Stopped): asking.on_stopped,
    (act.Ask, events.JobOver): asking.on_job_over,
    (act.Ask, events.Granted): seating.on_granted,
    (act.Load, events.Loaded): seating.on_loaded,
    (act.Load, events.Failed): seating.on_load_failed,
    (act.Connect, events.Done): seating.on_connected,
    (act.Connect, events.Failed): seating.on_failed,
    (act.Compare, events.Compared): seating.on_compared,
    (act.Compare, events.Failed): seating.on_failed,
    (act.Serve, events.Done): seating.on_served,
    (act.Serve, events.Failed): seating.on_failed,
    (act.Receive, events.Loaded): seating.on_loaded,
    (act.Receive, events.Failed): seating.on_load_failed,
    (act.Step, events.Commit): steps.on_commit,
    (act.Step, events.Passed): averaging.on_passed,
    (act.Exchange, events.Tallied): averaging.on_summed,
    (act.Exchange, events.Failed): averaging.on_failed,
    (act.Audit, events.Audited): checking.on_audited,
    (act.Audit, events.Failed): _on_failed,
    (act.Check, events.Compared): checking.on_checked,
    (act.Check, events.Failed): _on_failed,
    (act.Confer, events.Tallied): local_steps.on_conferred,
    (act.Skip, events.Moved): local_steps.on_data_moved,
    (act.Meet, events.Met): local_steps.on_met,
    (act.Meet, events.Failed): local_steps.on_failed,
    (act.Collect, events.Tallied): local_steps.on_collected,
    (act.Collect, events.Failed): local_steps.on_failed,
    (act.Merge, events.Moved): local_steps.on_data_moved,
    (act.StartSave, events.Saved): saving.on_started,
    (act.SaveTogether, events.Saved): saving.on_turn_ended,
    (act.SaveTogether, events.Failed): saving.on_turn_failed,
    (act.SaveAlone, events.Saved): saving.on_saved_alone,
    (act.TakeSnapshot, events.Done): snapshots.on_taken,
    # These two may come whatever the machine waits for.
    (act.Blocking, events.Exit): leaving.on_exit,
    (act.Blocking, events.Interrupted): leaving.on_interrupted,
}
