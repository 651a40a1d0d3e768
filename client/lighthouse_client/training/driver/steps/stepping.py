"""What the steps of both algorithms share: opening and ending one, casting a ballot, and agreeing on the sums."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lighthouse_client.protocol import actions, events
from lighthouse_client.protocol.ballot import Ballot, News, Stop, Vote, cast
from lighthouse_client.protocol.roll_call import Reading, Row
from lighthouse_client.training.data.source import Reports
from lighthouse_client.training.driver.context import Context
from lighthouse_client.training.driver.dealing import Dealing
from lighthouse_client.training.driver.rolling import Rolling
from lighthouse_client.training.driver.saving import Saving
from lighthouse_client.training.driver.seating import Seating, attempt
from lighthouse_client.training.driver.steps import reports
from lighthouse_client.training.driver.steps.auditing import Auditing
from lighthouse_client.training.driver.steps.checks import Checks
from lighthouse_client.training.driver.steps.tally import Tally
from lighthouse_client.training.sync.reduction import Values
from lighthouse_client.training.sync.synchronizer import Votes
from lighthouse_client.training.sync.weighing import ABSENT, Share

Calls = dict[type[actions.Action], Callable[[Any], Any]]


class Parts(NamedTuple):
    """The parts of the driver that steps work with."""

    context: Context
    seating: Seating
    saving: Saving
    rolling: Rolling
    dealing: Dealing
    update: Callable[[], object] | None


class Stepping(ABC):
    def __init__(self, parts: Parts) -> None:
        self._context, self._seating, self._saving, self._rolling, self._dealing, self._update = parts
        self.deal: actions.Deal | None = None
        """The script's place in the present step, or the last."""
        self.is_audit = False
        self.tally = Tally(self._context)
        self.checks = Checks(self._context)
        self._auditing = Auditing(self._context, self._seating, self._dealing)
        self._roll_call: Callable[[], tuple[list[Row], Reading]] | None = None
        self._cast: tuple[Vote, News, int] = (Vote(), News(), 1)  # The ballot that is out, and its table's rows.
        self._amounts = 0  # How many are out with it.
        self._reports: Reports | None = None
        self._opened_at: float | None = None  # Of a step that the script is doing in a quorum.
        self._waited_s = 0.0  # The process's total when that step opened.
        self._applied = False
        self._process_seed = torch.initial_seed()  # A script may seed its ranks apart.

    def calls(self) -> Calls:
        """What carries out each of the machine's actions that concern steps."""
        return {
            actions.Open: self.open,
            actions.Apply: self.apply,
            actions.Discard: self.discard,
            actions.Audit: self._auditing.exchange,
            actions.ReportWrongGradients: self._auditing.report,
            actions.Check: self._check,
            actions.KeepResult: lambda action: self._context.sync.keep_result(),
        }

    def open(self, action: actions.Open) -> None:
        context, deal, share = self._context, action.deal, ABSENT
        in_quorum = deal is not None and deal.quorum_id > 0
        self._opened_at = time.monotonic() if in_quorum and not action.audit else None
        self._waited_s, self.is_audit = context.link.pace.waited_s, action.audit
        if in_quorum:
            self.checks.begin_step()
            # Weights that are not finite show in the next gradient, which saves reading them after every update.
            if self.tally.take_alarm() or action.row is not None:
                self.checks.weights()
        self._start_roll_call(action.row)
        if deal is not None:
            self.deal = deal
            share = self._share_in(deal)
        context.sync.weighing.begin(share, context.ranks.size)
        self.tally.reduction.give(None, None)
        self._begin(action, in_quorum=in_quorum)
        if action.audit and deal is not None:
            self._auditing.begin()

    def prepare_commit(self, ok: bool, means: Values, sums: Values) -> None:
        self.tally.reduction.give(means, sums)
        if ok:
            self.checks.parameters()
        if ok and self._shares_gradients and not self.is_audit:
            self.checks.buffers()
        self._context.sync.conclude()

    def apply(self, action: actions.Apply) -> None:
        self._context.sync.apply()
        self._context.link.end_step(self.tally.reduced.get("loss"))
        self._applied = True
        if action.salvaged and self._opened_at is not None:
            self._context.link.add(salvaged_steps=1)
        self.checks.note_commit(shares_gradients=self._shares_gradients)

    def discard(self, action: actions.Discard) -> None:
        self._auditing.end()
        self._context.sync.discard()
        self._context.link.pace.end_step()
        if self._context.source is not None:
            self._context.source._forget_step()
        self.tally.reduced = {}
        self._reports, self.is_audit = None, False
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

    @property
    def _shares_gradients(self) -> bool:
        return False

    @abstractmethod
    def _begin(self, action: actions.Open, *, in_quorum: bool) -> None: ...

    def _check(self, action: actions.Check) -> events.Event:
        return self._seating.compare(action.row)[0]

    def _share_in(self, deal: actions.Deal) -> Share:
        self._dealing.begin_step()
        if (source := self._context.source) is None or self.is_audit:
            return Share(1, deal.size)
        try:
            with self._dealing.loading():
                share = Share(*source._count())
            source._seed_step(self._process_seed)
            return share
        except Exception as error:
            self._dealing.error = error
            return ABSENT

    def _start_roll_call(self, row: Row | None, fragment: int | None = None) -> None:
        self._roll_call = None
        if row is not None and self._seating.group.size > 1:
            self._roll_call = self._seating.start_roll_call(row, fragment)

    def _news(self) -> News:
        link, quorum_id = self._context.link, self._seating.quorum.quorum_id
        heard = (link.stop, link.wants_quorum(quorum_id), link.min_replicas)
        return News(*heard, *self._saving.news(), self._rolling.pieces_left)

    def _with_redo(self, vote: Vote) -> Vote:
        return vote._replace(discard=True) if self._context.sync.weighing.needs_redo else vote

    def _votes(self, vote: Vote, rank: int | None, dealt_to: int, amounts: Sequence[float]) -> Votes:
        news = self._news()
        self._cast, self._amounts = (vote, news, dealt_to), len(amounts)
        ballot = cast(vote, news, leader=self._context.ranks.rank == 0)
        return Votes(ballot, reports.encode(self._context.source, rank, dealt_to), amounts)

    def _waiting(self) -> contextlib.AbstractContextManager[None]:
        # A member that is catching up waits out the others' whole step, which is no sign that they hang.
        return self._context.link.resting() if self._cast[0].catching_up else self._context.link.blocked()

    def _tally(self, wait: Callable[[], Votes], *, spoiled: bool = False) -> tuple[events.Event, list[float]]:
        """Gives Tallied or Failed, and the amounts' sums over all ranks. `spoiled`: a failure costs the whole step."""
        context, (vote, news, dealt_to) = self._context, self._cast
        wait_for_rows, self._roll_call = self._roll_call, None

        def wait_for_all() -> tuple[Votes, Reading]:
            return wait(), wait_for_rows()[1] if wait_for_rows else Reading()

        with self._waiting():
            outcome, failure = attempt(wait_for_all)
            votes, reading = outcome or (Votes(Ballot(), [], [0] * self._amounts), Reading())
            own = [failure is not None, vote.discard or spoiled, news.stop, *votes.ballot, *reading]
            (failed, discarded, stop, *sums), amounts = self._sum_over_ranks(own, votes.amounts)
        if failed:
            return self._seating.failed_with_roll_call(failure, spoiled=discarded > 0), []
        self._reports = reports.decode(votes.table, dealt_to) if context.source else None
        ballot, reading = Ballot(*sums[: len(Ballot._fields)]), Reading(*sums[len(Ballot._fields) :])
        return events.Tallied(ballot, Stop(stop), reading), amounts

    def _sum_over_ranks(self, whole: Sequence[int], amounts: Sequence[float]) -> tuple[list[int], list[float]]:
        weighing = self._context.sync.weighing
        count, *sums = self._context.ranks.sum_floats([weighing.stated_count, *whole, *amounts])
        if amounts:
            weighing.hear(count)
        return [int(each) for each in sums[: len(whole)]], sums[len(whole) :]
