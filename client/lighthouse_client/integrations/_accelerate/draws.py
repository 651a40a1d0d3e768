"""The seeds that evaluations draw, which in one process move the next epoch's order."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from accelerate.data_loader import get_sampler

from lighthouse_client.integrations._shared import draw_seeds, logger, seeds_drawn


class Draws:
    """They are counted by epoch, and drawn as the training `loader` is read, also by a newcomer."""

    def __init__(self, loader: Any) -> None:
        self.of_torch, self.of_shared = Counter[int](), Counter[int]()
        self._shared = getattr(loader, "generator", None)
        self._sharing: set[int] = set()  # The ids of the loaders that had that generator too.
        self._has_warned = False

    def generators_of(self, loaders: Iterable[Any]) -> list[torch.Generator]:
        """Those that other loaders have to themselves, which are part of the job's state."""
        found = (getattr(each, "generator", None) for each in loaders)
        return [each for each in found if isinstance(each, torch.Generator) and each is not self._shared]

    @contextlib.contextmanager
    def set_apart(self, prepared: Any, whole: Any) -> Iterator[None]:
        """Another loader must not draw from the training loader's generator, since a newcomer has not read it."""
        with contextlib.ExitStack() as stack:
            if self._shared is not None and getattr(whole, "generator", None) is self._shared:
                self._sharing |= {id(prepared), id(whole)}
                for each in (whole, getattr(prepared, "base_dataloader", whole), get_sampler(whole)):
                    if getattr(each, "generator", None) is self._shared:
                        stack.enter_context(patch.object(each, "generator", None))
            yield

    def count(self, loader: Any, epoch: int, *, is_guarded: bool) -> None:
        """An evaluation that only some members do must not move the order."""
        draws = self.of_shared if id(loader) in self._sharing else self.of_torch
        if not is_guarded:
            draws[epoch] += seeds_drawn(loader, is_first=not draws)
        elif seeds_drawn(loader, is_first=not draws) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the script may be reading a DataLoader on the main process alone. In one process that draws a seed, "
                "so later epochs are shuffled as under another seed. To keep the order, give the loader a generator"
            )

    def draw(self, epoch: int, batches: float) -> None:
        draw_seeds(self.of_torch[epoch])
        draw_seeds(self.of_shared[epoch], self._shared)
