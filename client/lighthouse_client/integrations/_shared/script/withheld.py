"""What stands in for a value that this process does not have, so that a script cannot use a wrong one."""

from typing import Any, NoReturn

from lighthouse_client import ConfigurationError

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_USES = (
    *("getitem", "setitem", "len", "iter", "contains", "call", "float", "int", "index", "bool", "str", "format"),
    *("neg", "abs", "round", "lt", "le", "gt", "ge", "eq", "ne", "array"),
    *_OPERATORS,
    *(f"r{each}" for each in _OPERATORS),
)


class Withheld:
    def __init__(self, message: str) -> None:
        self.__message = message

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Copying and torch ask for such.
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> NoReturn:
        given = [*arguments, *(keywords or {}).values()]
        given += [item for each in given if isinstance(each, list | tuple) for item in each]
        next(each for each in given if isinstance(each, cls))._refuse()

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ConfigurationError(self.__message)


for _name in _USES:
    setattr(Withheld, f"__{_name}__", Withheld._refuse)
