"""One rank of a replica. It runs the product's machine, and carries out each action as `training/driver` does."""

import asyncio
import contextlib
import dataclasses
import math
from types import CoroutineType

from lighthouse.core.model.errors import Refusal
from lighthouse_client.protocol import actions, events, roll_call, verdict
from lighthouse_client.protocol.actions import Sum
from lighthouse_client.protocol.ballot import Ballot, News, Stop, cast
from lighthouse_client.protocol.machine import advance
from lighthouse_client.protocol.roll_call import NO_DIGEST, Reading
from lighthouse_client.protocol.trainer import Pooling, Trainer
from lighthouse_client.protocol.verdict import Findings, Trial
from tests.simulation.data import Data
from tests.simulation.groups import Seat
from tests.simulation.heals import HEAL_CALLS, Heals
from tests.simulation.saves import SAVE_CALLS, Saves
from tests.simulation.snapshots import SNAPSHOT_CALLS, Snapshots
from tests.simulation.states import Memory, Share, Work, add_up
from tests.simulation.syncs import SYNC_CALLS, Syncs

STATE_LACKING = ("state_void", "would_lose_progress", "no_state")
NO_TRIAL = Trial(0, 0, (0.0,))
FOR_THE_SCRIPT = (actions.Step, actions.Answer, actions.End)


class GaveUp(Exception):
    pass


class Rank:
    def __init__(self, process, own_seat, initial):
        self.process, self.own_seat, self.index, self.link = process, own_seat, own_seat.rank, process.link
        self.world, self.job, self.referee = process.world, process.world.job, process.world.referee
        self.trainer, self.memory = Trainer(self.job.config, warm_ups=self.job.warm_ups), Memory.of(initial)
        self.turns, self.finishing = 0, False
        self.seat = self.quorum = self.work = self.shares = self.ballot = None
        self.connected = self.asked = self.odd = self.rolling = self.calling_roll = False
        self.heals = Heals(self)
        self.syncs, self.data = Syncs(self), Data(self) if self.job.config.deals_data else None
        self.trainers, self.applied, self.dealt_to = (), None, 0
        self.held = None  # The shares whose gradients were summed.
        self.giver = self.compared = None  # For the referee: whose buffers count, and the state that was last compared.
        self.audited, self.audited_in = (None, ()), None  # Of the last audit: the state and the trials, and the seat.
        self.void_id, self.saves, self.snapshots = 0, Saves(self), Snapshots(self)

    # The script's side.

    async def next_step(self, total):
        while True:
            self.end_step()
            finish = any(await self.on_all_ranks(self.finishing))
            outcome = await self.run(events.Next(total, self.data_ended, finish))
            if not isinstance(outcome, actions.Answer):
                self.referee.show(self, outcome)
                return outcome

    async def commit(self, ok):
        return (await self.run(events.Commit(ok, self.finishing))).committed

    async def pool(self):
        outcome = await self.run(events.Passed())
        if isinstance(outcome, actions.Step) and self.trainer.attempt.pooling is Pooling.DUE:
            self.data.sit(outcome.deal)
            self.data.take_missing()
            self.work = self.work._replace(samples=self.data.hand, norm=self.work.norm or self.process.gradient_factor)
        return isinstance(outcome, actions.Step)

    def end_step(self):
        if self.data and self.applied:
            self.data._advance(None if self.job.local_steps else [[]] * self.applied)
            self.referee.count_samples(self)
        self.applied = None

    async def go_down(self):
        """With an exception, which all ranks have."""
        self.process.has_raised = True
        if self.job.config.save_every and self.trainer.seat is not None:
            with contextlib.suppress(GaveUp):
                await self.run(events.Exit(data_ended=self.data_ended, raised=True))
                return
        await self.exit(orderly=False)

    async def exit(self, orderly):
        self.end_step()
        if orderly and isinstance(self.trainer.awaiting, actions.Answer):
            self.finishing = any(await self.on_all_ranks(self.finishing))
        await self.run(events.Exit(orderly, orderly, self.finishing, self.data_ended))

    async def run(self, event):
        self.snapshots.settle()
        while True:
            self.trainer, todo = advance(self.trainer, event)
            if self.job.config.save_every and self.quorum and self.saves.has_the_turn():
                self.referee.note_saver(self)
            if self.world.traces:
                self.world.note(f"  {self.process.name}/{self.index}: {brief(event)} -> {', '.join(map(brief, todo))}")
            for action in todo:
                if isinstance(action, FOR_THE_SCRIPT):
                    return action
                if type(event := CALLS[type(action)](self, action)) is CoroutineType:
                    event = await event

    async def on_all_ranks(self, value):
        """Every rank's value. All ranks must be at one action and one position."""
        if self.job.ranks == 1:
            return [value]
        return await self.own_seat.gather((type(self.trainer.awaiting).__name__, self.trainer.position), value)

    @property
    def data_ended(self):
        return self.data is not None and self.data._exhausted()

    @contextlib.contextmanager
    def blocked(self, *, healing=False, counts=True):
        if self.index == 0:
            self.link.blocked_since, self.link.healing = self.world.loop.time() if counts else None, healing
        yield
        if self.index == 0:
            self.link.blocked_since, self.link.healing = None, False

    async def pause(self, longest_s):
        await self.world.loop.sleep(self.world.chance.uniform(0.01, longest_s))
        await self.process.awake()
        self.link.advance()

    def give_up(self, action):
        self.referee.give_up(self, action.why)
        self.trainer, _ = advance(self.trainer, events.Interrupted())
        raise GaveUp

    # Asking.

    async def list_saves(self, action):
        return (await self.on_all_ranks(self.index == 0 and self._list()))[0]

    async def ask(self, action):
        self._announce_asking()
        return (await self.on_all_ranks(self.index == 0 and await self._request(action)))[0]

    def disregard(self, action):
        self.void_id = action.claim.state_id[0]

    def _announce_asking(self):
        if self.seat and not self.asked:
            self.asked = True
            self.seat.announce("asking for a quorum")

    def _list(self):
        if self.process.disk_faults and self.job.config.save_every:
            return events.Stopped(self.process.stop) if self.process.stop else events.Failed("no listing")
        saves = {save.position.state_id: save for save in self.world.disk if save.position.quorum_id > self.void_id}
        return events.Listed(self.snapshots.claim(events.Claim(max(saves), (saves[max(saves)],)) if saves else None))

    async def _request(self, action):
        if self.process.stop and not action.awaited:
            return events.Stopped(self.process.stop)
        try:
            async for answer in self.link.ask(action):
                if not isinstance(answer, str | None):
                    return events.Granted(answer)
                if self.process.stop:
                    return events.Stopped(self.process.stop)
                if answer == "below_min_replicas" and advance(self.trainer, events.TooFew())[1] != [action]:
                    return events.TooFew()
                if answer in STATE_LACKING and isinstance(listed := self._list(), events.Listed):
                    event = events.StateLacking(listed.newest, void=answer == "state_void")
                    if advance(self.trainer, event)[1] != [action]:
                        return event
        except Refusal as refusal:
            if refusal.code != "finished":
                raise
        return events.JobOver()

    # Seating.

    def sit(self, action):
        self.quorum, self.asked, group = action.quorum, False, self.referee.admit(self, action.quorum)
        if not action.kept:
            old, self.seat, self.connected = self.seat, Seat(self.process, group, action.quorum.replica_rank), False
            self.rolling = self.calling_roll = False
            if old:
                old.abort()
            self.link.check_seats()

    async def connect(self, action):
        if not self.connected:
            with self.blocked():
                self.connected = await self.succeeded(await self.seat.gather("connect"))
        return events.Done() if self.connected else events.Failed()

    async def compare(self, action):
        row = self.heals.fill_in(action.row, action.plans_heal)
        self.call_roll(row, action.plans_heal, note=self.data and not action.plans_heal and self.data._note())
        with self.blocked():
            offers, self.calling_roll = (await self.seat.wait() or [None])[-1], False
            rows = offers and [row for row, _ in offers]
            readings = await self.on_all_ranks(rows and self._read(rows))
        if None in readings:
            return self._failed_with(readings)
        self.heals.note_plan(rows)
        found = (roll_call.trainers(rows), roll_call.salvageable(rows), roll_call.resumable(rows))
        if not self.data or action.plans_heal:
            return events.Compared(self._heed(readings), *found)
        self.trainers = found[0]
        self.data._regroup(notes := [offers[rank][1] for rank in self.trainers])
        repeaters, reading = tuple(self.trainers[place] for place in self.data._repeaters(notes)), self._heed(readings)
        self.odd |= self.seat.rank in repeaters and not reading.mismatch
        return events.Compared(reading, *found, self.data_ended, repeaters)

    async def check(self, action):
        self.call_roll(action.row)
        with self.syncs.after_the_sync(), self.blocked():
            offers, self.calling_roll = (await self.seat.wait() or [None])[-1], False
            readings = await self.on_all_ranks(offers and self._read([row for row, _ in offers]))
        if None in readings:
            return self._failed_with(readings)
        self.syncs.excused |= any(each.mismatch for each in readings)
        return events.Compared(self._heed(readings), ())

    def _read(self, rows):
        """An odd drift stands for damage, and an even one for rounding."""
        digests = [row.weights for row in rows if row.weights != NO_DIGEST]
        if rows[self.seat.rank].weights != NO_DIGEST and (len(digests) > 1 or self.is_the_last()):
            self.compared = (self.memory.state, self.memory.step)
        return roll_call.read(rows, self.seat.rank, beyond_rounding=any(drift % 2 for _, drift in digests))

    def is_the_last(self):
        """No other member holds the state. Those that leave without the last step do not."""
        others = (seat.process for seat in self.seat.group.seats.values() if seat is not self.seat)
        return not any(each.sound and each.state is self.memory.state for each in others)

    async def leave(self, action):
        self.syncs.check_handed_in()
        if action.announced:
            self._announce_asking()
        if self.index == 0:
            self.referee.leave(self.process, action)
            await self.link.leave(action)
        await asyncio.sleep(0.1 * action.announced)
        if self.seat:
            self.seat.abort()
        self.seat = None

    def call_roll(self, row, plans_heal=False, note=None):
        if row is not None:
            digest = NO_DIGEST if row.weights == NO_DIGEST else (self.memory.pieces, self.memory.drift)
            row = row._replace(weights=digest, min_replicas=self.job.min_replicas)
            self.seat.launch("plan of a heal" if plans_heal else "roll call", (row, note))
            self.calling_roll = True

    def _heed(self, readings):
        reading = add_up(Reading, readings)
        self.odd |= reading.odd > 0 or (reading.disputed > 0 and self.trainer.position.commits > 0)
        if self.odd and self.process.stops_when_odd:
            self.world.loop.call_later(self.world.chance.uniform(0, 0.1), self.process.request_stop, Stop.PREEMPTED)
        return reading

    def _failed_with(self, readings, spoiled=False):
        disputed = any(each and each.disputed for each in readings) and self.trainer.position.commits > 0
        if disputed:
            self._heed([Reading(disputed=1)])
        return events.Failed(spoiled=spoiled, disputed=disputed)

    async def succeeded(self, outcome):
        if outcome is None:
            self.seat.abort()
        return all(await self.on_all_ranks(outcome is not None))

    # Stepping.

    def open(self, action):
        self.call_roll(action.row)
        self.held = None
        if action.deal and self.data and not action.audit:
            self.data.sit(action.deal)
            self.data._count()
        if action.deal:
            samples = self.data.hand if self.data else ()
            self.work = Work(self.memory, samples, self.process.gradient_factor * bool(samples or not self.data))

    async def exchange(self, action):
        work = self.work
        if work and action.screen and math.isnan(work.norm):
            work = work._replace(norm=0.0)
        if work and action.sum is Sum.AGAIN:
            work = work._replace(edited=False)
        self.work = work
        self.cast((action.sum, action.dealt_to), action.vote, work)
        if isinstance(outcome := await self.collect(action), events.Failed):
            return outcome
        self.dealt_to, works = action.dealt_to, [share.work for share in self.shares]
        if action.sum is not Sum.VOTES:
            self.held = self.shares
        self.giver = next((share for share in self.shares if share.vote.gives_buffers), None)
        found = Findings(
            missing=outcome.sums.present < action.dealt_to * self.job.ranks,
            changed=action.sum is not Sum.POOL and any(work and work.edited for work in works),
            spoiled=any(share.work and math.isnan(share.work.norm) for share in (*self.shares, *(self.held or ()))),
            idle_giver=self.giver is not None and not (self.giver.work and self.giver.work.norm),
            repeatable=True,
            norms=tuple(abs(work.norm) if work else 0.0 for work in works),
            usual=tuple(share.vote.usual_norm for share in self.shares),
        )
        if self.data and action.sum in (Sum.ALL, Sum.POOL) and found.missing:
            self.hear_notes()
            lacks = self.job.config.pools and bool(self.data.missing)
            found = found._replace(lacks_batches=lacks, empty=self.data._step_is_empty())
        return dataclasses.replace(outcome, findings=found)

    async def audit(self, action):
        self.process.has_discarded_an_audit = not action.present and self.trainer.deal is not None
        trial = Trial(1 + self.memory.step, 1, (self.process.gradient_factor,))
        with self.syncs.after_the_sync(), self.blocked(counts=action.present or self.trainer.offer.has_state):
            trials = await self.on_all_ranks(await self.seat.gather("audit", trial if action.present else NO_TRIAL))
        if not all(trials):
            return events.Failed()
        self.audited, self.audited_in = (self.memory.state, trials[0]), self.seat
        self.syncs.excused |= any(verdict.audit(trials[0]))
        return events.Audited(tuple(trials[0]))

    async def report_wrong_gradients(self, action):
        self.referee.accuse(self.process, action)
        self.odd |= self.job.local_steps
        await self.on_all_ranks(self.index == 0 and await self.link.report_wrong_gradients())

    def hear_notes(self):
        self.data._hear([self.shares[rank].note for rank in self.trainers])

    async def collect(self, action):
        vote, news = self.ballot
        with self.blocked(counts=not vote.catching_up):
            outcomes, sums, reading = await self.seat.wait(), None, Reading()
            if outcomes:
                self.shares = outcomes[-1]
                sums = add_up(Ballot, [share.ballot for share in self.shares])
                if self.calling_roll:
                    offers = outcomes[-2 if self.job.local_steps else 0]
                    reading = self._read([row for row, _ in offers])
                if self.rolling and not self.job.local_steps:
                    self.heals.take_piece(outcomes[-2])
            self.rolling = self.calling_roll = False
            told = await self.on_all_ranks((sums, reading, vote.discard, news.stop))
        sums, readings, discards, stops = zip(*told, strict=True)
        if None in sums:
            return self._failed_with(readings, spoiled=any(discards))
        return events.Tallied(add_up(Ballot, sums), stops[0], self._heed(readings))

    def apply(self, action):
        self.snapshots.check_step()
        if self.job.local_steps:
            self.syncs.note_work()
            self.memory = self.memory._replace(unsynced=self.memory.unsynced + self.work.samples)
        else:
            self.apply_sums()
        self.memory, self.work = self.memory._replace(step=self.memory.step + 1), None
        self.applied = 1 if self.job.local_steps else self.dealt_to
        self.link.advance()

    def discard(self, action):
        self.work = None
        if self.data:
            self.data._forget_step()

    def news(self):
        pieces_left = self.heals.pieces_left
        if self.index > 0:
            return News(Stop.NONE, pieces_left=pieces_left)
        wanted = self.link.signal is not None and self.link.signal.wants_after(self.quorum.quorum_id)
        by_the_clock, fewest = self.world.chance.random() < 0.02, self.world.settings.min_replicas
        return News(self.process.stop, wanted, fewest, by_the_clock, self.saves.failed, self.saves.writing, pieces_left)

    def cast(self, kind, vote, work):
        self.ballot = (vote, news := self.news())
        work, note = (work, self.data and self.data._note(stays=not vote.leaving)) if vote.present else (None, None)
        self.seat.launch(kind, Share(cast(vote, news, leader=self.index == 0), work, note, vote))

    def apply_sums(self):
        state = self.referee.commit(self, self.shares if self.job.local_steps else self.held)
        self.memory = self.memory.updated(state, reads_all=self.job.update_reads_all)
        self.snapshots.alone_in = state if len(self.shares) == 1 else None

    def data_state(self):
        return self.data and self.data.state_dict()


def brief(step):
    if isinstance(step, events.Granted | actions.Sit):
        return f"{type(step).__name__}({step.quorum.quorum_id}{', closing' * step.quorum.closing})"
    if isinstance(step, events.Tallied):
        return f"Tallied({', '.join(f'{name}={n}' for name, n in step.sums._asdict().items() if n)})"
    return type(step).__name__ if len(text := repr(step)) > 70 else text.removesuffix("()")


CALLS = {
    actions.Poke: lambda rank, action: rank.link.poke(),
    actions.BackOff: lambda rank, action: asyncio.sleep(0.3),
    actions.Retire: lambda rank, action: rank.seat.abort(),
    **dict.fromkeys((actions.ReportSeat, actions.ReportMismatch, actions.KeepResult), lambda rank, action: None),
    actions.GiveUp: Rank.give_up,
    actions.ListSaves: Rank.list_saves,
    actions.Disregard: Rank.disregard,
    actions.Ask: Rank.ask,
    actions.Sit: Rank.sit,
    actions.Connect: Rank.connect,
    actions.Compare: Rank.compare,
    actions.Leave: Rank.leave,
    actions.Open: Rank.open,
    actions.Audit: Rank.audit,
    actions.ReportWrongGradients: Rank.report_wrong_gradients,
    actions.Check: Rank.check,
    actions.Exchange: Rank.exchange,
    actions.Apply: Rank.apply,
    actions.Discard: Rank.discard,
    **HEAL_CALLS,
    **SYNC_CALLS,
    **SAVE_CALLS,
    **SNAPSHOT_CALLS,
}
