"""Turning a hand of pieces into batches, in the trainer or ahead of it in a worker process."""

import contextlib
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
from torch.utils.data import DataLoader, Dataset, default_collate
from torch.utils.data._utils import worker as torch_worker

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.data.batches import micro_batches
from lighthouse_client.training.data.chance import seed_for, seeded
from lighthouse_client.training.data.stream.deal import Hand, Piece
from lighthouse_client.training.data.stream.shards import Shards, Window
from lighthouse_client.training.data.workers import start_worker, stop_workers, unchanged

PREFETCH = 2
PROGRESS_EVERY_S = 0.5


@dataclass(frozen=True)
class Recipe:
    """What is the same for all of a stream's readers."""

    shards: Shards
    batch_size: int
    loads_per_step: int
    split: tuple[int, int]
    collate: Callable[[list[Any]], Any]
    in_worker: bool
    pin_memory: bool

    def batches(self, samples: list[Any], *seed: object) -> list[tuple[Any, float]]:
        """This rank's batches of these samples, each with its share of their mean loss. `seed` names the samples."""
        # Copies, since the windows may give the same samples again and a collate function may change them.
        samples = [sample.copy() if type(sample) is dict else _copied(sample) for sample in samples]
        # Seeding takes as long as reading a small batch, so it is spared where nothing can draw.
        draws = self.collate not in (default_collate, list)
        with seeded(seed_for(*seed, self.split[0])) if draws else contextlib.nullcontext():
            return [(self.collate(part), share) for part, share in micro_batches(samples, self.batch_size, self.split)]


class Order(NamedTuple):
    """News for `_Loads`. A load is asked for with None if there is none, since a hand is slow to send to a worker."""

    restarts: int
    """While this stays the same, a reader goes on from its last load."""
    epoch: int
    seed: int
    pieces: Hand
    """After a restart the whole hand, and later what has been added to it."""


class Load(NamedTuple):
    restarts: int
    finished: int
    """How many pieces it took the last of."""
    next_piece: Piece | None
    """What is left of the piece after those. None if the hand ran out."""
    samples: int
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
        self._order = Order(0, 0, 0, ())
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
        recipe, hand, size, finished = self._recipe, self._hand, self._recipe.batch_size, 0
        first = hand[0][:3] if hand else None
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
        batches = recipe.batches(samples, order.seed, order.epoch, first)
        yield Load(order.restarts, finished, hand[0] if hand else None, len(samples), batches)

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

    def __init__(self, recipe: Recipe) -> None:
        self._restarts = 0
        self._expected: tuple[int, int, Hand] | None = None
        """What `_Loads` knows of the hand, as it is before the next load that the trainer takes."""
        self._unsent: list[Order] = []  # At most one.
        loads, orders = _Loads(recipe), _orders(self._unsent)
        self._loader: Iterable[Load | Refusal | None] = map(loads.__getitem__, orders)
        # A DataLoader takes as long over a load as it takes to read a small batch.
        if recipe.in_worker or recipe.pin_memory:
            self._loader = DataLoader(
                loads,
                batch_size=None,
                sampler=orders,
                collate_fn=unchanged,
                num_workers=int(recipe.in_worker),
                prefetch_factor=PREFETCH if recipe.in_worker else None,
                pin_memory=recipe.pin_memory,
                worker_init_fn=functools.partial(start_worker, os.getpid(), hide_worker),
                generator=torch.Generator(),
            )
        self._loads: Iterator[Load | Refusal | None] | None = None

    def start(self, epoch: int, hand: Hand, seed: int) -> None:
        """Have the worker, if it is new, begin on this hand."""
        if self._loads is None:
            self._restart(epoch, hand, seed)
            self._loads, self._expected = iter(self._loader), (epoch, seed, hand)

    def load(self, epoch: int, hand: Hand, seed: int, on_progress: Callable[[], None]) -> tuple[Load, Hand]:
        """The next load of the hand, and the rest of the hand."""
        self.start(epoch, hand, seed)
        assert self._loads is not None
        expected, self._expected = self._expected, None
        if not expected or expected != (epoch, seed, hand[: len(expected[2])]):
            self._restart(epoch, hand, seed)
        elif added := hand[len(expected[2]) :]:
            earlier = self._unsent[0].pieces if self._unsent else ()
            self._unsent[:] = [Order(self._restarts, epoch, seed, earlier + added)]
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
                self._expected = (epoch, seed, rest)
                return load, rest
            elif load.finished == len(hand):
                return load, ()
            else:  # The worker ran out before it heard of the last pieces.
                self._restart(epoch, hand, seed)

    def close(self) -> None:
        loads, self._loads = self._loads, None
        stop_workers(loads)

    def _restart(self, epoch: int, hand: Hand, seed: int) -> None:
        self._restarts += 1
        self._unsent[:] = [Order(self._restarts, epoch, seed, hand)]


def _orders(unsent: list[Order]) -> Iterator[Order | None]:
    while True:
        yield unsent.pop() if unsent else None


def _copied(sample: Any) -> Any:
    return copy.copy(sample) if isinstance(sample, (dict, list)) else sample


def hide_worker(worker_id: int) -> None:
    """A dataset that finds itself in a worker may read or shuffle differently, and positions must mean one thing."""
    torch_worker._worker_info = None
    # Hugging Face does this only when it sees a worker. Without it, older versions of fsspec hang after a fork.
    if reset_lock := getattr(sys.modules.get("fsspec.asyn"), "reset_lock", None):
        reset_lock()
