"""Steps and syncs: casting this rank's ballot, waiting for the sums, and agreeing on them with the other ranks."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from lighthouse_client.protocol import actions, events, roll_call
from lighthouse_client.protocol.ballot import Ballot, News, Stop, Vote, cast
from lighthouse_client.protocol.roll_call import Reading, Row
from lighthouse_client.training.data.source import Reports
from lighthouse_client.training.driver import reports
from lighthouse_client.training.driver.context import Context
from lighthouse_client.training.driver.rolling import Rolling
from lighthouse_client.training.driver.saving import Saving
from lighthouse_client.training.driver.seating import Seating, attempt
from lighthouse_client.training.errors import ReplicaError
from lighthouse_client.training.sync.averaging import GradientAveraging
from lighthouse_client.training.sync.outer_loop import OuterLoop
from lighthouse_client.training.sync.synchronizer import ABSENT, Share, Votes

_BOW_OUT_S = 30.0  # Beyond this, the others' step is cheaper to redo than to wait for.


class Stepping:
    def __init__(self, context: Context, seating: Seating, saving: Saving, rolling: Rolling) -> None:
        self.deal: actions.Deal | None = None
        """The script's place in the present step, or the last."""
        self._context = context
        self._seating = seating
        self._saving = saving
        self._rolling = rolling
        self._roll_call: Callable[[], list[Row]] | None = None
        self._cast: tuple[Vote, News, int] = (Vote(), News(), 1)  # The ballot that is out, and its table's rows.
        self._reports: Reports | None = None
        self._opened_at: float | None = None  # Of a step that the script is doing in a quorum.
        self._applied = False

    @property
    def _outer_loop(self) -> OuterLoop:
        assert isinstance(self._context.sync, OuterLoop)
        return self._context.sync

    def open(self, action: actions.Open) -> None:
        context, deal, share = self._context, action.deal, ABSENT
        in_quorum = deal is not None and deal.quorum_id > 0
        self._opened_at = time.monotonic() if in_quorum else None
        self._start_roll_call(action.row)
        if deal is not None:
            self.deal = deal
            share = Share(*context.source._count()) if context.source else Share(1, deal.size)
        if isinstance(context.sync, GradientAveraging):
            context.sync.begin_step(self._seating.group if in_quorum else None, share, audit=action.row is not None)
        else:
            self._outer_loop.begin_step(share)

    def exchange(self, action: actions.Exchange) -> events.Event:
        context, sync, vote = self._context, self._context.sync, action.vote
        assert isinstance(sync, GradientAveraging)
        votes = self._votes(vote, action.rank, action.dealt_to)

        def wait() -> Votes:
            return sync.exchange(self._seating.channel, votes, context.position.commits, gives_buffers=vote.first)

        if not vote.leaving:
            return self._tally(wait)
        try:
            with self._giving_up_after(_BOW_OUT_S):
                return self._tally(wait)
        except ReplicaError as error:  # The other ranks have gone ahead.
            return events.Failed(str(error))

    def confer(self, action: actions.Confer) -> events.Tallied:
        news = self._news()
        ballot = cast(action.vote, news, leader=self._context.ranks.rank == 0)
        stop, *sums = self._context.ranks.sum([news.stop, *ballot])
        return events.Tallied(Ballot(*sums), Stop(stop))

    def apply(self, action: actions.Apply) -> None:
        self._context.sync.apply()
        self._context.link.advance()
        self._applied = True
        if action.salvaged and self._opened_at is not None:
            self._context.link.add(salvaged_steps=1)

    def discard(self, action: actions.Discard) -> None:
        self._context.sync.discard()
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
            self._context.link.add(committed_s=time.monotonic() - self._opened_at)
        self._opened_at = None

    def send(self, action: actions.Send) -> None:
        self._start_roll_call(action.row)
        votes, commits = self._votes(action.vote, action.deal.rank, action.deal.size), self._context.position.commits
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

    def _votes(self, vote: Vote, rank: int | None, dealt_to: int) -> Votes:
        news = self._news()
        self._cast = (vote, news, dealt_to)
        ballot = cast(vote, news, leader=self._context.ranks.rank == 0)
        return Votes(ballot, reports.encode(self._context.source, rank, dealt_to))

    def _tally(self, wait: Callable[[], Votes]) -> events.Event:
        context, (vote, news, dealt_to) = self._context, self._cast
        wait_for_rows, self._roll_call = self._roll_call, None

        def wait_for_all() -> tuple[Votes, Reading]:
            return wait(), roll_call.read(wait_for_rows(), self._seating.group.rank) if wait_for_rows else Reading()

        # A member that is catching up waits out the others' whole step, which is no sign that they hang.
        with contextlib.nullcontext() if vote.catching_up else context.link.blocked():
            outcome, failure = attempt(wait_for_all)
            votes, reading = outcome or (Votes(Ballot(), []), Reading())
            own = [failure is not None, vote.discard, news.stop]
            failed, discarded, stop, *sums = context.ranks.sum([*own, *votes.ballot, *reading])
        if failed:
            return self._seating.failed(failure, spoiled=discarded > 0)
        ballot = Ballot(*sums[: len(Ballot._fields)])
        if ballot.save_failed and vote.saver:
            self._saving.note_handover()
        self._reports = reports.decode(votes.table, dealt_to) if context.source else None
        return events.Tallied(ballot, Stop(stop), Reading(*sums[len(Ballot._fields) :]))

    @contextlib.contextmanager
    def _giving_up_after(self, seconds: float) -> Iterator[None]:
        group = self._seating.group

        def give_up() -> None:
            group.abort("this replica is leaving")
            self._context.ranks.close()

        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
