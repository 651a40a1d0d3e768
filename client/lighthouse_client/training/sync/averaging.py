"""Data-parallel training: gradients are averaged on every step, bucket by bucket, during the backward pass.

Invariants:
- Every member launches the same buckets in the same order, whichever of its parameters got a gradient.
- The script's gradients change only once the step is committed, so a pass can always be sent again.
- Nothing raises out of a hook: the ranks of a replica must finish their own collectives whatever a peer does.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import torch
from torch.utils.hooks import RemovableHandle

from lighthouse_client.connection import logger
from lighthouse_client.training.collectives.group import Pending
from lighthouse_client.training.driver.membership import Membership
from lighthouse_client.training.errors import PeerError, StateError
from lighthouse_client.training.state.tensors import checksum_all
from lighthouse_client.training.sync import digests, voting
from lighthouse_client.training.sync.buckets import Tail, copy_all, plain, split_by_size, views_of
from lighthouse_client.training.sync.synchronizer import Synchronizer
from lighthouse_client.training.sync.voting import Vote

_AUDITED_FIRST_STEPS = 3


@dataclass
class _Bucket:
    parameters: list[torch.Tensor]
    flat: torch.Tensor
    views: list[torch.Tensor]
    ready: set[int] = field(default_factory=set)
    sent: list[object] = field(default_factory=list)

    def fill(self, weight: float) -> None:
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
            if not users:
                parameter.grad = None
                continue
            if (gradient := parameter.grad) is None:
                gradient = parameter.grad = torch.zeros_like(parameter)
            targets.append(plain(gradient))
            sources.append(view)
        copy_all(targets, sources)


class GradientAveraging(Synchronizer):
    def __init__(self, membership: Membership) -> None:
        super().__init__(membership)
        if any(getattr(module, "sparse", False) is True for module in self.state.model.modules()):
            raise StateError("sparse gradients cannot be averaged; make the embedding with sparse=False")
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._hooks: list[RemovableHandle] = []
        self._vote: Vote | None = None
        self._pending: list[Pending] = []
        self._weight = 0.0
        self._last = False
        self._overlap = True
        self._spoiled = False
        self._attempts = 0
        self._audit = False
        self._arrange()

    @property
    def step(self) -> int:
        return self.membership.step

    def commits_for(self, steps: int) -> int:
        return steps

    def shared_weights(self) -> Sequence[torch.Tensor]:
        return self.state.parameters

    def layout(self) -> int:
        return self._layout if self._trainable == self._now_trainable() else self._describe()

    def begin_step(self, weight: float, last: bool) -> None:
        self._begin(weight, last, digests.TRUSTED)
        self.buffers.remember()

    @torch.no_grad()
    def commit(self, ok: bool) -> bool:
        vote = self._vote
        assert vote is not None
        self.state.check_not_unscaled()
        stale = self._trainable != self._now_trainable()
        changed = any(bucket.sent != bucket.versions(self._audit) for bucket in self._buckets[: len(self._pending)])
        sums = self._exchange(vote, vote.ballot(self.layout(), discard=not ok, again=stale or changed, last=self._last))
        if sums is not None and sums[voting.AGAIN] and not sums[voting.DISCARD] and Vote.in_step(sums):
            if changed and self._overlap:
                logger.info("gradients changed after the backward pass, so they are now averaged in commit() alone")
                self._overlap = False
            if stale:
                self._arrange()
            sums = self._exchange(vote, vote.ballot(self._layout, last=self._last))
        self._vote = None
        if self._conclude(vote, sums) and sums is not None:
            self._spread(sums[voting.SIZE :], vote.group.size / vote.present)
            return True
        self.buffers.restore()
        self.state.drop_gradients()
        return False

    @torch.no_grad()
    def bow_out(self, discard: bool) -> bool:
        """Take part in the step that the others are doing, with no samples, so that they need not do it again."""
        if self._vote is None:
            self._begin(0.0, False, digests.ABSTAINS)
            self.buffers.remember()
        vote, self._weight = self._vote, 0.0
        assert vote is not None
        ballot = vote.ballot(self._layout, present=False, discard=discard or bool(self._pending))
        sums, self._vote = self._exchange(vote, ballot), None
        self.buffers.restore()
        if sums is not None and sums[voting.AGAIN] and not sums[voting.DISCARD]:
            sums = None  # Their next pass may have a layout that this replica knows nothing of.
        self._conclude(vote, sums)
        return sums is not None

    def close(self) -> None:
        self._vote = None
        for hook in self._hooks:
            hook.remove()

    def _begin(self, weight: float, last: bool, say: int) -> None:
        if self._spoiled or self._trainable != self._now_trainable():
            self._arrange()
        self._weight, self._last, self._pending = weight, last, []
        for bucket in self._buckets:
            bucket.ready.clear()
        every = self.membership.options.digest_every
        compare = every > 0 and self.step % every == every - 1
        self._attempts += 1
        self._audit = compare or self._attempts <= _AUDITED_FIRST_STEPS
        self._vote = self._open_vote(compare, say)

    def _now_trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.state.parameters]

    def _describe(self) -> int:
        return self._digest_of([plain(each) for each in self.state.parameters], self._now_trainable())

    def _arrange(self) -> None:
        """Lay the buckets out anew, in fresh memory. The first parameters get their gradients last."""
        for hook in self._hooks:
            hook.remove()
        self._trainable, self._layout, self._spoiled = self._now_trainable(), self._describe(), False
        parameters = [parameter for parameter in self.state.parameters if parameter.requires_grad]
        limit, device = round(self.membership.options.bucket_mb * 2**20), self.state.device
        in_tail = sum(size <= limit for size in accumulate(4 * plain(each).numel() for each in parameters))
        early = parameters[in_tail:][::-1]
        self._buckets, self._hooks = [], []
        for indices in split_by_size([plain(each) for each in early], limit):
            members = [early[index] for index in indices]
            like = [plain(each) for each in members]
            flat = torch.empty(sum(each.numel() for each in like), dtype=like[0].dtype, device=device)
            self._buckets.append(bucket := _Bucket(members, flat, views_of(flat, like)))
            self._hooks += [
                each.register_post_accumulate_grad_hook(partial(self._on_gradient, bucket)) for each in members
            ]
        self._tail = Tail([plain(each) for each in parameters[:in_tail]], self.buffers, len(parameters), device)
        self._tail_bucket = _Bucket(parameters[:in_tail], self._tail.data, self._tail.views)
        self._order = [each for bucket in (*self._buckets, self._tail_bucket) for each in bucket.parameters]

    def _on_gradient(self, bucket: _Bucket, parameter: torch.Tensor) -> None:
        vote = self._vote
        if vote is None or self.accumulating or not self._overlap:
            return
        with self._lock, torch.no_grad():
            bucket.ready.add(id(parameter))
            bucket.sent = []  # If it has gone already, this is a second backward pass.
            while len(self._pending) < len(self._buckets):
                turn = self._buckets[len(self._pending)]
                if len(turn.ready) < len(turn.parameters):
                    break
                self._launch(vote, turn)
                turn.sent = turn.versions(self._audit)

    def _launch(self, vote: Vote, bucket: _Bucket) -> None:
        bucket.fill(self._weight)
        self._pending.append(vote.group.all_reduce(bucket.flat))

    def _exchange(self, vote: Vote, ballot: list[float]) -> list[float] | None:
        """Launch what the backward pass has not, and wait for all of it. None if the group failed."""
        for bucket in self._buckets[len(self._pending) :]:
            self._launch(vote, bucket)
        self._tail_bucket.fill(self._weight)
        used = [float(self._weight > 0 and parameter.grad is not None) for parameter in self._order]
        self._tail.fill(ballot + used, vote.group.rank == 0)
        pending, self._pending = [*self._pending, vote.group.all_reduce(self._tail.flat)], []
        try:
            with self.membership.link.blocked():
                for each in pending:
                    each.wait()
        except PeerError:
            self._spoiled = True
            return None
        return self._tail.counts()

    def _spread(self, used: list[float], scale: float) -> None:
        start = 0
        for bucket in (*self._buckets, self._tail_bucket):
            bucket.spread(used[start : start + len(bucket.parameters)], scale)
            start += len(bucket.parameters)
        self._tail.adopt_buffers()
