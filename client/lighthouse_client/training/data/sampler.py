"""Every sample once an epoch, whoever joins, fails or redoes a step.

The position in the data is part of the state: it moves only with a committed step, heals, and is saved. A step
takes the next run of the epoch's order and deals it out among the members. When it is committed without one of them,
that member's samples are given back, and the next step takes them first.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.data.batches import checked_split, micro_batches, portion
from lighthouse_client.training.data.shuffle import shuffled
from lighthouse_client.training.data.source import Consumer, Reports
from lighthouse_client.training.data.workers import start_worker
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.options import require_integer

Runs = tuple[tuple[int, int], ...]
"""Places in an epoch's order, as (start, stop) pairs."""


class _Position(NamedTuple):
    """What is left of the epoch: the places in `given_back`, and then all from `offset` on."""

    epoch: int = 0
    offset: int = 0
    given_back: Runs = ()


class _Turn(NamedTuple):
    """All that decides which samples a replica gets in a step."""

    position: _Position
    rank: int
    world_size: int


class ElasticSampler:
    """Deals out `size` samples, `batch_size` a replica a step. Make it before `replica.steps()` begins.

    With `global_batch_size`, a step has that many samples however many replicas there are, and `batch_size` is
    only the most that one forward pass takes. With `epochs`, the job finishes when they are done. Each replica's
    gradient is weighted by its number of samples, so use a loss that is the mean over the batch.
    """

    def __init__(
        self,
        replica: Consumer,
        size: int,
        batch_size: int,
        seed: int = 0,
        *,
        global_batch_size: int | None = None,
        epochs: int | None = None,
        shuffle: bool = True,
    ) -> None:
        numbers = {"size": size, "batch_size": batch_size, "global_batch_size": global_batch_size, "epochs": epochs}
        for name, value in numbers.items():
            if value is not None or name in ("size", "batch_size"):
                require_integer(name, value, 1)
        require_integer("seed", seed, 0)
        self._replica = replica
        self._size, self._batch_size = operator.index(size), operator.index(batch_size)
        self._seed = operator.index(seed) if shuffle else None
        self._global_batch_size = global_batch_size and operator.index(global_batch_size)
        self._epochs = epochs
        self._position = _Position()
        replica._attach(self)

    @property
    def epoch(self) -> int:
        """The present step's epoch, from 0. No step has samples of two."""
        return self._position.epoch

    def indices(self) -> list[int]:
        """This replica's sample numbers for the present step. At an epoch's end there may be fewer, or none."""
        return self._indices(self._turn())

    def micro_batches(self, split: tuple[int, int] = (0, 1)) -> list[tuple[list[int], float]]:
        """`indices()` in pieces of at most `batch_size`, each with the share by which to multiply its mean loss.

        In a replica whose ranks take different data, as with FSDP, `split` is this rank's place and their number.
        """
        return self._micro_batches(self._turn(), checked_split(split))

    def loader(self, dataset: Dataset[Any], split: tuple[int, int] = (0, 1), **arguments: Any) -> "StepLoader":
        """A DataLoader that follows this sampler. `arguments`, such as `num_workers`, go to the DataLoader."""
        return StepLoader(self, dataset, checked_split(split), arguments)

    def state_dict(self) -> dict[str, Any]:
        epoch, offset, given_back = self._position
        state = {"size": self._size, "seed": self._seed, "epoch": epoch, "offset": offset}
        return {**state, "given_back": [list(run) for run in given_back]} if given_back else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "size" not in state:
            raise StateError("the job's data is dealt by an ElasticStream, and this script's by an ElasticSampler")
        if (state["size"], state["seed"]) != (self._size, self._seed):
            raise StateError(
                f"the job samples from {state['size']} with seed {state['seed']}, "
                f"and this script from {self._size} with seed {self._seed}"
            )
        given_back = tuple((start, stop) for start, stop in state.get("given_back", ()))
        self._position = _Position(state["epoch"], state["offset"], given_back)

    @property
    def _allows_salvage(self) -> bool:
        return self._global_batch_size is None

    @property
    def _allows_skipping(self) -> bool:
        return False

    def _count(self) -> tuple[int, int]:
        position, rank, world_size = self._turn()
        total = self._step_size(position, world_size)
        start, stop = portion(total, rank, world_size)
        return stop - start, total

    def _report(self) -> list[int]:
        return []  # Every member can work out the whole deal.

    def _advance(self, reports: Reports | None) -> None:
        if reports is None:
            self._position = self._after(self._position, self._replica.world_size)
        else:
            lost = tuple(rank for rank, report in enumerate(reports) if report is None)
            self._position = self._after(self._position, len(reports), lost)

    def _share(self, reports: Reports) -> None:
        pass

    def _exhausted(self) -> bool:
        return self._epochs is not None and self.epoch >= self._epochs

    def _close(self) -> None:
        pass  # A loader's workers end with the loader.

    def _turn(self) -> _Turn:
        return _Turn(self._position, self._replica.rank, self._replica.world_size)

    def _left(self, position: _Position) -> Runs:
        return (*position.given_back, (position.offset, self._size))

    def _step_size(self, position: _Position, world_size: int) -> int:
        left = sum(stop - start for start, stop in self._left(position))
        return min(self._global_batch_size or self._batch_size * world_size, left)

    def _places(self, turn: _Turn) -> Runs:
        total = self._step_size(turn.position, turn.world_size)
        return _cut(self._left(turn.position), *portion(total, turn.rank, turn.world_size))

    def _indices(self, turn: _Turn) -> list[int]:
        indices: list[int] = []
        for start, stop in self._places(turn):
            if self._seed is None:
                indices += range(start, stop)
            else:
                indices += shuffled(start, stop, self._size, self._seed, turn.position.epoch)
        return indices

    def _micro_batches(self, turn: _Turn, split: tuple[int, int]) -> list[tuple[list[int], float]]:
        return micro_batches(self._indices(turn), self._batch_size, split)

    def _after(self, position: _Position, world_size: int, lost: tuple[int, ...] = ()) -> _Position:
        """The position after a step that was committed without the ranks in `lost`."""
        total = self._step_size(position, world_size)
        earlier = sum(stop - start for start, stop in position.given_back)
        offset = position.offset + max(total - earlier, 0)
        untrained = (run for rank in lost for run in self._places(_Turn(position, rank, world_size)))
        given_back = (*untrained, *_cut(position.given_back, total, earlier))
        if offset < self._size or given_back:
            return _Position(position.epoch, offset, given_back)
        return _Position(position.epoch + 1)

    def _next_turn(self, turn: _Turn) -> _Turn:
        """The turn that follows if the members stay the same."""
        return turn._replace(position=self._after(turn.position, turn.world_size))


class StepLoader:
    """Iterate over it once in each step, for that step's `(batch, share)` pairs. All but the last accumulate.

    Workers load ahead on the guess that the members stay the same. When the guess proves wrong, they start afresh.
    """

    def __init__(
        self, sampler: ElasticSampler, dataset: Dataset[Any], split: tuple[int, int], arguments: dict[str, Any]
    ) -> None:
        if taken := arguments.keys() & {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "in_order"}:
            raise ConfigurationError(f"the sampler decides the batches, so loader() takes no {min(taken)}")
        if arguments.get("num_workers"):
            setup = functools.partial(start_worker, os.getpid(), arguments.get("worker_init_fn"))
            arguments = {"persistent_workers": True, **arguments, "worker_init_fn": setup}
        self._sampler = sampler
        self._split = split
        self._plan = _PrefetchPlan(sampler, split)
        self._loader = DataLoader(dataset, batch_sampler=self._plan, **arguments)
        self._batches: Iterator[Any] = iter(())
        self._expected: _Turn | None = None  # The turn whose first batch the loader gives next.

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        turn = self._sampler._turn()
        if turn != self._expected:
            self._plan.start = turn
            self._batches = iter(self._loader)
        pieces = self._sampler._micro_batches(turn, self._split)
        self._expected = None if pieces else self._sampler._next_turn(turn)
        for number, (_, share) in enumerate(pieces, start=1):
            batch = next(self._batches)
            if number == len(pieces):
                self._expected = self._sampler._next_turn(turn)
            with contextlib.nullcontext() if number == len(pieces) else self._sampler._replica.no_sync():
                yield batch, share


class _PrefetchPlan:
    """The batches of the steps to come, if the members stay the same."""

    def __init__(self, sampler: ElasticSampler, split: tuple[int, int]) -> None:
        self.start = _Turn(_Position(), 0, 1)
        self._sampler = sampler
        self._split = split

    def __iter__(self) -> Iterator[list[int]]:
        turn, empty_turns = self.start, 0
        # An epoch's first step is its fullest, so two empty steps in a row mean that this replica never gets any.
        while empty_turns < 2:
            pieces = self._sampler._micro_batches(turn, self._split)
            yield from (indices for indices, _ in pieces)
            turn, empty_turns = self._sampler._next_turn(turn), 0 if pieces else empty_turns + 1


def _cut(runs: Runs, first: int, last: int) -> Runs:
    """The places from number `first` up to number `last`, counting through the runs in order."""
    pieces = []
    for start, stop in runs:
        low, high = start + max(first, 0), min(start + last, stop)
        if low < high:
            pieces.append((low, high))
        first, last = first - (stop - start), last - (stop - start)
    return tuple(pieces)
