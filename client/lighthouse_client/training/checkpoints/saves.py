"""When to save, what to prune and what to resume from.

A save copies the state between two steps, and a thread writes the copy. Only checkpoints that the present state
descends from are ever pruned: another history may still be training, or may yet turn out to be the only one left.
"""

import os
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

from lighthouse_client.connection import logger
from lighthouse_client.errors import ConfigurationError
from lighthouse_client.protocol.position import Position
from lighthouse_client.training.checkpoints import files
from lighthouse_client.training.checkpoints.files import Checkpoint, DamagedCheckpoint
from lighthouse_client.training.collectives.ranks import Ranks
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.tensors import CPU, local
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.state.tree import Skeleton, memory_identity, split_state

__all__ = ["Checkpoint", "Checkpoints"]


class Checkpoints:
    """All ranks of a replica call `load`, `save_in_background` and `save_now` together."""

    def __init__(self, directory: str | os.PathLike[str], keep: int, state: TrainingState, ranks: Ranks) -> None:
        if not os.fspath(directory).strip():
            raise ConfigurationError("checkpoint_dir is blank")
        self.directory = Path(os.fspath(directory).strip()).expanduser().absolute()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.directory).close()
        except OSError as error:
            raise ConfigurationError(f"checkpoint_dir {self.directory} cannot be written to: {error}") from None
        self._keep = keep
        self._state = state
        self._ranks = ranks
        self._damaged: set[Checkpoint] = set()
        self._void_quorum_id = 0
        self._saved: tuple[int, int, int] | None = None
        self._writer: threading.Thread | None = None
        self._started = 0.0
        self._failed = False
        self._failures: list[str] = []
        self.last_saved: tuple[int, float] | None = None
        """The script's step and the time of the newest save that this replica wrote whole or resumed from."""

    def newest(self) -> Checkpoint | None:
        for checkpoint in files.find(self.directory):
            usable = checkpoint not in self._damaged and checkpoint.quorum_id > self._void_quorum_id
            if usable and checkpoint.is_whole(self.directory):
                if checkpoint.ranks != self._ranks.size:
                    raise StateError(
                        f"{self.directory / checkpoint.name} was saved by a replica of {checkpoint.ranks} ranks, "
                        f"and this one has {self._ranks.size}"
                    )
                return checkpoint
        return None

    def disregard_up_to(self, checkpoint: Checkpoint) -> None:
        logger.warning("the job was reset, so %s and older checkpoints are left unused", checkpoint.name)
        self._void_quorum_id = checkpoint.quorum_id

    def load(self, checkpoint: Checkpoint, on_overwrite: Callable[[], None]) -> bool:
        """Load the save into the state. False if it is damaged, and OSError if it cannot be read just now."""
        folder, tree, trouble = self.directory / checkpoint.name, None, None
        try:
            saved_at = folder.stat().st_mtime
            tree = files.read(folder, self._ranks.rank, self._state.capture(), self._state.device)
        except (DamagedCheckpoint, FileNotFoundError) as error:
            logger.error("the checkpoint %s is damaged, and is passed over: %s", folder, error)
        except OSError as error:
            trouble = error
        unreadable, missing = self._ranks.any(trouble is not None, tree is None)
        if unreadable:
            raise trouble or OSError(f"another rank could not read {folder}")
        if missing or tree is None:
            self._damaged.add(checkpoint)
            return False
        tree["parts"]["lineage"] = Position.from_parts(tree["parts"]).to_part()
        on_overwrite()
        self._state.load(tree)
        self._saved, self._failed = (*checkpoint.state_id, checkpoint.step), False
        self.last_saved = (checkpoint.step, saved_at)
        return True

    def save_in_background(self, position: Position) -> bool:
        """Copy the state and start to write it. False if the last save is still being written."""
        writing, failed = self._ranks.any(self.writing_for_s > 0, self._failed)
        if writing:
            return False
        if position.commits and (failed or self._saved != (*position.state_id, position.step)):
            self._start(position)
        return True

    def save_now(self, position: Position, timeout_s: float) -> bool:
        """Whether this very state is on disk, after at most `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        self.close(timeout_s)
        if not self.save_in_background(position):
            return False
        self.close(deadline - time.monotonic())
        return not self._ranks.any(self.writing_for_s > 0 or self._failed)[0]

    @property
    def writing_for_s(self) -> float:
        """For how long this rank's present write has been going. 0 if there is none."""
        return time.monotonic() - self._started if self._writer is not None and self._writer.is_alive() else 0.0

    def take_failure(self) -> str | None:
        """Why this rank's last write failed. Each failure is given once."""
        return self._failures.pop() if self._failures else None

    def close(self, timeout_s: float) -> None:
        """Wait for the write that is going on. One that outlasts the wait does not keep the process from exiting."""
        if self._writer is not None:
            self._writer.join(min(max(timeout_s, 0), threading.TIMEOUT_MAX))

    def _start(self, position: Position) -> None:
        self._saved, self._failed = (*position.state_id, position.step), False
        checkpoint = Checkpoint(*self._saved, self._ranks.size, self._ranks.broadcast(secrets.token_hex(4)))
        skeleton, tensors = split_state(self._state.capture())
        copies = [tensor.to(CPU, copy=True) for tensor in tensors]
        trainable = {memory_identity(local(each)) for each in self._state.parameters if each.requires_grad}
        weights = [copy for copy, tensor in zip(copies, tensors, strict=True) if memory_identity(tensor) in trainable]
        arguments = (checkpoint, skeleton, copies, weights, position.last_commits)
        self._started = time.monotonic()
        self._writer = threading.Thread(target=self._write, args=arguments, name="lighthouse-checkpoint", daemon=True)
        self._writer.start()

    def _write(
        self,
        checkpoint: Checkpoint,
        skeleton: Skeleton,
        tensors: list[torch.Tensor],
        weights: list[torch.Tensor],
        last_steps: dict[int, int],
    ) -> None:
        folder = self.directory / checkpoint.name
        try:
            if not all(each.isfinite().all() for each in weights):
                raise ValueError("a trainable parameter holds NaN or infinity")
            files.write(folder, self._ranks.rank, skeleton, tensors)
        except Exception as error:  # A full disk must not stop the training.
            if not self._overtaken(checkpoint):
                self._failed, self._failures[:] = True, [f"could not save {folder}: {error}"]
                logger.error("could not save %s: %s", folder, error)
            shutil.rmtree(folder / f".rank-{self._ranks.rank}.partial", ignore_errors=True)
            return
        self.last_saved = (checkpoint.step, time.time())
        if self._ranks.rank == 0:
            logger.info("saved %s in %.2f s", folder, time.monotonic() - self._started)
        self._prune(last_steps)

    def _overtaken(self, checkpoint: Checkpoint) -> bool:
        """Whether another replica has saved as much meanwhile, and so may have pruned this save under its writer."""
        try:
            newest = self.newest()
        except (OSError, StateError):
            return False
        return newest is not None and newest != checkpoint and newest.state_id >= checkpoint.state_id

    def _prune(self, last_steps: dict[int, int]) -> None:
        try:
            ours = [each for each in files.find(self.directory) if each.commit <= last_steps.get(each.quorum_id, -1)]
            whole = [each for each in ours if each not in self._damaged and each.is_whole(self.directory)]
            kept = whole[: self._keep]
            # A partial one that is as new as any whole one may still be being written.
            stale = [each for each in ours if each in whole or (kept and each.state_id < kept[0].state_id)]
            files.remove(self.directory, [each for each in stale if each not in kept])
        except OSError as error:
            logger.warning("could not prune %s: %s", self.directory, error)
