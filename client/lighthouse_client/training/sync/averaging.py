"""Data-parallel training: gradients are averaged on every step, bucket by bucket, during the backward pass.

Invariants:
- Every member launches the same buckets in the same order, whichever of its parameters got a gradient.
- The script's gradients change only once the step is committed, so a pass can always be sent again.
- Nothing raises out of a hook: the ranks of a replica must finish their own collectives whatever a peer does.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import NamedTuple

import torch

from lighthouse_client.connection import logger
from lighthouse_client.protocol.ballot import Ballot
from lighthouse_client.training.collectives.group import Group, Pending
from lighthouse_client.training.errors import PeerError, StateError
from lighthouse_client.training.state.tensors import all_finite, checksum_all
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.sync.buckets import copy_all, plain, split_by_size, views_of
from lighthouse_client.training.sync.channel import Channel
from lighthouse_client.training.sync.synchronizer import Synchronizer, Votes
from lighthouse_client.training.sync.tail import Tail

_AUDITED_FIRST_STEPS = 3


@dataclass
class _Bucket:
    parameters: list[torch.Tensor]
    flat: torch.Tensor
    views: list[torch.Tensor]
    ready: set[int] = field(default_factory=set)
    sent: list[object] = field(default_factory=list)
    weight: float = 0.0

    def fill(self, weight: float) -> None:
        self.weight = weight
        gradients = [parameter.grad for parameter in self.parameters]
        given = [(view, each) for view, each in zip(self.views, gradients, strict=True) if each is not None]
        if len(given) < len(gradients) or not weight:  # The loss of an empty batch is NaN, and 0 times that is too.
            self.flat.zero_()
        if weight:
            copy_all([view for view, _ in given], [plain(each) for _, each in given])
            self.flat.mul_(weight)

    def versions(self, audit: bool) -> list[object]:
        """Differs once a gradient has changed. A change through `.data` shows only in an audit, which reads them."""
        gradients = [parameter.grad for parameter in self.parameters]
        marks = [None if each is None else (id(each), each._version + plain(each)._version) for each in gradients]
        return [*marks, audit and checksum_all(each for each in gradients if each is not None)]

    def spread(self, used: Sequence[float], scale: float) -> None:
        """A parameter that no member used keeps no gradient, so that the optimizer passes it over."""
        if scale != 1:
            self.flat.mul_(scale)
        targets, sources = [], []
        for parameter, view, users in zip(self.parameters, self.views, used, strict=True):
            if not (users and scale):
                parameter.grad = None
                continue
            if (gradient := parameter.grad) is None:
                gradient = parameter.grad = torch.zeros_like(parameter)
            targets.append(plain(gradient))
            sources.append(view)
        copy_all(targets, sources)


class _Counts(NamedTuple):
    """The averaging's own numbers in the tail."""

    changed: float
    """A gradient has changed since its bucket was sent."""
    stale: float
    """A parameter was frozen or unfrozen in this step, so the buckets are out of date."""


class GradientAveraging(Synchronizer):
    def __init__(self, state: TrainingState, bucket_mb: float) -> None:
        super().__init__(state, bucket_mb)
        if any(getattr(module, "sparse", False) is True for module in self.state.model.modules()):
            raise StateError("sparse gradients cannot be averaged; make the embedding with sparse=False")
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._group: Group | None = None  # In which the backward pass launches buckets.
        self._pending: list[Pending] = []
        self._overlap = True
        self._spoiled = False
        self._attempts = 0
        self._audit = False
        self.scale = 1.0
        """What turns the sums into the gradients to apply. 0: there are none."""
        self.finite = True
        """Whether the last sums are."""
        self._users: list[float] = []
        self._arrange()

    def shared_weights(self) -> Sequence[torch.Tensor]:
        return self.state.parameters

    def layout(self) -> int:
        return self._layout if self._trainable == self._now_trainable() else self._describe()

    def begin_step(self, group: Group | None, *, audit: bool) -> None:
        """`audit`: read the gradients again at the commit, to see changes that left no other trace."""
        if self._spoiled or self._trainable != self._now_trainable():
            self._arrange()
        self._group, self._pending = group, []
        for bucket in self._buckets:
            bucket.ready.clear()
        self._attempts += group is not None
        self._audit = audit or self._attempts <= _AUDITED_FIRST_STEPS
        self.buffers.remember()

    @torch.no_grad()
    def exchange(self, channel: Channel, votes: Votes, commits: int, *, gives_buffers: bool) -> Votes:
        """Sum the gradients and the votes. After a PeerError, it can be called again with another channel."""
        self._group = None
        if votes.ballot.present:
            self.state.check_not_unscaled()
        else:
            # Buckets that have gone already hold gradients of a step that this member will not finish.
            votes = votes._replace(ballot=votes.ballot._replace(discard=votes.ballot.discard or bool(self._pending)))
        if self._spoiled:
            self._arrange()
        stale = self._trainable != self._now_trainable()
        gone = self._buckets[: len(self._pending)]
        changed = any(bucket.sent != bucket.versions(self._audit) for bucket in gone)
        reweighted = any(bucket.weight != self.weighing.weight for bucket in gone)
        if gives_buffers and votes.ballot.present and self.weighing.distrusts_batch:
            self.buffers.restore()
        counts, sums = self._sum(channel, votes, commits, (changed or reweighted, stale), gives_buffers)
        if (counts.changed or counts.stale) and not sums.ballot.discard:
            if changed and self._overlap:
                logger.info("gradients changed after the backward pass, so they are now averaged in commit() alone")
                self._overlap = False
            if stale:
                self._arrange()
            elif counts.stale:
                channel.fail("the other members now train other parameters, and this one has not run their step")
            counts, sums = self._sum(channel, votes, commits, (False, False), gives_buffers)
        self.finite = all_finite([*(bucket.flat for bucket in self._buckets), self._tail.data])
        return sums

    @torch.no_grad()
    def apply(self) -> None:
        start = 0
        for bucket in (*self._buckets, self._tail_bucket):
            bucket.spread(self._users[start : start + len(bucket.parameters)], self.scale)
            start += len(bucket.parameters)
        self._tail.adopt_buffers()

    def discard(self) -> None:
        self._group = None
        self._spoiled = self._spoiled or bool(self._pending)
        super().discard()

    def close(self) -> None:
        self._group = None
        super().close()

    def _now_trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.state.parameters]

    def _describe(self) -> int:
        return self._layout_of([plain(each) for each in self.state.parameters], self._now_trainable())

    def _arrange(self) -> None:
        """Lay the buckets out anew, in fresh memory. The first parameters get their gradients last."""
        self.watch_gradients()
        self._trainable, self._layout, self._spoiled = self._now_trainable(), self._describe(), False
        parameters = [parameter for parameter in self.state.parameters if parameter.requires_grad]
        limit, device = self.bucket_bytes, self.state.device
        in_tail = sum(size <= limit for size in accumulate(4 * plain(each).numel() for each in parameters))
        early = parameters[in_tail:][::-1]
        self._buckets = []
        for indices in split_by_size([plain(each) for each in early], limit):
            members = [early[index] for index in indices]
            like = [plain(each) for each in members]
            dtype = torch.float32 if like[0].dtype == torch.float16 else like[0].dtype  # Times a count, it overflows.
            flat = torch.empty(sum(each.numel() for each in like), dtype=dtype, device=device)
            self._buckets.append(_Bucket(members, flat, views_of(flat, like)))
        self._bucket_of = {id(each): bucket for bucket in self._buckets for each in bucket.parameters}
        self._make_tail(parameters[:in_tail], 0)
        self._order = [each for bucket in (*self._buckets, self._tail_bucket) for each in bucket.parameters]

    def _make_tail(self, parameters: list[torch.Tensor], counts: int) -> None:
        self._tail = Tail([plain(each) for each in parameters], self.buffers, counts, self.state.device)
        self._tail_bucket = _Bucket(parameters, self._tail.data, self._tail.views)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        super()._on_gradient(parameter)
        group, bucket = self._group, self._bucket_of.get(id(parameter))
        if group is None or bucket is None or self.accumulating or not self._overlap:
            return
        with self._lock, torch.no_grad():
            bucket.ready.add(id(parameter))
            bucket.sent = []  # If it has gone already, this is a second backward pass.
            while len(self._pending) < len(self._buckets):
                turn = self._buckets[len(self._pending)]
                if len(turn.ready) < len(turn.parameters):
                    break
                self._launch(group, turn)
                turn.sent = turn.versions(self._audit)

    def _launch(self, group: Group, bucket: _Bucket) -> None:
        bucket.fill(self.weighing.weight)
        self._pending.append(group.all_reduce(bucket.flat, provisional=True))

    def _sum(
        self, channel: Channel, votes: Votes, commits: int, resend: tuple[bool, bool], gives_buffers: bool
    ) -> tuple[_Counts, Votes]:
        """Launch what the backward pass has not, and wait for all of it."""
        for bucket in self._buckets[len(self._pending) :]:
            self._launch(channel.group, bucket)
        present, weight = votes.ballot.present, self.weighing.weight
        used = [weight > 0 and parameter.grad is not None for parameter in self._order]
        numbers = [*resend, *votes.ballot, *used, *votes.table, *votes.amounts]
        if self._tail.counts != len(numbers):
            self._make_tail(self._tail_bucket.parameters, len(numbers))
        self._tail_bucket.fill(weight)
        check = (commits, self.layout()) if present else None
        pending = [*self._pending, self._tail.launch(channel, numbers, check, gives_buffers=gives_buffers)]
        self._pending = []
        try:
            for each in pending:
                each.wait()
            sums = iter(self._tail.read(channel))
        except PeerError:
            self._spoiled = True
            raise
        counts = _Counts(*islice(sums, len(_Counts._fields)))
        ballot = Ballot(*map(int, islice(sums, len(Ballot._fields))))
        self._users = list(islice(sums, len(used)))
        return counts, Votes(ballot, list(islice(sums, len(votes.table))), list(sums))
