"""How much this rank's gradient counts in a step.

Each call of `set_weight(count)` describes the backward passes up to the next call. Their gradients are multiplied by
`count / reference` as they reach a parameter, before they are accumulated and before FSDP or DDP averages them over
the replica's ranks. So `grad * reference` is a sum over tokens, and dividing by all counts at the end gives their mean.
The ranks of a replica share one reference, which stays near the counts so that 16-bit gradients keep their range.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.state.tensors import is_dtensor, is_fully_sharded
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.sync.buckets import plain
from lighthouse_client.training.sync.ddp import after_backward

_HALF_HEADROOM = 2  # How far above their mean float16 gradients may be scaled.


class Share(NamedTuple):
    """A member's part in a step: its number of samples, and a guess at all members' that all of them share."""

    samples: float
    unit: float
    stated: bool = False
    """The script gave the number by set_weight(), so it may count other things than samples."""
    extra: float = 0
    """Batches that the member took on later in the step. Its losses were divided by `samples` all the same."""
    are_batches: bool = False
    """They count also if the script passes over them, as they do in a plain loop that accumulates."""


ABSENT = Share(0, 0)


class Weights(NamedTuple):
    """What one rank says of its weight, or the sum over all ranks of all members."""

    total: float = 0
    unit: float = 0
    present: float = 0
    stated: float = 0
    """Ranks whose gradient is weighted by set_weight()."""
    unstated: float = 0
    """Ranks whose gradient is weighted by its samples."""
    again: float = 0
    """Ranks whose gradients must be sent again once the replica's ranks have conferred."""
    passed_over: float = 0
    """Batches of ranks that have run no backward pass."""


@dataclass
class _Call:
    count: float
    used: bool = False
    """A backward pass has followed it."""


class Weighing:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._leaves = _Leaves(state, self._scale_gradient)
        self._usual_count = 1.0  # A power of two, so that it changes no bit of a result.
        self._has_half = False
        self._reference = 0.0
        self.begin(ABSENT, 1)

    def begin(self, share: Share, ranks: int) -> None:
        self.share = share
        """As dealt, and under DiLoCo, once the step is committed, as it turned out."""
        self.left_out = False
        """This replica adds nothing to the step, whatever its gradients hold."""
        self.pass_counts: bool | None = None
        """During a pass over a batch that was dealt: whether it counts, or only keeps the replica's ranks in step."""
        self._ranks = ranks
        self._in_pass = False  # A backward pass has begun, and not ended.
        self._has_other_loss = False  # A backward pass has run outside those.
        self._stated = False  # Whether gradients are in units of the reference.
        self.forget_passes()

    def close(self) -> None:
        self._leaves.close()

    def set(self, count: Any) -> None:
        count = 0 if self.pass_counts is False else _checked_count(count)
        if self._arrived and all(each.grad is None for each in self._state.parameters):
            self.forget_passes()  # zero_grad() has thrown them away.
        if self._arrived and not self._calls:
            if count:
                raise ConfigurationError("call set_weight() before the backward pass that it describes")
            self._withdrawn = True
        if count and not self._reference:
            self._reference = self._usual_count if self._ranks > 1 or self._has_half else count
        self._stated = self._stated or count > 0
        self._calls.append(_Call(count))
        self._factor = count and count / self._reference
        self._leaves.watch()

    def deal(self, share: Share) -> None:
        """Passes over these batches follow."""
        self.share, self._finished = share, False

    def note_gradient(self, *, last_pass: bool) -> None:
        if not self._in_pass:
            self._in_pass = True
            after_backward(self._end_pass)
        self._arrived, self._finished = True, last_pass
        self._has_other_loss = self._has_other_loss or self.pass_counts is None

    def conclude(self) -> None:
        """The script has made its last backward pass."""
        self._factor = 1.0
        if self._calls:
            self._leaves.check_all_watched()
        if self._arrived and self._has_dropped_gradients():
            self._withdrawn = True
        if not self._arrived and not any(call.used for call in self._calls) and self._has_gradient_set_by_hand():
            self._arrived = True
            if self._calls:
                self._calls[-1].used, self._reference = True, self._calls[-1].count
        if self._finished and self._calls and self._calls[-1] == _Call(0):
            self._withdrawn = True

    @property
    def stated_count(self) -> float:
        return 0 if self.left_out else sum(call.count for call in self._calls if call.used)

    @property
    def count(self) -> float:
        return self.claim if self._arrived and not self._calls else self.stated_count

    @property
    def claim(self) -> float:
        """The count that this rank would have if it had run its backward passes."""
        if self.left_out:
            return 0
        return self.stated_count or (self._calls[-1].count if self._calls else self.share.samples + self.share.extra)

    @property
    def part_of_mean(self) -> float:
        """What turns a sum of values times their shares into a mean, now that the shares add up to more than 1."""
        samples, extra = self.share.samples, self.share.extra
        return samples / (samples + extra) if extra and not self._calls else 1.0

    @property
    def weight(self) -> float:
        """By what the gradients are multiplied before the members sum them. It is the same on a replica's ranks."""
        if self.left_out or not self._arrived or not (self.count or self._ranks > 1):
            return 0
        if self._stated:
            return self._reference or self._usual_count
        return self.share.samples and self.share.samples / self.share.unit

    @property
    def withdrawn(self) -> bool:
        """The script has called set_weight(0) or zero_grad() after its backward pass."""
        return self._withdrawn and not self.left_out

    @property
    def distrusts_batch(self) -> bool:
        """The step's forward passes may have left NaN in the model's buffers."""
        return self.left_out or (bool(self._calls) and not self.claim)

    @property
    def needs_redo(self) -> bool:
        """Float16 may have overflowed at this reference, or a loss apart from the batches has too small a weight."""
        overflowed = self._has_half and self.stated_count > _HALF_HEADROOM * self._reference
        return overflowed or (self._has_other_loss and self.share.extra > 0)

    def own(self) -> Weights:
        count = self.count
        # A rank with no tokens holds a shard of the other ranks' gradients, and cannot know how they weigh it.
        unsure = self._ranks > 1 and bool(self._calls) and not self._stated and self.weight > 0
        stated, unstated = (count > 0, False) if self._calls else (False, count > 0)
        passed_over = self.claim if self.share.are_batches and not (self._arrived or self._calls) else 0
        unit = self.share.unit
        return Weights(count, unit, unit > 0, stated, unstated, self.withdrawn or unsure, passed_over)

    def hear(self, stated_count: float) -> None:
        """Learn the sum of `stated_count` over this replica's ranks."""
        if stated_count:
            self._stated, self._reference = True, self._reference or self._usual_count
            self._usual_count = max(2.0 ** math.ceil(math.log2(stated_count)), self._usual_count / 2)

    def scale_for(self, weights: Weights) -> float:
        """What turns the sum of weighted gradients into their mean. 0 if nobody has any."""
        if weights.stated:
            return weights.total and self._ranks / weights.total
        unit = weights.unit / (weights.present or 1)
        return weights.total and unit * self._ranks / (weights.total + weights.passed_over)

    def settle_alone(self, weights: Weights) -> float:
        """Under DiLoCo, make the gradients the mean over this replica's tokens. Returns by what they are multiplied."""
        scale = self.weight * self.scale_for(weights)
        if scale and not math.isclose(scale, 1):
            gradients = [plain(each.grad) for each in self._state.parameters if each.grad is not None]
            if gradients:
                torch._foreach_mul_(gradients, scale)
        count = weights.total / self._ranks if scale else 0
        self.share = Share(count, self.share.unit, weights.stated > 0)
        return scale

    def forget_passes(self) -> None:
        self._calls: list[_Call] = []
        self._reference, self._factor = 0.0, 1.0
        self._arrived = self._finished = self._withdrawn = False

    def _end_pass(self) -> None:
        self._in_pass = False

    def _has_dropped_gradients(self) -> bool:
        """Zeros are a gradient like any other, unless the pass that made them was cut short, as by a lack of memory."""
        if self._in_pass:
            return not self._has_gradient_set_by_hand()
        return all(each.grad is None for each in self._state.parameters)

    def _has_gradient_set_by_hand(self) -> bool:
        return any(each.grad is not None and bool(plain(each.grad).any()) for each in self._state.parameters)

    def _scale_gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if not self._calls or gradient is None:
            return None
        self._calls[-1].used = True
        if self._factor == 1 and len(self._calls) == 1:
            return None
        self._has_half = self._has_half or gradient.dtype == torch.float16
        # The loss of an empty batch is NaN, and 0 times that is too.
        return gradient * self._factor if self._factor else torch.zeros_like(gradient)


class _Leaves:
    """Hooks on the tensors at which a backward pass ends. Under FSDP2 those show only during a forward pass."""

    def __init__(self, state: TrainingState, hook: Any) -> None:
        self._hook = hook
        self._watching = False
        self._unwatched = list(state.parameters)
        self._handles: list[RemovableHandle] = []
        self._hidden: dict[tuple[torch.nn.Module, str], torch.Tensor] = {}
        self._found: dict[int, Any] = {}  # By id, since a tied weight shows in several places.
        for module in (each for root in state.modules().values() for each in root.modules()):
            if is_fully_sharded(module):
                self._look_during_forward(module)

    def watch(self) -> None:
        self._watching = True
        if any(each.requires_grad for each in self._unwatched):
            self._handles += [each.register_hook(self._hook) for each in self._unwatched if each.requires_grad]
            self._unwatched = [each for each in self._unwatched if not each.requires_grad]

    def check_all_watched(self) -> None:
        if any(each.grad is not None for each in self._hidden.values()):
            raise ConfigurationError("set_weight() needs each module that FSDP shards to be called as module(...)")

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _look_during_forward(self, root: torch.nn.Module) -> None:
        places = [(module, name) for module in root.modules() for name in module._parameters]
        own: dict[Any, Any] = {place: each for place in places if is_dtensor(each := place[0]._parameters[place[1]])}
        self._hidden.update(own)

        def look(*arguments: object) -> None:
            shown = {}
            for (module, name), sharded in own.items():
                if (leaf := module._parameters[name]) is not sharded and (module, name) in self._hidden:
                    del self._hidden[module, name]
                    shown[id(leaf)] = leaf
            self._unwatched += [each for key, each in shown.items() if key not in self._found]
            self._found.update(shown)
            if self._watching:
                self.watch()
            handle.remove()

        self._handles.append(handle := root.register_forward_pre_hook(torch.compiler.disable(look)))


def _checked_count(count: Any) -> float:
    try:
        value = math.nan if isinstance(count, str | bytes) else float(count)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        value = math.nan
    if not 0 <= value <= 2**53:
        raise ConfigurationError(
            f"set_weight() takes one number from 0 to 2**53, such as mask.sum(), not {count!r:.80}"
        )
    return value
