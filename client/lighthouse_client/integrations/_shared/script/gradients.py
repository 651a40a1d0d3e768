"""Edits of the gradients within a pass. One process would make them to the sum so far, which here nobody has."""

from collections.abc import Iterable, Iterator

import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._shared.script.code import Code
from lighthouse_client.integrations._shared.script.trial import ACCEPTING
from lighthouse_client.training.state.tensors import local

_NAMES = ("grad", "clip_grad_norm_", "clip_grad_value_", "clip_gradients", "zero_grad")
_FILLING = 256.0  # More than anybody clips to, and exact in every dtype.


def may_edit_gradients(passes: Code) -> bool:
    return not passes.reads.isdisjoint(_NAMES)


def try_edits(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """At the yield, the caller runs a pass that adds nothing. A mask is the only edit that gives the same in parts."""
    trained = [each for each in parameters if each.requires_grad]
    for each in trained:
        each.grad = torch.full_like(each, _FILLING)
    yield
    left = [local(each.grad) for each in trained if each.grad is not None]
    if not left or any(((each != _FILLING) & (each != 0) & each.isfinite()).any() for each in left):
        raise ConfigurationError(
            "the script clips, scales or drops the gradients after each batch, and each process has only those of its "
            "own batches. Do that once a step: by the framework's setting, in a hook before the optimizer's step, or "
            f"under `if accelerator.sync_gradients:`. {ACCEPTING}"
        )
