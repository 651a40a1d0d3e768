"""Loading what a member has been dealt, and in worker processes what it expects to be dealt next."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Dataset

from lighthouse_client.training.data.chance import seed_all, seeded
from lighthouse_client.training.data.workers import pose_as, start_worker, stop_workers, unchanged

_INDICES_SHOWN = 64


class Fetcher:
    """Calls `load(request)`, with the workers and the pinning of the DataLoader `like`.

    The workers load ahead on a guess at the next requests. They outlive a wrong guess, whose batches are dropped.
    """

    def __init__(self, load: Callable[[Any], Any], like: DataLoader[Any], seed: int) -> None:
        self._load = load
        self._asked: deque[Any] = deque()  # The requests that are with the workers. None keeps an idle one's place.
        self._guess: list[Iterator[Any]] = [iter(())]
        setup = functools.partial(_set_up, like.dataset, like.worker_init_fn)
        self._loader = DataLoader(
            _Loads(load, in_worker=like.num_workers > 0),
            batch_size=None,
            sampler=_Requests(self._guess, self._asked),
            collate_fn=unchanged,
            worker_init_fn=functools.partial(start_worker, os.getpid(), setup),
            generator=torch.Generator().manual_seed(seed),
            num_workers=like.num_workers,
            pin_memory=like.pin_memory,
            timeout=like.timeout,
            multiprocessing_context=like.multiprocessing_context,
            prefetch_factor=like.prefetch_factor,
        )
        self._results: Iterator[tuple[Any]] | None = None

    def fetch(self, request: Any, following: Callable[[], Iterable[Any]]) -> Any:
        """`following()` gives the requests that should come after this one. It is called only for a new guess."""
        if not (self._loader.num_workers or self._loader.pin_memory):
            return self._load(request)
        try:
            if not self._asked or self._asked[0] != request:
                self._guess[0] = itertools.chain([request], following() if self._loader.num_workers else ())
                for _ in range(len(self._asked)):
                    self._next()
            result = self._next()
        except BaseException:
            self.close()  # Which request the loader answers next is no longer known.
            raise
        if isinstance(result, ExceptionWrapper):
            result.reraise()
        return result

    def close(self) -> None:
        results, self._results = self._results, None
        stop_workers(results)
        self._asked.clear()

    def _next(self) -> Any:
        if self._results is None:
            self._results = iter(self._loader)
        (result,) = next(self._results)
        self._asked.popleft()
        return result


@dataclass(frozen=True)
class _Requests:
    """It holds no reference to its fetcher, so that a fetcher which is dropped stops its workers at once."""

    guess: list[Iterator[Any]]
    asked: deque[Any]

    def __iter__(self) -> Iterator[Any]:
        while True:
            self.asked.append(request := next(self.guess[0], None))
            yield request


@dataclass(frozen=True)
class _Loads(Dataset[tuple[Any]]):
    load: Callable[[Any], Any]
    in_worker: bool

    def __getitem__(self, request: Any) -> tuple[Any]:
        try:
            return (None if request is None else self.load(request),)
        except Exception:
            if not self.in_worker:
                raise
            return (ExceptionWrapper(where="in a DataLoader's worker"),)  # Raised only if the guess was right.


def _set_up(dataset: Any, own_setup: Callable[[int], None] | None, worker_id: int) -> None:
    info = torch.utils.data.get_worker_info()
    assert info is not None
    pose_as(info.id, info.num_workers, info.seed, dataset)
    if own_setup is not None:
        own_setup(worker_id)


class Indexed(NamedTuple):
    """A request for a batch of a dataset that has an index."""

    epoch: int
    number: int
    seed: int
    indices: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Indexed) and self[:3] == other[:3]  # Tensors of indices cannot be compared so.

    def __ne__(self, other: object) -> bool:
        return not self == other


class IndexedData:
    """Loads batches by their indices as the DataLoader `loader` would, each with random numbers of its own."""

    def __init__(self, loader: DataLoader[Any], seed: Callable[[], int]) -> None:
        self._loader, self._seed = loader, seed
        self._fetcher: Fetcher | None = None
        self._epoch = 0

    def fetch(self, request: Indexed, following: Callable[[], Iterable[Indexed]]) -> Any:
        """`following` must stay within the epoch, since the script may change its dataset before the next."""
        loader = self._loader
        if request.epoch != self._epoch and not loader.persistent_workers:
            self.close()
        if self._fetcher is None:
            batched = loader.batch_sampler is not None
            load = functools.partial(_load, loader.dataset, loader.collate_fn, batched, loader.num_workers > 0)
            self._fetcher = Fetcher(load, loader, self._seed())
        self._epoch = request.epoch
        try:
            return self._fetcher.fetch(request, following)
        except Exception as error:
            error.add_note(f"This was in loading a batch of epoch {request.epoch}, with {_described(request.indices)}")
            raise

    def close(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()
        self._fetcher = None


def _load(dataset: Any, collate: Callable[[Any], Any], batched: bool, in_worker: bool, request: Indexed) -> Any:
    def load() -> Any:
        if not batched:
            return collate(dataset[request.indices])
        all_at_once = getattr(dataset, "__getitems__", None)
        return collate(all_at_once(request.indices) if all_at_once else [dataset[each] for each in request.indices])

    if in_worker:
        seed_all(request.seed)
        return load()
    with seeded(request.seed):
        return load()


def _described(indices: Any) -> str:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    if not isinstance(indices, list | tuple):
        return f"the index {indices!r:.200}"
    more = len(indices) - _INDICES_SHOWN
    return f"the indices {list(indices[:_INDICES_SHOWN])!r:.2000}" + (f" and {more} more" if more > 0 else "")
