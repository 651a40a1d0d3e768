"""Describes a DTensor without its ranks, which differ between replicas, and rebuilds it on the receiver's mesh."""

from dataclasses import dataclass
from typing import Any

import torch

from lighthouse_client.training.state.tensors import is_dtensor


@dataclass(frozen=True)
class Sharding:
    mesh: int
    """An index into the skeleton's meshes."""
    placements: list[list[Any]]
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def parse(cls, node: Any) -> "Sharding":
        mesh, placements, shape, stride = node
        if len(shape) != len(stride) or not all(type(n) is int and n >= 0 for n in (mesh, *shape, *stride)):
            raise ValueError("a DTensor's layout is impossible")
        return cls(mesh, placements, tuple(shape), tuple(stride))

    def describes(self, tensor: Any) -> bool:
        return self.shape == tensor.shape and self.placements == [_describe_placement(p) for p in tensor.placements]

    def wrap(self, shard: torch.Tensor, mesh: Any) -> torch.Tensor:
        from torch.distributed.tensor import DTensor
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

        if len(self.placements) != mesh.ndim:
            raise ValueError("a DTensor's placements do not fit its mesh")
        meta = TensorMeta(torch.Size(self.shape), self.stride, shard.dtype)
        spec = DTensorSpec(mesh, tuple(_parse_placement(node) for node in self.placements), tensor_meta=meta)
        # from_local() would move an offloaded shard to the mesh's device, away from the memory that gets filled.
        constructor: Any = DTensor
        wrapped: torch.Tensor = constructor(shard, spec, requires_grad=False)
        return wrapped


def describe_mesh(mesh: Any) -> dict[str, Any]:
    return {"shape": list(mesh.shape), "names": list(mesh.mesh_dim_names or ())}


def describe_sharding(tensor: Any, meshes: list[Any]) -> list[Any]:
    """Return what `Sharding.parse` reads, adding the tensor's mesh to `meshes` if it is new."""
    if tensor.device_mesh not in meshes:
        meshes.append(tensor.device_mesh)
    placements = [_describe_placement(placement) for placement in tensor.placements]
    if unknown := [name for name, *_ in placements if name not in ("Replicate", "Shard", "_StridedShard", "Partial")]:
        raise ValueError(f"is a DTensor with the placement {unknown[0]}")
    return [meshes.index(tensor.device_mesh), placements, list(tensor.shape), list(tensor.stride())]


def sharding_of(tensor: Any) -> Sharding:
    return Sharding.parse(describe_sharding(tensor, []))


def match_meshes(described: list[Any], uses: dict[Any, int], own: dict[Any, Any]) -> dict[int, Any]:
    """Find the receiver's mesh for each of the source's. `uses` and `own` are both keyed by path."""
    meshes = {path: tensor.device_mesh for path, tensor in own.items() if is_dtensor(tensor)}
    matches = {}
    for index, description in enumerate(described):
        # Two meshes can look alike, so one that holds the same entry on both sides comes first.
        shared = [meshes[path] for path, used in uses.items() if used == index and path in meshes]
        for mesh in (*shared, *meshes.values()):
            if describe_mesh(mesh) == description:
                matches[index] = mesh
                break
    return matches


def _describe_placement(placement: Any) -> list[Any]:
    name = type(placement).__name__
    match name:
        case "Shard":
            return [name, placement.dim]
        case "_StridedShard":
            return [name, placement.dim, int(placement.split_factor)]
        case "Partial":
            return [name, placement.reduce_op]
    return [name]


def _parse_placement(node: list[Any]) -> Any:
    from torch.distributed.tensor import placement_types

    match node:
        case ["Replicate"]:
            return placement_types.Replicate()
        case ["Shard", int(dim)]:
            return placement_types.Shard(dim)
        case ["_StridedShard", int(dim), int(split_factor)]:
            return placement_types._StridedShard(dim, split_factor=split_factor)
        case ["Partial", str(reduce_op)]:
            return placement_types.Partial(reduce_op)
    raise ValueError(f"unknown placement {node!r:.80}")
