"""A script's value as a tree that can be sent, and back. The script's own objects go by their attributes."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from datetime import date, datetime, timedelta
from enum import Enum
from pathlib import Path
from typing import Any, cast

import torch

from lighthouse_client.integrations._shared.reports import can_be_sent
from lighthouse_client.integrations._shared.script.places import Places
from lighthouse_client.integrations._shared.script.values.forms import form_of, set_settings, settings_of
from lighthouse_client.integrations._shared.script.values.kinds import (
    CONTAINERS,
    GENERATORS,
    NAMESPACES,
    TEXTS,
    box_of,
    items_of,
)
from lighthouse_client.integrations._shared.script.values.withheld import Withheld
from lighthouse_client.training.state.tensors import local
from lighthouse_client.training.state.training_state import capture_value, restore_value
from lighthouse_client.training.state.tree import memory_identity, tensors_by_path

_KIND, _DEPTH = "a value of the kind", 8
_BLANKS: dict[str, type] = {each.__qualname__: each for each in (dict, list, tuple, *NAMESPACES)}
_FROM_TEXT: dict[str, Callable[[Any], object]] = {
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "timedelta": lambda seconds: timedelta(seconds=seconds),
}


class Missing(Exception):
    """This process has nothing to put a value into, and cannot make that."""


def plain(places: Places, value: Any, unchanged: Container[int] = (), depth: int = _DEPTH) -> Any:
    """Of an open file, a reference to the model, the tensors with ids in `unchanged` and the like, only the kind."""
    if (
        id(value) not in unchanged
        and can_be_sent(value)
        and not any(isinstance(each, torch.nn.Parameter) for _, each in tensors_by_path(value))
    ):
        return value
    node: dict[str, Any] = {_KIND: type(value).__qualname__}
    form = form_of(value, places.of_hooks.makes)
    if form is not None and (inspect.isroutine(value) or places.reader.has_own_state(value)):
        node |= {"form": form} | ({"settings": settings_of(value)} if isinstance(value, torch.nn.Module) else {})
    if isinstance(value, Enum):
        node["member"] = value.name
    elif isinstance(value, TEXTS):
        node["text"] = value.total_seconds() if isinstance(value, timedelta) else str(value)
    elif isinstance(value, GENERATORS) or places.reader.has_own_state(value):
        node |= {"state": state} if can_be_sent(state := capture_value(value)) else {"is_lost": True}
    elif depth and (isinstance(value, CONTAINERS) or places.reader.is_open(value)):
        items = {key: plain(places, each, unchanged, depth - 1) for key, each in items_of(value)}
        node |= {"items": items} if can_be_sent(list(items)) and not isinstance(value, set) else {"is_lost": True}
    return node


def is_left_out(tree: Any) -> bool:
    return isinstance(tree, dict) and tree.keys() - {"form"} == {_KIND}


class Restorer:
    """It writes only into the tensors of `first`, to which the script may have other references, and into each once."""

    def __init__(self, places: Places, first: Iterable[torch.Tensor], loaded: Iterable[torch.Tensor]) -> None:
        self._places = places
        self._free = {memory_identity(local(each)) for each in first} - set(map(memory_identity, loaded))

    def __contains__(self, memory: Any) -> bool:
        """Whether that memory is in use. It is from now on."""
        is_free = memory in self._free
        self._free.discard(memory)
        return not is_free

    def restored(self, own: Any, tree: Any) -> Any:
        """Into `own`, where that can be done."""
        if not (isinstance(tree, dict) and _KIND in tree):
            return restore_value(None if isinstance(own, Withheld) else own, tree, self)
        kind, known = tree[_KIND], _BLANKS | self._places.classes
        is_alike = type(own).__qualname__ == kind
        if "text" in tree:
            return _FROM_TEXT.get(kind, Path)(tree["text"])
        if "state" in tree and not is_alike:
            own = self._copy_of_module(kind, tree["state"])
        if "form" in tree and form_of(own, self._places.of_hooks.makes) != tree["form"]:
            raise Missing
        if "settings" in tree:
            set_settings(own, tree["settings"])
        if "member" in tree and (is_alike or kind in known):
            return getattr(type(own) if is_alike else known[kind], tree["member"])
        if "items" in tree and (is_alike or kind in known):
            return self._filled(own if is_alike else None, type(own) if is_alike else known[kind], tree["items"])
        if "state" in tree:
            return restore_value(own, tree["state"])
        if is_left_out(tree) and (is_alike or kind == Withheld.__qualname__):
            return own
        raise Missing

    def _copy_of_module(self, kind: str, state: Any) -> torch.nn.Module:
        """As a script makes of its best model, or for a moving average."""
        for each in (owner.thing for owner in self._places.owners.values() if owner.is_module):
            if type(each).__qualname__ == kind and _shapes(capture_value(each)) == _shapes(state):
                return cast(torch.nn.Module, copy.deepcopy(each))
        raise Missing

    def _filled(self, own: Any, kind: Any, items: Mapping[Any, Any]) -> Any:
        is_object = not issubclass(kind, CONTAINERS)
        before = dict(items_of(own)) if own is not None else {}
        if is_object and own is not None:
            # It opens its files and connections by itself, and a flag may say that it has.
            unopened = {key for key, each in items.items() if is_left_out(each) and before.get(key) is None}
            flags = {key for key, each in items.items() if type(each) is bool} if unopened else set()
            items = {key: each for key, each in items.items() if key not in unopened | flags}
        values = {key: self.restored(before.get(key), each) for key, each in items.items()}
        if issubclass(kind, tuple):
            return getattr(kind, "_make", kind)(values.values())
        box = box_of(own := kind.__new__(kind) if own is None else own)
        if not is_object:
            box.clear()
        box.extend(values.values()) if isinstance(box, list | deque) else box.update(values)
        return own


def _shapes(state: Any) -> dict[Any, Any]:
    return {path: each.shape for path, each in tensors_by_path(state)}
