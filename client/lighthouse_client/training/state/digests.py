"""A digest of each named entry of the state, so that a difference between members can be named."""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lighthouse_client.training.state.fingerprints import fingerprints
from lighthouse_client.training.state.optimizers import trained_by
from lighthouse_client.training.state.tensors import local
from lighthouse_client.training.state.training_state import TrainingState, capture_value
from lighthouse_client.training.state.tree import array_bytes
from lighthouse_client.training.state.wrappers import PlainNames

_PLAIN = {bool, int, float, str, type(None)}


def entries_of(state: TrainingState) -> dict[str, Any]:
    """Each parameter, persistent buffer, optimizer's tensor or setting, and entry of `state` but `_private` ones."""
    entries = dict(_model_entries(state))
    names = state.names_by_id()
    for (_, *keys), optimizer in state.optimizers().items():
        if not (keys and str(keys[0]).startswith("_")):
            owner = "state" + "".join(f"[{key!r}]" for key in keys) if keys else ""
            entries.update(optimizer_entries(optimizer, names, owner))
    for name, value in state.extra.items():
        if not (str(name).startswith("_") or isinstance(value, torch.optim.Optimizer)):
            entries[f"state[{name!r}]"] = capture_value(_without_optimizers(value))
    return entries


def of_entries(entries: Mapping[str, Any]) -> dict[str, int]:
    """A 63-bit digest of each value, by sorted name. Strides, devices and the order of a dict or set do not count.

    Of a DTensor, this rank's shard counts. Each tensor is read once, and each device is waited for once.
    """
    tensors: list[torch.Tensor] = []
    described = {name: (_describe(entries[name], tensors), len(tensors)) for name in sorted(entries)}
    prints, digests, first = fingerprints(tensors), {}, 0
    for name, (text, end) in described.items():
        data = text.encode(errors="backslashreplace") + b"".join(prints[first:end])
        digests[name], first = int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) >> 1, end
    return digests


def optimizer_entries(optimizer: torch.optim.Optimizer, names: Mapping[int, str], owner: str) -> dict[str, Any]:
    """`names` go by the parameters' ids. `owner` names any optimizer but the script's first."""
    saved, where = dict(optimizer.state_dict()), f" in {owner}" if owner else ""
    entries: dict[str, Any] = {}
    if isinstance(saved.get("state"), Mapping) and isinstance(saved.get("param_groups"), list):
        groups = saved.pop("param_groups")
        numbers = (number for group in groups for number in group.get("params", ()))
        named = {number: names.get(id(each)) for number, each in zip(numbers, trained_by(optimizer), strict=False)}
        for number, held in saved.pop("state").items():
            name = named.get(number) or f"entry {number!r}"
            for key, value in held.items() if isinstance(held, Mapping) else [("the state", held)]:
                entries[f"{key} of {name}{where}"] = value
        for number, group in enumerate(groups):
            for key in group.keys() - {"params", "param_names"}:
                setting = "learning rate" if key == "lr" else key
                entries[f"the {setting} of parameter group {number}{where}"] = group[key]
    return entries | {f"{key} of {owner or 'the optimizer'}": value for key, value in saved.items()}


def _model_entries(state: TrainingState) -> Iterator[tuple[str, Any]]:
    yield from ((f"the parameter {name}", each) for name, each in zip(state.names, state.present(), strict=True))
    names = PlainNames(state.model)
    for path, module in state.model.named_modules():
        for name, buffer in module._buffers.items():
            if name not in module._non_persistent_buffers_set:
                yield f"the buffer {names.of(f'{path}.{name}' if path else name)}", buffer
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            yield f"the extra state of {names.of(path) or 'the model'}", module.get_extra_state()


def _without_optimizers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _without_optimizers(item) for key, item in value.items()}
    if type(value) in (list, tuple) and not set(map(type, value)) <= _PLAIN:
        return [_without_optimizers(item) for item in value]
    return None if isinstance(value, torch.optim.Optimizer) else value


def _describe(value: Any, tensors: list[torch.Tensor]) -> str:
    """All of the value but its tensors, which are added to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value.to_dense() if value.is_sparse else local(value))
        return "tensor"
    if isinstance(value, np.ndarray | np.generic):
        tensors.append(array_bytes(value))
        return f"array({value.dtype.str}, {value.shape})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_describe(value[key], tensors)}" for key in sorted(value, key=repr)) + "}"
    if isinstance(value, set | frozenset):
        return f"set({sorted(map(repr, value))})"
    if isinstance(value, list | tuple | deque):
        if set(map(type, value)) <= _PLAIN:
            return repr(list(value))
        return "[" + ", ".join(_describe(item, tensors) for item in value) + "]"
    return "device" if isinstance(value, torch.device) else repr(value)
