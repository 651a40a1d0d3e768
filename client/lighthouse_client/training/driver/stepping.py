"""Steps and syncs: casting this rank's ballot, waiting for the sums, and agreeing on them with the other ranks."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lighthouse_client.protocol import actions, events, roll_call
from lighthouse_client.protocol.ballot import Ballot, News, Stop, Vote, cast
from lighthouse_client.protocol.roll_call import Reading, Row
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.data.source import Reports
from lighthouse_client.training.driver import reports
from lighthouse_client.training.driver.checks import Checks
from lighthouse_client.training.driver.context import Context
from lighthouse_client.training.driver.dealing import Dealing
from lighthouse_client.training.driver.rolling import Rolling
from lighthouse_client.training.driver.saving import Saving
from lighthouse_client.training.driver.seating import Seating, attempt, giving_up_after
from lighthouse_client.training.driver.tally import Tally
from lighthouse_client.training.errors import ReplicaError
from lighthouse_client.training.state.tensors import all_finite
from lighthouse_client.training.sync.averaging import GradientAveraging
from lighthouse_client.training.sync.outer_loop import OuterLoop
from lighthouse_client.training.sync.reduction import Values
from lighthouse_client.training.sync.synchronizer import Votes
from lighthouse_client.training.sync.weighing import ABSENT, Share, Weights

_BOW_OUT_S = 30.0  # Beyond this, the others' step is cheaper to redo than to wait for.


Sum = actions.Exchange | actions.Pool


class _Pooled(NamedTuple):
    """The outcome of the sum that came before the present step's commit."""

    weights: Weights
    present: int
    usable: bool


def _discarded(outcome: events.Tallied) -> events.Tallied:
    return dataclasses.replace(outcome, sums=outcome.sums._replace(discard=1))


class Stepping:
    def __init__(self, context: Context, seating: Seating, saving: Saving, rolling: Rolling, dealing: Dealing) -> None:
        self.deal: actions.Deal | None = None
        """The script's place in the present step, or the last."""
        self.tally = Tally(context)
        self.checks = Checks(context)
        self._context = context
        self._seating = seating
        self._saving = saving
        self._rolling = rolling
        self._dealing = dealing
        self._pooled: _Pooled | None = None
        self._reading: tuple[Group, Reading] | None = None  # Of the present step's roll call, until it is decided.
        self._notes: Any = None  # Of the sync that was last collected.
        self._roll_call: Callable[[], list[Row]] | None = None
        self._cast: tuple[Vote, News, int] = (Vote(), News(), 1)  # The ballot that is out, and its table's rows.
        self._amounts = 0  # How many are out with it.
        self._reports: Reports | None = None
        self._opened_at: float | None = None  # Of a step that the script is doing in a quorum.
        self._waited_s = 0.0  # The process's total when that step opened.
        self._applied = False

    @property
    def _outer_loop(self) -> OuterLoop:
        assert isinstance(self._context.sync, OuterLoop)
        return self._context.sync

    def open(self, action: actions.Open) -> None:
        context, deal, share = self._context, action.deal, ABSENT
        in_quorum = deal is not None and deal.quorum_id > 0
        self._opened_at, self._waited_s = time.monotonic() if in_quorum else None, context.link.pace.waited_s
        if in_quorum:
            self.checks.begin_step()
            # Weights that are not finite show in the next gradient, which saves reading them after every update.
            if self.tally.take_alarm() or action.row is not None:
                self.checks.weights()
        self._start_roll_call(action.row)
        self._pooled = None
        if deal is not None:
            self.deal = deal
            share = self._share_in(deal)
        context.sync.weighing.begin(share, context.ranks.size)
        self.tally.reduction.give(None, None)
        if isinstance(context.sync, GradientAveraging):
            context.sync.begin_step(self._seating.group if in_quorum else None, audit=action.row is not None)
        else:
            self._outer_loop.begin_step()

    def prepare_commit(self, ok: bool, means: Values, sums: Values) -> None:
        self.tally.reduction.give(means, sums)
        if ok:
            self.checks.parameters()
        self._context.sync.weighing.conclude()

    def exchange(self, action: Sum) -> events.Event:
        work = self._pool if isinstance(action, actions.Pool) else self._average
        if not action.vote.present:
            self._context.sync.weighing.begin(ABSENT, self._context.ranks.size)
            self.tally.reduction.give(None, None)
        if not action.vote.leaving:
            return work(action)
        group = self._seating.group

        def give_up() -> None:
            group.abort("this replica is leaving")
            self._context.ranks.close()

        try:
            with giving_up_after(_BOW_OUT_S, give_up):
                return work(action)
        except ReplicaError as error:  # The other ranks have gone ahead.
            return events.Failed(str(error))

    def confer(self, action: actions.Confer, called: int) -> events.Tallied:
        context, tally, news = self._context, self.tally, self._news()
        ballot = cast(self._with_redo(action.vote), news, leader=context.ranks.rank == 0)
        finite = all_finite(each.grad for each in context.state.parameters if each.grad is not None)
        amounts = tally.marked(tally.own(self), finite=finite)
        stop, called, *sums = self._sum_over_ranks([news.stop, called, *ballot], amounts)
        ballot = Ballot(*sums)
        if not ballot.discard:
            if tally.needs_second_round:
                tally.leave_out_if_bad()
                self._sum_over_ranks([], tally.own(self))
            tally.agree_on_slots(None)
            ballot = ballot._replace(discard=not tally.conclude())
            context.sync.weighing.settle_alone(tally.weights)
        return events.Tallied(ballot, Stop(stop), called=called)

    def apply(self, action: actions.Apply) -> None:
        self._context.sync.apply()
        self._context.link.end_step(self.tally.reduced.get("loss"))
        self._applied = True
        self.checks.note_commit(with_others=self.deal is not None and self.deal.size > 1)
        if action.salvaged and self._opened_at is not None:
            self._context.link.add(salvaged_steps=1)

    def discard(self, action: actions.Discard) -> None:
        self._context.sync.discard()
        self._context.link.pace.end_step()
        if self._context.source is not None:
            self._context.source._forget_step()
        self.tally.reduced = {}
        self._reports = None
        if self._opened_at is not None:
            self._context.link.add(redone_steps=1)
        self._opened_at = None

    def end_step(self) -> None:
        """The data moves on only once the script is through with a step, which may look at it after the commit."""
        if not self._applied:
            return
        self._applied, reports_of_step, self._reports = False, self._reports, None
        if self._context.source is not None:
            self._context.source._advance(reports_of_step)
        if self._opened_at is not None:
            link = self._context.link
            link.add(committed_s=time.monotonic() - self._opened_at, waiting_s=link.pace.waited_s - self._waited_s)
        self._opened_at = None

    def send(self, action: actions.Send) -> None:
        self._start_roll_call(action.row)
        votes, commits = self._votes(action.vote, action.rank, action.trainers), self._context.position.commits
        votes = votes._replace(notes=self._dealing.note(stays=not action.vote.leaving))
        self._outer_loop.send(self._seating.channel, action.fragment, votes, commits, gives_buffers=action.vote.first)

    def collect(self, action: actions.Collect) -> events.Event:
        def wait() -> Votes:
            votes = self._outer_loop.collect()
            self._notes = votes.notes
            return votes

        return self._with_reading(self._tally(wait))

    def merge(self, action: actions.Merge) -> events.Merged:
        self._outer_loop.merge()
        reports_of_sync, self._reports = self._reports, None
        if self._context.source is not None and reports_of_sync is not None:
            self._dealing.hear(self._context.ranks.broadcast(self._notes))
            self._context.source._share(reports_of_sync)
        return events.Merged(self._context.data_ended)

    def keep_result(self, action: actions.KeepResult) -> None:
        if isinstance(self._context.sync, OuterLoop):
            self._context.sync.keep_result()

    def _share_in(self, deal: actions.Deal) -> Share:
        self._dealing.begin_step()
        if (source := self._context.source) is None:
            return Share(1, deal.size)
        try:
            with self._dealing.loading():
                return Share(*source._count())
        except Exception as error:
            self._dealing.error = error
            return ABSENT

    def _start_roll_call(self, row: Row | None) -> None:
        self._reading = None
        if row is not None and self._seating.group.size > 1:
            self._roll_call = self._seating.start_roll_call(row)

    def _news(self) -> News:
        link, quorum_id = self._context.link, self._seating.quorum.quorum_id
        heard = (link.stop, link.wants_quorum(quorum_id), link.min_replicas)
        return News(*heard, *self._saving.news(), self._rolling.pieces_left)

    def _with_redo(self, vote: Vote) -> Vote:
        return vote._replace(discard=True) if self._context.sync.weighing.needs_redo else vote

    def _with_reading(self, outcome: events.Event) -> events.Event:
        """The ballots decide the step, so the machine hears what they and the roll call say."""
        if not isinstance(outcome, events.Tallied):
            return outcome
        if outcome.sums.save_failed and self._cast[0].saver:
            self._saving.note_handover()
        if self._reading is None or self._reading[0] is not self._seating.group:  # Not all may have read an older one.
            return outcome
        return dataclasses.replace(outcome, reading=self._reading[1])

    def _pool(self, action: Sum) -> events.Event:
        context, tally, source = self._context, self.tally, self._context.source
        assert isinstance(context.sync, GradientAveraging) and source is not None
        context.sync.weighing.conclude()
        outcome = self._send(action, context.sync.exchange)
        if not isinstance(outcome, events.Tallied):
            return outcome
        sums, lacks = outcome.sums, False
        missing = sums.present < action.dealt_to * context.ranks.size
        usable = sums.present > 0 and not sums.discard and not (missing and tally.by_place)
        if missing or tally.news:
            if failure := self._dealing.exchange(present=action.vote.present):
                return self._seating.failed(failure, spoiled=self._is_spoiled(action.vote))
            lacks = source._lacks_batches()
            usable = usable and self._dealing.error is None and (lacks or not source._step_is_empty())
        self._pooled = _Pooled(tally.weights, sums.present, usable)
        context.sync.hold()
        return events.Pooled(more=usable and lacks)

    def _average(self, action: Sum) -> events.Event:
        """One round of sums decides a plain step. Whatever else a step needs also comes before the decision."""
        context, tally, source = self._context, self.tally, self._context.source
        assert isinstance(context.sync, GradientAveraging)
        outcome = (
            self._confirm(action) if source and source._completes_steps else self._send(action, context.sync.exchange)
        )
        resent = isinstance(outcome, events.Tallied) and not outcome.sums.discard and tally.needs_second_round
        if resent:
            tally.leave_out_if_bad()
            outcome = self._send(action, context.sync.exchange)
        if not isinstance(outcome := self._with_reading(outcome), events.Tallied):
            return outcome
        missing = outcome.sums.present < action.dealt_to * context.ranks.size
        if source is not None and not source._completes_steps and (missing or tally.news):
            if failure := self._dealing.exchange(present=action.vote.present):
                return self._seating.failed(failure, spoiled=self._is_spoiled(action.vote))
            if source._step_is_empty() or (missing and not tally.weights.total):
                return _discarded(outcome)  # An update needs some samples.
        if outcome.sums.discard or self._dealing.error is not None or (missing and tally.by_place):
            return _discarded(outcome)
        with self._waiting():
            failed, failure = tally.agree_on_slots(self._seating.channel)
        if failed:
            return self._seating.failed(failure)
        if not tally.conclude():
            return _discarded(outcome)
        if (pooled := self._pooled) is not None:
            # The sums that are held have the gradients of a member that was lost since, but nothing else of it.
            if outcome.sums.present < pooled.present and (resent or tally.reduced):
                return _discarded(outcome)
            tally.weights = tally.weights if resent else pooled.weights
        self.checks.rates(context.sync)
        context.sync.scale = context.sync.weighing.scale_for(tally.weights)
        return outcome

    def _confirm(self, action: Sum) -> events.Event:
        sync, vote = self._context.sync, action.vote
        assert isinstance(sync, GradientAveraging)
        if self._pooled is None or not self._pooled.usable:
            action = dataclasses.replace(action, vote=vote._replace(discard=True))
        return self._send(action, sync.confirm, changed=vote.present and sync.has_changed)

    def _send(self, action: Sum, add_up: Callable[..., Votes], *, changed: bool = False) -> events.Event:
        sync, channel, vote = self._context.sync, self._seating.channel, self._with_redo(action.vote)
        assert isinstance(sync, GradientAveraging)
        news, by_place = vote.present and self._dealing.has_news, vote.present and self._has_split_work
        amounts = self.tally.own(channel, news=news, by_place=by_place, changed=changed)
        votes = self._votes(vote, action.rank, action.dealt_to, amounts)

        def wait() -> Votes:
            sums = add_up(channel, votes, self._context.position.commits, gives_buffers=vote.first)
            return sums._replace(amounts=self.tally.marked(sums.amounts, finite=sync.finite))

        return self._tally(wait)

    @property
    def _has_split_work(self) -> bool:
        """Without a source of data, the script's batches follow from its rank, and `salvage` accepts losing those."""
        has_sums = any(not slot.is_mean for slot in self.tally.reduction.given)
        return self._dealing.by_place and (self._context.source is not None or has_sums)

    def _is_spoiled(self, vote: Vote) -> bool:
        return self._context.ranks.any(vote.discard or self._has_split_work)[0]

    def _votes(self, vote: Vote, rank: int | None, dealt_to: int, amounts: Sequence[float] = ()) -> Votes:
        news = self._news()
        self._cast, self._amounts = (vote, news, dealt_to), len(amounts)
        ballot = cast(vote, news, leader=self._context.ranks.rank == 0)
        return Votes(ballot, reports.encode(self._context.source, rank, dealt_to), amounts)

    def _waiting(self) -> contextlib.AbstractContextManager[None]:
        # A member that is catching up waits out the others' whole step, which is no sign that they hang.
        return self._context.link.resting() if self._cast[0].catching_up else self._context.link.blocked()

    def _tally(self, wait: Callable[[], Votes]) -> events.Event:
        context, (vote, news, dealt_to) = self._context, self._cast
        wait_for_rows, self._roll_call = self._roll_call, None

        def wait_for_all() -> tuple[Votes, Reading]:
            return wait(), roll_call.read(wait_for_rows(), self._seating.group.rank) if wait_for_rows else Reading()

        with self._waiting():
            outcome, failure = attempt(wait_for_all)
            votes, reading = outcome or (Votes(Ballot(), [], [0] * self._amounts), Reading())
            own = [failure is not None, vote.discard or self._has_split_work, news.stop]
            failed, discarded, stop, *sums = self._sum_over_ranks([*own, *votes.ballot, *reading], votes.amounts)
        if failed:
            return self._seating.failed(failure, spoiled=discarded > 0)
        if wait_for_rows:
            self._reading = (self._seating.group, Reading(*sums[len(Ballot._fields) :]))
        self._reports = reports.decode(votes.table, dealt_to) if context.source else None
        return events.Tallied(Ballot(*sums[: len(Ballot._fields)]), Stop(stop))

    def _sum_over_ranks(self, whole: Sequence[int], amounts: Sequence[float]) -> list[int]:
        """Returns the sums of `whole`, and gives the tally those of `amounts`."""
        weighing = self._context.sync.weighing
        count, *sums = self._context.ranks.sum_floats([weighing.stated_count, *whole, *amounts])
        if amounts:
            weighing.hear(count)
            self.tally.hear(sums[len(whole) :])
        return [int(each) for each in sums[: len(whole)]]
