"""The variables that a loop assigns for each batch, such as `loss`.

What follows the step's last `backward()` runs on every member, and may read them. There they get the values of the
step's last batch, as in one process.
"""

import copy
from collections.abc import Iterable, Mapping, MutableMapping
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lighthouse_client.integrations._shared.reports import copy_to_send
from lighthouse_client.integrations._shared.script.keeper import Keeper
from lighthouse_client.integrations._shared.script.places import VARIABLES, name_of
from lighthouse_client.integrations._shared.script.source.frames import (
    Body,
    Flow,
    holder_of,
    is_of_process,
    put_value,
    script_frames,
    value_of,
)
from lighthouse_client.integrations._shared.script.traces import MAX_BYTES, UNNAMED_BYTES
from lighthouse_client.integrations._shared.script.trial import ACCEPTING
from lighthouse_client.integrations._shared.script.values.withheld import Withheld

_DEPTH, _ITEMS = 3, 100  # Of what goes part by part, since a model's output has both a loss and its logits.


class LastBatch:
    """Make it within `backward()`. `loops` are those over the batches."""

    def __init__(self, script: Keeper, loops: Iterable[Body]) -> None:
        self._script, self._found = script, dict[str, tuple[str, Any]]()
        carried = {each.frame: each.carried for each in loops}
        for frame in script_frames(carried):
            flow = Flow(frame.f_code)
            for name in flow.live_after(frame) - carried.get(frame, frozenset()):
                is_given = frame not in carried and name in flow.live[0]
                if self._is_of_batch(frame, name, is_given=is_given):
                    self._found[f"{name} in {frame.f_code.co_qualname}"] = name, holder_of(frame, name)

    def own(self) -> dict[str, Any]:
        return {key: self._to_send(value_of(*each), MAX_BYTES, _DEPTH) for key, each in self._found.items()}

    def take(self, sent: Mapping[str, Any]) -> None:
        for key in self._found.keys() & sent:
            name, holder = self._found[key]
            put_value(name, holder, _received(value_of(name, holder), (VARIABLES, name), *sent[key]))

    def _is_of_batch(self, frame: FrameType, name: str, *, is_given: bool) -> bool:
        """A function's plain argument may be about this process, and other state may have a second name."""
        value = value_of(name, holder := holder_of(frame, name))
        if (is_given and holder is not frame) or is_of_process(frame, name) or self._script.watch.holds(value):
            return False
        tensors = list(filter(torch.is_tensor, tree_leaves(dict(value) if isinstance(value, Mapping) else value)))
        return bool(tensors or not is_given) and not any(isinstance(each, torch.nn.Parameter) for each in tensors)

    def _to_send(self, value: Any, limit: int, depth: int) -> tuple[str, Any]:
        code = self._script.places.of_hooks
        if depth and isinstance(value, MutableMapping) and all(type(key) is str for key in value):
            limits = {key: limit if key in code.reads or key in code.texts else UNNAMED_BYTES for key in value}
            return "entries", {key: self._to_send(value[key], each, depth - 1) for key, each in limits.items()}
        if depth and isinstance(value, list | tuple) and len(value) <= _ITEMS:
            return "items", [self._to_send(each, limit, depth - 1) for each in value]
        if sent := copy_to_send([value], limit):
            return "value", sent[0]
        if any(torch.is_tensor(each) for _, each in self._script.places.reader.parts(value)):
            return "withheld", list(value.shape) if torch.is_tensor(value) else None
        return "own", None


def _received(own: Any, path: tuple[Any, ...], kind: str, sent: Any) -> Any:
    if kind == "entries":
        before, own = (own, copy.copy(own)) if isinstance(own, MutableMapping) else ({}, {})
        for key in before.keys() - sent.keys() if type(own) is dict else ():
            del own[key]
        for key, each in sent.items():
            own[key] = _received(before.get(key), (*path, key), *each)
        return own
    if kind == "items":
        own = own if isinstance(own, list | tuple) else []
        items = [_received(own[at] if at < len(own) else None, (*path, at), *each) for at, each in enumerate(sent)]
        return getattr(type(own), "_make", type(own))(items)
    if kind == "withheld":
        text = (
            f"the loop reads {name_of(path)} after backward(), where it would be that of the step's last batch, which "
            f"one process has run. It is too large to send, or no plain value. Reduce it before backward(). {ACCEPTING}"
        )
        return Withheld(text, sent)
    return sent if kind == "value" else own
