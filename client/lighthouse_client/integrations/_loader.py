"""A framework's DataLoader, taken apart so that the job can deal out its dataset."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from lighthouse_client import ConfigurationError
from lighthouse_client.training import ElasticSampler, ElasticStream, Replica

logger = logging.getLogger("lighthouse_client")

_WORKER_ARGUMENTS = ("worker_init_fn", "prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")


@dataclass(frozen=True)
class _CountingCollator:
    """A batch can be any object, so its number of samples has to come with it."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> tuple[Any, int]:
        return self.collate(samples), len(samples)


class Loader:
    """`size` is the number of samples in an epoch, or None for a stream. A step has `batches_per_step` batches."""

    def __init__(self, loader: Any, accumulation_steps: int, global_batch_size: int | None) -> None:
        if not isinstance(loader, DataLoader):
            raise ConfigurationError(
                f"the job deals out the dataset of one torch DataLoader, and the training data is a "
                f"{type(loader).__name__}"
            )
        self._loader, batches = loader, loader.batch_sampler
        if type(batches) is not BatchSampler:
            raise ConfigurationError(
                "the job forms each batch itself, from the samples that it deals to this replica, so the training "
                "DataLoader needs a batch_size and no batch_sampler"
            )
        self.batch_size = batches.batch_size
        self.global_batch_size = self.batch_size * accumulation_steps
        if global_batch_size is not None:
            if type(global_batch_size) is not int or global_batch_size < 1 or global_batch_size % self.batch_size:
                raise ConfigurationError(
                    f"global_batch_size must be a multiple of the batch size, which is {self.batch_size}, "
                    f"not {global_batch_size!r}"
                )
            self.global_batch_size = global_batch_size
        self.batches_per_step = self.global_batch_size // self.batch_size
        self.size: int | None = None
        self._shuffle = False
        if not isinstance(loader.dataset, IterableDataset):
            self._take_order(batches)

    def deal(
        self, replica: Replica, seed: int, epochs: int | None, first_step: int
    ) -> tuple[ElasticSampler | ElasticStream, Iterable[Any]]:
        """The job's data, and what gives a step's `((batch, samples), share)` pairs."""
        loader = self._loader
        shared: dict[str, Any] = {"global_batch_size": self.global_batch_size, "shuffle": self._shuffle}
        loading: dict[str, Any] = {"collate_fn": _CountingCollator(loader.collate_fn)}
        loading |= {"num_workers": loader.num_workers, "pin_memory": loader.pin_memory}
        if self.size is None:
            if first_step:
                logger.warning(
                    "the framework's checkpoint holds no position in an iterable dataset. Unless this job has a live "
                    "replica or a save of its own, the data starts from its beginning"
                )
            # One shard: every replica reads all of it anyway, and a dataset that shuffles its shards keeps its order.
            stream = ElasticStream(replica, [loader.dataset], self.batch_size, epochs=epochs, **shared, **loading)
            return stream, stream
        sampler = ElasticSampler(replica, self.size, self.batch_size, seed, epochs=epochs, **shared)
        epoch, offset = self.position_at(first_step)
        sampler.load_state_dict({**sampler.state_dict(), "epoch": epoch, "offset": offset})
        loading |= {name: getattr(loader, name) for name in _WORKER_ARGUMENTS if loader.num_workers}
        return sampler, sampler.loader(loader.dataset, **loading)

    def position_at(self, step: int) -> tuple[int, int]:
        """The epoch, and the samples of it that are done, after so many whole steps. A stream's are not known."""
        if self.size is None:
            return 0, 0
        epoch, steps = divmod(step, math.ceil(self.size / self.global_batch_size))
        return epoch, steps * self.global_batch_size

    def first_batch(self) -> Any:
        return next(iter(getattr(self._loader, "base_dataloader", self._loader)))  # Accelerate's wrapper keeps books.

    def _take_order(self, batches: BatchSampler) -> None:
        sampler: Any = batches.sampler
        size = len(self._loader.dataset)  # type: ignore[arg-type]
        # Accelerate puts a subclass of its own in place of a RandomSampler, only to seed it.
        shuffles = type(sampler) is RandomSampler or type(sampler).__name__ == "SeedableRandomSampler"
        if not (type(sampler) is SequentialSampler or (shuffles and not sampler.replacement)) or len(sampler) != size:
            raise ConfigurationError(
                f"the job gives each sample once an epoch, in sequence or shuffled, and cannot follow this "
                f"{type(sampler).__name__}. Let the training DataLoader have no sampler of its own"
            )
        left_out = size % self.batch_size if batches.drop_last else 0
        self.size, self._shuffle = size - left_out, shuffles
        if not self.size:
            raise ConfigurationError(f"the training dataset has {size} samples, which make no batch")
        if left_out and shuffles:
            logger.warning("with drop_last, every epoch leaves out the same samples: the dataset's last %d", left_out)
