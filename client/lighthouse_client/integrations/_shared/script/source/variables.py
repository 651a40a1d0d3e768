"""A script's variables, as if they were the attributes of one object."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, MutableMapping, ValuesView
from types import FrameType
from typing import Any

from lighthouse_client.integrations._shared.script.source.code import Code
from lighthouse_client.integrations._shared.script.source.frames import holder_of, put_value, value_of
from lighthouse_client.integrations._shared.script.source.origins import bases_in_script


class Variables(MutableMapping[str, Any]):
    """Those that `whole` names, and the attributes of its classes. A key is a name, and more after a space."""

    def __init__(self, whole: Code) -> None:
        of_classes = {
            (name, id(base)): base
            for kind in whole.kinds
            for base in bases_in_script(kind)
            for name, value in vars(base).items()
            if name in whole.reads and not (name.startswith("__") or callable(value) or hasattr(type(value), "__get__"))
        }
        self._holders: dict[str, tuple[str, Any]] = {}
        self._of_functions = whole.of_functions
        for (name, _), holder in (whole.variables | of_classes).items():
            self._holders[f"{name} {len(self._holders)}" if name in self._holders else name] = name, holder

    @contextlib.contextmanager
    def following(self, frame: FrameType, names: set[str]) -> Iterator[None]:
        """It has these variables of the frame too, for that long."""
        new = names.difference(self._holders[key][0] for key in self._keys(frame, names))
        added = {f"{name} in {frame.f_code.co_qualname}": (name, holder_of(frame, name)) for name in new}
        self._holders |= added
        try:
            yield
        finally:
            for key in added:
                self._holders.pop(key, None)

    def forget(self, frame: FrameType, names: Collection[str]) -> None:
        """Unless a function names them too."""
        for key in self._keys(frame, names):
            name, holder = self._holders[key]
            if (name, id(holder)) not in self._of_functions:
                del self._holders[key]

    def __getitem__(self, key: str) -> Any:
        return value_of(*self._holders[key])

    def __setitem__(self, key: str, value: Any) -> None:
        put_value(*self._holders[key], value)

    def __delitem__(self, key: str) -> None:
        raise KeyError(key)  # One that is unbound counts as None.

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def _keys(self, frame: FrameType, names: Collection[str]) -> list[str]:
        return [key for key, (name, its) in self._holders.items() if name in names and its is holder_of(frame, name)]


class _Values(ValuesView[Any]):
    """They are read twice for each pass, and this is much quicker than by their keys."""

    _mapping: Variables

    def __iter__(self) -> Iterator[Any]:
        return itertools.starmap(value_of, self._mapping._holders.values())
