"""Passes that edit or use the gradients. In one process those are the step's sum so far, which here nobody has."""

from collections.abc import Callable, Iterable, Iterator

import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._shared.script.source.code import Code
from lighthouse_client.integrations._shared.script.trial import ACCEPTING, stands_out
from lighthouse_client.training.state.tensors import local

MADE_UP = (
    "This pass was run with very large gradients, to see what it does with them. In a pass, each process has only "
    "those of its own batches, so check them in a hook before the optimizer's step"
)
_NAMES = ("grad", "clip_grad_norm_", "clip_grad_value_", "clip_gradients", "zero_grad")
_FILLING = 256.0  # More than anybody clips to, and exact in every dtype.


def may_edit_gradients(passes: Code) -> bool:
    return not passes.reads.isdisjoint(_NAMES)


def try_edits(parameters: Iterable[torch.Tensor], passes: Code, last_loss: Callable[[], float]) -> Iterator[None]:
    """At each yield, the caller runs a pass that adds nothing. A mask is the only edit that gives the same in parts."""
    trained, losses = [each for each in parameters if each.requires_grad], []
    for filling in (_FILLING, _FILLING, -_FILLING) if "grad" in passes.reads else (_FILLING,):
        for each in trained:
            each.grad = torch.full_like(each, filling)
        yield
        losses.append(last_loss())
        left = [local(each.grad) for each in trained if each.grad is not None]
        if not left or any(((each != filling) & (each != 0) & each.isfinite()).any() for each in left):
            raise _refusal(
                "clips, scales or drops the gradients after each batch",
                "Do that once a step: by the framework's setting, in a hook before the optimizer's step, or under "
                "`if accelerator.sync_gradients:`",
            )
    if len(losses) > 1 and stands_out(*reversed(losses)):
        raise _refusal("computes a loss from the gradients so far", "Take the batch's own from torch.autograd.grad()")


def _refusal(what: str, advice: str) -> ConfigurationError:
    text = f"the script {what}, and each process has only those of its own batches"
    return ConfigurationError(f"{text}. {advice}. {ACCEPTING}")
