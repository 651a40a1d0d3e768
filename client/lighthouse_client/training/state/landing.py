"""Decides where the tensors of an arriving state go, and refuses one that does not fit, before any is written."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.tensors import CPU, capacity_bytes, is_dtensor, local
from lighthouse_client.training.state.tree import (
    Leaf,
    Path,
    Skeleton,
    TensorSpec,
    format_path,
    memory_identity,
    rebuild_state,
    split_state,
    tensor_leaves,
    tensor_specs,
    tensors_by_path,
)


@dataclass(frozen=True)
class Landing:
    tensors: list[torch.Tensor]
    """To be filled, in the skeleton's order. Those that the receiver holds already are left out."""
    state: Any
    """The source's tree, over `tensors`."""
    overwrites: bool
    """Whether any of `tensors` is the receiver's own."""


def prepare_landing(
    skeleton: Skeleton, into: object, *, in_place: bool, device: torch.device, held: Collection[Path] = ()
) -> Landing:
    """Reuse the tensors of `into` if `in_place`, and allocate the rest. Those at `held` have the right values already.

    A new tensor that replaces an entry goes to that entry's device if `in_place`. If not, it waits in host memory
    for `move_in`, since a GPU has no room for two states. Of the others, one that was on the source's CPU stays on
    the CPU, and the rest go to `device`.
    """
    specs, leaves, own = tensor_specs(skeleton), tensor_leaves(skeleton), dict(tensors_by_path(into))
    _check_model(specs, leaves, own)
    if device.type == "cpu":
        device = next((local(tensor).device for tensor in own.values() if local(tensor).is_cuda), CPU)
    devices = [CPU if spec.on_cpu else device for spec in specs]
    for index, shard in _replaced(leaves, own).items():
        devices[index] = shard.device if in_place else CPU
    kept = {leaves[path].index: local(own[path]).detach() for path in held}
    reused = _reusable(specs, leaves, own, kept) if in_place else {}
    present = kept | reused
    needed: Counter[torch.device] = Counter()
    for index, spec in enumerate(specs):
        needed[devices[index]] += 0 if index in present else spec.nbytes
    for where, size in needed.items():
        if size > capacity_bytes(where):
            raise StateError(f"The source's state needs {size:,} more bytes on {where}, which is more than it has.")
    try:
        tensors = [present[i] if i in present else spec.allocate(devices[i]) for i, spec in enumerate(specs)]
    except RuntimeError as error:
        raise StateError(f"There is no room for the source's state: {error}") from error
    arriving = [tensor for index, tensor in enumerate(tensors) if index not in kept]
    return Landing(arriving, rebuild_state(skeleton, tensors, into), overwrites=bool(reused))


def move_in(tree: Any, into: object) -> Any:
    """Copy the tree's tensors into those of `into` that they replace, and return the tree over the latter.

    So an object that keeps what its `load_state_dict` is given, as an optimizer does, stays in the memory that it has.
    """
    skeleton, tensors = split_state(tree)
    specs, leaves, own = tensor_specs(skeleton), tensor_leaves(skeleton), dict(tensors_by_path(into))
    owned = {memory_identity(local(tensor)) for tensor in own.values()}
    landed = {index: tensor for index, tensor in enumerate(tensors) if memory_identity(tensor) in owned}
    reused = _reusable(specs, leaves, own, landed)
    for index, shard in _replaced(leaves, own).items():
        tensors[index] = reused[index].copy_(tensors[index]) if index in reused else tensors[index].to(shard.device)
    return rebuild_state(skeleton, tensors, tree)


def _replaced(leaves: dict[Path, Leaf], own: dict[Path, torch.Tensor]) -> dict[int, torch.Tensor]:
    """By the index of an arriving tensor, the receiver's tensor at the same path."""
    return {leaf.index: local(own[path]) for path, leaf in leaves.items() if path in own and not own[path].is_meta}


def _reusable(
    specs: list[TensorSpec], leaves: dict[Path, Leaf], own: dict[Path, torch.Tensor], settled: dict[int, torch.Tensor]
) -> dict[int, torch.Tensor]:
    """By index, the receiver's tensors that arriving ones can be written into, apart from those `settled`."""
    reused: dict[int, torch.Tensor] = {}
    taken = set(map(memory_identity, settled.values()))
    for path, leaf in leaves.items():
        if path not in own or leaf.index in reused or leaf.index in settled or (shard := local(own[path])).is_meta:
            continue
        fits = _fits(specs[leaf.index], leaf, own[path]) and _is_writable(shard)
        # Tensors that are tied here but not at the source cannot hold both values.
        if fits and (identity := memory_identity(shard)) not in taken:
            taken.add(identity)
            reused[leaf.index] = shard.detach() if shard.requires_grad else shard
    return reused


def _check_model(specs: list[TensorSpec], leaves: dict[Path, Leaf], own: dict[Path, torch.Tensor]) -> None:
    for path in {**leaves, **own}:
        if path[:1] != ("model",):
            continue
        if path not in own:
            problem = "exists at the source, but not in this replica"
        elif path not in leaves:
            problem = "exists in this replica, but not at the source"
        elif not _fits(spec := specs[leaves[path].index], leaves[path], own[path]):
            sharding, shard = leaves[path].sharding, local(own[path])
            theirs = f" (a shard of {sharding.shape}, {sharding.placements})" if sharding else ""
            ours = f" (a shard of {tuple(own[path].shape)})" if is_dtensor(own[path]) else ""
            problem = (
                f"is {spec.dtype} {spec.shape}{theirs} at the source, "
                f"but {shard.dtype} {tuple(shard.shape)}{ours} in this replica"
            )
        else:
            continue
        raise StateError(f"{format_path(path)} {problem}. All replicas of a job must build the same model.")


def _fits(spec: TensorSpec, leaf: Leaf, tensor: torch.Tensor) -> bool:
    shard = local(tensor)
    if (shard.dtype, shard.shape) != (spec.dtype, spec.shape) or is_dtensor(tensor) != (leaf.sharding is not None):
        return False
    return leaf.sharding is None or leaf.sharding.describes(tensor)


def _is_writable(tensor: torch.Tensor) -> bool:
    """Whether each element has memory of its own, which those of an expanded tensor have not."""
    if tensor.layout != torch.strided or tensor.is_inference():
        return False
    if tensor.is_contiguous():
        return True
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return False
        span += stride * (size - 1)
    return True
