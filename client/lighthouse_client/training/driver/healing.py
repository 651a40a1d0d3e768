"""Bringing this replica to the quorum's state, from a peer or from disk, and serving those who heal from it."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from lighthouse_client.connection import logger
from lighthouse_client.protocol import actions, events
from lighthouse_client.protocol.actions import Heal
from lighthouse_client.training.driver.asking import checkpoint_of
from lighthouse_client.training.driver.context import Context
from lighthouse_client.training.driver.dealing import Dealing
from lighthouse_client.training.driver.rolling import Rolling
from lighthouse_client.training.driver.seating import Seating, attempt
from lighthouse_client.training.errors import PeerError
from lighthouse_client.training.state import outline
from lighthouse_client.training.transport import Transfer


class Healing:
    def __init__(self, context: Context, seating: Seating, rolling: Rolling, dealing: Dealing) -> None:
        self._dealing = dealing
        self._context = context
        self._seating = seating
        self._rolling = rolling
        self._overwritten = False
        self._started = 0.0  # When the present heal began. A rolling one lasts for many steps.

    def compare(self, action: actions.Compare) -> events.Event:
        if not action.plans_heal:
            return self._with_notes(self._seating.compare(action.row)[0])
        if not action.row.follows:
            self._started = time.monotonic()
        outcome, rows = self._seating.compare(self._rolling.fill_in(action.row))
        self._rolling.note_plan(rows)
        return outcome

    def load(self, action: actions.Load) -> events.Event:
        context, checkpoint = self._context, checkpoint_of(action.claim)
        self._overwritten, failure = False, None
        try:
            with context.link.busy():
                if not context.tier_of(checkpoint).load(checkpoint, self._load_save):
                    failure = f"the checkpoint {checkpoint.name} is damaged"
        except OSError as error:
            failure = f"the checkpoint {checkpoint.name} could not be read: {error}"
        if failure is not None:
            return events.Failed(failure, spoiled=context.ranks.any(self._overwritten)[0])
        if context.checkpoints and not checkpoint.is_snapshot:
            logger.warning("resumed from %s/%s", context.checkpoints.directory, checkpoint.name)
        elif context.ranks.rank == 0:
            logger.warning("resumed from the snapshot of step %d", checkpoint.step)
        return self._loaded()

    def serve(self, action: actions.Serve) -> events.Event:
        context, seating = self._context, self._seating
        healers = tuple(seating.quorum.ranks[context.ranks.rank].recover_dst_ranks)

        def send() -> None:
            if healers:
                transfer = self._transfer(seating.group.rank, context.transport.metadata(), healers)
                context.transport.send(transfer, self._state_to_send(action.kind))

        with self._healing(any(plan.recover_dst_ranks for plan in seating.quorum.ranks)):
            return seating.on_all_ranks(send) or events.Done()

    def receive(self, action: actions.Receive) -> events.Event:
        context, seating, link = self._context, self._seating, self._context.link
        plan = seating.quorum.ranks[context.ranks.rank]
        assert plan.recover_src_rank is not None
        transfer = self._transfer(plan.recover_src_rank, plan.recover_src_metadata or "", (seating.group.rank,))
        self._overwritten, progress = False, link.progress
        if action.kind is Heal.BLOCKING:
            self._started, self._rolling.bytes_moved = time.monotonic(), 0
        with self._healing(True), link.receiving():
            tree, failure = attempt(lambda: self._fetch(transfer, action))
            if failure is not None:
                seating.group.abort(failure)
            self._rolling.bytes_moved += link.progress - progress
            failed, spoiled, size = context.ranks.sum([tree is None, self._overwritten, self._rolling.bytes_moved])
            if failed or tree is None:
                return seating.failed(failure, spoiled=spoiled > 0)
            context.run.load_from_peer(tree)
        if context.source is not None:
            context.source._disown()
        if action.kind is Heal.LAST_OUTLINE:
            context.sync.keep_result()  # Under DiLoCo, the source's local weights were not sent.
        if action.kind is Heal.OUTLINE:
            self._rolling.prepare(len(outline.pieces_of(context.state, context.state.capture())))
        else:
            self._report_heal(plan.recover_src_rank, size, time.monotonic() - self._started)
        return self._loaded()

    def _with_notes(self, outcome: events.Event) -> events.Event:
        """The members of a new quorum tell each other where they are in the data."""
        if self._context.source is None or not isinstance(outcome, events.Compared) or outcome.reading.unusable:
            return outcome
        self._dealing.trainers = outcome.trainers
        if failure := self._dealing.exchange(present=True, new_quorum=True):
            return self._seating.failed(failure)
        return dataclasses.replace(outcome, data_ended=self._context.data_ended, repeaters=self._dealing.repeaters)

    def _state_to_send(self, kind: Heal) -> dict[str, Any]:
        tree = self._context.state.capture()
        if kind is Heal.BLOCKING:
            return tree
        pieces = outline.pieces_of(self._context.state, tree)
        if kind is Heal.LAST_OUTLINE:
            return {**outline.outline_of(tree, pieces), "digest": outline.digest_of(pieces)}
        self._rolling.prepare(len(pieces))
        return outline.outline_of(tree, pieces)

    def _fetch(self, transfer: Transfer, action: actions.Receive) -> dict[str, Any]:
        state, transport = self._context.state, self._context.transport
        own = state.capture()
        if action.kind is Heal.BLOCKING:
            return transport.receive(transfer, own, in_place=action.in_place)
        digest = outline.digest_of(outline.pieces_of(state, own)) if action.kind is Heal.LAST_OUTLINE else None
        received = transport.receive(transfer, {}, in_place=False)
        if received.get("digest") != digest:
            self._on_overwrite()
            why = "what had arrived fell out of step, as when update() reads all weights or the loop changes them"
            self._rolling.give_up(why)
            raise PeerError(f"a rolling heal ended with other weights than its source's: {why}")
        return outline.filled_in(received, own, state.device)

    def _loaded(self) -> events.Loaded:
        before, after = self._context.position, self._context.stored.loaded
        if lost := before.commits_outside(after):
            logger.warning("this replica's last %d steps are not in the job's history, and are given up", lost)
        return events.Loaded(after, self._context.data_ended)

    def _report_heal(self, source: int, size: int, seconds: float) -> None:
        self._context.link.add(heals=1, heal_bytes=size, heal_s=seconds)
        if self._context.ranks.rank == 0:
            text = "healed to step %d from rank %d: %d bytes in %.3f s (%.1f MB/s)"
            logger.info(text, self._context.stored.loaded.step, source, size, seconds, size / seconds / 1e6)

    def _load_save(self, tree: dict[str, Any]) -> None:
        self._on_overwrite()
        self._context.run.load_from_save(tree)

    def _on_overwrite(self) -> None:
        self._overwritten = True

    @contextlib.contextmanager
    def _healing(self, takes_part: bool) -> Iterator[None]:
        link = self._context.link
        link.healing = takes_part
        try:
            with link.blocked():
                yield
        finally:
            link.healing = False

    def _transfer(self, source: int, metadata: str, healers: tuple[int, ...]) -> Transfer:
        group, quorum = self._seating.group, self._seating.quorum
        callbacks: tuple[Callable[[int], None], Callable[[], None]] = (self._context.link.advance, self._on_overwrite)
        return Transfer(group, quorum.quorum_id, quorum.max_step, source, metadata, healers, *callbacks)
