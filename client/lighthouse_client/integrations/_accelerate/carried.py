"""The variables that a loop carries from one batch or epoch to the next. They are part of the script's state."""

import contextlib
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._shared import Job
from lighthouse_client.integrations._shared.script.places import Places
from lighthouse_client.integrations._shared.script.source.frames import (
    Body,
    Flow,
    holder_of,
    is_of_process,
    script_frames,
    value_of,
    waiting_loops,
)
from lighthouse_client.integrations._shared.script.source.origins import adopt
from lighthouse_client.integrations._shared.script.trial import ACCEPTING
from lighthouse_client.integrations._shared.script.values.marks import Reader


class Carried:
    """Make it as the loop over epochs begins. `known` are the objects that the job's state has already."""

    def __init__(
        self, job: Job, modules: dict[str, torch.nn.Module], known: Collection[Any], functions: Collection[Any]
    ) -> None:
        self.loops: list[Body] = []
        """Those over the present epoch's batches."""
        self._job, self._of_epochs = job, {each.frame: each for each in waiting_loops()}
        adopt([*self._of_epochs][-1].f_globals.get("__name__", ""))
        loops = [(each, _alike(each.frame, each.named & each.outlasting)) for each in self._of_epochs.values()]
        reader, objects = Reader(set(map(id, known))), dict[int, tuple[str, Any]]()
        for body, names in loops:
            for name in sorted(names - body.assigned):
                value = value_of(name, holder_of(body.frame, name))
                is_whole = reader.has_own_state(value) or isinstance(value, Dataset | torch.nn.Module)
                if reader.is_open(value) and not is_whole:
                    objects.setdefault(id(value), (name, value))
        self._places = Places(modules, dict(objects.values()), known=known, loops=loops, functions=functions)
        job.look_after(self._places)

    @contextlib.contextmanager
    def in_epoch(self) -> Iterator[None]:
        """For as long as the loop over batches runs. A replica that joins within it gets what the epoch has so far."""
        places, self.loops = self._places, waiting_loops()
        of_one_batch = {each.frame: each.assigned - each.carried for each in self.loops}
        for body in self.loops:
            for code in (places.of_passes, places.of_hooks):
                code.add_loop(body, body.named & body.carried)
            places.variables.forget(body.frame, of_one_batch[body.frame])
        with contextlib.ExitStack() as stack:
            for frame in script_frames(self._of_epochs) or [each.frame for each in self.loops]:
                names = self._of_this_epoch(frame) - of_one_batch.get(frame, set())
                stack.enter_context(places.variables.following(frame, _alike(frame, names)))
            self._job.catch_up_on_variables()
            yield

    def check_targets(self, batch: Any) -> None:
        """`enumerate` or `zip` would go on only with this replica's batches."""
        for body in self.loops:
            own = set(map(id, [batch, *(batch if isinstance(batch, list | tuple) else ()), *tree_leaves(batch)]))
            values = {name: value_of(name, holder_of(body.frame, name)) for name in body.targets}
            has_batch = body.zips or not own.isdisjoint(map(id, values.values()))
            for name in body.kept_targets if len(values) > 1 else ():
                if id(values[name]) not in own and (has_batch or type(values[name]) is int):
                    raise ConfigurationError(
                        f"the loop gets `{name}` beside each batch, and this replica sees only some of the batches. "
                        f"Count with loop.step and loop.epoch, and put other data into the job's loader. {ACCEPTING}"
                    )

    def _of_this_epoch(self, frame: FrameType) -> set[str]:
        """What the frame has assigned since the epoch began, and may yet read."""
        flow = Flow(frame.f_code)
        live = flow.live_after(frame)
        if frame in self._of_epochs:
            return self._of_epochs[frame].assigned & live
        return {name for name in live if name in flow.assigned}


def _alike(frame: FrameType, names: set[str]) -> set[str]:
    return {name for name in names if not is_of_process(frame, name)}
