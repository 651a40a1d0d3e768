"""A function in place of one of Python's own."""

import functools
import operator
import os
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

stock_open, stock_unlink = open, os.unlink


class Wrapped:
    """`wrapper` gets the stock function first. Like that, this can be pickled, and becomes no method in a class."""

    def __init__(self, module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
        self._module, self._name, self._wrapper, self._stock = module, name, wrapper, getattr(module, name)
        functools.update_wrapper(self, self._stock, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._wrapper(self._stock, *arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self._module.__name__}:{self._name}",)

    def install(self) -> None:
        setattr(self._module, self._name, self)

    def remove(self) -> None:
        """The script may have kept it, or put a function of its own around it."""
        self._wrapper = operator.call
        if getattr(self._module, self._name) is self:
            setattr(self._module, self._name, self._stock)
