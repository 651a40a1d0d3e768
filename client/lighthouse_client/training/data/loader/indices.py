"""The one sequence of a dataset that has an index: what the loader's batch sampler gives, in the plain script's order.

A sampler may keep any state from one epoch to the next, so a newcomer runs it through all epochs so far.
"""

import contextlib
import copy
import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader

from lighthouse_client.training.data.chance import Generators, Stream, draw_seeds
from lighthouse_client.training.data.loader import cuts
from lighthouse_client.training.data.loader.marks import MARK_EVERY, Mark, digest_of
from lighthouse_client.training.data.loader.sequence import Entry, Place, Sequence, Setting, tell_epoch
from lighthouse_client.training.state.training_state import capture_value, restore_value

_GENERATORS = (torch.Generator, random.Random, np.random.Generator)


class Samplers:
    """A loader's samplers, which can be put back as they were, for a heal to an earlier place or another order."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        parts = (loader.batch_sampler, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        self.parts = list({id(each): each for each in parts if each is not None}.values())
        self._loader = loader
        self.rewind = self.way_back()

    def way_back(self) -> Callable[[], None]:
        """The function that is returned puts them back as they are now."""
        kept = [(fields, dict(fields)) for each in self.parts if (fields := getattr(each, "__dict__", None))]
        values: list[Any] = [self._loader.generator, *(value for fields, _ in kept for value in fields.values())]
        generators = [(each, capture_value(each)) for each in values if isinstance(each, _GENERATORS)]
        # A sampler may shuffle one of these in place.
        others = (each for each in values if each is not self._loader.dataset)
        copies = [(each, each.copy()) for each in others if type(each) is list or _is_writable_array(each)]

        def go_back() -> None:
            for fields, before in kept:
                fields.update(before)
            for generator, state in generators:
                restore_value(generator, state)
            for items, content in copies:
                items[:] = content

        return go_back


def _is_writable_array(value: Any) -> bool:
    """Not a file that is mapped into memory, which may be huge."""
    return type(value) is np.ndarray and value.ndim == 1 and value.flags.writeable


class Indices(Sequence):
    _read_ahead = 32  # Changing over the random generators costs more than a batch's indices do.

    def __init__(self, setting: Setting, samplers: Samplers) -> None:
        super().__init__(setting, 0)
        self._samplers = samplers
        self._has_begun = False
        self._starts: dict[int, tuple[Generators, Callable[[], None]]] = {}  # Of the last two epochs.

    def close(self) -> None:
        if self._has_begun:
            self._samplers.rewind()
        self._entries, self._at, self._has_begun, self._starts = None, (0, 0), False, {}

    def leave_after(self, epoch: int, batches: float) -> None:
        """Leave the samplers and the global generators as they are after so many batches of this epoch, or all."""
        with contextlib.suppress(TypeError, NotImplementedError):  # It has no length.
            batches = math.inf if batches >= len(self._setting.loader) else batches
        if self._stream and self._at == (epoch + 1, 0) and batches == math.inf:
            self._stream.state.restore()
        else:  # It has read ahead, or has only loaded the result.
            first = epoch if epoch in self._starts else 0
            generators, go_back = self._starts.get(epoch) or (self._setting.origin, self.close)
            go_back()
            generators.restore()
            for each in range(first, epoch + 1):
                count = None if each < epoch or batches == math.inf else int(batches)
                deque(itertools.islice(self._epoch(each), count), maxlen=0)
        self._has_begun = False  # So that nothing rewinds them.

    def _must_reopen(self, place: Place) -> bool:
        if place < self._at:
            self.close()
        return self._entries is None

    def _open(self, epoch: int) -> Iterator[Entry]:
        if not self._has_begun:
            self._stream, self._has_begun = Stream(self._setting.origin), True
        return self._epoch(self._at[0])

    def _epoch(self, epoch: int) -> Iterator[Entry]:
        """It draws from the generators just as `iter(loader)` does, since the order follows from that."""
        loader = self._setting.loader
        self._starts.pop(epoch - 2, None)
        self._starts[epoch] = Generators.now(), self._samplers.way_back() if epoch else self._samplers.rewind
        for part in [loader.dataset] * self._setting.tells_epoch() + self._samplers.parts:
            tell_epoch(part, epoch)
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        batches = iter(sampler)
        if self._setting.starts_workers(epoch):
            draw_seeds(1, loader.generator)
            batches = iter(sampler) if loader.num_workers else batches
        if cuts.of_epoch(self._setting.cuts, epoch):
            assert isinstance(sampler, BatchSampler)
            left = cuts.untrained(sampler.sampler, self._setting.cuts, (epoch, 0))
            batches = iter(BatchSampler(left, sampler.batch_size, sampler.drop_last))
        item = -1
        for item, indices in enumerate(batches):
            # A copy, since a sampler may fill one list again and again.
            yield Entry(item, copy.copy(indices), None if item % MARK_EVERY else Mark(item, digest_of(indices)))
        yield Entry(item + 1, is_end=True)
