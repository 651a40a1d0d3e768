"""What tells a module or a function from another of its class, apart from tensors. Neither can be sent."""

import copy
import inspect
import zlib
from typing import Any

import torch

from lighthouse_client.integrations._shared.script.values.kinds import SCALARS


def form_of(value: Any) -> Any:
    """It is equal in two processes if the one's value can stand for the other's. None for other kinds."""
    if isinstance(value, torch.nn.Module):
        return [[type(each).__qualname__, *map(form_of, _functions_in(each))] for each in value.modules()]
    if not inspect.isfunction(value):
        return value.__qualname__ if inspect.isbuiltin(value) else None
    code, cells = value.__code__, inspect.getclosurevars(value).nonlocals.values()
    constants = [
        each for each in (*code.co_consts, *code.co_names, *(value.__defaults__ or ()), *cells) if _is_plain(each)
    ]
    return zlib.crc32(code.co_code + repr(constants).encode())


def settings_of(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Such as a loss's smoothing or a transform's size, for it and each of its parts."""
    fields = (vars(each).items() for each in module.modules())
    return [{key: value for key, value in each if _is_plain(value) and not key.startswith("_")} for each in fields]


def with_settings(module: torch.nn.Module, settings: list[dict[str, Any]]) -> torch.nn.Module:
    """A copy if need be, since the script may have another name for the module. An optimizer may have its weights."""
    if settings_of(module) != settings:
        module = module if any(each.requires_grad for each in module.parameters()) else copy.deepcopy(module)
        for part, its in zip(module.modules(), settings, strict=True):
            vars(part).update(its)
    return module


def _functions_in(module: torch.nn.Module) -> list[Any]:
    return [each for name, each in vars(module).items() if inspect.isroutine(each) and not hasattr(type(module), name)]


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in SCALARS or (type(value) in (list, tuple) and all(map(_is_plain, value)))
