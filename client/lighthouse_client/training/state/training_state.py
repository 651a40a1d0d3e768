"""Everything that must be the same on all replicas, gathered into one tree and put back from one."""

import random
from collections.abc import Iterator, MutableMapping
from typing import Any, Protocol

import numpy as np
import torch

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.tensors import CPU, indexed, local


class Part(Protocol):
    """State of our own that heals and is saved with the user's: the data position, DiLoCo's global weights."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class TrainingState:
    def __init__(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, extra: MutableMapping[str, Any] | None
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ConfigurationError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if not all(hasattr(optimizer, name) for name in ("param_groups", "state_dict", "load_state_dict")):
            raise ConfigurationError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        if extra is not None and not isinstance(extra, MutableMapping):
            raise ConfigurationError('state must be a dict of named things, such as {"scheduler": scheduler}')
        self.model = model
        self.optimizer = optimizer
        self.extra: MutableMapping[str, Any] = {} if extra is None else extra
        self.parts: dict[str, Part] = {}
        # Taken once: between a forward and a backward pass, FSDP shows other objects in their place.
        own = list(model.parameters())
        known = set(map(id, own))
        # What any optimizer trains must be averaged too: a loss's temperature, say, or a second model in `state`.
        trained = (each for one in (optimizer, *_optimizers(self.extra)) for each in _trained_by(one))
        self._foreign = list({id(each): each for each in trained if id(each) not in known}.values())
        self.parameters: list[torch.Tensor] = [*own, *self._foreign]
        self.device = next((indexed(local(each).device) for each in self.parameters if each.is_cuda), CPU)

    def capture(self) -> dict[str, Any]:
        """The state, sharing its tensors' memory."""
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "groups": self._groups(),
            "state": {name: _capture(value) for name, value in self.extra.items()},
            "parameters": [each.detach() for each in self._foreign],
            "trainable": [each.requires_grad for each in self.parameters],
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
        }

    def load(self, tree: dict[str, Any]) -> None:
        """Raises StateError if the tree comes from another script."""
        if missing := self.extra.keys() - tree["state"].keys():
            raise StateError(f"state has {sorted(map(str, missing))}, which the job's state lacks")
        if tree["parts"].keys() != self.parts.keys():
            raise StateError(
                f"the job's state has the parts {sorted(tree['parts'])}, but ours has {sorted(self.parts)}"
            )
        try:
            self.model.load_state_dict(tree["model"])
            del self.optimizer.param_groups[len(tree["groups"]) :]
            for indices in tree["groups"][len(self.optimizer.param_groups) :]:  # Added since the script began.
                self.optimizer.add_param_group({"params": [self.parameters[index] for index in indices]})
            self.optimizer.load_state_dict(tree["optimizer"])
            for parameter, value in zip(self._foreign, tree["parameters"], strict=True):
                _restore(parameter, value)
            for parameter, trainable in zip(self.parameters, tree["trainable"], strict=True):
                parameter.requires_grad_(trainable)
            for name, value in tree["state"].items():
                self.extra[name] = _restore(self.extra.get(name), value)
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            raise StateError(f"the job's state does not fit this script: {error}") from error
        for name, part in self.parts.items():
            part.load_state_dict(tree["parts"][name])
        self.drop_gradients()

    def _groups(self) -> list[list[int]]:
        places = {id(each): index for index, each in enumerate(self.parameters)}
        if any(id(each) not in places for each in _trained_by(self.optimizer)):
            raise StateError("the optimizer has a parameter that did not exist when the Replica was made")
        return [[places[id(each)] for each in group["params"]] for group in self.optimizer.param_groups]

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def check_not_unscaled(self) -> None:
        """A scaler that has looked at this replica's own gradients would skip steps that its peers take."""
        for scaler in self.extra.values():
            if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled():
                stage = scaler._per_optimizer_states.get(id(self.optimizer), {}).get("stage")
                if stage is not None and stage.name != "READY":
                    raise ConfigurationError("call the GradScaler's unscale_(), step() and update() after commit()")


def _trained_by(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _optimizers(value: Any) -> Iterator[torch.optim.Optimizer]:
    if isinstance(value, torch.optim.Optimizer):
        yield value
    elif isinstance(value, MutableMapping | list | tuple):
        for item in value.values() if isinstance(value, MutableMapping) else value:
            yield from _optimizers(item)


def _capture(value: Any) -> Any:
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if type(value) is dict:
        return {key: _capture(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_capture, value))
    return value


def _restore(own: Any, value: Any) -> Any:
    """Put `value` into `own` where that can be done in place, so that the script's references stay good."""
    if hasattr(own, "state_dict") and hasattr(own, "load_state_dict"):
        own.load_state_dict(value)
    elif isinstance(own, torch.Generator):
        own.set_state(value)
    elif isinstance(own, random.Random):
        own.setstate(value)
    elif isinstance(own, np.random.Generator):
        own.bit_generator.state = value
    elif _alike(own, value, torch.Tensor):
        with torch.no_grad():
            local(own).copy_(local(value))
    elif _alike(own, value, np.ndarray):
        own[...] = value
    elif isinstance(own, dict) and isinstance(value, dict):
        items = {key: _restore(own.get(key), item) for key, item in value.items()}
        own.clear()
        for key, item in items.items():  # A Counter's update() would add.
            own[key] = item
    elif isinstance(own, list | tuple) and type(value) is type(own):
        restored = [_restore(own[index] if index < len(own) else None, item) for index, item in enumerate(value)]
        if isinstance(own, tuple):
            return tuple(restored)
        own[:] = restored
    elif type(own) is type(value) and hasattr(own, "clear") and own is not value:  # A set, a deque or a bytearray.
        own.clear()
        own.update(value) if isinstance(own, set) else own.extend(value)
    else:
        return value
    return own


def _alike(own: Any, value: Any, kind: Any) -> bool:
    return isinstance(own, kind) and isinstance(value, kind) and (own.shape, own.dtype) == (value.shape, value.dtype)
