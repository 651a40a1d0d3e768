"""Parameters that a script moves by itself, without a gradient, such as a teacher that is a moving average.

Hooks between the batches run on every member, so they may do that. A pass runs on one member only, so it may not.
"""

import contextlib
from collections.abc import Iterator

import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.marks import glances


class Teachers:
    """It looks in a process's steps 1, 2, 4, 8 and so on. In the first, a teacher may still equal its student."""

    def __init__(self, model: torch.nn.Module, advice: str = "in a hook that runs after the batch or the step") -> None:
        self.moving: str | None = None
        """A parameter that changes between the batches of one step."""
        self.is_looking = False
        self._parameters, self._advice = dict(model.named_parameters()), advice
        self._untrained: set[str] = set()
        self._steps = 0
        self._at_first: list[bytes] = []
        self._in_pass: list[str] | None = None
        self._was_late = False

    @property
    def looks_at_next_pass(self) -> bool:
        """Only at a step's first, since a step may have thousands."""
        return self.is_looking and self._in_pass is None

    def begin_step(self) -> None:
        self._steps += 1
        self.is_looking, self._in_pass, self._was_late = self._steps.bit_count() == 1, None, False
        self._at_first = self._look() if self.is_looking else []

    @contextlib.contextmanager
    def in_pass(self, *, late: bool = False) -> Iterator[None]:
        """`late`: the hooks of later batches have run already."""
        self._was_late |= late
        before = self._look() if self.looks_at_next_pass else None
        yield
        if before is not None:
            self._in_pass = self._changed_since(before)

    def end_step(self, *, late: bool = False) -> None:
        """Between the commit and the update, when the gradients say which parameters are trained."""
        if self.is_looking:
            self._untrained = {name for name, each in self._parameters.items() if each.grad is None}
        if name := self._first_untrained(self._in_pass or []):
            raise ConfigurationError(
                f"a training pass changes {name}, and each replica runs only some of the passes. "
                f"Change it {self._advice}"
            )
        if self.is_looking and not self.moving:
            self.moving = self._first_untrained(self._changed_since(self._at_first))
        if self.moving and (late or self._was_late):
            logger.error(
                "%s changes between the batches of a step, and a batch of this step has run later than in one process, "
                "so its gradient is not the same. Change it only when the optimizer has stepped",
                self.moving,
            )

    def any_has_moved(self) -> bool:
        """After the update of a step in which it looks: since that step began."""
        return self._first_untrained(self._changed_since(self._at_first)) is not None

    def _look(self) -> list[bytes]:
        return glances(self._parameters.values())

    def _changed_since(self, before: list[bytes]) -> list[str]:
        return [name for name, then, now in zip(self._parameters, before, self._look(), strict=True) if then != now]

    def _first_untrained(self, names: list[str]) -> str | None:
        return next((name for name in names if name in self._untrained), None)
