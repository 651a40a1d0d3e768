"""What stands in for a value that this process does not have, so that a script cannot use a wrong one."""

from typing import Any, NoReturn

import torch

from lighthouse_client import ConfigurationError

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_USES = (
    *("getitem", "setitem", "iter", "contains", "call", "float", "int", "index", "bool", "str", "format"),
    *("neg", "abs", "round", "lt", "le", "gt", "ge", "eq", "ne", "array"),
    *_OPERATORS,
    *(f"r{each}" for each in _OPERATORS),
)
_OF_A_SHAPE = ("shape", "size", "numel", "ndim", "dim")


class Withheld:
    """With a tensor's `shape`, it answers what depends on that alone."""

    def __init__(self, message: str, shape: list[int] | None = None) -> None:
        self.__message, self.__outline = message, None if shape is None else torch.empty(shape, device="meta")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Copying and torch ask for such.
            raise AttributeError(name)
        return getattr(self.__outline, name) if self.__outline is not None and name in _OF_A_SHAPE else self._refuse()

    def __len__(self) -> int:
        return self._refuse() if self.__outline is None else len(self.__outline)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> NoReturn:
        given = [*arguments, *(keywords or {}).values()]
        given += [item for each in given if isinstance(each, list | tuple) for item in each]
        next(each for each in given if isinstance(each, cls))._refuse()

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ConfigurationError(self.__message)


for _name in _USES:
    setattr(Withheld, f"__{_name}__", Withheld._refuse)


class Missed(Withheld):
    """For a value that may be the script's result, which must not be saved in its place either."""

    __reduce_ex__ = Withheld._refuse

    def __deepcopy__(self, memo: object) -> "Missed":
        return self
