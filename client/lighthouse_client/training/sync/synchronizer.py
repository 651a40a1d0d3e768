"""How replicas keep each other level between quorums: the part of a `Replica` that its `sync` argument picks."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from lighthouse_client.training.driver.membership import Membership
from lighthouse_client.training.state.tensors import checksum_all
from lighthouse_client.training.sync import digests
from lighthouse_client.training.sync.buckets import ModuleBuffers
from lighthouse_client.training.sync.voting import Departure, Vote


class Synchronizer(ABC):
    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self.state = membership.state
        self.buffers = ModuleBuffers(self.state.model)
        self.accumulating = False
        self.departure: Departure | None = None
        self.all_save = False

    @property
    @abstractmethod
    def step(self) -> int:
        """The script's step."""

    @abstractmethod
    def commits_for(self, steps: int) -> int:
        """The lighthouse's step once the script has done so many."""

    @abstractmethod
    def shared_weights(self) -> Sequence[torch.Tensor]:
        """What must be bit-identical on all members."""

    @abstractmethod
    def layout(self) -> int:
        """A digest of what the members exchange, and when."""

    @abstractmethod
    def begin_step(self, weight: float, last: bool) -> None:
        """`weight`: this replica's share of the step's samples. `last`: it will want a quorum afterwards."""

    @abstractmethod
    def commit(self, ok: bool) -> bool: ...

    def settle(self, steps: int | None) -> bool:
        """Do what is due between two steps. True if that may have changed the replica's standing."""
        return False

    def bow_out(self, discard: bool) -> bool:
        """Tell the other members that this one is going, if that spares them work. True if they now know."""
        return False

    def finish(self) -> None:  # noqa: B027
        """The job is done: leave its result in the model."""

    def close(self) -> None:  # noqa: B027
        """Take everything off the model."""

    def fingerprint(self) -> tuple[int, int]:
        weights = checksum_all(self.shared_weights()) if self.membership.options.digest_every else 0
        return weights, self.layout()

    def _open_vote(self, compare: bool, say: int = digests.TRUSTED) -> Vote:
        vote = Vote(self.membership)
        if compare and vote.group.size > 1:
            vote.comparison = digests.Comparison(vote.group, *self.fingerprint(), say)
        return vote

    def _conclude(self, vote: Vote, sums: list[float] | None) -> bool:
        committed = vote.conclude(sums)
        self.departure, self.all_save = vote.departure, vote.all_save
        return committed

    def _digest_of(self, tensors: Sequence[torch.Tensor], *more: object) -> int:
        options = self.membership.options
        shared = (options.bucket_mb, options.digest_every, options.ask_every_step, self.membership.checkpoints is None)
        shapes = [(each.dtype, tuple(each.shape)) for each in (*tensors, *self.buffers.wire)]
        return zlib.crc32(repr((shared, shapes, more)).encode())
