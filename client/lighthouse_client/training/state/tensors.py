"""What depends on where a tensor lives: devices, pinned memory and DTensor shards."""

import cmath
import os
import sys
from collections.abc import Iterable

import torch

from lighthouse_client.training.state.tensor_bytes import digest

CPU = torch.device("cpu")
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def is_dtensor(value: object) -> bool:
    if type(value) in _ORDINARY:
        return False
    # The import is slow, and nobody holds a DTensor without having made it.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def is_fully_sharded(module: torch.nn.Module) -> bool:
    """By FSDP2, whose import is slow too."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard on this rank, sharing its memory, or any other tensor itself."""
    if not is_dtensor(tensor):
        return tensor
    shard: torch.Tensor = tensor._local_tensor  # type: ignore[attr-defined]
    # The result of a redistribution may still be on its way.
    return shard.wait() if hasattr(shard, "wait") else shard


def checksum(tensor: torch.Tensor) -> int:
    """A 32-bit digest of a tensor's local bytes in row-major order. Strides and device do not change it."""
    return checksum_all([tensor])


def checksum_all(tensors: Iterable[torch.Tensor]) -> int:
    """One digest of several tensors, which depends on their order."""
    return digest(local(tensor) for tensor in tensors)


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether no value is NaN or infinite. It reads the tensors once, and waits for each device once."""
    shards = [(each._values() if each.is_sparse else local(each)).detach() for each in tensors]
    if len(shards) == 1 and cmath.isfinite(shards[0].sum().item()):
        return True
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for shard in shards:
        sums.setdefault(shard.device, []).append(shard.sum())
    if all(cmath.isfinite(value) for each in sums.values() for value in torch.stack(each).tolist()):
        return True
    return all(bool(shard.isfinite().all()) for shard in shards)  # Finite values can have a sum that is not.


def indexed(device: torch.device) -> torch.device:
    """The device as tensors name it. A bare "cuda" would mean another GPU in another thread."""
    if device.type == "cpu":
        return CPU
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def staging_buffer(size: int, device: torch.device, *, pinned: bool) -> torch.Tensor:
    """Bytes on `device`. Ask for `pinned` if they are copied to or from a GPU."""
    return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned and device.type == "cpu")


def synchronize(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for the work queued on the tensors' GPUs, on every stream, so that any thread may use them."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


def capacity_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
