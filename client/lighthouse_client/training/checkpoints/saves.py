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
from pathlib import Path
from typing import Any

import torch

from lighthouse_client.connection import logger
from lighthouse_client.errors import ConfigurationError
from lighthouse_client.protocol.lineage import Lineage
from lighthouse_client.training.checkpoints import files
from lighthouse_client.training.checkpoints.files import Checkpoint, DamagedCheckpoint
from lighthouse_client.training.collectives.ranks import Ranks
from lighthouse_client.training.errors import ReplicaError, StateError
from lighthouse_client.training.state.tensors import CPU
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.state.tree import Skeleton, split_state


class Checkpoints:
    """All ranks of a replica call these methods together, except `newest` and `disregard_up_to`."""

    def __init__(
        self, directory: str | os.PathLike[str], keep: int, state: TrainingState, lineage: Lineage, ranks: Ranks
    ) -> None:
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
        self._lineage = lineage
        self._ranks = ranks
        self._damaged: set[Checkpoint] = set()
        self._void_quorum_id = 0
        self._saved: tuple[int, int, int] | None = None
        self._writer: threading.Thread | None = None
        self._error: Exception | None = None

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

    def read(self, checkpoint: Checkpoint) -> dict[str, Any] | None:
        """The saved state, or None if any rank's share is damaged."""
        folder, tree = self.directory / checkpoint.name, None
        try:
            tree = files.read(folder, self._ranks.rank, self._state.capture(), self._state.device)
        except DamagedCheckpoint as error:
            logger.error("the checkpoint %s is damaged, and is passed over: %s", folder, error)
        if self._ranks.any(tree is None)[0]:
            self._damaged.add(checkpoint)
            return None
        self._saved = (*checkpoint.state_id, checkpoint.step)
        return tree

    def save_in_background(self, step: int) -> bool:
        """False if the last save is still being written."""
        if self._ranks.any(self._writer is not None and self._writer.is_alive())[0]:
            return False
        self._start(step)
        return True

    def save_now(self, step: int) -> None:
        """Return once this very state is on disk. Raises ReplicaError if it cannot be."""
        self.wait()
        if self._ranks.any(self._error is not None)[0]:
            self._saved = None
        self._start(step)
        self.wait()
        if self._ranks.any(self._error is not None)[0]:
            raise ReplicaError(
                f"step {step} could not be saved in {self.directory}: {self._error or 'see the other ranks'}"
            )
        if self._ranks.rank == 0 and self._ranks.size > 1:  # Only now is the checkpoint sure to be whole.
            self._prune(self._lineage.state_dict()["last_steps"])

    def wait(self) -> None:
        if self._writer is not None:
            self._writer.join()

    def _start(self, step: int) -> None:
        quorum_id, commit = self._lineage.state_id
        if not commit or self._saved == (quorum_id, commit, step):
            return
        self._saved, self._error = (quorum_id, commit, step), None
        checkpoint = Checkpoint(quorum_id, commit, step, self._ranks.size, self._ranks.broadcast(secrets.token_hex(4)))
        skeleton, tensors = split_state(self._state.capture())
        copies = [tensor.to(CPU, copy=True) for tensor in tensors]
        arguments = (checkpoint, skeleton, copies, self._lineage.state_dict()["last_steps"])
        self._writer = threading.Thread(target=self._write, args=arguments, name="lighthouse-checkpoint")
        self._writer.start()

    def _write(
        self, checkpoint: Checkpoint, skeleton: Skeleton, tensors: list[torch.Tensor], last_steps: dict[int, int]
    ) -> None:
        folder, started = self.directory / checkpoint.name, time.monotonic()
        try:
            files.write(folder, self._ranks.rank, skeleton, tensors)
        except Exception as error:  # A full disk must not stop the training.
            if not self._overtaken(checkpoint):
                self._error = error
                logger.error("could not save %s: %s", folder, error)
            shutil.rmtree(folder / f".rank-{self._ranks.rank}.partial", ignore_errors=True)
            return
        if self._ranks.rank == 0:
            logger.info("saved %s in %.2f s", folder, time.monotonic() - started)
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
