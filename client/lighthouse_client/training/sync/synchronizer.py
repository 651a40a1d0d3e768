"""What the two ways of keeping replicas level have in common. Neither knows who the members are."""

import contextlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from lighthouse_client.protocol.ballot import Ballot
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.sync.buckets import ModuleBuffers
from lighthouse_client.training.sync.ddp import DdpWrappers
from lighthouse_client.training.sync.prefetches import wait_for_prefetches
from lighthouse_client.training.sync.speed import Speed
from lighthouse_client.training.sync.weighing import Weighing


class Votes(NamedTuple):
    """What is summed with a commit's tensors: one member's, or the sum."""

    ballot: Ballot
    table: list[float]
    """Further small whole numbers, as many on every member."""
    amounts: Sequence[float] = ()
    """Numbers that the replica's ranks go on to sum."""
    notes: Any = None
    """With a sync of DiLoCo, JSON that all members are shown: one member's, or the list of them."""


class Synchronizer(ABC):
    def __init__(self, state: TrainingState, bucket_mb: float) -> None:
        self.state = state
        self.buffers = ModuleBuffers(state.modules().values())
        self.bucket_bytes = round(bucket_mb * 2**20)
        self.weighing = Weighing(state)
        self.ddp = DdpWrappers(state)
        self.accumulating = False
        self.gradients_seen = 0
        self.speed = Speed()
        self._hooks: dict[int, RemovableHandle] = {}
        self._waits = wait_for_prefetches(state.modules().values())

    def watch_gradients(self) -> None:
        """Hook the parameters that are trained, including any that have been unfrozen since the last call."""
        for parameter in self.state.parameters:
            if parameter.requires_grad and id(parameter) not in self._hooks:
                self._hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(self._on_gradient)

    @abstractmethod
    def shared_entries(self, fragment: int | None = None) -> dict[str, Any]:
        """What must be bit-identical on all members, by name. Under DiLoCo, of one `fragment` or of all."""

    @abstractmethod
    def layout(self) -> int:
        """A digest of what the members exchange, and when."""

    @abstractmethod
    def apply(self) -> None:
        """The step is committed: leave in the parameters the gradients that the script should apply."""

    def close(self) -> None:
        """Take everything off the model."""
        self.weighing.close()
        self.ddp.close()
        for hook in (*self._hooks.values(), *self._waits):
            hook.remove()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.accumulating = self.accumulating, True
        try:
            with self.ddp.no_sync():
                yield
        finally:
            self.accumulating = before

    def check_trainable(self) -> None:
        """Refuse a step whose parameters cannot be kept level."""
        if self.ddp:
            self.ddp.check()

    def conclude(self) -> None:
        """The script has made its last backward pass."""
        self.weighing.conclude()

    def keep_result(self) -> None:  # noqa: B027
        """Leave in the model the weights that all members share."""

    @torch.no_grad()
    def discard(self) -> None:
        self.buffers.restore()
        self.state.drop_gradients()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self.gradients_seen += 1
        self.weighing.note_gradient(last_pass=not self.accumulating)

    def _layout_of(self, tensors: Sequence[torch.Tensor], *more: object) -> int:
        shapes = [(each.dtype, tuple(each.shape)) for each in (*tensors, *self.buffers.wire)]
        return zlib.crc32(repr((self.bucket_bytes, shapes, more)).encode())
