"""Passes that count for nothing. They show what the script's passes do besides adding to the gradients."""

import copy
from collections.abc import Generator, Iterable
from typing import Any

from lighthouse_client.integrations._shared.batches import Batches, Pass
from lighthouse_client.integrations._shared.script.keeper import Keeper
from lighthouse_client.training import Replica
from lighthouse_client.training.data.chance import RandomState, seed_all


class Probes:
    def __init__(self, replica: Replica, batches: Batches) -> None:
        self._replica, self._context, self._batches = replica, replica._context, batches
        self._batch: Any = None

    def due(self, script: Keeper, slots: int, *, is_alone: bool) -> Generator[Pass, None, None]:
        """Before the passes of a step that several processes divide. `is_alone`: they are this replica's ranks."""
        # In the script's own loop, a step's last pass goes on into what follows the step. Only a pass that is not
        # the last shows whether that is done for every batch. A lone replica's steps of one slot have none.
        has_moved = script.places.has_own_loop and (slots > 1 or not is_alone) and script.has_more_moved()
        may_edit = slots > 1 and script.may_have_new_edits()
        wishes = (script.wants_trial, bool(script.lead.untried), has_moved, may_edit)
        wants_trial, has_taken, has_moved, may_edit = self._context.ranks.any(*wishes)
        if has_taken:
            yield from self.passes(script.lead.trial())
        if wants_trial:
            yield from self.passes(script.trial())
        if may_edit:
            yield from self.passes(script.try_edits(self._context.state.parameters))
        elif has_moved:
            yield from self.passes()

    def passes(self, turns: Iterable[object] = (None,), *, is_last: bool = False) -> Generator[Pass, None, None]:
        """One for each of `turns`, with one batch and one seed. They come before the step's own."""
        context = self._context
        chance = RandomState(context.state.device)
        context.sync.buffers.remember()
        for _ in turns:
            seed_all(0, with_gpu=True)
            with self._replica.no_sync(), context.sync.ddp.unnoticed():
                yield Pass(self.any_batch(), 0.0, counts=False, is_last=is_last, number=-1)
        chance.restore()
        context.sync.buffers.restore()
        context.sync.weighing.forget_passes()
        context.state.drop_gradients()

    def any_batch(self) -> Any:
        if self._batch is None:
            self._batch = self._batches.any_batch()
        return copy.deepcopy(self._batch)
