"""Writes the `.metadata` by which torch's own tools read a save, as if `torch.distributed.checkpoint.save` had.

That function is not used, since its ranks meet in a process group, which a background thread must not touch.
Importing this module is slow.
"""

import io
import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from lighthouse_client.training.checkpoints.boxes import Box, fill
from lighthouse_client.training.checkpoints.catalog import METADATA
from lighthouse_client.training.checkpoints.format2 import Manifest, share_of
from lighthouse_client.training.checkpoints.shares import Save
from lighthouse_client.training.checkpoints.storage import Directory
from lighthouse_client.training.state.tree import Path, build_tree

_VALUES = "values.distcp"
_TENSOR = object()
_MAX_VALUES = 256  # A container of more plain values than this is stored as one value.


def write_index(directory: Directory, folder: str, manifests: list[Manifest]) -> None:
    """Where ranks hold different values under one key, torch gets the first rank's."""
    save = Save(2, len(manifests), lambda rank: share_of(directory, folder, manifests[rank]))
    entries: dict[str, Any] = {}
    paths: dict[str, Path] = {}
    places: dict[MetadataIndex, Any] = {}
    values = io.BytesIO()
    for rank, manifest in enumerate(manifests):
        # numpy arrays are left out, since they would have to be stored twice.
        for path, value in _flatten(build_tree(manifest.skeleton, lambda *_: _TENSOR, lambda *_: _TENSOR), ()):
            if (key := ".".join(map(str, path))) in paths:
                continue
            paths[key] = path
            if value is not _TENSOR:
                start = values.tell()
                values.write(_serialized(value))
                entries[key] = BytesStorageMetadata()
                places[MetadataIndex(key)] = filesystem._StorageInfo(_VALUES, start, values.tell() - start)
            elif leaf := save.share(rank).leaves.get(path):
                whole = Box.all_of(save.share(rank).whole_shape(leaf))
                pieces = {box: at for box, at in save.pieces(path).items() if box == whole or all(box.sizes)}
                if not fill(pieces, whole):
                    continue
                chunks = [ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in pieces]
                properties = TensorProperties(save.share(rank).specs[leaf.index].dtype)
                entries[key] = TensorStorageMetadata(properties, torch.Size(whole.sizes), chunks)
                for number, (box, (holder, index)) in enumerate(pieces.items()):
                    file, start, length, *_ = manifests[holder].records[index]
                    places[MetadataIndex(key, box.offsets, number)] = filesystem._StorageInfo(file, start, length)
    nesting = {key: _nesting(paths[key]) for key in entries}
    metadata = Metadata(entries, nesting, places, version=filesystem.CURRENT_DCP_VERSION)
    directory.write(f"{folder}/{_VALUES}", [values.getbuffer()])
    directory.write(f"{folder}/{METADATA}", [pickle.dumps(metadata)])


class _Position(int):
    """A place in a list. torch takes any other part of a path for a key, and makes it a string."""


def _nesting(path: Path) -> Path:
    return tuple(int(part) if isinstance(part, _Position) else str(part) for part in path)


def _flatten(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """As torch does: into every mapping, and into lists that hold mappings or tensors."""
    if not _is_split(node):
        yield path, node
        return
    for key, item in (
        node.items() if isinstance(node, Mapping) else zip(map(_Position, range(len(node))), node, strict=True)
    ):
        yield from _flatten(item, (*path, key))


def _is_split(node: Any) -> bool:
    if not isinstance(node, Mapping | list | tuple | deque):
        return False
    items = node.values() if isinstance(node, Mapping) else node
    if isinstance(node, Mapping) and len(node) <= _MAX_VALUES:
        return True
    return any(item is _TENSOR or _is_split(item) for item in items)


def _serialized(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
