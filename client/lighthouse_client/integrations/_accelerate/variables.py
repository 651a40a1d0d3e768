"""The variables of the script's loop.

Those that it carries from one batch or epoch to the next are part of the script's state. Those that it assigns for
each batch are not. But what follows the step's last `backward()` runs on every member, and may read them, as to log
`loss`. There they get the values of the step's last batch, as in one process.
"""

import contextlib
import copy
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._shared import Job
from lighthouse_client.integrations._shared.reports import copy_to_send
from lighthouse_client.integrations._shared.script.code import put_value, value_of
from lighthouse_client.integrations._shared.script.frames import Body, Flow, holder_of
from lighthouse_client.integrations._shared.script.marks import CONTAINERS, Reader
from lighthouse_client.integrations._shared.script.origins import adopt, is_library
from lighthouse_client.integrations._shared.script.places import VARIABLES, Places
from lighthouse_client.integrations._shared.script.traces import MAX_BYTES, UNNAMED_BYTES, withheld
from lighthouse_client.integrations._shared.script.trial import ACCEPTING

_HELD = (*CONTAINERS, torch.Tensor)


class Variables:
    """Make it as the loop over epochs begins. `known` are the objects that the job's state has already."""

    def __init__(
        self, job: Job, modules: dict[str, torch.nn.Module], known: Collection[Any], functions: Collection[Any]
    ) -> None:
        self._job, self._of_epochs, self._of_batches = job, _waiting_loops(), list[Body]()
        adopt(self._of_epochs[-1].frame.f_globals.get("__name__", ""))
        carried = [(body, body.named & body.outlasting) for body in self._of_epochs]
        reader, objects = Reader(set(map(id, known))), dict[int, tuple[str, Any]]()
        for body, names in carried:
            for name in sorted(names - body.assigned):
                value = value_of(name, body.holder_of(name), None)
                if reader.is_open(value) and not (reader.has_own_state(value) or isinstance(value, Dataset)):
                    objects.setdefault(id(value), (name, value))
        self._places = Places(modules, dict(objects.values()), known=known, loops=carried, functions=functions)
        job.look_after(self._places)

    @contextlib.contextmanager
    def in_epoch(self) -> Iterator[None]:
        """For as long as the loop over batches runs. A replica that joins within it gets what the epoch has so far."""
        places, self._of_batches = self._places, _waiting_loops()
        with contextlib.ExitStack() as stack:
            for body in self._of_batches:
                own = {name for name in body.carried if self._lasts_an_epoch(body, name)}
                for code in (places.of_passes, places.of_hooks):
                    code.add_loop(body, body.named & body.carried)
                places.variables.forget(body, body.assigned - body.carried)
                stack.enter_context(places.variables.following(body, own))
            self._job.catch_up_on_variables()
            yield

    def check_targets(self, batch: Any) -> None:
        """`enumerate` or `zip` would go on only with this replica's batches."""
        for body in (each for each in self._of_batches if len(each.targets) > 1):
            own = set(map(id, [batch, *(batch if isinstance(batch, list | tuple) else ()), *tree_leaves(batch)]))
            others = [name for name in body.targets if id(value_of(name, body.holder_of(name), None)) not in own]
            if len(others) < len(body.targets) and (read := sorted(body.read.intersection(others))):
                raise ConfigurationError(
                    f"the loop gets `{read[0]}` beside each batch, and this replica sees only some of the batches. "
                    f"Count with loop.step and loop.epoch, and put other data into the job's loader. {ACCEPTING}"
                )

    def left_by_pass(self) -> dict[str, Any]:
        """Within `backward()`. A dict goes entry by entry, since a model's output has both a loss and its logits."""
        left: dict[str, Any] = {}
        for key, name, holder in self._read_later():
            value = value_of(name, holder, None)
            if isinstance(value, MutableMapping) and all(type(each) is str for each in value):
                code = self._places.of_hooks
                limits = {each: MAX_BYTES if each in code.reads | code.texts else UNNAMED_BYTES for each in value}
                left[key] = {each: self._to_send(value[each], limit) for each, limit in limits.items()}
            else:
                left[key] = self._to_send(value, MAX_BYTES)
        return left

    def take(self, left: dict[str, Any]) -> None:
        """Within `backward()`, after the commit."""
        for key, name, holder in self._read_later():
            own, path = value_of(name, holder, None), (VARIABLES, name)
            if isinstance(sent := left.get(key), dict):
                put_value(name, holder, own := copy.copy(own) if isinstance(own, MutableMapping) else {})
                for entry, each in sent.items():
                    if each is not None:
                        own[entry] = each[0] if each else withheld((*path, entry))
            elif sent is not None:
                put_value(name, holder, sent[0] if sent else withheld(path))

    def _to_send(self, value: Any, limit: int) -> list[Any] | None:
        """The value in a list, or an empty list if it is withheld, or None if each process keeps its own."""
        if sent := copy_to_send([value], limit):
            return list(sent)
        return [] if any(torch.is_tensor(each) for _, each in self._places.reader.parts(value)) else None

    def _read_later(self) -> Iterator[tuple[str, str, Any]]:
        """The batch's variables in the frames that have called `backward()`, each with a key and its holder."""
        starts, found = {each.frame: each.carried for each in self._of_batches}, []
        for frame in _callers():
            if frame in starts or not is_library(frame.f_globals.get("__name__", "")):
                flow = Flow(frame.f_code)
                names = flow.live[flow.index_of(frame.f_lasti) + 1] - starts.get(frame, frozenset())
                found += [(frame, name, frame not in starts and name in flow.live[0]) for name in sorted(names)]
            if frame in starts:
                break
        for frame, name, is_given in found:
            holder = holder_of(frame, name)
            if (holder is frame or not is_given) and self._is_of_batch(value_of(name, holder, None), is_given=is_given):
                yield f"{name} in {frame.f_code.co_qualname}", name, holder

    def _is_of_batch(self, value: Any, *, is_given: bool) -> bool:
        """A flag or a function's plain argument may be about this process. Other state may have a second name."""
        tensors = list(filter(torch.is_tensor, tree_leaves(dict(value) if isinstance(value, Mapping) else value)))
        if isinstance(value, bool) or (is_given and not tensors):
            return False
        is_state = isinstance(value, _HELD) and self._job.script.watch.holds(value)
        return not (is_state or any(isinstance(each, torch.nn.Parameter) for each in tensors))

    def _lasts_an_epoch(self, body: Body, name: str) -> bool:
        """In a function that is called for each epoch, a newcomer works out the plain values by itself."""
        around = [each for each in self._of_epochs if each.frame is body.frame]
        if name in body.assigned or around:
            return any(name in each.assigned for each in (body, *around))
        parts = self._places.reader.parts(value_of(name, body.frame, None))
        return name not in Flow(body.frame.f_code).live[0] and any(isinstance(each, _HELD) for _, each in parts)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(("lighthouse_client.", "contextlib")):
            yield frame
        frame = frame.f_back


def _waiting_loops() -> list[Body]:
    """The loop that has asked for an item, and the script's generators through which it has."""
    loops = []
    for frame in _callers():
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if not (is_generator and is_library(frame.f_globals.get("__name__", ""))):
            loops.append(Body(frame))
        if not is_generator:
            break
    return loops
