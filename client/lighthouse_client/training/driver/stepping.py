"""Steps and syncs: casting this rank's ballot, waiting for the sums, and agreeing on them with the other ranks."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence

from lighthouse_client.protocol import actions, events, roll_call
from lighthouse_client.protocol.ballot import Ballot, News, Stop, Vote, cast
from lighthouse_client.protocol.roll_call import Reading, Row
from lighthouse_client.training.data.source import Reports
from lighthouse_client.training.driver import reports
from lighthouse_client.training.driver.checks import Checks
from lighthouse_client.training.driver.context import Context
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
from lighthouse_client.training.sync.weighing import ABSENT, Share

_BOW_OUT_S = 30.0  # Beyond this, the others' step is cheaper to redo than to wait for.


def _discarded(outcome: events.Tallied) -> events.Tallied:
    return dataclasses.replace(outcome, sums=outcome.sums._replace(discard=1))


class Stepping:
    def __init__(self, context: Context, seating: Seating, saving: Saving, rolling: Rolling) -> None:
        self.deal: actions.Deal | None = None
        """The script's place in the present step, or the last."""
        self.tally = Tally(context)
        self.checks = Checks(context)
        self._context = context
        self._seating = seating
        self._saving = saving
        self._rolling = rolling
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
        if deal is not None:
            self.deal = deal
            share = Share(*context.source._count()) if context.source else Share(1, deal.size)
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

    def exchange(self, action: actions.Exchange) -> events.Event:
        if not action.vote.present:
            self._context.sync.weighing.begin(ABSENT, self._context.ranks.size)
            self.tally.reduction.give(None, None)
        if not action.vote.leaving:
            return self._average(action)
        group = self._seating.group

        def give_up() -> None:
            group.abort("this replica is leaving")
            self._context.ranks.close()

        try:
            with giving_up_after(_BOW_OUT_S, give_up):
                return self._average(action)
        except ReplicaError as error:  # The other ranks have gone ahead.
            return events.Failed(str(error))

    def confer(self, action: actions.Confer, called: int) -> events.Tallied:
        context, tally, news = self._context, self.tally, self._news()
        ballot = cast(self._with_overflow(action.vote), news, leader=context.ranks.rank == 0)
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
        self._outer_loop.send(self._seating.channel, action.fragment, votes, commits, gives_buffers=action.vote.first)

    def collect(self, action: actions.Collect) -> events.Event:
        return self._tally(self._outer_loop.collect)

    def merge(self, action: actions.Merge) -> events.Merged:
        self._outer_loop.merge()
        reports_of_sync, self._reports = self._reports, None
        if self._context.source is not None and reports_of_sync is not None:
            self._context.source._share(reports_of_sync)
        return events.Merged(self._context.data_ended)

    def keep_result(self, action: actions.KeepResult) -> None:
        if isinstance(self._context.sync, OuterLoop):
            self._context.sync.keep_result()

    def _start_roll_call(self, row: Row | None) -> None:
        if row is not None and self._seating.group.size > 1:
            self._roll_call = self._seating.start_roll_call(row)

    def _news(self) -> News:
        link, quorum_id = self._context.link, self._seating.quorum.quorum_id
        heard = (link.stop, link.wants_quorum(quorum_id), link.min_replicas)
        return News(*heard, *self._saving.news(), self._rolling.pieces_left)

    def _with_overflow(self, vote: Vote) -> Vote:
        return vote._replace(discard=True) if self._context.sync.weighing.may_have_overflowed else vote

    def _average(self, action: actions.Exchange) -> events.Event:
        """One round of sums decides a plain step. Whatever else a step needs also comes before the decision."""
        context, tally = self._context, self.tally
        assert isinstance(context.sync, GradientAveraging)
        outcome = self._send_gradients(action)
        if isinstance(outcome, events.Tallied) and not outcome.sums.discard and tally.needs_second_round:
            tally.leave_out_if_bad()
            reading, outcome = outcome.reading, self._send_gradients(action)
            if isinstance(outcome, events.Tallied):
                outcome = dataclasses.replace(outcome, reading=reading)
        if not isinstance(outcome, events.Tallied) or outcome.sums.discard:
            return outcome
        somebody_is_missing = outcome.sums.present < action.dealt_to * context.ranks.size
        if context.source is not None and somebody_is_missing and not tally.weights.total:
            return _discarded(outcome)  # All samples were that member's, and an update needs some.
        with self._waiting():
            failed, failure = tally.agree_on_slots(self._seating.channel)
        if failed:
            return self._seating.failed(failure)
        self.checks.rates(context.sync)
        context.sync.scale = context.sync.weighing.scale_for(tally.weights)
        return outcome if tally.conclude() else _discarded(outcome)

    def _send_gradients(self, action: actions.Exchange) -> events.Event:
        sync, channel, vote = self._context.sync, self._seating.channel, self._with_overflow(action.vote)
        assert isinstance(sync, GradientAveraging)
        votes = self._votes(vote, action.rank, action.dealt_to, self.tally.own(channel))

        def wait() -> Votes:
            sums = sync.exchange(channel, votes, self._context.position.commits, gives_buffers=vote.first)
            return sums._replace(amounts=self.tally.marked(sums.amounts, finite=sync.finite))

        return self._tally(wait)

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
            own = [failure is not None, vote.discard, news.stop]
            failed, discarded, stop, *sums = self._sum_over_ranks([*own, *votes.ballot, *reading], votes.amounts)
        if failed:
            return self._seating.failed(failure, spoiled=discarded > 0)
        ballot = Ballot(*sums[: len(Ballot._fields)])
        if ballot.save_failed and vote.saver:
            self._saving.note_handover()
        self._reports = reports.decode(votes.table, dealt_to) if context.source else None
        return events.Tallied(ballot, Stop(stop), Reading(*sums[len(Ballot._fields) :]))

    def _sum_over_ranks(self, whole: Sequence[int], amounts: Sequence[float]) -> list[int]:
        """Returns the sums of `whole`, and gives the tally those of `amounts`."""
        weighing = self._context.sync.weighing
        count, *sums = self._context.ranks.sum_floats([weighing.stated_count, *whole, *amounts])
        if amounts:
            weighing.hear(count)
            self.tally.hear(sums[len(whole) :])
        return [int(each) for each in sums[: len(whole)]]
