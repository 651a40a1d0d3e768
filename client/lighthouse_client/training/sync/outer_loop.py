"""The outer loop of LocalSGD and DiLoCo. A commit is one fragment's sync; the steps between them are local.

A sync belongs to the group that it was launched on. If that failed, it is sent again, whole, on the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lighthouse_client.protocol.ballot import Ballot
from lighthouse_client.training.collectives.group import Pending
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.sync.buckets import copy_all, plain, split_by_size, views_of
from lighthouse_client.training.sync.channel import Channel
from lighthouse_client.training.sync.diloco import LocalSGD
from lighthouse_client.training.sync.synchronizer import Synchronizer, Votes
from lighthouse_client.training.sync.tail import Tail


@dataclass
class _Flight:
    """A sync that has been sent."""

    channel: Channel
    fragment: int
    averages: list[torch.Tensor]
    tail: Tail
    pending: list[Pending]


class OuterLoop(Synchronizer):
    def __init__(self, state: TrainingState, bucket_mb: float, method: LocalSGD) -> None:
        super().__init__(state, bucket_mb)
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
        self._flight: _Flight | None = None
        self._begun = False
        self.state.parts["outer_loop"] = self

    def shared_weights(self) -> Sequence[torch.Tensor]:
        return [weight for fragment in self._global for weight in fragment]

    def layout(self) -> int:
        return self._layout_of(self.shared_weights(), self._description())

    def digest(self) -> int:
        self._take_initial_weights()
        return super().digest()

    def state_dict(self) -> dict[str, Any]:
        self._take_initial_weights()
        return {
            "schedule": self._description(),
            "global": self._global,
            "outer_optimizer": self._outer.state_dict() if self._outer else None,
        }

    def parameters_by_path(self) -> dict[tuple[Any, ...], torch.Tensor]:
        """The parameter that each entry of `state_dict()` is cut like, so that a save resumes on another sharding."""
        places = [(number, index) for number, fragment in enumerate(self._fragments) for index in range(len(fragment))]
        return {
            path: self._fragments[number][index]
            for position, (number, index) in enumerate(places)
            for path in (("global", number, index), ("outer_optimizer", "state", position))
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["schedule"] != self._description():
            raise StateError(f"the job syncs by {state['schedule']}, and this script by {self._description()}")
        self._flight, self._begun = None, True
        for own, received in zip(self._global, state["global"], strict=True):
            copy_all(own, received)
        if self._outer is not None:
            self._outer.load_state_dict(state["outer_optimizer"])

    def begin_step(self) -> None:
        self._take_initial_weights()
        self.watch_gradients()
        self.buffers.remember()

    def apply(self) -> None:
        self._begun = True
        if not self.weighing.share.samples:
            self.discard()

    @torch.no_grad()
    def send(self, channel: Channel, number: int, votes: Votes, commits: int, *, gives_buffers: bool) -> None:
        weights, fragment, group = self._global[number], self._fragments[number], channel.group
        if sum(each.requires_grad for each in self.state.parameters) > sum(map(len, self._fragments)):
            raise StateError("a parameter was unfrozen after the Replica was made, so it is in no fragment")
        averages, pending = list(weights), []
        for indices in split_by_size(weights, self.bucket_bytes):
            like = [weights[index] for index in indices]
            flat = torch.empty(sum(each.numel() for each in like), dtype=like[0].dtype, device=self.state.device)
            for index, view in zip(indices, views_of(flat, like), strict=True):
                averages[index] = view.copy_(plain(fragment[index]))
                if self._outer is not None:  # The outer gradient: how far this replica has moved, reversed.
                    view.neg_().add_(weights[index].to(view.device))
            pending.append(group.all_reduce(flat.div_(group.size), provisional=True))
        numbers = [*votes.ballot, *votes.table]
        tail = Tail([], self.buffers, len(numbers), self.state.device)
        pending.append(tail.launch(channel, numbers, (commits, self.layout()), gives_buffers=gives_buffers))
        self._flight = _Flight(channel, number, averages, tail, pending)

    def collect(self) -> Votes:
        """Wait for the sync that was sent. Raises PeerError."""
        flight, self._flight = self._flight, None
        assert flight is not None
        for pending in flight.pending:
            pending.wait()
        sums, size = flight.tail.read(flight.channel), len(Ballot._fields)
        self._flight = flight
        return Votes(Ballot(*map(int, sums[:size])), sums[size:])

    @torch.no_grad()
    def merge(self) -> None:
        flight, self._flight = self._flight, None
        assert flight is not None
        number, weights = flight.fragment, self._global[flight.fragment]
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

    @torch.no_grad()
    def keep_result(self) -> None:
        for fragment, weights in zip(self._fragments, self._global, strict=True):
            copy_all([plain(each) for each in fragment], weights)

    def close(self) -> None:
        super().close()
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
        if not self._begun:
            for fragment, weights in zip(self._fragments, self._global, strict=True):
                copy_all(weights, [plain(each) for each in fragment])
