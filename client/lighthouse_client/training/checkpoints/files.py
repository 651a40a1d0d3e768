"""Disk checkpoints as files: their names, and reading and writing one rank's share.

    DIRECTORY/step-STEP.quorum-ID.commit-N.ranks-SIZE.WRITER/rank-G/{state.json, .metadata, *.distcp}

A rank's folder gets its name only once it is complete, and a checkpoint is whole once every rank's is there.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.tensors import CPU, checksum_all
from lighthouse_client.training.state.tree import Skeleton, rebuild_state, tensor_leaves, tensor_specs

FORMAT_VERSION = 1

_NAME = re.compile(r"step-(\d+)\.quorum-(\d+)\.commit-(\d+)\.ranks-(\d+)\.(\w+)", re.ASCII)
_TRASH = ".trash-"

# A replica's ranks save apart on purpose, and torch remarks on that at every call.
warnings.filterwarnings("ignore", message=r"torch\.distributed is .*(save|load) in a single process")


class DamagedCheckpoint(Exception):
    """The files are cut, changed or gone. An older checkpoint may still do."""


@dataclass(frozen=True, order=True)
class Checkpoint:
    """Newer ones sort later. `commit` is the lighthouse's step, which under DiLoCo is not the script's."""

    quorum_id: int
    commit: int
    step: int
    ranks: int
    writer: str

    @property
    def name(self) -> str:
        return f"step-{self.step:09d}.quorum-{self.quorum_id}.commit-{self.commit}.ranks-{self.ranks}.{self.writer}"

    @property
    def state_id(self) -> tuple[int, int]:
        return self.quorum_id, self.commit

    def is_whole(self, directory: Path) -> bool:
        return all((directory / self.name / f"rank-{rank}").is_dir() for rank in range(self.ranks))


def find(directory: Path) -> list[Checkpoint]:
    """Whole and partial checkpoints, newest first. Other files are left alone."""
    matches = (_NAME.fullmatch(name) for name in os.listdir(directory))
    found = [Checkpoint(int(m[2]), int(m[3]), int(m[1]), int(m[4]), m[5]) for m in matches if m]
    return sorted(found, reverse=True)


def write(folder: Path, rank: int, skeleton: Skeleton, tensors: list[torch.Tensor]) -> None:
    from torch.distributed.checkpoint.api import CheckpointException  # Slow to import.
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    partial = folder / f".rank-{rank}.partial"
    partial.mkdir(parents=True)
    keys = _keys(skeleton)
    try:
        save(dict(zip(keys, tensors, strict=True)), storage_writer=FileSystemWriter(partial), no_dist=True)
    except CheckpointException as error:
        raise OSError(_cause(error)) from None
    manifest = {"format": FORMAT_VERSION, "skeleton": skeleton, "keys": keys, "checksum": checksum_all(tensors)}
    with (partial / "state.json").open("w", encoding="utf-8") as file:
        json.dump({**manifest, "manifest_checksum": _text_checksum(manifest)}, file)
        file.flush()
        os.fsync(file.fileno())
    _sync(partial)
    partial.rename(folder / f"rank-{rank}")
    _sync(folder)
    _sync(folder.parent)


def read(folder: Path, rank: int, like: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The saved tree, verified, in new memory. `like` supplies the meshes of DTensors."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    path = folder / f"rank-{rank}"
    try:
        manifest = json.loads((path / "state.json").read_text(encoding="utf-8-sig"))
        if manifest["format"] > FORMAT_VERSION:
            raise StateError(f"{folder} has format {manifest['format']}, which needs a later release of the client")
        if manifest.pop("manifest_checksum") != _text_checksum(manifest):
            raise ValueError("state.json does not match its checksum")
        specs = tensor_specs(manifest["skeleton"])
        tensors = [spec.allocate(CPU) for spec in specs]
        load(dict(zip(manifest["keys"], tensors, strict=True)), storage_reader=FileSystemReader(path), no_dist=True)
    except CheckpointException as error:
        raise DamagedCheckpoint(_cause(error)) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(repr(error)) from None
    if checksum_all(tensors) != manifest["checksum"]:
        raise DamagedCheckpoint("the tensors do not match their checksum")
    tensors = [tensor if spec.on_cpu else tensor.to(device) for spec, tensor in zip(specs, tensors, strict=True)]
    tree: dict[str, Any] = rebuild_state(manifest["skeleton"], tensors, like)
    return tree


def remove(directory: Path, checkpoints: list[Checkpoint]) -> None:
    """Renamed first, so that a kill never leaves something that looks whole and is not."""
    for checkpoint in checkpoints:
        with contextlib.suppress(FileNotFoundError):  # Another replica is pruning too.
            (directory / checkpoint.name).rename(directory / f"{_TRASH}{checkpoint.name}")
    for name in os.listdir(directory):
        if name.startswith(_TRASH) and _NAME.fullmatch(name.removeprefix(_TRASH)):
            shutil.rmtree(directory / name, ignore_errors=True)


def _keys(skeleton: Skeleton) -> list[str]:
    """Dotted paths, as torch's own tools expect, for the tensors that have one to themselves."""
    keys = [f"#{index}" for index in range(len(skeleton["tensors"]))]
    taken = set()
    for path, leaf in tensor_leaves(skeleton).items():
        key = ".".join(map(str, path))
        if keys[leaf.index].startswith("#") and key not in taken:
            keys[leaf.index] = key
            taken.add(key)
    return keys


def _text_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _cause(error: Any) -> str:
    return "; ".join(repr(failure) for failure, _ in error.failures.values())


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot.
            raise
    finally:
        os.close(descriptor)
