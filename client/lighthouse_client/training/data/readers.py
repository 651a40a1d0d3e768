"""Turning a hand of pieces into batches, in the trainer or ahead of it in a worker process."""

import copy
import functools
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import worker as torch_worker

from lighthouse_client.errors import ConfigurationError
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


class Order(NamedTuple):
    """News for `_Loads`. A load is asked for with None if there is none, since a hand is slow to send to a worker."""

    restarts: int
    """While this stays the same, a reader goes on from its last load."""
    epoch: int
    part: Part
    pieces: Hand
    """After a restart the whole hand, and later what has been added to it."""


class Load(NamedTuple):
    restarts: int
    finished: int
    """How many pieces it took the last of."""
    next_piece: Piece | None
    """What is left of the piece after those. None if the hand ran out."""
    total: int
    own: int
    """The samples of all portions, and of this one."""
    batches: list[tuple[Any, float]]
    """Each with its share of the load's mean loss."""


class Refusal(NamedTuple):
    """A `ConfigurationError` on its way from a worker, where a DataLoader would add a traceback to its text."""

    restarts: int
    message: str


class _Loads(Dataset[Load | Refusal | None]):
    """Gives one load after another. None means that it is still reading, and should be asked again."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._windows: dict[tuple[int, int], Window] = {}
        self._order = Order(0, 0, Part(), ())
        self._hand: deque[Piece] = deque()
        self._work: Iterator[Load | None] | None = None

    def __getitem__(self, order: Order | None) -> Load | Refusal | None:
        if order:
            if order.restarts != self._order.restarts:
                self._order, self._hand, self._work = order, deque(), None
            self._hand += order.pieces
        work, self._work = self._work or self._load(self._order), None
        deadline = time.monotonic() + PROGRESS_EVERY_S
        try:
            while (load := next(work)) is None:
                if time.monotonic() > deadline:
                    self._work = work
                    break
        except BaseException as error:
            self._hand, self._windows = deque(), {}  # A shard that has raised an error would now seem to have ended.
            if type(error) is ConfigurationError:
                return Refusal(self._order.restarts, str(error))
            raise
        return load

    def _load(self, order: Order) -> Iterator[Load | None]:
        """Yields None each time that it has read on, and at last the load."""
        recipe, hand, (place, places, trained) = self._recipe, self._hand, order.part
        size, finished = recipe.load_size + len(trained), 0
        samples: list[Any] = []
        while hand:
            piece = hand[0]
            window = self._window(order.epoch, piece)
            # The sample after the load is read too, which avoids an empty last step.
            after = piece.start + (size - len(samples)) * piece.stride
            keep_from = after - size * piece.stride * (recipe.loads_per_step + PREFETCH + 2)
            while window.stop <= after and window.read(keep_from):
                yield None
            samples += window.samples[piece.start - window.start : after - window.start : piece.stride]
            if after < window.stop:
                hand[0] = Piece(piece.place, after, piece.stride, window.bookmark(after))
                break
            hand.popleft()
            finished += 1
        if trained:
            samples = [samples[number] for number in untrained(len(samples), trained)]
        own = samples[slice(*portion(len(samples), place, places))] if places > 1 else samples
        # Copies, since the windows may give the same samples again and a collate function may change them.
        own = [sample.copy() if type(sample) is dict else _copied(sample) for sample in own]
        batches = [(recipe.collate(part), share) for part, share in micro_batches(own, recipe.batch_size, recipe.split)]
        yield Load(order.restarts, finished, hand[0] if hand else None, len(samples), len(own), batches)

    def _window(self, epoch: int, piece: Piece) -> Window:
        window = self._windows.pop((epoch, piece.place), None)
        if window is None or piece.start < window.start or window.stop < piece.bookmark.sample:
            window = self._recipe.shards.open(epoch, piece.place, piece.bookmark)
        if len(self._windows) > 1:  # The shard before stays open too, for a step that is redone across the end of it.
            del self._windows[next(iter(self._windows))]
        self._windows[epoch, piece.place] = window
        return window


class Reader:
    """Reads one hand. A worker loads ahead on the guess that the hand only grows, and starts again if it is wrong."""

    def __init__(self, recipe: Recipe, *, in_worker: bool, pin_memory: bool, seed: int) -> None:
        self._restarts = 0
        self._expected: tuple[int, Part, Hand] | None = None
        """What `_Loads` knows of the hand, as it is before the next load that the trainer takes."""
        self._unsent: list[Order] = []  # At most one.
        loads, orders = _Loads(recipe), _orders(self._unsent)
        self._loader: Iterable[Load | Refusal | None] = map(loads.__getitem__, orders)
        if in_worker or pin_memory:  # A DataLoader takes as long over a load as it takes to read a small batch.
            self._loader = DataLoader(
                loads,
                batch_size=None,
                sampler=orders,
                collate_fn=_unchanged,
                num_workers=int(in_worker),
                prefetch_factor=PREFETCH if in_worker else None,
                pin_memory=pin_memory,
                worker_init_fn=functools.partial(start_worker, os.getpid(), _set_up_worker),
                generator=torch.Generator().manual_seed(seed),
            )
        self._loads: Iterator[Load | Refusal | None] | None = None

    def start(self, epoch: int, hand: Hand, part: Part) -> None:
        """Have the worker, if it is new, begin on this hand."""
        if self._loads is None:
            self._restart(epoch, hand, part)
            self._loads, self._expected = iter(self._loader), (epoch, part, hand)

    def load(self, epoch: int, hand: Hand, part: Part, on_progress: Callable[[], None]) -> tuple[Load, Hand]:
        """The next load of the hand, and the rest of the hand."""
        self.start(epoch, hand, part)
        assert self._loads is not None
        expected, self._expected = self._expected, None
        if not expected or expected != (epoch, part, hand[: len(expected[2])]):
            self._restart(epoch, hand, part)
        elif added := hand[len(expected[2]) :]:
            earlier = self._unsent[0].pieces if self._unsent else ()
            self._unsent[:] = [Order(self._restarts, epoch, part, earlier + added)]
        while True:
            load = next(self._loads)
            if load is None:
                on_progress()
            elif load.restarts != self._restarts:
                continue
            elif isinstance(load, Refusal):
                raise ConfigurationError(load.message)
            elif load.next_piece:
                rest = (load.next_piece, *hand[load.finished + 1 :])
                self._expected = (epoch, part, rest)
                return load, rest
            elif load.finished == len(hand):
                return load, ()
            else:  # The worker ran out before it heard of the last pieces.
                self._restart(epoch, hand, part)

    def close(self) -> None:
        loads, self._loads = self._loads, None
        if shut_down := getattr(loads, "_shutdown_workers", None):
            shut_down()

    def _restart(self, epoch: int, hand: Hand, part: Part) -> None:
        self._restarts += 1
        self._unsent[:] = [Order(self._restarts, epoch, part, hand)]


def _orders(unsent: list[Order]) -> Iterator[Order | None]:
    while True:
        yield unsent.pop() if unsent else None


def _copied(sample: Any) -> Any:
    return copy.copy(sample) if isinstance(sample, (dict, list)) else sample


def _unchanged(load: Any) -> Any:
    return load


def _set_up_worker(worker_id: int) -> None:
    """A dataset that finds itself in a worker may read or shuffle differently, and positions must mean one thing."""
    torch_worker._worker_info = None
    # Hugging Face does this only when it sees a worker. Without it, older versions of fsspec hang after a fork.
    if reset_lock := getattr(sys.modules.get("fsspec.asyn"), "reset_lock", None):
        reset_lock()
