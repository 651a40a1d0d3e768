"""The sequences of an iterable dataset: what each worker of the plain loader would give, or the loader without any."""

import contextlib
import copy
import ctypes
import functools
import itertools
import json
import math
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data._utils.worker import _generate_state

from lighthouse_client.training.data.chance import Generators, Stream, draw_seeds, seed_all, seed_for, seeded
from lighthouse_client.training.data.hugging_face import is_streaming_dataset, unshared
from lighthouse_client.training.data.loader.cuts import Cut, of_epoch, untrained
from lighthouse_client.training.data.loader.marks import MARK_EVERY, Key, Mark, check, digest_of
from lighthouse_client.training.data.loader.sequence import (
    PROGRESS_EVERY_S,
    Entry,
    Place,
    Sequence,
    Setting,
    tell_epoch,
)
from lighthouse_client.training.data.workers import pose_as, start_worker, stop_workers, unchanged
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.tree import rebuild_state, split_state, tensor_specs

MAX_BOOKMARK_BYTES = 256 << 10


@dataclass(frozen=True)
class _Reading:
    """One epoch of one sequence, as batches of samples that have not been collated."""

    dataset: Any
    batch_size: int | None
    drop_last: bool
    key: Key
    marks: list[Mark]
    """The job's."""
    first_needed: int
    cuts: list[Cut]
    tells_epoch: bool

    def __iter__(self) -> Iterator[Entry]:
        dataset = unshared(self.dataset) if is_streaming_dataset(self.dataset) else self.dataset
        if self.tells_epoch:
            tell_epoch(dataset, self.key[0])
        start = Generators.now()
        entries = self._from_bookmark(dataset)
        if entries is None:
            start.restore()
            entries = self._entries(dataset, 0)
        for entry in entries:
            if entry.mark is not None:
                check(entry.mark, self.marks, self.key)
            yield entry

    def _from_bookmark(self, dataset: Any) -> Iterator[Entry] | None:
        """None unless it leads to the very batch that was marked. A shuffle buffer, say, is in no dataset's state."""
        mark = next((each for each in self.marks if each.bookmark and each.item <= self.first_needed), None)
        if mark is None or mark.bookmark is None:
            return None
        skeleton, values, generators = json.loads(mark.bookmark)
        specs = tensor_specs(skeleton)
        tensors = [
            torch.tensor(each, dtype=spec.dtype).view(spec.shape) for each, spec in zip(values, specs, strict=True)
        ]
        dataset = unshared(dataset) if is_streaming_dataset(dataset) else copy.copy(dataset)
        dataset.load_state_dict(rebuild_state(skeleton, tensors))
        if generators is not None:
            Generators.from_json(generators).restore()
        entries = self._entries(dataset, mark.item - MARK_EVERY, always_chance=generators is not None)
        found = next(entry for entry in entries if entry.item == mark.item or entry.is_end)
        return itertools.chain([found], entries) if found.mark and found.mark.digest == mark.digest else None

    def _entries(self, dataset: Any, first: int, *, always_chance: bool = False) -> Iterator[Entry]:
        untouched = None if always_chance else Generators.now().to_json()
        samples, earlier, bookmark = untrained(dataset, self.cuts, self.key), None, None
        is_cut = bool(of_epoch(self.cuts, self.key[0]))  # The dataset's state would not say how far the cuts have come.
        for item in itertools.count(first):
            if not (item % MARK_EVERY or is_cut):
                earlier, bookmark = bookmark, _bookmark_of(dataset, untouched) if item > first else None
            batch = list(itertools.islice(samples, self.batch_size or 1))
            short = len(batch) < (self.batch_size or 1)
            if not batch or (short and self.drop_last):
                break
            mark = None if item % MARK_EVERY else Mark(item, digest_of(batch), earlier)
            yield Entry(item, batch if self.batch_size else batch[0], mark)
            samples = iter(()) if short else samples
        yield Entry(item, is_end=True)


def _bookmark_of(dataset: Any, untouched: list[Any] | None) -> str | None:
    """`untouched` is the state of the generators at the start. While they have it still, it need not be kept."""
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        return None
    try:
        skeleton, tensors = split_state(dataset.state_dict())
    except StateError:  # It holds what only pickle could carry.
        return None
    generators = Generators.now().to_json()
    text = json.dumps([skeleton, [each.tolist() for each in tensors], None if generators == untouched else generators])
    return text if len(text) <= MAX_BOOKMARK_BYTES else None


class _Iterable(Sequence):
    def take(self, place: Place) -> Any:
        """The script may change its batch, so the one that is kept for a redone step is a copy."""
        batch = self._kept[place]
        self._kept[place] = copy.deepcopy(batch)
        return batch

    def _must_reopen(self, place: Place) -> bool:
        return super()._must_reopen(place) or place[0] != self._at[0]

    def _reading(self, epoch: int) -> _Reading:
        loader, key = self._setting.loader, (epoch, self.number)
        first_needed = self._front[1] if self._front[0] == epoch else 0
        marks = self._setting.marks.agreed.get(key, [])
        self._at = (epoch, 0)
        cuts, tells_epoch = self._setting.cuts, self._setting.tells_epoch()
        return _Reading(
            loader.dataset, loader.batch_size, loader.drop_last, key, marks, first_needed, cuts, tells_epoch
        )

    def _base_seed(self, epoch: int) -> tuple[int, torch.Generator]:
        """What the plain loader draws for its workers in that epoch, and the generator after the draw."""
        loader, generator = self._setting.loader, torch.Generator()
        generator.set_state(self._setting.origin.of_torch if loader.generator is None else loader.generator.get_state())
        return draw_seeds(1 if loader.persistent_workers else epoch + 1, generator)[-1], generator

    def _read_toward(self, place: Place, deadline: float) -> bool:
        try:
            return super()._read_toward(place, deadline)
        except Exception as error:
            error.add_note(f"This was in reading {self._described(max(self._at, min(self._front, place)))} or earlier")
            raise

    def _described(self, place: Place) -> str:
        loader = self._setting.loader
        worker = f" of worker {self.number}" if loader.num_workers > 1 else ""
        return f"batch {place[1]}{worker} in epoch {place[0]}, at {loader.batch_size or 1} samples a batch,"


class InProcess(_Iterable):
    """It collates only the batches that this member is dealt."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting, 0)

    def take(self, place: Place) -> Any:
        loader = self._setting.loader
        if isinstance(kept := self._kept[place], _Samples):
            seed_all(self._setting.batch_seed(*place))
            try:
                self._kept[place] = loader.collate_fn(kept.samples)
            except Exception as error:
                del self._kept[place]  # The collator may have changed them.
                error.add_note(f"This was in collating {self._described(place).rstrip(',')}")
                raise
        batch = super().take(place)
        return pin_memory(batch) if loader.pin_memory and torch.cuda.is_available() else batch

    def _reached(self) -> Place:
        return max(self._at, (self._front[0], 0))

    def _open(self, epoch: int) -> Iterator[Entry]:
        seed, generator = self._base_seed(epoch)
        start = self._setting.origin
        if epoch:  # Where the plain script's generators would be by now, only reading all earlier epochs could tell.
            seed_all(seed)
            start = Generators.now()
        elif self._setting.loader.generator is None:
            start = start._replace(of_torch=generator.get_state())
        self._stream = Stream(start)
        return iter(self._reading(epoch))

    def _accept(self, entry: Entry) -> None:
        # A dataset that makes its own batches may fill one buffer again and again.
        reused = self._setting.loader.batch_size is None and (self._at[0], entry.item) >= self._front
        super()._accept(entry._replace(value=_Samples(copy.deepcopy(entry.value) if reused else entry.value)))


@dataclass(frozen=True)
class _Samples:
    samples: Any


class _Shared(ctypes.Structure):
    """What the trainer and a worker tell each other while the worker runs."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("epoch", "first_needed", "reached", "awaited"))


class InWorker(_Iterable):
    """Its worker passes over the batches before the front by itself, also while the trainer is busy."""

    def __init__(self, setting: Setting, number: int) -> None:
        super().__init__(setting, number)
        self._shared = multiprocessing.RawValue(_Shared)
        self._loader: DataLoader[Any] | None = None
        self._running: Iterator[Entry | None] | None = None

    def move_front(self, front: Place) -> None:
        super().move_front(front)
        if front[0] == self._shared.epoch:
            self._shared.first_needed = max(front[1], self._shared.first_needed)

    def catch_up(self, deadline: float) -> None:
        if self._at[0] < self._front[0] or (self._entries is None and not self._is_past_the_end(self._front)):
            self._entries = self._open(self._front[0])

    def close(self) -> None:
        running, self._running, self._loader, self._entries = self._running, None, None, None
        self._shared.first_needed = -1  # Ends the worker's skipping.
        stop_workers(running)
        self._shared = multiprocessing.RawValue(_Shared)

    def _reached(self) -> Place:
        return max(self._at, (self._front[0], 0), (self._shared.epoch, self._shared.reached))

    def _must_reopen(self, place: Place) -> bool:
        return super()._must_reopen(place) or place[1] < self._shared.first_needed

    def _read_toward(self, place: Place, deadline: float) -> bool:
        try:
            self._shared.awaited = True
            return super()._read_toward(place, deadline)
        finally:
            self._shared.awaited = False

    def _open(self, epoch: int) -> Iterator[Entry | None]:
        goes_on = self._loader is not None and self._loader.persistent_workers and self._at == (epoch, 0)
        reading, awaited = self._reading(epoch), self._shared.awaited
        if not goes_on:
            self.close()
        shared = self._shared
        shared.epoch, shared.first_needed, shared.reached, shared.awaited = epoch, reading.first_needed, 0, awaited
        if self._loader is None:
            self._loader = self._loader_for(reading)
        self._running = iter(self._loader)
        return self._running

    def _loader_for(self, reading: _Reading) -> DataLoader[Any]:
        setting, like, seed = self._setting, self._setting.loader, self._base_seed(reading.key[0])[0]
        setup = functools.partial(_set_up, like.dataset, like.worker_init_fn, self.number, like.num_workers, seed)
        return DataLoader(
            _Worker(reading, like.collate_fn, self._shared, seed, like.persistent_workers),
            batch_size=None,
            collate_fn=unchanged,
            num_workers=1,
            worker_init_fn=functools.partial(start_worker, os.getpid(), setup),
            generator=torch.Generator(),
            # A step's batches are all taken at its start, so the worker must have room for the next step's.
            prefetch_factor=max(like.prefetch_factor or 0, math.ceil(setting.batches_per_step / like.num_workers) + 1),
            persistent_workers=like.persistent_workers,
            pin_memory=like.pin_memory,
            timeout=like.timeout,
            multiprocessing_context=like.multiprocessing_context,
        )


def _set_up(
    dataset: Any, own_setup: Callable[[int], None] | None, number: int, workers: int, base_seed: int, _: int
) -> None:
    """As torch sets up that worker of the plain loader."""
    random.seed(seed := base_seed + number)
    torch.manual_seed(seed)
    np.random.seed(_generate_state(base_seed, number))
    pose_as(number, workers, seed, dataset)
    if own_setup is not None:
        own_setup(number)


@dataclass(frozen=True)
class _Worker(IterableDataset[Entry | None]):
    reading: _Reading
    collate: Callable[[Any], Any]
    shared: _Shared
    seed: int
    persistent: bool

    def __iter__(self) -> Iterator[Entry | None]:
        reading, shared, told_at = self.reading, self.shared, time.monotonic()
        key = (shared.epoch, reading.key[1])
        if key != reading.key:
            reading = replace(reading, key=key, marks=[], first_needed=0)
        if self.persistent and shared.epoch:
            seed_all(seed_for(self.seed, key))
        with self._reaches_the_end():
            for entry in reading:
                shared.reached = entry.item + 1
                if shared.first_needed < 0:
                    return
                if entry.is_end:
                    yield entry
                elif entry.item >= shared.first_needed:
                    with seeded(seed_for(self.seed, key, entry.item)):
                        batch = self.collate(entry.value)
                    yield entry._replace(value=batch)
                elif shared.awaited and time.monotonic() > told_at + PROGRESS_EVERY_S:
                    told_at = time.monotonic()
                    yield None

    @contextlib.contextmanager
    def _reaches_the_end(self) -> Iterator[None]:
        """Also after an error, which the trainer hears of only once it reads."""
        try:
            yield
        except Exception:
            self.shared.reached = sys.maxsize
            raise
        self.shared.reached = sys.maxsize
