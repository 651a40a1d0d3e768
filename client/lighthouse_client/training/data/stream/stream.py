"""`ElasticStream`: iterable data in shards, each sample once an epoch."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import default_collate

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.data.batches import checked_split
from lighthouse_client.training.data.source import Owner
from lighthouse_client.training.data.stream.deal import Bookmark
from lighthouse_client.training.data.stream.dealt import DealtShards
from lighthouse_client.training.data.stream.readers import Recipe
from lighthouse_client.training.data.stream.sequence import OneSequence
from lighthouse_client.training.data.stream.shards import Read, Shards
from lighthouse_client.training.options import require_integer


class ElasticStream:
    """Divides `shards`, `batch_size` samples a replica a pass. Make it before `replica.steps()` begins.

        for batch, share in stream:  # in each step
            (loss_of(batch) * share).backward()

    `shards` is a list of files or datasets, a glob, a Hugging Face streaming dataset, or any iterable dataset as one
    shard. `read` turns a shard into its samples, and `collate_fn` a list of samples into a batch. A shard must give
    the same samples in the same order to every replica. All replicas of a job need the same arguments.
    """

    def __init__(
        self,
        replica: Owner,
        shards: Any,
        batch_size: int,
        seed: int = 0,
        *,
        read: Read | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        accumulation_steps: int = 1,
        global_batch_size: int | None = None,
        epochs: int | None = None,
        shuffle: bool = True,
        shuffle_block: int = 1,
        split: tuple[int, int] = (0, 1),
        num_workers: int = 0,
        pin_memory: bool = False,
    ) -> None:
        batch_size, seed = _whole("batch_size", batch_size, 1), _whole("seed", seed, 0)
        passes, block = _whole("accumulation_steps", accumulation_steps, 1), _whole("shuffle_block", shuffle_block, 1)
        workers, epochs = _whole("num_workers", num_workers, 0), None if epochs is None else _whole("epochs", epochs, 1)
        if global_batch_size is not None and passes > 1:
            raise ConfigurationError("global_batch_size decides how many passes a step has: drop accumulation_steps")
        if block > 1 and not shuffle:
            raise ConfigurationError("shuffle_block has no effect with shuffle=False")
        found, collate = Shards(shards, read, seed if shuffle else None, block), collate_fn or default_collate
        recipe = Recipe(found, batch_size, passes, checked_split(split), collate, workers > 0, pin_memory)
        self._source = (
            DealtShards(replica, recipe, workers, epochs)
            if global_batch_size is None
            else OneSequence(replica, recipe, _whole("global_batch_size", global_batch_size, 1), epochs)
        )

    @property
    def epoch(self) -> int:
        """The present step's epoch, from 0. No step has samples of two."""
        return self._source.epoch

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        """The present step's `(batch, share)` pairs. All but the last accumulate. There may be none."""
        return self._audit() if self._source._replica.is_audit else iter(self._source)

    def state_dict(self) -> dict[str, Any]:
        return self._source.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source.load_state_dict(state)

    def _audit(self) -> Iterator[tuple[Any, float]]:
        """The start of the epoch's first shard, which all members can read at once."""
        recipe, replica = self._source._recipe, self._source._replica
        with replica.loading():
            window = recipe.shards.open(self.epoch, 0, Bookmark())
            while window.stop < recipe.batch_size and window.read(0):
                pass
            batches = recipe.batches(window.samples[: recipe.batch_size], replica.seed, replica.step)
        for pair in batches:
            with replica.one_pass(last=True):
                yield pair


def _whole(name: str, value: Any, minimum: int) -> int:
    require_integer(name, value, minimum)
    return operator.index(value)
