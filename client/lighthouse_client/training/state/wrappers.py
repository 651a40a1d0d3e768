"""A module's state under the names of the plain model, whatever wraps it or its blocks.

torch.compile, activation checkpointing and DDP each add a level to the names. Replicas of one job may wrap
differently, and a save must load into the bare model, so no state carries those levels.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from lighthouse_client.training.state.tensors import is_dtensor

_WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def without_wrappers(key: str) -> str:
    """Drop the levels that only wrappers use. DDP's `module` stays, since a model may have a child of that name."""
    return ".".join(level for level in key.split(".") if level not in _WRAPPED)


class PlainNames:
    """Translates between one module's own names and the plain ones."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._children = dict(module.named_modules(remove_duplicate=False))
        self._parallel = {
            without_wrappers(name)
            for name, child in self._children.items()
            if isinstance(child, nn.parallel.DistributedDataParallel | nn.DataParallel)
        }

    def of(self, key: Any) -> Any:
        if not isinstance(key, str):
            return key
        levels = without_wrappers(key).split(".")
        return ".".join(
            level
            for depth, level in enumerate(levels)
            if level != "module" or ".".join(levels[:depth]) not in self._parallel
        )

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self._module.state_dict()
        if not self._has_wrapper():
            return state
        plain: Any = OrderedDict((self.of(key), value) for key, value in state.items())
        # A wrapper and its module get the same name. The module comes later, so its version is the one that stays.
        plain._metadata = {self.of(name): value for name, value in getattr(state, "_metadata", {}).items()}
        return plain  # type: ignore[no-any-return]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Also takes the wrappers' names, which checkpoint format 1 has."""
        if not self._has_wrapper() and all(self.of(key) == key for key in state):
            self._module.load_state_dict(state)
            return
        own = {self.of(key): key for key in self._module.state_dict()}
        renamed: Any = OrderedDict((own.get(key) or own.get(self.of(key), key), value) for key, value in state.items())
        versions = {self.of(name): value for name, value in getattr(state, "_metadata", {}).items()}
        renamed._metadata = {name: versions.get(self.of(name), {}) for name in self._children}
        self._module.load_state_dict(renamed)

    def of_other_dtype(self, state: dict[str, Any]) -> dict[str, tuple[torch.Tensor, torch.dtype]]:
        """The parameters and buffers that `state` has in another dtype, each with that dtype."""
        given = {self.of(key): each.dtype for key, each in state.items() if isinstance(each, torch.Tensor)}
        own = {self.of(key): each for key, each in (*self._module.named_parameters(), *self._module.named_buffers())}
        return {key: (each, given[key]) for key, each in own.items() if given.get(key, each.dtype) != each.dtype}

    def take_dtypes(self, state: dict[str, Any]) -> None:
        """Loading casts to the dtypes that the module has, and the job may have changed those since it began."""
        for key, (tensor, dtype) in self.of_other_dtype(state).items():
            if is_dtensor(tensor):
                raise ValueError(f"{key} is {dtype} in the job, but {tensor.dtype} here")
            tensor.data = tensor.data.to(dtype)

    def _has_wrapper(self) -> bool:
        return bool(self._parallel) or any(name.rpartition(".")[2] in _WRAPPED for name in self._children)
