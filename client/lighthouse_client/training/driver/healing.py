"""Bringing every member of a new quorum to its state: from a peer, or from disk.

Invariants:
- State is served only between steps, so a healer gets the state of exactly one step.
- From the first overwritten byte until all ranks have loaded the new state, the replica says that it has none.
- A checkpoint is first only claimed. It is read when the lighthouse finds nobody with anything as good in memory.
"""

import time
from collections.abc import Callable
from typing import Any

from lighthouse_client.connection import logger
from lighthouse_client.messages import Quorum
from lighthouse_client.protocol.lineage import Lineage
from lighthouse_client.protocol.position import Position
from lighthouse_client.training.checkpoints.saves import Checkpoint, Checkpoints
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.ranks import Ranks
from lighthouse_client.training.driver.link import Link
from lighthouse_client.training.errors import PeerError, ReplicaError
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.transport import CheckpointTransport, Transfer


class Healer:
    def __init__(
        self,
        state: TrainingState,
        lineage: Lineage,
        link: Link,
        ranks: Ranks,
        transport: CheckpointTransport,
        checkpoints: Checkpoints | None,
    ) -> None:
        self.transport = transport
        self.checkpoints = checkpoints
        self.whole = True  # The state in memory is that of one step.
        self.claim: Checkpoint | None = None
        self.failures = 0
        self._state = state
        self._lineage = lineage
        self._link = link
        self._ranks = ranks

    def better_on_disk(self) -> Checkpoint | None:
        """The newest checkpoint, if it is better than what is in memory."""
        newest = self.checkpoints.newest() if self.checkpoints else None
        return newest if newest and (not self.whole or newest.state_id > self._lineage.state_id) else None

    def position(self, step: int) -> Position:
        return Position.from_parts({"lineage": self._lineage.state_dict()})._replace(step=step)

    def save_now(self, step: int) -> None:
        assert self.checkpoints is not None
        if not self.checkpoints.save_now(self.position(step), float("inf")):
            cause = self.checkpoints.take_failure() or "see the other ranks"
            raise ReplicaError(f"step {step} could not be saved in {self.checkpoints.directory}: {cause}")

    def publish(self) -> None:
        """Have heartbeats say what this replica can offer."""
        self._link.has_state = self.whole or self.claim is not None
        self._link.state_id = self.claim.state_id if self.claim else self._lineage.state_id

    def align(self, quorum: Quorum, group: Group, connect: Callable[[], None]) -> None:
        """Connect, and do this replica's part in the plan. Raises PeerError on every rank if it failed on any."""
        plan, link = quorum.ranks[self._ranks.rank], self._link
        link.healing = quorum.heal or self.claim is not None or any(each.recover_dst_ranks for each in quorum.ranks)
        try:
            if self.claim is not None and not quorum.heal:
                self._resume(self.claim)
            if quorum.heal:
                self._receive(quorum, group, connect)
                return
            failure = None
            try:
                connect()
                if plan.recover_dst_ranks:
                    metadata, healers = self.transport.metadata(), tuple(plan.recover_dst_ranks)
                    transfer = self._transfer(quorum, group, group.rank, metadata, healers, lambda: None)
                    self.transport.send(transfer, self._state.capture())
            except PeerError as error:
                failure = error
                group.abort(str(error))
            if self._ranks.any(failure is not None)[0]:
                raise failure or PeerError("another rank of this replica lost its peers")
        finally:
            link.healing = link.receiving = False

    def _resume(self, claim: Checkpoint) -> None:
        assert self.checkpoints is not None
        # A save may have ended since the claim was made, such as that of a replica which has just left.
        if self._ranks.broadcast(self._ranks.rank == 0 and self.better_on_disk() != claim):
            raise PeerError("the checkpoints have changed")
        with self._link.busy():
            if not self.checkpoints.load(claim, lambda: setattr(self, "whole", False)):
                raise PeerError(f"the checkpoint {claim.name} is damaged")
            self.claim, self.failures = None, 0
            self._set_whole(True)
        logger.warning("resumed from %s", self.checkpoints.directory / claim.name)

    def _receive(self, quorum: Quorum, group: Group, connect: Callable[[], None]) -> None:
        plan, link, was_whole = quorum.ranks[self._ranks.rank], self._link, self.whole
        assert plan.recover_src_rank is not None
        in_place = not quorum.stage or self.claim is not None
        overwritten, tree, failure = False, None, None

        def on_overwrite() -> None:
            nonlocal overwritten
            overwritten = True
            self._set_whole(False)

        if in_place and self._ranks.size > 1:  # Rank 0 cannot know when another rank's first byte comes.
            self._set_whole(False)
        link.receiving, started, progress = True, time.monotonic(), link.progress
        try:
            connect()
            source, metadata = plan.recover_src_rank, plan.recover_src_metadata or ""
            transfer = self._transfer(quorum, group, source, metadata, (group.rank,), on_overwrite)
            tree = self.transport.receive(transfer, self._state.capture(), in_place=in_place)
        except PeerError as error:
            failure = error
            group.abort(str(error))
        failed, spoiled, size = self._ranks.sum([tree is None, overwritten, link.progress - progress])
        if failed or tree is None:
            self.failures += 1
            self._set_whole(was_whole and not spoiled)
            raise failure or PeerError("another rank of this replica lost its source")
        self._load(tree)
        seconds = time.monotonic() - started
        link.add(heals=1, heal_bytes=size, heal_s=seconds)
        if self._ranks.rank == 0:
            logger.info(
                "healed to step %d from replica rank %d: %d bytes in %.3f s (%.1f MB/s)",
                quorum.max_step,
                plan.recover_src_rank,
                size,
                seconds,
                size / seconds / 1e6,
            )

    def _load(self, tree: dict[str, Any]) -> None:
        if lost := self._lineage.steps_outside(tree["parts"]["lineage"]):
            logger.warning("this replica's last %d steps are not in the job's history, and are given up", lost)
        self.whole = False  # It stays so if the state does not fit.
        self._state.load(tree)
        self.claim, self.failures = None, 0
        self._set_whole(True)

    def _set_whole(self, whole: bool) -> None:
        self.whole = whole
        self.publish()
        self._link.poke()

    def _transfer(
        self,
        quorum: Quorum,
        group: Group,
        source: int,
        metadata: str,
        destinations: tuple[int, ...],
        on_overwrite: Callable[[], None],
    ) -> Transfer:
        return Transfer(
            group, quorum.quorum_id, quorum.max_step, source, metadata, destinations, self._link.advance, on_overwrite
        )
