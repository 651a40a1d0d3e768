"""A digest of each named entry of the state apart from the weights, so that a difference can be named."""

import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lighthouse_client.training.state.tensors import checksum
from lighthouse_client.training.state.training_state import TrainingState, capture_value
from lighthouse_client.training.state.wrappers import PlainNames

_PLAIN = {bool, int, float, str, type(None)}


def by_entry(state: TrainingState) -> dict[str, int]:
    """Of the model's persistent buffers, the optimizer's settings and each entry of `state` but `_private` ones."""
    names = PlainNames(state.model)
    entries: dict[str, Any] = {
        f"the buffer {names.of(f'{path}.{name}' if path else name)}": buffer
        for path, module in state.model.named_modules()
        for name, buffer in module._buffers.items()
        if name not in module._non_persistent_buffers_set
    }
    for number, group in enumerate(state.optimizer.param_groups):
        for key in group.keys() - {"params", "param_names"}:
            entries[f"the {'learning rate' if key == 'lr' else key} of parameter group {number}"] = group[key]
    compared = {name: value for name, value in state.extra.items() if not str(name).startswith("_")}
    entries.update({f"state[{name!r}]": capture_value(value) for name, value in compared.items()})
    return {name: _digest(value) for name, value in entries.items()}


def _digest(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return checksum(value.to_dense() if value.is_sparse else value)
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    if isinstance(value, Mapping):
        value = sorted((repr(key), _digest(item)) for key, item in value.items())
    elif isinstance(value, set | frozenset):
        value = sorted(map(repr, value))
    elif isinstance(value, list | tuple | deque):
        value = list(value) if set(map(type, value)) <= _PLAIN else [_digest(item) for item in value]
    return zlib.crc32(repr(value).encode(errors="replace"))
