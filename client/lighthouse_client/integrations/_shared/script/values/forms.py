"""What tells a module or a function from another of its class, apart from its state. Neither can be sent."""

import copy
import inspect
import zlib
from collections.abc import Container
from types import CodeType
from typing import Any

import torch

from lighthouse_client.integrations._shared.script.values.kinds import SCALARS


def form_of(value: Any, made_late: Container[CodeType]) -> Any:
    """It is equal in two processes if the one's value can stand for the other's. None for other kinds.

    What a function encloses counts only if hooks make such functions. Otherwise it may be a clock or a process's name.
    """
    if isinstance(value, torch.nn.Module):
        return [
            [type(each).__qualname__, *(form_of(one, made_late) for one in _functions_in(each))]
            for each in value.modules()
        ]
    if not inspect.isfunction(value):
        return value.__qualname__ if inspect.isbuiltin(value) else None
    code, constants = value.__code__, [*value.__code__.co_consts, *value.__code__.co_names]
    if code in made_late:
        constants += [*(value.__defaults__ or ()), *inspect.getclosurevars(value).nonlocals.values()]
    return zlib.crc32(code.co_code + repr(list(filter(_is_plain, constants))).encode())


def settings_of(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Such as a loss's smoothing or its classes' weights, for it and each of its parts."""
    fields = (vars(each).items() for each in module.modules())
    return [{key: value for key, value in each if _is_a_setting(value) and key[0] != "_"} for each in fields]


def set_settings(module: torch.nn.Module, settings: list[dict[str, Any]]) -> None:
    for part, its in zip(module.modules(), settings, strict=True):
        for key, value in its.items():
            own = vars(part).get(key)
            vars(part)[key] = value.to(own.device) if torch.is_tensor(own) and torch.is_tensor(value) else value


def stand_in_for(value: Any) -> Any:
    """To be made into what has replaced it. The script may have another name for a loss or a transform."""
    is_light = isinstance(value, torch.nn.Module) and next(value.parameters(), None) is None
    return copy.deepcopy(value) if is_light else value


def _functions_in(module: torch.nn.Module) -> list[Any]:
    return [each for name, each in vars(module).items() if inspect.isroutine(each) and not hasattr(type(module), name)]


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in SCALARS or (type(value) in (list, tuple) and all(map(_is_plain, value)))


def _is_a_setting(value: Any) -> bool:
    return _is_plain(value) or (type(value) is torch.Tensor and not value.requires_grad)
