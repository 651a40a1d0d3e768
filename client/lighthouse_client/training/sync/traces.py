"""Noticing that a gradient has changed since it was sent, however the script wrote to it.

An edit through `.data` or NumPy leaves a tensor's version counter as it is. In host memory, marking the storage as
copy-on-write shows every write, and reads nothing. On a GPU that mark would hide the memory from the allocator's
bookkeeping of streams, so norms are compared there, without waiting for the device.
"""

from collections.abc import Sequence

import torch

from lighthouse_client.training.state.tensors import checksum_all, local

Gradients = Sequence[torch.Tensor | None]


class Trace:
    """`reads_twice` adds a checksum, for an edit that keeps a norm or uses a pointer that was taken earlier."""

    def __init__(self, gradients: Gradients, *, reads_twice: bool, earlier: "Trace | None" = None) -> None:
        shards = _shards(gradients)
        self._versions = _versions(gradients, shards)
        self._checksum: int | None = earlier._checksum if earlier else None
        if reads_twice and self._checksum is None:
            self._checksum = checksum_all(shards)
        self._norms = None if _mark(shards) else _norms(shards)

    def has_changed(self, gradients: Gradients) -> bool | torch.Tensor:
        shards = _shards(gradients)
        if self._versions != _versions(gradients, shards):
            return True
        if self._norms is None and not all(map(torch._C._is_cow_tensor, shards)):  # type: ignore[attr-defined]
            return True
        if self._checksum is not None:
            if self._checksum != checksum_all(shards):
                return True
            _mark(shards)  # Reading through NumPy has taken the marks off.
        return self._norms is not None and (self._norms != _norms(shards)).any()


def _shards(gradients: Gradients) -> list[torch.Tensor]:
    return [each if type(each) is torch.Tensor else local(each) for each in gradients if each is not None]


def _versions(gradients: Gradients, shards: Sequence[torch.Tensor]) -> list[list[int]]:
    wrappers = [each._version for each in gradients if each is not None and type(each) is not torch.Tensor]
    return [list(map(id, gradients)), [each._version for each in shards], wrappers]


def _mark(shards: Sequence[torch.Tensor]) -> bool:
    if not all(each.is_cpu for each in shards):
        return False
    try:
        for each in shards:
            torch._lazy_clone(each)  # The clone is dropped at once, so the next write copies nothing.
    except RuntimeError:  # Memory that torch did not allocate itself.
        return False
    return True


def _norms(shards: Sequence[torch.Tensor]) -> torch.Tensor:
    """As bits, so that NaN equals NaN."""
    narrow = all(each.dtype in (torch.float16, torch.bfloat16) for each in shards)  # Their norms would be too coarse.
    norms = torch._foreach_norm(list(shards), 2, torch.float32 if narrow else None)
    if len({each.device for each in norms}) > 1:
        norms = tuple(each.to(norms[0].device) for each in norms)
    return torch.stack(norms).view(torch.uint8)
