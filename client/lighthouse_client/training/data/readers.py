"""Turning a hand of pieces into batches, in the trainer or ahead of it in a worker process."""

import copy
import functools
import os
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import worker as torch_worker

from lighthouse_client.training.data.batches import micro_batches, portion
from lighthouse_client.training.data.deal import Hand, Piece, untrained
from lighthouse_client.training.data.shards import Shards, Window
from lighthouse_client.training.data.workers import start_worker

PREFETCH = 2
PROGRESS_EVERY_S = 0.5


@dataclass(frozen=True)
class Recipe:
    """What is the same for all of a stream's readers."""

    shards: Shards
    load_size: int
    """The samples of one load: a batch, or a fixed global batch."""
    loads_per_step: int
    batch_size: int
    split: tuple[int, int]
    collate: Callable[[list[Any]], Any]


class Part(NamedTuple):
    """Which portion of a load to make batches of. Only a fixed global batch has more than one."""

    place: int = 0
    places: int = 1
    trained: tuple[int, ...] = ()
    """See `Position.trained`. These samples are passed over."""


@dataclass(frozen=True)
class Order:
    epoch: int
    hand: Hand
    part: Part
    restarts: int
    """While this stays the same, a reader goes on from its last load, which is further on than `hand`."""


@dataclass(frozen=True)
class Load:
    order: Order
    """With `hand` cut down to the pieces that were looked at."""
    next_piece: Piece | None
    """What is left of the last of those. None if the hand ran out."""
    total: int
    count: int
    """The samples of all portions, and of this one."""

    def answers(self, order: Order) -> bool:
        looked_at = order.hand[: len(self.order.hand)] if self.next_piece else order.hand
        return (self.order.epoch, self.order.part, self.order.hand) == (order.epoch, order.part, looked_at)

    def rest_of(self, hand: Hand) -> Hand:
        return (self.next_piece, *hand[len(self.order.hand) :]) if self.next_piece else ()


class Delivery(NamedTuple):
    """A tuple, since a DataLoader looks into those for tensors to pin."""

    load: Load
    batches: list[tuple[Any, float]]
    """Each with its share of the load's mean loss."""


class _Loads(Dataset[Delivery | None]):
    """Gives one load after another. None means that it is still reading, and should be asked again."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._windows: dict[tuple[int, int], Window] = {}
        self._run: tuple[int, int] | None = None
        self._work: Iterator[Delivery | None] | None = None
        self._piece: Piece | None = None
        self._begun: set[tuple[int, int, int]] = set()

    def __getitem__(self, order: Order) -> Delivery | None:
        if self._run != (order.epoch, order.restarts):
            self._run, self._work, self._piece, self._begun = (order.epoch, order.restarts), None, None, set()
        if self._work is None:
            self._work = self._load(order)
        deadline = time.monotonic() + PROGRESS_EVERY_S
        try:
            while (delivery := next(self._work)) is None:
                if time.monotonic() > deadline:
                    return None
        except BaseException:
            self._run, self._windows = None, {}  # A shard that has raised an error would now seem to have ended.
            raise
        self._work = None
        return delivery

    def _load(self, order: Order) -> Iterator[Delivery | None]:
        """Yields None after each sample that it reads, and at last the delivery."""
        self._begun &= {piece.identity for piece in order.hand}
        hand = [piece for piece in order.hand if piece.identity not in self._begun]
        looked_at: list[Piece] = []
        samples: list[Any] = []
        left = None
        for piece in [self._piece, *hand] if self._piece else hand:
            looked_at.append(piece)
            if left := (yield from self._read(order, piece, samples)):
                break
        self._piece = left
        self._begun |= {piece.identity for piece in looked_at}
        recipe, (place, places, trained) = self._recipe, order.part
        samples = [samples[number] for number in untrained(len(samples), trained)]
        own = samples[slice(*portion(len(samples), place, places))]
        # Copies, since the windows may give the same samples again and a collate function may change them.
        own = [copy.copy(sample) if isinstance(sample, dict | list) else sample for sample in own]
        batches = [(recipe.collate(part), share) for part, share in micro_batches(own, recipe.batch_size, recipe.split)]
        load = Load(Order(order.epoch, tuple(looked_at), order.part, order.restarts), left, len(samples), len(own))
        yield Delivery(load, batches)

    def _read(self, order: Order, piece: Piece, samples: list[Any]) -> Generator[None, None, Piece | None]:
        """Fill `samples` from the piece, and return its rest. Looking one sample ahead avoids an empty last step."""
        window, index = self._window(order.epoch, piece), piece.start
        size = self._recipe.load_size + len(order.part.trained)
        keep = size * piece.stride * (self._recipe.loads_per_step + PREFETCH + 2)
        while True:
            while window.stop <= index:
                if not window.read_one(keep):
                    return None
                yield None
            bookmark, sample = window.recent[index - window.start]
            if len(samples) == size:
                return piece._replace(start=index, bookmark=bookmark)
            samples.append(sample)
            index += piece.stride

    def _window(self, epoch: int, piece: Piece) -> Window:
        window = self._windows.pop((epoch, piece.place), None)
        if window is None or piece.start < window.start or window.stop < piece.bookmark.sample:
            window = Window(self._recipe.shards.samples(epoch, piece.place, piece.bookmark), piece.bookmark.sample)
        # The shard before stays open too, for a step that is redone across the end of it.
        self._windows = {**dict(list(self._windows.items())[-1:]), (epoch, piece.place): window}
        return window


class Reader:
    """Reads one hand. A worker loads ahead on the guess that the hand stays as it is, and each load is checked."""

    def __init__(self, recipe: Recipe, *, in_worker: bool, pin_memory: bool, seed: int) -> None:
        self._latest: list[Order] = []
        self._restarts = 0
        self._loader = DataLoader(
            _Loads(recipe),
            batch_size=None,
            sampler=_repeat_latest(self._latest),
            collate_fn=_unchanged,
            num_workers=int(in_worker),
            prefetch_factor=PREFETCH if in_worker else None,
            pin_memory=pin_memory,
            worker_init_fn=functools.partial(start_worker, os.getpid(), _hide_worker_info),
            generator=torch.Generator().manual_seed(seed),
        )
        self._deliveries: Iterator[Delivery | None] | None = None
        self._expected: tuple[int, Piece | None, Part] | None = None

    def start(self, epoch: int, hand: Hand, part: Part) -> None:
        """Have the worker, if it is new, begin on this hand."""
        if self._deliveries is None:
            self._latest[:] = [Order(epoch, hand, part, self._restarts)]
            self._deliveries, self._expected = iter(self._loader), (epoch, hand[0], part)

    def load(self, epoch: int, hand: Hand, part: Part, on_progress: Callable[[], None]) -> Delivery:
        self.start(epoch, hand, part)
        assert self._deliveries is not None
        self._restarts += self._expected != (epoch, hand[0], part)
        self._expected = None
        while True:
            self._latest[:] = [order := Order(epoch, hand, part, self._restarts)]
            delivery = next(self._deliveries)
            if delivery is None:
                on_progress()
            elif delivery.load.order.restarts == self._restarts:
                if delivery.load.answers(order):
                    self._expected = (epoch, delivery.load.next_piece, part)
                    return delivery
                self._restarts += 1

    def close(self) -> None:
        deliveries, self._deliveries = self._deliveries, None
        if shut_down := getattr(deliveries, "_shutdown_workers", None):
            shut_down()


def _repeat_latest(latest: list[Order]) -> Iterator[Order]:
    while True:
        yield latest[0]


def _unchanged(delivery: Any) -> Any:
    return delivery


def _hide_worker_info(worker_id: int) -> None:
    """A dataset that finds itself in a worker may read or shuffle differently, and positions must mean one thing."""
    torch_worker._worker_info = None
