"""Where in a whole tensor one rank's shard lies."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from lighthouse_client.training.state.dtensors import Sharding

Shape = tuple[int, ...]


class Box(NamedTuple):
    whole: Shape
    offsets: Shape
    sizes: Shape

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> "Box":
        return cls(tuple(shape), (0,) * len(shape), tuple(shape))

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offsets, other.offsets))
        sizes = tuple(min(a, b) - start for a, b, start in zip(self._ends(), other._ends(), starts, strict=True))
        return Box(self.whole, starts, sizes) if all(size > 0 for size in sizes) else None

    def view(self, tensor: torch.Tensor, part: "Box") -> torch.Tensor:
        """The elements of `part`, in the tensor that holds this box."""
        for dim, size in enumerate(part.sizes):
            tensor = tensor.narrow(dim, part.offsets[dim] - self.offsets[dim], size)
        return tensor

    def _ends(self) -> Shape:
        return tuple(offset + size for offset, size in zip(self.offsets, self.sizes, strict=True))


def fill(boxes: Iterable[Box], target: Box) -> bool:
    """Whether these distinct shards of one tensor hold all of `target`."""
    parts = filter(None, (box.overlap(target) for box in boxes))
    return sum(math.prod(part.sizes) for part in parts) == math.prod(target.sizes)


def box_at(sharding: Sharding, mesh_shape: Sequence[int], coordinate: Sequence[int]) -> Box | None:
    """The shard at a place in the mesh. None if it is no one block of the tensor, as a partial sum is not."""
    return _box_at(sharding.shape, tuple(map(tuple, sharding.placements)), tuple(mesh_shape), tuple(coordinate))


def box_of(sharding: Sharding, dtensor: Any, sizes: Sequence[int]) -> Box | None:
    """This rank's shard, which has these `sizes`, of a tensor with this sharding on the mesh of `dtensor`."""
    mesh = dtensor.device_mesh
    box = None if (coordinate := mesh.get_coordinate()) is None else box_at(sharding, mesh.shape, coordinate)
    return box if box and box.sizes == tuple(sizes) else None


@functools.lru_cache(maxsize=4096)
def _box_at(shape: Shape, placements: tuple[tuple[Any, ...], ...], mesh_shape: Shape, coordinate: Shape) -> Box | None:
    runs = [[range(size)] for size in shape]  # For each dimension, the indices that are left.
    for (kind, *details), count, place in zip(placements, mesh_shape, coordinate, strict=True):
        if kind == "Replicate":
            continue
        if kind == "Partial":
            return None
        # FSDP over tensor parallelism is strided: it takes its chunk from each of several equal parts.
        dim, parts = details[0], details[1] if kind == "_StridedShard" else 1
        runs[dim] = [run for part in range(parts) for run in _chunk(_chunk(runs[dim], parts, part), count, place)]
    offsets = tuple(each[0].start if each else 0 for each in runs)
    sizes = tuple(sum(map(len, each)) for each in runs)
    if any(each and each[-1].stop != offset + size for each, offset, size in zip(runs, offsets, sizes, strict=True)):
        return None
    return Box(shape, offsets, sizes)


def _chunk(runs: list[range], count: int, place: int) -> list[range]:
    """What `torch.chunk` gives of these indices, laid end to end."""
    length = -(-sum(map(len, runs)) // count)
    start, chunk = place * length, []
    for run in runs:
        if part := run[max(start, 0) : max(start + length, 0)]:
            chunk.append(part)
        start -= len(run)
    return chunk
