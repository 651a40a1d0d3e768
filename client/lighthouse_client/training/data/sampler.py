"""`ElasticSampler`: the ledger's numbers are samples, in an order that takes no memory."""

import operator
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.data.batches import checked_split, micro_batches
from lighthouse_client.training.data.chance import seed_for
from lighthouse_client.training.data.fetching import Indexed, IndexedData
from lighthouse_client.training.data.ledger import Ledger, Lengths, size_of
from lighthouse_client.training.data.numbered import NumberedSource
from lighthouse_client.training.data.shuffle import shuffled
from lighthouse_client.training.data.source import Owner, check_kind, epoch_again
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.options import require_integer


class ElasticSampler(NumberedSource):
    """Divides `size` samples, `batch_size` a replica a step. Make it before `replica.steps()` begins.

    With `global_batch_size`, a step has that many samples however many replicas there are, and `batch_size` is
    only the most that one forward pass takes. With `epochs`, the job finishes when they are done. Each replica's
    gradient is weighted by its number of samples, so use a loss that is the mean over the batch.
    """

    def __init__(
        self,
        replica: Owner,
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
        self._size, self._batch_size = operator.index(size), operator.index(batch_size)
        self._seed = operator.index(seed) if shuffle else None
        self._global_batch_size = global_batch_size and operator.index(global_batch_size)
        self._allows_salvage = global_batch_size is None
        self._loaders: weakref.WeakSet[IndexedData] = weakref.WeakSet()
        super().__init__(replica, Lengths(always=self._size), epochs)

    def indices(self) -> list[int]:
        """This replica's sample numbers for the present step. At an epoch's end there may be fewer, or none."""
        return self._indices(self._ahead, *self._seat)

    def micro_batches(self, split: tuple[int, int] = (0, 1)) -> list[tuple[list[int], float]]:
        """`indices()` in pieces of at most `batch_size`, each with the share by which to multiply its mean loss.

        In a replica whose ranks take different data, as with FSDP, `split` is this rank's place and their number.
        """
        return micro_batches(self.indices(), self._batch_size, checked_split(split))

    def loader(self, dataset: Dataset[Any], split: tuple[int, int] = (0, 1), **arguments: Any) -> "StepLoader":
        """A DataLoader that follows this sampler. `arguments`, such as `num_workers`, go to the DataLoader."""
        if taken := arguments.keys() & {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "in_order"}:
            raise ConfigurationError(f"the sampler decides the batches, so loader() takes no {min(taken)}")
        return StepLoader(self, DataLoader(dataset, **arguments), checked_split(split))

    def state_dict(self) -> dict[str, Any]:
        return {"size": self._size, "seed": self._seed, **self._position()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_kind(state, "ElasticSampler")
        if (state["size"], state["seed"]) != (self._size, self._seed):
            raise StateError(
                f"the job samples from {state['size']} with seed {state['seed']}, "
                f"and this script from {self._size} with seed {self._seed}"
            )
        self._load_position(state)

    def _settings(self) -> dict[str, Any]:
        fixed = self._global_batch_size
        batch = {"global_batch_size": fixed} if fixed else {"batch_size": self._batch_size}
        return {"samples": self._size, "seed": self._seed, **batch}

    def _edited(self, state: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
        check_kind(state, "ElasticSampler")
        if (state["size"], state["seed"]) == (self._size, self._seed):
            return state
        ledger = Ledger(epoch_again(Ledger.from_state(state).front[0]))
        return {"size": self._size, "seed": self._seed, **ledger.to_state()}

    def _step_size(self, members: int) -> int:
        return self._global_batch_size or self._batch_size * members

    def _count(self) -> tuple[int, int]:
        rank, members = self._seat
        self._hand = self._portion(self._ahead, rank, members)
        return size_of(self._hand), size_of(self._step(self._ahead, members))

    def _close(self) -> None:
        for loader in self._loaders:
            loader.close()

    def _indices(self, ledger: Ledger, rank: int, members: int) -> list[int]:
        indices: list[int] = []
        is_audit = self._replica.is_audit and ledger is self._ahead
        own = ledger.take(self._batch_size, self._lengths) if is_audit else self._portion(ledger, rank, members)
        for epoch, start, stop in own:
            indices += (
                range(start, stop) if self._seed is None else shuffled(start, stop, self._size, self._seed, epoch)
            )
        return indices


class StepLoader:
    """Iterate over it once in each step, for that step's `(batch, share)` pairs. All but the last accumulate."""

    def __init__(self, sampler: ElasticSampler, loader: DataLoader[Any], split: tuple[int, int]) -> None:
        self._sampler, self._replica, self._split = sampler, sampler._replica, split
        self._data = IndexedData(loader, lambda: seed_for(sampler._replica.seed, sampler._seat, split))
        sampler._loaders.add(self._data)

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        ledger, seat = self._sampler._ahead, self._sampler._seat
        passes = self._passes(ledger, seat)
        while passes:
            request, share = passes.pop(0)
            with self._replica.loading():
                batch = self._data.fetch(request, lambda: self._following([each for each, _ in passes], ledger, seat))
            with self._replica.one_pass(last=not passes):
                yield batch, share

    def _passes(self, ledger: Ledger, seat: tuple[int, int]) -> list[tuple[Indexed, float]]:
        sampler, epoch = self._sampler, ledger.front[0]
        return [
            (Indexed(epoch, indices[0], seed_for(self._replica.seed, epoch, indices), indices), share)
            for indices, share in micro_batches(sampler._indices(ledger, *seat), sampler._batch_size, self._split)
        ]

    def _following(self, rest: list[Indexed], ledger: Ledger, seat: tuple[int, int]) -> Iterator[Indexed]:
        """The epoch's further batches, if the members stay the same."""
        yield from rest
        epoch = ledger.front[0]
        while (ledger := self._sampler._after_step(ledger, seat[1])).front[0] == epoch:
            if not (passes := self._passes(ledger, seat)):
                return
            yield from (request for request, _ in passes)
