"""Everything that must be the same on all replicas, gathered into one tree and put back from one."""

import contextlib
import random
from collections.abc import Callable, Collection, Container, Iterator, MutableMapping
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch

from lighthouse_client.connection import logger
from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.landing import move_in
from lighthouse_client.training.state.optimizers import insist, trained_by, uncast
from lighthouse_client.training.state.tensors import CPU, indexed, local
from lighthouse_client.training.state.tree import Path, entry_at, memory_identity, tensors_by_path
from lighthouse_client.training.state.wrappers import PlainNames

T = TypeVar("T")
_NESTING = (MutableMapping, list, tuple)


@runtime_checkable
class Part(Protocol):
    """State of our own that heals and is saved with the user's: the data position, DiLoCo's global weights.

    `load_state_dict` may be given its tensors in host memory, and copies them to where they belong.
    """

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
        self.optional: Collection[str] = ()
        """Entries of `extra` that older saves lack. They then stay as the script has made them."""
        self.gradient_drops = 0
        # Taken once: between a forward and a backward pass, FSDP shows other objects in their place.
        own = dict(model.named_parameters())
        known = set(map(id, own.values()))
        # What any optimizer trains must be averaged too: a loss's temperature, say, or a second model in `state`.
        trained = (each for one in self.optimizers().values() for each in trained_by(one))
        self._foreign = list({id(each): each for each in trained if id(each) not in known}.values())
        self.parameters: list[torch.Tensor] = [*own.values(), *self._foreign]
        self.names = [*map(PlainNames(model).of, own), *(f"parameters.{index}" for index in range(len(self._foreign)))]
        """Of `parameters`, as the plain model has them."""
        self.device = next((indexed(local(each).device) for each in self.parameters if each.is_cuda), CPU)
        self.describe_run: Callable[[], dict[str, Any]] = dict
        self._holders: list[Any] = []
        self._scalers: list[torch.amp.GradScaler] = []

    def names_by_id(self) -> dict[int, str]:
        return dict(zip(map(id, self.parameters), self.names, strict=True))

    def present(self) -> list[torch.Tensor]:
        """`parameters`, with any that the script has put in their place, such as those of a teacher's new copy."""
        names = PlainNames(self.model)
        now = {names.of(name): each for name, each in self.model.named_parameters()}
        pairs = ((now.get(name, first), first) for name, first in zip(self.names, self.parameters, strict=True))
        return [each if type(each) is type(first) else first for each, first in pairs]  # FSDP shows other types.

    def optimizers(self) -> dict[Path, torch.optim.Optimizer]:
        """Every optimizer, by the path of its state in the tree."""
        return {("optimizer",): self.optimizer, **dict(_find(torch.optim.Optimizer, self.extra, ("state",)))}

    def modules(self) -> dict[Path, torch.nn.Module]:
        """The model and the other models in `state`, by the path of their state in the tree."""
        return {("model",): self.model, **dict(_find(torch.nn.Module, self.extra, ("state",)))}

    def schedulers(self) -> dict[Path, Any]:
        """Whatever in `state` has an optimizer and is none, without any wrapper, by its path in the tree."""
        kind: Any = Part
        found = ((path, getattr(each, "scheduler", each)) for path, each in _find(kind, self.extra, ("state",)))
        return {
            path: each
            for path, each in found
            if isinstance(getattr(each, "optimizer", None), torch.optim.Optimizer)
            and not isinstance(each, torch.optim.Optimizer | torch.nn.Module)
        }

    def scalers(self) -> list[torch.amp.GradScaler]:
        return [each for _, each in _find(torch.amp.GradScaler, self.extra, ()) if each.is_enabled()]

    def _known_scalers(self) -> list[torch.amp.GradScaler]:
        """For use in every step. A search reads every list in `state`, so it is repeated only when an entry is new."""
        holders = [each for each in self.extra.values() if isinstance(each, (torch.amp.GradScaler, *_NESTING))]
        if list(map(id, holders)) != list(map(id, self._holders)):
            self._holders, self._scalers = holders, self.scalers()
        return self._scalers

    def bare_shards(self) -> dict[Path, torch.Tensor]:
        """Where the parts keep plain tensors that are cut as a parameter is, with that parameter.

        A part says so by a method `parameters_by_path()`. A path there may also be that of a container of such tensors.
        """
        return {
            ("parts", name, *path): parameter
            for name, part in self.parts.items()
            for path, parameter in getattr(part, "parameters_by_path", dict)().items()
        }

    def capture(self) -> dict[str, Any]:
        """The state, sharing its tensors' memory."""
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        return {**self._capture_script(), "parts": parts, "run": self.describe_run()}

    def _capture_script(self) -> dict[str, Any]:
        names = PlainNames(self.model)
        model = names.state_dict()
        parameters = self.model.named_parameters(remove_duplicate=False)
        frozen = (names.of(name) for name, each in parameters if not each.requires_grad)
        return {
            "model": model,
            "frozen": [name for name in frozen if isinstance(model.get(name), torch.Tensor)],
            "optimizer": self.optimizer.state_dict(),
            "groups": self._groups(),
            "state": {name: capture_value(value) for name, value in self.extra.items()},
            "parameters": [each.detach() for each in self._foreign],
            "trainable": [each.requires_grad for each in self.parameters],
        }

    def load(self, tree: dict[str, Any]) -> None:
        """The tree's tensors may be in host memory. Raises StateError if it comes from another script."""
        own = {name: capture_value(self.extra[name]) for name in self.optional if name not in tree["state"]}
        tree = {**tree, "state": {**tree["state"], **own}}
        if missing := self.extra.keys() - tree["state"].keys():
            raise StateError(f"state has {sorted(map(str, missing))}, which the job's state lacks")
        if tree["parts"].keys() != self.parts.keys():
            raise StateError(
                f"the job's state has the parts {sorted(tree['parts'])}, but ours has {sorted(self.parts)}"
            )
        try:
            # The parts are not asked for their state here: DiLoCo would reset the weights that have just landed in it.
            tree = move_in(tree, self._capture_script())
            self._load_script(tree)
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            raise StateError(f"the job's state does not fit this script: {error}") from error
        for name, part in self.parts.items():
            part.load_state_dict(tree["parts"][name])
        self.drop_gradients()

    def _load_script(self, tree: dict[str, Any]) -> None:
        """Every tensor keeps the job's dtype, unless the script has changed the model's. Then torch's casts apply."""
        retyped = self._retyped(tree)
        for path, module in self.modules().items() if not retyped else ():
            if isinstance(given := entry_at(tree, path), dict):
                PlainNames(module).take_dtypes(given)
        PlainNames(self.model).load_state_dict(tree["model"])
        for parameter, value in zip(self._foreign, tree["parameters"], strict=True):
            if parameter.shape != value.shape:
                raise ValueError(f"a parameter outside the model is {tuple(value.shape)}, not {tuple(parameter.shape)}")
            local(parameter).detach().copy_(local(value))
        for parameter, trainable in zip(self.parameters, tree["trainable"], strict=True):
            parameter.requires_grad_(trainable)
        del self.optimizer.param_groups[len(tree["groups"]) :]
        for indices in tree["groups"][len(self.optimizer.param_groups) :]:  # Added since the script began.
            self.optimizer.add_param_group({"params": [self.parameters[index] for index in indices]})
        exact = not any(each.requires_grad for each in retyped)
        in_use = {memory_identity(local(each)) for _, each in tensors_by_path(tree)}
        with uncast([self.optimizer, dict(self.extra)]) if exact else contextlib.nullcontext():
            self.optimizer.load_state_dict(tree["optimizer"])
            for name, value in tree["state"].items():
                self.extra[name] = restore_value(self.extra.get(name), value, in_use)
        for path, optimizer in self.optimizers().items() if exact else ():
            insist(optimizer, entry_at(tree, path))

    def _retyped(self, tree: dict[str, Any]) -> list[torch.Tensor]:
        """The parameters that have another dtype in this script than in the tree."""
        names, known = PlainNames(self.model), set(self.names)
        found = {name: pair for name, pair in names.of_other_dtype(tree["model"]).items() if name in known}
        foreign = zip(
            self.names[len(self.names) - len(self._foreign) :], self._foreign, tree["parameters"], strict=True
        )
        found |= {name: (own, given.dtype) for name, own, given in foreign if own.dtype != given.dtype}
        if found:
            name, (own, dtype) = next(iter(found.items()))
            logger.warning("%s is %s in this script, but %s in the job, so the state is cast", name, own.dtype, dtype)
        return [own for own, _ in found.values()]

    def _groups(self) -> list[list[int]]:
        places = {id(each): index for index, each in enumerate(self.parameters)}
        if any(id(each) not in places for each in trained_by(self.optimizer)):
            raise StateError("the optimizer has a parameter that did not exist when the Replica was made")
        return [[places[id(each)] for each in group["params"]] for group in self.optimizer.param_groups]

    def drop_gradients(self) -> None:
        self.gradient_drops += 1
        for parameter in self.parameters:
            parameter.grad = None

    def wake_scalers(self) -> None:
        """A GradScaler refuses to step before it has scaled a loss, which a replica without samples has not."""
        for scaler in self._known_scalers():
            scaler.scale(torch.zeros((), device=self.device))

    def check_not_unscaled(self) -> None:
        """A scaler that has looked at this replica's own gradients would skip steps that its peers take."""
        for scaler in self._known_scalers():
            stage = scaler._per_optimizer_states.get(id(self.optimizer), {}).get("stage")
            if stage is not None and stage.name != "READY":
                raise ConfigurationError("call the GradScaler's unscale_(), step() and update() after commit()")


def _find(kind: type[T], value: Any, path: Path) -> Iterator[tuple[Path, T]]:
    if isinstance(value, kind):
        yield path, value
    elif isinstance(value, _NESTING):
        for key, item in value.items() if isinstance(value, MutableMapping) else enumerate(value):
            yield from _find(kind, item, (*path, key))


def capture_value(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        return PlainNames(value).state_dict()
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict()
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if type(value) is dict:
        return {key: capture_value(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(capture_value, value))
    return value


def restore_value(own: Any, value: Any, in_use: Container[object] = ()) -> Any:
    """Put `value` into `own` where that can be done in place, so that the script's references stay good.

    `in_use` is the memory that holds loaded values. A tensor may share it here, and have been given its own in the job.
    """
    if isinstance(own, torch.nn.Module):
        PlainNames(own).load_state_dict(value)
    elif hasattr(own, "state_dict") and hasattr(own, "load_state_dict"):
        own.load_state_dict(value)
    elif isinstance(own, torch.Generator | np.random.RandomState):
        own.set_state(value)
    elif isinstance(own, random.Random):
        own.setstate(value)
    elif isinstance(own, np.random.Generator):
        own.bit_generator.state = value
    elif _alike(own, value, torch.Tensor):
        if (memory := memory_identity(local(own))) != memory_identity(local(value)):
            if memory in in_use:
                return value
            local(own).detach().copy_(local(value))
    elif _alike(own, value, np.ndarray):
        own[...] = value
    elif isinstance(own, dict) and isinstance(value, dict):
        items = {key: restore_value(own.get(key), item, in_use) for key, item in value.items()}
        own.clear()
        for key, item in items.items():  # A Counter's update() would add.
            own[key] = item
    elif isinstance(own, list | tuple) and type(value) is type(own):
        restored = [
            restore_value(own[index] if index < len(own) else None, item, in_use) for index, item in enumerate(value)
        ]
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
