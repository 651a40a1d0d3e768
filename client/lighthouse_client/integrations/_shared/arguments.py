"""What a user gives an integration: `global_batch_size`, `per_replica_state`, and the arguments of `Replica`."""

import os
import re
from collections.abc import Mapping
from typing import Any

from lighthouse_client import ConfigurationError

NAMES_A_LAUNCH = re.compile(
    r"(wandb|mlflow|comet|neptune|swanlab|tensorboard)_.*|(.*_)?(run|job|exp|experiment|project)_?(name|id|group)"
    r"|(out|output|log|save|data|work|cache)dir|output|timestamp"
)
"""A script's own settings that often hold the time or a random id, and that do not bear on its result."""

_REFUSED = {
    "model": "the framework has it",
    "optimizer": "the framework has it",
    "update": "the framework updates the weights",
    "first_step": "resume from the framework's checkpoint instead",
    "sync": "logs, evaluation and the framework's checkpoints need all replicas to hold the same weights at every step",
}


def check_arguments(arguments: Mapping[str, Any]) -> None:
    if not isinstance(arguments, Mapping):
        raise ConfigurationError(f"lighthouse must be a dict of Replica's arguments, not {arguments!r}")
    for name, reason in _REFUSED.items():
        if arguments.get(name) is not None:
            raise ConfigurationError(f"an integration takes no {name}: {reason}")


def refuse_if_any(subject: str, reasons: Mapping[str, object]) -> None:
    for reason, applies in reasons.items():
        if applies:
            raise ConfigurationError(f"{subject} cannot be a replica: {reason}")


def batches_per_step(arguments: Mapping[str, Any], loader: Any, accumulation: int, ranks: int) -> int:
    """A multiple of `ranks`. `loader` is a DataLoader, or its batch size."""
    if (samples := arguments.get("global_batch_size")) is None:
        return accumulation * ranks
    size = loader if isinstance(loader, int) else getattr(loader.batch_sampler, "batch_size", None)
    if size is None:
        raise ConfigurationError(
            "this DataLoader has no batch size by which to divide global_batch_size: set the accumulation steps instead"
        )
    if type(samples) is not int or samples < 1 or samples % (size * ranks):
        unit = f"the batch size, which is {size}" + (f", times a replica's {ranks} ranks" if ranks > 1 else "")
        raise ConfigurationError(f"global_batch_size must be a multiple of {unit}, not {samples!r}")
    return int(samples // size)


def folder_of_job(arguments: Mapping[str, Any], directory: str) -> str:
    """The job's saves go under its name, since unrelated runs often share a framework's directory.

    The underscore keeps them private: Trainer's push_to_hub() uploads every other folder but its own checkpoints.
    """
    client = arguments.get("client")
    job = client.job if client else os.environ.get("LIGHTHOUSE_JOB", "").strip()
    return os.path.join(directory, "_lighthouse", job)


def for_replica(arguments: Mapping[str, Any], folder: str, config: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in arguments.items() if name not in ("global_batch_size", "per_replica_state")}
    config = {**config, **({} if given.get("config") is None else {"script": given["config"]})}
    return {"checkpoint_dir": folder, **given, "config": config}
