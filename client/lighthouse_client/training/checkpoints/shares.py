"""A save as its readers see it, in either format: each rank's share, and whole tensors put together from those."""

import contextlib
import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from lighthouse_client.training.checkpoints.boxes import Box, fill
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.tree import (
    Leaf,
    Path,
    Skeleton,
    TensorSpec,
    build_tree,
    format_path,
    tensor_leaves,
    tensor_specs,
)

FORMAT_VERSION = 2


class DamagedCheckpoint(Exception):
    """The files are cut, changed or gone. An older save may still do."""


@dataclass
class Share:
    """One rank's state. The lists go by the skeleton's tensor indices."""

    skeleton: Skeleton
    boxes: list[Box | None]
    """None for a tensor that is this rank's alone. Other ranks may have the same, or another."""
    checksums: Callable[[], list[int]]
    read: Callable[[int], torch.Tensor]
    """A tensor, verified, in new host memory."""
    frozen_digests: dict[int, str] = field(default_factory=dict)

    @cached_property
    def specs(self) -> list[TensorSpec]:
        return tensor_specs(self.skeleton)

    @cached_property
    def leaves(self) -> dict[Path, Leaf]:
        return tensor_leaves(self.skeleton)

    def whole_shape(self, leaf: Leaf) -> tuple[int, ...]:
        box = self.boxes[leaf.index]
        return box.whole if box else leaf.sharding.shape if leaf.sharding else self.specs[leaf.index].shape

    def entries(self) -> dict[Path, Any]:
        """The tree's entries, two levels down, in a form that is equal on ranks that hold the same or its shards."""
        sums = self.checksums()
        tree = build_tree(
            self.skeleton,
            lambda _, leaf: None if self.boxes[leaf.index] or leaf.sharding else sums[leaf.index],
            lambda index, *_: sums[index],
        )
        nested = {top: value for top, value in tree.items() if isinstance(value, dict)}
        inner: dict[Path, Any] = {(top, key): each for top, value in nested.items() for key, each in value.items()}
        return inner | {(top,): value for top, value in tree.items() if top not in nested}


class Save:
    def __init__(self, format: int, ranks: int, open_share: Callable[[int], Share]) -> None:
        self.format = format
        self.ranks = ranks
        self._open_share = open_share
        self._shares: dict[int, Share] = {}

    def share(self, rank: int) -> Share:
        if rank not in self._shares:
            self._shares[rank] = self._open_share(rank)
        return self._shares[rank]

    def pieces(self, path: Path, first_rank: int = 0) -> dict[Box, tuple[int, int]]:
        """The distinct parts of a tensor, each with the first rank that has it, and its index there."""
        pieces: dict[Box, tuple[int, int]] = {}
        for rank in (first_rank, *range(self.ranks)):
            share = self.share(rank)
            if (leaf := share.leaves.get(path)) is None:
                continue
            if box := share.boxes[leaf.index]:
                pieces.setdefault(box, (rank, leaf.index))
            elif leaf.sharding is None:
                return {Box.all_of(share.specs[leaf.index].shape): (rank, leaf.index)}
        return pieces

    def read(self, path: Path, target: Box, spec: TensorSpec, first_rank: int = 0) -> torch.Tensor:
        """A part of the whole tensor at `path`, with the dtype and the memory layout of `spec`."""
        pieces = self.pieces(path, first_rank)
        if target in pieces:
            rank, index = pieces[target]
            return self.share(rank).read(index)
        if not fill(pieces, target):
            raise StateError(f"{format_path(path)} was saved in shards that can be read only with the same sharding")
        tensor = torch.empty_permuted(target.sizes, spec.dim_order, dtype=spec.dtype, device="cpu")
        for box, (rank, index) in pieces.items():
            if part := box.overlap(target):
                target.view(tensor, part).copy_(box.view(self.share(rank).read(index), part))
        return tensor

    def differing_by_rank(self) -> list[Path]:
        if self.ranks == 1:
            return []
        first, *others = (self.share(rank).entries() for rank in range(self.ranks))
        pairs = ((path, first.get(path, ...), other.get(path, ...)) for other in others for path in first | other)
        # Comparing the text as well lets NaN equal NaN.
        return list({path: None for path, one, other in pairs if one != other and repr(one) != repr(other)})


def seal(manifest: dict[str, Any]) -> bytes:
    return json.dumps({**manifest, "manifest_checksum": _text_checksum(manifest)}, separators=(",", ":")).encode()


def unseal(data: bytes, where: str) -> dict[str, Any]:
    """A manifest of either format, verified."""
    manifest: dict[str, Any] = json.loads(data)
    intact = manifest.pop("manifest_checksum", None) == _text_checksum(manifest)
    if not intact:  # Every format keeps this check, so that a damaged number is not taken for a later format.
        raise DamagedCheckpoint(f"{where} does not match its checksum")
    if manifest["format"] > FORMAT_VERSION:
        raise StateError(f"{where} has format {manifest['format']}, which needs a later release of the client")
    return manifest


@contextlib.contextmanager
def as_damage(where: str) -> Iterator[None]:
    """A file that is gone or makes no sense is damage. Any other OSError may pass, and is left as it is."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError):
        raise DamagedCheckpoint(f"{where} is missing") from None
    except (OSError, MemoryError, StateError, DamagedCheckpoint):
        raise
    except Exception as error:  # Parsers reject bad bytes with almost every type there is.
        raise DamagedCheckpoint(f"{where} is malformed: {error!r:.200}") from None


def _text_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
