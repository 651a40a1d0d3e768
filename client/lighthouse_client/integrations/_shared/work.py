"""What a framework adds up over a step's passes."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from lighthouse_client.integrations._shared.batches import Pass


class Step(Protocol):
    size: int

    @property
    def reduced(self) -> Mapping[str, Any]: ...

    def note_loss(self, loss: torch.Tensor) -> None: ...


class Work(Protocol):
    """The framework's part in a step."""

    def start_again(self) -> None:
        """The passes so far are thrown away."""

    def sums(self) -> Mapping[str, Any]:
        """Of this rank's passes, for the commit."""


class MeanLoss:
    """The `Work` of a framework that sums nothing but its losses, each of which is a mean over its batch."""

    def __init__(self, job: Step) -> None:
        self._job = job
        self.start_again()

    def start_again(self) -> None:
        self._sums: dict[str, Any] = {"loss": 0.0, "weighted loss": 0.0, "weight": 0.0}

    def add(self, one: Pass, loss: torch.Tensor, weight: float = 1.0) -> None:
        self._job.note_loss(loss)
        if one.counts and weight:
            own = loss.detach().float().sum()
            for name, value in {"loss": own / self._job.size, "weighted loss": own * weight, "weight": weight}.items():
                self._sums[name] += value

    def sums(self) -> Mapping[str, Any]:
        return self._sums

    def of_step(self) -> float:
        return float(self._job.reduced["weighted loss"] / (self._job.reduced["weight"] or math.nan))
