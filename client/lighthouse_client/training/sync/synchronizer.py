"""What the two ways of keeping replicas level have in common. Neither knows who the members are."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lighthouse_client.protocol.ballot import Ballot
from lighthouse_client.training.state.tensors import checksum_all
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.sync.buckets import ModuleBuffers


class Share(NamedTuple):
    """A member's part in a step: its number of samples, and a guess at all members' that all of them share."""

    samples: float
    unit: float


ABSENT = Share(0, 0)


class Votes(NamedTuple):
    """What is summed with a commit's tensors: one member's, or the sum."""

    ballot: Ballot
    table: list[float]
    """Further small whole numbers, as many on every member."""


class Synchronizer(ABC):
    def __init__(self, state: TrainingState, bucket_mb: float) -> None:
        self.state = state
        self.buffers = ModuleBuffers(state.model)
        self.bucket_bytes = round(bucket_mb * 2**20)
        self.accumulating = False

    @abstractmethod
    def shared_weights(self) -> Sequence[torch.Tensor]:
        """What must be bit-identical on all members."""

    @abstractmethod
    def layout(self) -> int:
        """A digest of what the members exchange, and when."""

    @abstractmethod
    def apply(self) -> None:
        """The step is committed: leave in the parameters the gradients that the script should apply."""

    @abstractmethod
    def close(self) -> None:
        """Take everything off the model."""

    def digest(self) -> int:
        return checksum_all(self.shared_weights())

    @torch.no_grad()
    def discard(self) -> None:
        self.buffers.restore()
        self.state.drop_gradients()

    def _layout_of(self, tensors: Sequence[torch.Tensor], *more: object) -> int:
        shapes = [(each.dtype, tuple(each.shape)) for each in (*tensors, *self.buffers.wire)]
        return zlib.crc32(repr((self.bucket_bytes, shapes, more)).encode())
