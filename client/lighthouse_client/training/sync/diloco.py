"""LocalSGD, DiLoCo and streaming DiLoCo (arXiv 2311.08105, 2501.18512): their settings."""

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import torch

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.protocol.schedule import Schedule
from lighthouse_client.training.options import require_integer, require_positive
from lighthouse_client.training.state.training_state import TrainingState

Fragment = torch.nn.Module | Iterable[torch.nn.Module | torch.Tensor]
OuterOptimizer = Callable[[list[torch.Tensor]], torch.optim.Optimizer]


def _nesterov(weights: list[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(weights, lr=0.7, momentum=0.9, nesterov=True)


class LocalSGD:
    """Replicas train alone, and average their weights every `sync_every` steps.

    `fragments` splits the model into parts that are synced in turn, each every `sync_every` steps: a number, or
    a list of modules or of lists of parameters. A fragment's all-reduce overlaps with `delay` further steps, and
    then the replica keeps the share `mixing` of its own weights. Each replica counts by its samples since the
    fragment's last sync. `offload` keeps the global weights, and all else that a sync needs, in host memory.

    Without `wait_for_slow`, a sync comes when the fastest replica gets to it, and the others skip the steps that they
    have not done. A replica that leaves in order spends up to `hand_in_s` on a sync of its remaining work.
    """

    def __init__(
        self,
        sync_every: int,
        *,
        fragments: int | Sequence[Fragment] = 1,
        delay: int = 0,
        mixing: float = 0.0,
        offload: bool = False,
        wait_for_slow: bool = True,
        hand_in_s: float = 20.0,
    ) -> None:
        require_integer("sync_every", sync_every, 1)
        require_integer("delay", delay, 0)
        self._given = [_parameters_of(each) for each in fragments] if isinstance(fragments, Iterable) else None
        count = len(self._given) if self._given is not None else fragments
        require_integer("fragments", count, 1)
        assert not isinstance(count, Iterable)
        if sync_every < count:
            raise ConfigurationError(f"sync_every is {sync_every}, too few steps to sync {count} fragments in turn")
        if delay >= sync_every // count:
            raise ConfigurationError(
                f"delay is {delay}, but with sync_every {sync_every} and {count} fragments the next sync starts after "
                f"{sync_every // count} steps: delay must be below that"
            )
        if not (isinstance(mixing, int | float) and 0 <= mixing < 1):
            raise ConfigurationError(f"mixing must be at least 0 and below 1 (at 1 nothing is shared), not {mixing!r}")
        require_positive("hand_in_s", hand_in_s)
        self._schedule = Schedule(int(sync_every), int(count), int(delay))
        self._mixing = float(mixing)
        self._offload = bool(offload)
        self._skips = not wait_for_slow
        self._hand_in_s = min(float(hand_in_s), threading.TIMEOUT_MAX)
        self._bits = 32
        self._outer_optimizer: OuterOptimizer | None = None

    def _check_script(self, state: TrainingState, update: object) -> None:
        if self._skips and update is None:
            raise ConfigurationError(
                "wait_for_slow=False needs Replica(update=...), which keeps a scheduler level through skipped steps"
            )
        if self._skips and state.scalers():
            raise ConfigurationError("wait_for_slow=False cannot be used with a GradScaler: a skipped step has no loss")

    def _split(self, parameters: list[torch.Tensor]) -> list[list[torch.Tensor]]:
        """The trainable parameters, by fragment."""
        trainable = [each for each in parameters if each.requires_grad]
        if self._given is None:
            return _even_split(trainable, self._schedule.fragments)
        owners: dict[int, int] = {}
        for number, fragment in enumerate(self._given):
            for parameter in fragment:
                owners.setdefault(id(parameter), number)  # A tied weight goes with the first that has it.
        if strangers := owners.keys() - set(map(id, parameters)):
            raise ConfigurationError(f"fragments hold {len(strangers)} parameters that are not the model's")
        if missing := [tuple(each.shape) for each in trainable if id(each) not in owners]:
            raise ConfigurationError(f"fragments leave out {len(missing)} parameters, the first of shape {missing[0]}")
        split = [[each for each in trainable if owners[id(each)] == number] for number in range(len(self._given))]
        if not all(split):
            raise ConfigurationError(f"fragment {[bool(each) for each in split].index(False)} has nothing to train")
        return split


class DiLoCo(LocalSGD):
    """Like `LocalSGD`, but an outer optimizer moves the global weights by the replicas' average change.

    `outer_optimizer` takes the list of global weights and returns an optimizer. The default is the papers': SGD with
    a learning rate of 0.7 and Nesterov momentum of 0.9. With `bits` at 8 or 4, the changes travel rounded to so many
    bits a value, and what the rounding drops goes into the next sync.
    """

    def __init__(
        self,
        sync_every: int,
        *,
        outer_optimizer: OuterOptimizer = _nesterov,
        fragments: int | Sequence[Fragment] = 1,
        delay: int = 0,
        mixing: float = 0.0,
        offload: bool = False,
        wait_for_slow: bool = True,
        hand_in_s: float = 20.0,
        bits: int = 32,
    ) -> None:
        super().__init__(
            sync_every,
            fragments=fragments,
            delay=delay,
            mixing=mixing,
            offload=offload,
            wait_for_slow=wait_for_slow,
            hand_in_s=hand_in_s,
        )
        if bits not in (32, 8, 4):
            raise ConfigurationError(f"bits must be 32, 8 or 4, not {bits!r}")
        self._bits = int(bits)
        if not callable(outer_optimizer):
            raise ConfigurationError(
                "outer_optimizer must make the optimizer, as in lambda weights: torch.optim.SGD(weights, lr=0.7)"
            )
        self._outer_optimizer = outer_optimizer


def _parameters_of(fragment: Fragment) -> list[torch.Tensor]:
    items = [fragment] if isinstance(fragment, torch.nn.Module | torch.Tensor) else list(fragment)
    return [each for item in items for each in (item.parameters() if isinstance(item, torch.nn.Module) else [item])]


def _even_split(parameters: list[torch.Tensor], count: int) -> list[list[torch.Tensor]]:
    """Runs of about equal size, none of them empty."""
    if len(parameters) < count:
        raise ConfigurationError(f"fragments is {count}, but the model has {len(parameters)} trainable parameters")
    ends = list(accumulate(each.numel() for each in parameters))
    cuts = [0]
    for number in range(1, count):
        possible = range(cuts[-1] + 1, len(parameters) - (count - number) + 1)
        cuts.append(min(possible, key=lambda cut: abs(ends[cut - 1] - ends[-1] * number / count)))
    return [parameters[start:end] for start, end in zip(cuts, [*cuts[1:], len(parameters)], strict=True)]
