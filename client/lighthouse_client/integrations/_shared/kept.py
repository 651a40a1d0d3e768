"""The arguments of a write that this replica may have to make up for, when the script may have changed them."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from lighthouse_client.integrations._shared.job import reshard
from lighthouse_client.integrations._shared.script.values.marks import glances
from lighthouse_client.training.state.tensors import CPU, local


class Kept:
    """`copies` keeps the tensors' values in host memory, as the writer does while it saves them."""

    def __init__(self, arguments: Any, *, copies: bool) -> None:
        self._tensors: list[torch.Tensor] = []
        self._arguments = self._keep(arguments)
        self._glances = [] if copies else glances(self._tensors)
        self._copies = [local(each).detach().to(CPU, copy=True) for each in self._tensors] if copies else None

    @contextlib.contextmanager
    def as_then(self) -> Iterator[Any]:
        """None if the tensors have changed, and were not copied."""
        if self._copies is None:
            yield self._arguments if glances(self._tensors) == self._glances else None
            return
        with contextlib.ExitStack() as undo:
            for tensor, then in zip(self._tensors, self._copies, strict=True):
                if not torch.equal(now := (own := local(tensor).data).to(CPU, copy=True), then):
                    undo.callback(own.copy_, now)
                    own.copy_(then)
            yield self._arguments

    def _keep(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self._tensors.append(value)
        elif isinstance(value, torch.nn.Module):
            reshard(value.modules())
            self._tensors += [*value.parameters(), *value.buffers()]
        elif isinstance(value, dict):
            value = copy.copy(value)
            for key, item in list(value.items()):
                value[key] = self._keep(item)
        elif type(value) in (list, tuple):
            value = type(value)(map(self._keep, value))
        return value
