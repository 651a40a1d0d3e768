"""Gradients that the script writes to fixed tensors with no hook running, as a CUDA graph does.

Such a tensor must stay the parameter's `grad` for good, since the next step's gradient goes there whatever `grad` is.
"""

import torch

from lighthouse_client.training.state.training_state import TrainingState


class FixedGradients:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._drops = state.gradient_drops
        self.keep()  # A graph may have been captured already.

    def __bool__(self) -> bool:
        return bool(self._kept)

    def keep(self) -> None:
        self._kept = [(each, each.grad) for each in self._state.parameters if each.grad is not None]

    def forget(self) -> None:
        self._kept = []

    def put_back(self) -> None:
        """Those that the job has taken off since the last call, as for a heal or a discarded step."""
        if self._drops != self._state.gradient_drops:
            self._drops = self._state.gradient_drops
            for parameter, gradient in self._kept:
                if parameter.grad is None:
                    parameter.grad = gradient.zero_()
