"""What evaluations draw from generators, which in one process moves later orders under some samplers."""

import weakref
from collections import deque
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lighthouse_client.integrations._shared import draw_seeds, seeds_drawn
from lighthouse_client.integrations._trainer.books import Books


class Draws:
    def __init__(self, trainer: Any, books: Books) -> None:
        sets = len(trainer.eval_dataset) if isinstance(trainer.eval_dataset, dict) else 1
        self._books, self._at_start = books, sets * trainer.args.eval_on_start
        self._readings = weakref.WeakKeyDictionary[Any, int]()  # By this process.

    def note_reading(self, loader: DataLoader[Any], epoch: int, purpose: object) -> None:
        books, name = self._books, repr(purpose)
        if books.has_begun:
            books.draws[epoch] += seeds_drawn(loader, is_first=not books.readings[name])
        # Trainer keeps a loader with persistent workers, so its sampler goes on from the job's earlier evaluations.
        if loader.persistent_workers and not isinstance(loader.dataset, IterableDataset):
            for _ in range(self._readings.get(loader, 0), books.readings[name]):
                deque(loader.batch_sampler or (), maxlen=0)
            self._readings[loader] = books.readings[name] + 1
            books.readings[name] += 1

    def draw(self, epoch: int, batches: float) -> None:
        draw_seeds(self._at_start if epoch < 0 else self._books.draws[epoch])
