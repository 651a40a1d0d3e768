"""Every sample once an epoch, whoever joins, fails or redoes a step.

The position in the data is part of the state: it moves only with a committed step, heals, and is saved. A step
takes the next run of the epoch's order and deals it out among the members.
"""

import contextlib
import functools
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.data.shuffle import shuffled
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.options import require_integer
from lighthouse_client.training.replica import Replica


class _Turn(NamedTuple):
    """All that decides which samples a replica gets in a step."""

    epoch: int
    offset: int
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
        replica: Replica,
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
        self._epoch, self._offset = 0, 0
        replica._attach(self)

    @property
    def epoch(self) -> int:
        """The present step's epoch, from 0. No step has samples of two."""
        return self._epoch

    def indices(self) -> list[int]:
        """This replica's sample numbers for the present step. At an epoch's end there may be fewer, or none."""
        return self._indices(self._turn())

    def micro_batches(self, split: tuple[int, int] = (0, 1)) -> list[tuple[list[int], float]]:
        """`indices()` in pieces of at most `batch_size`, each with the share by which to multiply its mean loss.

        In a replica whose ranks take different data, as with FSDP, `split` is this rank's place and their number.
        """
        return self._micro_batches(self._turn(), _checked(split))

    def loader(self, dataset: Dataset[Any], split: tuple[int, int] = (0, 1), **arguments: Any) -> "StepLoader":
        """A DataLoader that follows this sampler. `arguments`, such as `num_workers`, go to the DataLoader."""
        return StepLoader(self, dataset, _checked(split), arguments)

    def state_dict(self) -> dict[str, Any]:
        return {"size": self._size, "seed": self._seed, "epoch": self._epoch, "offset": self._offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["size"], state["seed"]) != (self._size, self._seed):
            raise StateError(
                f"the job samples from {state['size']} with seed {state['seed']}, "
                f"and this script from {self._size} with seed {self._seed}"
            )
        self._epoch, self._offset = state["epoch"], state["offset"]

    def _turn(self) -> _Turn:
        return _Turn(self._epoch, self._offset, self._replica.rank, self._replica.world_size)

    def _count(self, turn: _Turn) -> int:
        return min(self._global_batch_size or self._batch_size * turn.world_size, self._size - turn.offset)

    def _indices(self, turn: _Turn) -> list[int]:
        start, stop = (turn.offset + end for end in _share(self._count(turn), turn.rank, turn.world_size))
        if self._seed is None:
            return list(range(start, stop))
        return shuffled(start, stop, self._size, self._seed, turn.epoch)

    def _micro_batches(self, turn: _Turn, split: tuple[int, int]) -> list[tuple[list[int], float]]:
        indices, pieces = self._indices(turn), []
        for start in range(0, len(indices), self._batch_size):
            piece = indices[start : start + self._batch_size]
            own = piece[slice(*_share(len(piece), *split))]
            # A rank with no sample must still run its fellows' pass, so it gets one that counts for nothing.
            pieces.append((own or piece[:1], len(own) * split[1] / len(indices)))
        return pieces

    def _after(self, turn: _Turn) -> _Turn:
        offset = turn.offset + self._count(turn)
        return turn._replace(offset=offset) if offset < self._size else turn._replace(epoch=turn.epoch + 1, offset=0)

    def _weight(self) -> float:
        turn = self._turn()
        start, stop = _share(self._count(turn), turn.rank, turn.world_size)
        return (stop - start) / self._count(turn)

    def _advance(self) -> None:
        self._epoch, self._offset, *_ = self._after(self._turn())

    def _exhausted(self) -> bool:
        return self._epochs is not None and self._epoch >= self._epochs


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
            setup = functools.partial(_start_worker, os.getpid(), arguments.get("worker_init_fn"))
            arguments = {"persistent_workers": True, **arguments, "worker_init_fn": setup}
        self._sampler = sampler
        self._split = split
        self._guesses = _Guesses(sampler, split)
        self._loader = DataLoader(dataset, batch_sampler=self._guesses, **arguments)
        self._batches: Iterator[Any] = iter(())
        self._next: _Turn | None = None  # The turn whose first batch the loader gives next.

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        turn = self._sampler._turn()
        if turn != self._next:
            self._guesses.start = turn
            self._batches = iter(self._loader)
        pieces = self._sampler._micro_batches(turn, self._split)
        self._next = None if pieces else self._sampler._after(turn)
        for number, (_, share) in enumerate(pieces, start=1):
            batch = next(self._batches)
            if number == len(pieces):
                self._next = self._sampler._after(turn)
            with contextlib.nullcontext() if number == len(pieces) else self._sampler._replica.no_sync():
                yield batch, share


class _Guesses:
    """The batches of the steps to come, if the members stay the same."""

    def __init__(self, sampler: ElasticSampler, split: tuple[int, int]) -> None:
        self.start = _Turn(0, 0, 0, 1)
        self._sampler = sampler
        self._split = split

    def __iter__(self) -> Iterator[list[int]]:
        turn, empty_turns = self.start, 0
        # An epoch's first step is its fullest, so two empty steps in a row mean that this replica never gets any.
        while empty_turns < 2:
            pieces = self._sampler._micro_batches(turn, self._split)
            yield from (indices for indices, _ in pieces)
            turn, empty_turns = self._sampler._after(turn), 0 if pieces else empty_turns + 1


def _share(count: int, place: int, places: int) -> tuple[int, int]:
    """One of `places` nearly equal runs of `count` things. The first runs are the longer."""
    size, extra = divmod(count, places)
    return place * size + min(place, extra), (place + 1) * size + min(place + 1, extra)


def _checked(split: tuple[int, int]) -> tuple[int, int]:
    if len(split) != 2 or not 0 <= split[0] < split[1]:
        raise ConfigurationError(f"split must be (this rank's place, the number of ranks), not {split!r}")
    return split


def _start_worker(trainer_pid: int, own_setup: Callable[[int], None] | None, worker_id: int) -> None:
    """Launchers send SIGTERM to the whole process group, but the trainer needs its workers for one more step."""

    def obey_only_the_trainer() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != trainer_pid:
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_only_the_trainer, daemon=True).start()
    if own_setup is not None:
        own_setup(worker_id)
