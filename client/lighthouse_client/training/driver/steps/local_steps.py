"""The steps of LocalSGD and DiLoCo, which need only this replica's ranks, and the syncs between them."""

from typing import Any

from lighthouse_client.protocol import actions, events
from lighthouse_client.protocol.ballot import Ballot, Stop, cast
from lighthouse_client.training.driver.steps.meeting import Meetings
from lighthouse_client.training.driver.steps.stepping import Calls, Parts, Stepping
from lighthouse_client.training.state.tensors import all_finite
from lighthouse_client.training.sync.outer_loop import OuterLoop
from lighthouse_client.training.sync.synchronizer import Votes


class LocalSteps(Stepping):
    def __init__(self, parts: Parts, outer_loop: OuterLoop) -> None:
        super().__init__(parts)
        self._outer_loop = outer_loop
        self._meetings = Meetings(parts.context, parts.seating, outer_loop.hand_in_s)
        self._notes: Any = None  # Of the sync that was last collected.

    def calls(self) -> Calls:
        own: Calls = {
            actions.Confer: self._confer,
            actions.Skip: self._skip,
            actions.Call: self._meetings.call,
            actions.Meet: self._meetings.meet,
            actions.Send: self._send,
            actions.Collect: self._collect,
            actions.Merge: self._merge,
        }
        return super().calls() | own

    def _begin(self, action: actions.Open, *, in_quorum: bool) -> None:
        self._outer_loop.begin_step()

    def _confer(self, action: actions.Confer) -> events.Tallied:
        context, tally, news = self._context, self.tally, self._news()
        ballot = cast(self._with_redo(action.vote), news, leader=context.ranks.rank == 0)
        finite = all_finite(each.grad for each in context.state.parameters if each.grad is not None)
        own = [news.stop, self._meetings.called, *ballot]
        (stop, called, *sums), amounts = self._sum_over_ranks(own, tally.marked(tally.own(self), finite=finite))
        tally.hear(amounts)
        ballot = Ballot(*sums)
        if not ballot.discard:
            if tally.is_spoiled:
                tally.leave_out_if_bad(finite=finite)
                tally.hear(self._sum_over_ranks([], tally.own(self))[1])
            tally.agree_on_slots(None)
            ballot = ballot._replace(discard=not tally.conclude())
            context.sync.weighing.settle_alone(tally.weights)
        return events.Tallied(ballot, Stop(stop), called=called)

    def _skip(self, action: actions.Skip) -> events.Skipped:
        """With no gradients an optimizer does nothing, and a scheduler keeps up with the other members'."""
        assert self._update is not None
        self._context.state.drop_gradients()
        self._rolling.pause()
        self._update()
        self._rolling.resume()
        if self._context.source is not None and action.deal is not None:
            self.deal = action.deal
            self._context.source._skip()
        return events.Skipped(self._context.data_ended)

    def _send(self, action: actions.Send) -> None:
        self._rolling.stop()
        if action.on_schedule:
            self._meetings.attend_in_passing()
        self._start_roll_call(action.row)
        vote, channel, commits = action.vote, self._seating.channel, self._context.position.commits
        votes = self._votes(vote, action.rank, action.trainers)._replace(
            notes=self._dealing.note(stays=not vote.leaving)
        )
        self._outer_loop.send(channel, action.fragment, votes, commits, gives_buffers=vote.gives_buffers)

    def _collect(self, action: actions.Collect) -> events.Event:
        def wait() -> Votes:
            votes = self._outer_loop.collect()
            self._notes = votes.notes
            return votes

        with self._meetings.within_grace(action.leaving):
            outcome, _ = self._tally(wait)
            self._rolling.wait()
        self._meetings.end(outcome)
        return outcome

    def _merge(self, action: actions.Merge) -> events.Merged:
        self._outer_loop.merge()
        reports, self._reports = self._reports, None
        if self._context.source is not None and reports is not None:
            self._dealing.hear(self._context.ranks.broadcast(self._notes))
            self._context.source._share(reports)
        return events.Merged(self._context.data_ended)
