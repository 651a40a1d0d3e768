"""The outer loop of LocalSGD and DiLoCo. A commit is one fragment's sync; the steps between them are local.

Invariants:
- Which fragment is synced, and after which step, follows from the committed state alone.
- Quorums change only at the step where a sync is due to end. So members of one state are at one step.
- A sync belongs to the group that it was launched on. If that failed, it is sent again, whole, on the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lighthouse_client.training.collectives.group import Pending
from lighthouse_client.training.driver.link import JOB_PREEMPTED
from lighthouse_client.training.driver.membership import Membership
from lighthouse_client.training.errors import PeerError, StateError
from lighthouse_client.training.sync.buckets import Tail, copy_all, plain, split_by_size, views_of
from lighthouse_client.training.sync.diloco import LocalSGD
from lighthouse_client.training.sync.synchronizer import Synchronizer
from lighthouse_client.training.sync.voting import Departure, Vote


@dataclass
class _Flight:
    vote: Vote
    averages: list[torch.Tensor]
    tail: Tail
    pending: list[Pending]


class OuterLoop(Synchronizer):
    def __init__(self, membership: Membership, method: LocalSGD) -> None:
        super().__init__(membership)
        self._schedule, self._mixing = method._schedule, method._mixing
        self._fragments = method._split(self.state.parameters)
        # In 32 bits at least: an outer step is too small for a 16-bit weight to register.
        self._global = [
            [
                each.detach().to(torch.promote_types(each.dtype, torch.float32), copy=True)
                for each in map(plain, fragment)
            ]
            for fragment in self._fragments
        ]
        self._outer = method._outer_optimizer and method._outer_optimizer(list(self.shared_weights()))
        self._steps = 0
        self._origin = (0, 0)  # The step and the sync from which the schedule runs: where the job last finished.
        self._idle = False
        self._flight: _Flight | None = None
        self._begun = False
        self.state.parts["outer_loop"] = self

    @property
    def step(self) -> int:
        return self._steps

    def commits_for(self, steps: int) -> int:
        first_step, first_sync = self._origin
        return first_sync + self._schedule.syncs_for(max(steps - first_step, 0))

    def shared_weights(self) -> Sequence[torch.Tensor]:
        return [weight for fragment in self._global for weight in fragment]

    def layout(self) -> int:
        return self._digest_of(self.shared_weights(), self._description())

    def fingerprint(self) -> tuple[int, int]:
        self._take_initial_weights()
        return super().fingerprint()

    def state_dict(self) -> dict[str, Any]:
        self._take_initial_weights()
        return {
            "schedule": self._description(),
            "steps": self._steps,
            "origin": self._origin,
            "global": self._global,
            "outer_optimizer": self._outer.state_dict() if self._outer else None,
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["schedule"] != self._description():
            raise StateError(f"the job syncs by {state['schedule']}, and this script by {self._description()}")
        self._steps, self._origin, self._flight, self._begun = state["steps"], state["origin"], None, True
        for own, received in zip(self._global, state["global"], strict=True):
            copy_all(own, received)
        if self._outer is not None:
            self._outer.load_state_dict(state["outer_optimizer"])

    def begin_step(self, weight: float, last: bool) -> None:
        self._idle = not weight
        self.buffers.remember()

    def commit(self, ok: bool) -> bool:
        """The other replicas are not asked, so a discarded step is this replica's alone."""
        membership = self.membership
        assert membership.seat is not None
        quorum = membership.seat[0]
        # Nobody knows who else is leaving, so whoever may be among the last saves.
        stop = membership.link.stop
        needed = stop == JOB_PREEMPTED or quorum.replica_world_size <= membership.link.min_replicas
        discards, stop, saves = membership.ranks.sum([not ok, stop, stop > 0 and (needed or quorum.replica_rank == 0)])
        if stop:
            self.departure = Departure(stop, announced=False, saves=saves > 0)
        if discards or self._idle:
            self.buffers.restore()
            self.state.drop_gradients()
        if not discards:
            self._steps += 1
            membership.link.advance()
        return not discards

    @torch.no_grad()
    def settle(self, steps: int | None) -> bool:
        sync = self.membership.step - self._origin[1]
        number, sends_at = sync % len(self._fragments), self._origin[0] + self._schedule.sends_at(sync)
        at_the_end = steps is not None and self._steps >= steps
        last = steps is not None and self.membership.step + 1 >= self.commits_for(steps)
        if self._flight is None and (self._steps >= sends_at or at_the_end):
            self._flight = self._send(number, last)
        if self._flight is None or not (self._steps >= sends_at + self._schedule.delay or at_the_end):
            return False
        flight, self._flight = self._flight, None
        try:
            with self.membership.link.blocked():
                for pending in flight.pending:
                    pending.wait()
        except PeerError:
            self._conclude(flight.vote, None)
            return True
        if self._conclude(flight.vote, flight.tail.counts()):
            self._apply(number, flight)
            if last:
                self._origin = (self._steps, self.membership.step)
        return True

    @torch.no_grad()
    def finish(self) -> None:
        for fragment, weights in zip(self._fragments, self._global, strict=True):
            copy_all([plain(each) for each in fragment], weights)

    def close(self) -> None:
        self._flight = None

    def _description(self) -> dict[str, Any]:
        sizes = [len(fragment) for fragment in self._fragments]
        kind = type(self._outer).__name__ if self._outer else None
        return {
            "sync_every": self._schedule.sync_every,
            "delay": self._schedule.delay,
            "fragments": sizes,
            "outer": kind,
        }

    @torch.no_grad()
    def _take_initial_weights(self) -> None:
        """Up to the first step, the script may still load or change the model's weights."""
        if not self._begun and self._steps == 0:
            for fragment, weights in zip(self._fragments, self._global, strict=True):
                copy_all(weights, [plain(each) for each in fragment])

    def _send(self, number: int, last: bool) -> _Flight:
        options = self.membership.options
        weights, fragment = self._global[number], self._fragments[number]
        if sum(each.requires_grad for each in self.state.parameters) > sum(map(len, self._fragments)):
            raise StateError("a parameter was unfrozen after the Replica was made, so it is in no fragment")
        vote = self._open_vote(options.digest_every > 0 and number == 0)
        averages, pending = list(weights), []
        for indices in split_by_size(weights, round(options.bucket_mb * 2**20)):
            like = [weights[index] for index in indices]
            flat = torch.empty(sum(each.numel() for each in like), dtype=like[0].dtype, device=self.state.device)
            for index, view in zip(indices, views_of(flat, like), strict=True):
                averages[index] = view.copy_(plain(fragment[index]))
                if self._outer is not None:  # The outer gradient: how far this replica has moved, reversed.
                    view.neg_().add_(weights[index].to(view.device))
            pending.append(vote.group.all_reduce(flat.div_(vote.group.size)))
        tail = Tail([], self.buffers, 0, self.state.device)
        tail.fill(vote.ballot(self.layout(), last=last), vote.group.rank == 0)
        return _Flight(vote, averages, tail, [*pending, vote.group.all_reduce(tail.flat)])

    def _apply(self, number: int, flight: _Flight) -> None:
        weights = self._global[number]
        if self._outer is None:
            copy_all(weights, flight.averages)
        else:
            for weight, average in zip(weights, flight.averages, strict=True):
                weight.grad = average.to(weight.device)
            self._outer.step()
            self._outer.zero_grad(set_to_none=True)
        for parameter, weight in zip(map(plain, self._fragments[number]), weights, strict=True):
            parameter.copy_(torch.lerp(weight, parameter.to(weight.dtype), self._mixing) if self._mixing else weight)
        flight.tail.adopt_buffers()
