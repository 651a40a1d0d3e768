"""Data-parallel training: gradients are averaged on every step, bucket by bucket, during the backward pass.

Invariants:
- Every member launches the same buckets in the same order, whichever of its parameters got a gradient. They agree on
  that order in a group's first step, which therefore launches nothing before commit().
- The script's gradients change only once the step is committed, so a pass can always be sent again.
- Nothing raises out of a hook: the ranks of a replica must finish their own collectives whatever a peer does.
"""

import threading
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import NamedTuple

import torch

from lighthouse_client.connection import logger
from lighthouse_client.protocol.ballot import Ballot
from lighthouse_client.training.collectives.group import Group, Pending
from lighthouse_client.training.errors import PeerError, StateError
from lighthouse_client.training.state.tensors import all_finite, is_dtensor
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.sync.buckets import Bucket, EarlyBucket, plain, split_by_size
from lighthouse_client.training.sync.channel import Channel
from lighthouse_client.training.sync.ddp import after_backward
from lighthouse_client.training.sync.synchronizer import Synchronizer, Votes
from lighthouse_client.training.sync.tail import Tail, all_equal, fingerprint

_AUDITED_FIRST_STEPS = 3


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
        self.scale = 1.0
        """What turns the sums into the gradients to apply. 0: there are none."""
        self.finite = True
        """Whether the last sums are."""
        self.rates_differ = False
        """The members had different learning rates in the last exchange."""
        self._optimizers = list(state.optimizers().values())
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._dealt_in: Group | None = None
        self._group: Group | None = None  # In which the backward pass launches buckets.
        self._agreed_in: Group | None = None  # Whose members share `_order`.
        self._order: list[int] = []  # Indices of parameters as their gradients arrive, as far as that is known.
        self._arrivals: dict[int, None] = {}  # The ids of parameters, while that order is being learnt.
        self._pending: list[Pending] = []
        self._from_ddp: dict[int, torch.Tensor] = {}  # The ranks' averages, by parameter id.
        self._in_pass: list[EarlyBucket] | None = None  # Under DDP and FSDP, those that the present pass has launched.
        self._overlap = True
        self._spoiled = False
        self._attempts = 0
        self._audit = False
        self._users: list[float] = []
        self._trainable: list[bool] | None = None
        self._held: list[object] | None = None  # What the gradients were like when they were summed ahead of a commit.
        self._bare_tail: Tail | None = None
        self._refresh()

    def shared_weights(self) -> Sequence[torch.Tensor]:
        return self.state.parameters

    def layout(self) -> int:
        return self._layout if self._trainable == self._now_trainable() else self._describe()

    def rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for optimizer in self._optimizers for group in optimizer.param_groups]

    def begin_step(self, group: Group | None, *, audit: bool) -> None:
        """`audit`: read the gradients again at the commit, to see changes that left no other trace."""
        self._refresh()
        self._dealt_in, self._group = group, group if group is self._agreed_in else None
        self._pending, self._arrivals, self._from_ddp, self._in_pass = [], {}, {}, None
        self._held = None
        for bucket in self._buckets:
            bucket.ready.clear()
        if self.ddp:
            self.ddp.begin_step(self._on_ready)
        self._attempts += group is not None
        self._audit = audit or self._attempts <= _AUDITED_FIRST_STEPS
        self.buffers.remember()

    @torch.no_grad()
    def exchange(self, channel: Channel, votes: Votes, commits: int, *, gives_buffers: bool) -> Votes:
        """Sum the gradients and the votes. It can be called again, and after a PeerError with another channel."""
        self._group, self._from_ddp = None, {}
        if votes.ballot.present:
            self.state.check_not_unscaled()
        else:
            # Buckets that have gone already hold gradients of a step that this member will not finish.
            votes = votes._replace(ballot=votes.ballot._replace(discard=votes.ballot.discard or bool(self._pending)))
        if channel.group is not self._dealt_in:
            self._refresh()
        if channel.group is not self._agreed_in:
            self._agree_on_order(channel)
        stale = self._trainable != self._now_trainable()
        gone, weight = self._buckets[: len(self._pending)], self.weighing.weight
        changed = any(bucket.sent != bucket.versions(self._audit) for bucket in gone)
        reweighted = any(bucket.weight != weight for bucket in gone)
        if gives_buffers and self.weighing.distrusts_batch:
            self.buffers.restore()
        counts, sums = self._sum(channel, votes, commits, _Counts(changed or reweighted, stale), gives_buffers)
        if (counts.changed or counts.stale) and not sums.ballot.discard:
            if changed and self._overlap:
                logger.info("gradients changed after the backward pass, so they are now averaged in commit() alone")
                self._overlap = False
            if stale:
                self._refresh()
            elif counts.stale:
                channel.fail("the other members now train other parameters, and this one has not run their step")
            counts, sums = self._sum(channel, votes, commits, _Counts(False, False), gives_buffers)
        self.finite = all_finite([*(bucket.flat for bucket in self._buckets), self._tail.data])
        return sums

    def hold(self) -> None:
        """Keep the last sums for a commit that the script has yet to call."""
        self._held = self._traces()

    @property
    def has_changed(self) -> bool:
        """Whether this member's gradients differ from those in the sums that are held."""
        return self._held != self._traces()

    @torch.no_grad()
    def confirm(self, channel: Channel, votes: Votes, commits: int, *, gives_buffers: bool) -> Votes:
        """Sum the votes and the buffers alone. The gradients' sums stay as they are, whatever fails."""
        if votes.ballot.present:
            self.state.check_not_unscaled()
        if gives_buffers and self.weighing.distrusts_batch:
            self.buffers.restore()
        numbers = [*votes.ballot, *votes.table, *votes.amounts]
        tail, self._bare_tail = self._bare_tail, None  # A sum that has failed may still write to it.
        if tail is None or tail.counts != len(numbers):
            tail = Tail([], self.buffers, len(numbers), self.state.device)
        tail.launch(channel, numbers, commits if votes.ballot.present else None, gives_buffers=gives_buffers).wait()
        sums = iter(tail.read(channel))
        self._bare_tail = self._last_tail = tail
        ballot = Ballot(*map(int, islice(sums, len(Ballot._fields))))
        return Votes(ballot, list(islice(sums, len(votes.table))), list(sums))

    @torch.no_grad()
    def apply(self) -> None:
        start = 0
        for bucket in (*self._buckets, self._tail_bucket):
            bucket.spread(self._users[start : start + len(bucket.parameters)], self.scale)
            start += len(bucket.parameters)
        self._last_tail.adopt_buffers()

    def discard(self) -> None:
        self._group = None
        self._spoiled = self._spoiled or bool(self._pending)
        super().discard()

    def close(self) -> None:
        self._group = None
        super().close()

    @torch.no_grad()
    def _traces(self) -> list[object]:
        buckets = (*self._buckets, self._tail_bucket)
        return [self.weighing.weight, self._now_trainable(), *(each.versions(self._audit) for each in buckets)]

    def _now_trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.state.parameters]

    def _describe(self) -> int:
        return self._layout_of([plain(each) for each in self.state.parameters], self._now_trainable())

    def _refresh(self) -> None:
        """Make new buckets if other parameters are trained now, or if a failed sum may still write to these."""
        if self._trainable != (trainable := self._now_trainable()):
            self._trainable, self._layout, self._order, self._agreed_in = trainable, self._describe(), [], None
            self.watch_gradients()
            self._arrange()
        elif self._spoiled:
            self._arrange()

    def _agree_on_order(self, channel: Channel) -> None:
        """Take the order of the first member that has seen a backward pass. A model that fits the tail needs none."""
        if self._buckets and not self.ddp:  # DDP's ranks must cut their buckets alike, to get the same bits.
            indices = {id(parameter): index for index, parameter in enumerate(self.state.parameters)}
            seen = self._order or [indices[each] for each in self._arrivals]
            order: list[int] = next(filter(None, channel.gather_json(seen)), [])
            if order != self._order:
                self._order = order
                self._arrange()
            if not order:
                return
        self._agreed_in = channel.group

    def _arrange(self) -> None:
        """Lay the buckets out in fresh memory. Unless they were seen earlier, the first parameters come last."""
        assert self._trainable is not None
        order = dict.fromkeys([*self._order, *reversed(range(len(self._trainable)))])
        last_first = [self.state.parameters[index] for index in reversed(order) if self._trainable[index]]
        limit = self.bucket_bytes
        in_tail = sum(size <= limit for size in accumulate(4 * plain(each).numel() for each in last_first))
        early = last_first[in_tail:][::-1]
        self._buckets: list[EarlyBucket] = []  # Frees the old ones first.
        self._bucket_of: dict[int, EarlyBucket] = {}
        for indices in split_by_size([plain(each) for each in early], limit):
            bucket = EarlyBucket([early[index] for index in indices], self.state.device, lends=not self.ddp)
            self._buckets.append(bucket)
            self._bucket_of.update(dict.fromkeys(map(id, bucket.parameters), bucket))
        self._make_tail(last_first[:in_tail], 0)
        self._in_turn = [each for one in (*self._buckets, self._tail_bucket) for each in one.parameters]
        self._spoiled = False

    def _make_tail(self, parameters: list[torch.Tensor], counts: int) -> None:
        self._tail = Tail([plain(each) for each in parameters], self.buffers, counts, self.state.device)
        self._tail_bucket = Bucket(parameters, self._tail.data, self._tail.views)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        super()._on_gradient(parameter)
        if self._group is None:
            self._arrivals.pop(id(parameter), None)
            self._arrivals[id(parameter)] = None
        by_ddp = self.ddp.takes(parameter)
        if self._in_pass is None and self._group is not None and (by_ddp or is_dtensor(parameter)):
            self._in_pass = []
            after_backward(self._end_pass)
        if not by_ddp:
            self._on_ready(parameter)

    def _on_ready(self, parameter: torch.Tensor, from_ddp: torch.Tensor | None = None) -> None:
        group, bucket = self._group, self._bucket_of.get(id(parameter))
        if group is None or bucket is None or self.accumulating or not self._overlap:
            return
        with self._lock:
            if from_ddp is not None:
                self._from_ddp[id(parameter)] = from_ddp
            bucket.note_ready(parameter)
            if not bucket.is_ready:
                return
            while len(self._pending) < len(self._buckets) and (turn := self._buckets[len(self._pending)]).is_ready:
                with torch.no_grad():
                    self._launch(group, turn)
                    turn.sent = turn.versions(self._audit)
                if self._in_pass is not None:
                    self._in_pass.append(turn)

    def _end_pass(self) -> None:
        """DDP writes gradients last of all, and FSDP's share one version counter, so their versions count from here."""
        launched, self._in_pass = self._in_pass or [], None
        for bucket in (each for each in launched if each.sent):
            *marks, checksum = bucket.versions(self._audit and bool(self.ddp))
            bucket.sent = [*marks, checksum if self.ddp else bucket.sent[-1]]

    def _launch(self, group: Group, bucket: EarlyBucket) -> None:
        bucket.fill(self.weighing.weight, self._from_ddp)
        self._pending.append(group.all_reduce(bucket.flat, provisional=True))

    def _sum(
        self, channel: Channel, votes: Votes, commits: int, resend: _Counts, gives_buffers: bool
    ) -> tuple[_Counts, Votes]:
        """Launch what the backward pass has not, and wait for all of it."""
        for bucket in self._buckets[len(self._pending) :]:
            self._launch(channel.group, bucket)
        present, weight = votes.ballot.present, self.weighing.weight
        used = [weight > 0 and parameter.grad is not None for parameter in self._in_turn]
        rates = fingerprint(self.rates() if present else None)
        numbers = [*resend, *rates, *votes.ballot, *used, *votes.table, *votes.amounts]
        if self._tail.counts != len(numbers):
            self._make_tail(self._tail_bucket.parameters, len(numbers))
        self._tail_bucket.fill(weight)
        check = (commits, self._describe() if resend.stale else self._layout) if present else None
        pending = [*self._pending, self._tail.launch(channel, numbers, check, gives_buffers=gives_buffers)]
        self._pending, self._last_tail = [], self._tail
        try:
            for each in pending:
                each.wait()
            sums = iter(self._tail.read(channel))
        except PeerError:
            self._spoiled = True
            raise
        counts = _Counts(*islice(sums, len(resend)))
        self.rates_differ = not all_equal(list(islice(sums, len(rates))))
        ballot = Ballot(*map(int, islice(sums, len(Ballot._fields))))
        self._users = list(islice(sums, len(used)))
        return counts, Votes(ballot, list(islice(sums, len(votes.table))), list(sums))
