"""The settings of a `Replica` that few scripts need to change."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch.distributed as dist

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.settings import EXIT_WHEN_HUNG_VARIABLE
from lighthouse_client.sigterm import parse_signals
from lighthouse_client.training.transport import CheckpointTransport


def require_integer(name: str, value: object, minimum: int) -> None:
    if not hasattr(value, "__index__") or isinstance(value, bool) or value.__index__() < minimum:
        raise ConfigurationError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def require_positive(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and value > 0):
        raise ConfigurationError(f"{name} must be a number above 0, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Options:
    """All replicas of a job need the same `backend`, `transport`, `bucket_mb`, `digest_every`, `audit_every` and
    `ask_every_step`.
    """

    backend: Literal["nccl", "gloo"] = "nccl"
    """What joins replicas whose model is on a GPU. "gloo" goes through host memory. CPU models always use gloo."""
    transport: CheckpointTransport | None = None
    """How state travels in a heal. By default, through the process group."""
    group: dist.ProcessGroup | None = None
    """The ranks that make up this replica. By default torch's default group, or this process if there is none."""
    advertise_address: str | None = None
    """Where peers reach this process. By default LIGHTHOUSE_ADVERTISE_ADDRESS, or the route to the lighthouse."""
    bucket_mb: float = 25.0
    """Gradients are averaged in buckets of about this size."""
    init_sync: bool = True
    """At step 0, copy the first member's state, so that replicas need not be seeded alike."""
    ask_every_step: bool = False
    """Ask for a quorum before every step, at the cost of a call that the step waits for."""
    digest_every: int = 50
    """Compare a digest of the state every so many steps, in every new quorum, and before every save. 0: never."""
    audit_every: int = 293
    """Have all members run one batch every so many steps, and compare their gradients. 0: only if one stands out."""
    heal_mismatch: bool = True
    """Heal the replicas whose digest differs from most others'. Otherwise only log and count it."""
    max_discards: int = 10
    """Raise `ReplicaError` once this replica has discarded so many steps in a row, so that the others can go on."""
    handle_sigterm: bool = True
    """On SIGTERM, finish the step, leave, and end `steps()`."""
    stop_signals: Sequence[int | str] = ()
    """Further signals that act as SIGTERM does, such as `["USR1"]` for Slurm's warning."""
    salvage: bool | None = None
    """When a member dies, commit the survivors' gradients. By default, on where the job divides the data, unless
    a sampler or stream has a `global_batch_size`.
    """
    warm_up_steps: int = 0
    """Do this many steps alone before joining, and throw them away, so that compiling holds up nobody."""
    save_timeout_s: float = 600.0
    """How long a checkpoint's write may take before it counts as hung."""
    exit_when_hung_s: float | None = None
    """Exit after so long with no step and no `report_progress()`. By default LIGHTHOUSE_EXIT_WHEN_HUNG_S, or never."""
    keep_checkpoints: int = 3
    """How many of this history's disk checkpoints to keep."""
    connect_timeout_s: float = 120.0
    """How long to try to reach the lighthouse for the first time."""
    quorum_timeout_s: float | None = None
    """How long to wait for a quorum. By default there is no limit, since a spare may rightly wait for days."""

    def __post_init__(self) -> None:
        if self.backend not in ("nccl", "gloo"):
            raise ConfigurationError(f'backend must be "nccl" or "gloo", not {self.backend!r}')
        for name, minimum in (
            ("digest_every", 0),
            ("audit_every", 0),
            ("max_discards", 1),
            ("keep_checkpoints", 1),
            ("warm_up_steps", 0),
        ):
            require_integer(name, getattr(self, name), minimum)
        for name in ("bucket_mb", "connect_timeout_s", "save_timeout_s"):
            require_positive(name, getattr(self, name))
        for name in ("quorum_timeout_s", "exit_when_hung_s"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        parse_signals(self.stop_signals)


def hang_limit_s(options: Options) -> float | None:
    """`exit_when_hung_s`, or else its environment variable. None: no limit."""
    limit_s = options.exit_when_hung_s
    if limit_s is None and (text := os.environ.get(EXIT_WHEN_HUNG_VARIABLE, "").strip()):
        try:
            limit_s = float(text)
        except ValueError:
            raise ConfigurationError(f"{EXIT_WHEN_HUNG_VARIABLE} must be seconds or inf, not {text!r}") from None
        require_positive(EXIT_WHEN_HUNG_VARIABLE, limit_s)
    return None if limit_s == math.inf else limit_s
