"""Flat buffers in which gradients and module buffers are summed.

An operation of a failed group may go on writing to its tensor. So nothing of the script's is ever reduced
directly, and these buffers are thrown away with the group.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch

from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.tensors import local


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's memory of a tensor, as real numbers."""
    if type(tensor) is not torch.Tensor:
        tensor = local(tensor)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def views_of(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    ends = accumulate(tensor.numel() for tensor in like)
    return [flat[end - tensor.numel() : end].view(tensor.shape) for tensor, end in zip(like, ends, strict=True)]


def split_by_size(tensors: Sequence[torch.Tensor], limit_bytes: int) -> list[list[int]]:
    """Indices in runs of one dtype and about the limit's size, each run ordered by its last index."""
    full: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        indices, size = filling.pop(tensor.dtype, ([], 0))
        indices.append(index)
        if size + tensor.nbytes >= limit_bytes:
            full.append(indices)
        else:
            filling[tensor.dtype] = (indices, size + tensor.nbytes)
    return sorted([*full, *(indices for indices, _ in filling.values())], key=lambda indices: indices[-1])


class ModuleBuffers:
    """A model's persistent buffers, such as BatchNorm's statistics, which every forward pass changes.

    The first member's are spread by summing them with the others' zeros. Floats of up to 32 bits come through that
    as they are, and other types as their single bytes.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        # By name, because a module may put a new tensor in a buffer's place.
        self._places = [
            (module._buffers, name)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        self._before = [buffer.clone(memory_format=torch.contiguous_format) for buffer in self._current()]
        self._staged = [torch.empty_like(buffer) for buffer in self._before]
        self.wire = [_as_wire(buffer) for buffer in self._staged]

    def remember(self) -> None:
        copy_all(self._before, self._checked())

    def restore(self) -> None:
        copy_all(self._checked(), self._before)

    def write(self, views: list[torch.Tensor]) -> None:
        copy_all(self._staged, self._checked())
        copy_all(views, self.wire)

    def read(self, views: list[torch.Tensor]) -> None:
        copy_all(self.wire, views)
        copy_all(self._checked(), self._staged)

    def _current(self) -> list[torch.Tensor]:
        return [plain(buffer).detach() for table, name in self._places if (buffer := table[name]) is not None]

    def _checked(self) -> list[torch.Tensor]:
        current = self._current()
        if [buffer.shape for buffer in current] != [buffer.shape for buffer in self._before]:
            raise StateError("a buffer of the model has changed its shape; register such a cache with persistent=False")
        return current


def _as_wire(buffer: torch.Tensor) -> torch.Tensor:
    if buffer.dtype in (torch.float32, torch.float16, torch.bfloat16):
        return buffer
    return buffer.view(-1).view(torch.uint8)
