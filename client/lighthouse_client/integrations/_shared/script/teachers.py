"""Tensors that a script moves by itself, such as a teacher that is a moving average.

Hooks run on every member, so they may do that. A pass runs on one member only, so it may not. A write through `.data`
moves no version counter, so the tensors' first values are copied, on their device, and compared after the commit.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.script.places import Places, name_of
from lighthouse_client.integrations._shared.script.values.marks import GLANCED_VALUES, is_plain
from lighthouse_client.integrations._shared.script.watch import Change
from lighthouse_client.training.state.tensors import local
from lighthouse_client.training.state.tree import Path


class _Glance(NamedTuple):
    sizes: dict[torch.device, dict[Path, int]]
    data: list[torch.Tensor]

    def by_path(self) -> dict[Path, bytes]:
        found: dict[Path, bytes] = {}
        for sizes, data in zip(self.sizes.values(), self.data, strict=True):
            parts = data.cpu().split(list(sizes.values()))
            found |= {path: each.numpy().tobytes() for path, each in zip(sizes, parts, strict=True)}
        return found

    def differing(self, later: "_Glance") -> list[Path]:
        if self.sizes is later.sizes and all(map(torch.equal, self.data, later.data)):
            return []
        before = self.by_path()
        return [path for path, each in later.by_path().items() if before.get(path, each) != each]


class Teachers:
    """A parameter's path has its name alone."""

    def __init__(self, places: Places) -> None:
        self.has_one_moving = False
        """A parameter changes between the batches of a step."""
        self.moved: set[Path] = set()
        """What has changed from the last step's beginning to this one's."""
        self.set_by_pass: str | None = None
        """A trained parameter that a pass of the first step has changed."""
        self._places = places
        named = (each for name, model in places.models.items() for each in model.named_parameters(name))
        self._parameters: dict[Path, Any] = {(name,): each for name, each in named if is_plain(each)}
        self._untrained = self._parameters  # As far as is known.
        self._tensors: dict[Path, Any] = {}
        self._addresses: list[int] = []
        self._views: dict[torch.device, list[torch.Tensor]] = {}
        self._sizes: dict[torch.device, dict[Path, int]] = {}
        self._earlier = self._first = _Glance({}, [])
        self._of_passes: list[tuple[_Glance, _Glance]] = []
        self._looks_at_all = self._is_looking = self._was_late = False

    def begin_step(self, values: dict[Path, Any]) -> None:
        """`values` are the attributes and buffers."""
        tensors = self._untrained | {path: each for path, each in values.items() if isinstance(each, torch.Tensor)}
        if list(tensors) != list(self._tensors):
            self._addresses = [-1]
        self._tensors, self._local = tensors, list(map(local, tensors.values()))
        self._earlier, self._first, self._of_passes, self._was_late = self._first, self._glance(), [], False

    def begin_pass(self, *, is_first: bool, is_late: bool) -> None:
        """Until something has moved within a step, only its first pass is looked at, since it may have thousands."""
        self._was_late |= is_late
        self._is_looking = bool(self._tensors) and (self._looks_at_all or is_first)
        self.go_on()

    def go_on(self) -> None:
        if self._is_looking:
            self._before = self._glance()

    def pause(self) -> None:
        """At a pass's end, or for a hook within it."""
        if self._is_looking:
            self._of_passes.append((self._before, self._glance()))

    def end_step(self) -> list[Change]:
        """After the commit, whose gradients say which parameters are trained. Returns what else passes have written."""
        self._untrained = {path: each for path, each in self._parameters.items() if each.grad is None}
        by_passes = dict.fromkeys(path for before, after in self._of_passes for path in before.differing(after))
        for path in by_passes.keys() & self._parameters:
            if path not in self._untrained:
                self.set_by_pass = path[0]
        if path := next((each for each in by_passes if each in self._untrained), ()):
            raise ConfigurationError(
                f"a training pass changes {path[0]}, and each replica runs only some of the passes. "
                f"Change it {self._places.advice}"
            )
        self.moved = set(self._earlier.differing(self._first))
        within = [path for path in self._first.differing(self._glance()) if path not in by_passes]
        self._looks_at_all |= bool(within)
        self.has_one_moving |= not self._untrained.keys().isdisjoint(within)
        if self._was_late and (moving := next(filter(self._bears_on_passes, within), ())):
            logger.error(
                "%s changes between the batches of a step, and a batch of this step has run later than in one process, "
                "so its gradient is not the same. Change it only when the optimizer has stepped",
                name_of(moving),
            )
        return [Change(path, None, self._tensors[path]) for path in by_passes if path not in self._parameters]

    @contextlib.contextmanager
    def noting(self) -> Iterator[list[Path]]:
        """What this block moves. It waits for the device."""
        before, moved = self._glance(), list[Path]()
        yield moved
        moved += before.differing(self._glance())

    def _bears_on_passes(self, path: Path) -> bool:
        return path in self._untrained if path in self._parameters else self._places.bears_on_passes(path)

    def _glance(self) -> _Glance:
        if (addresses := list(map(torch.Tensor.data_ptr, self._local))) != self._addresses:
            self._addresses, self._views, self._sizes = addresses, {}, {}
            for path, each in zip(self._tensors, self._local, strict=True):
                room = each.untyped_storage().nbytes() // each.itemsize - each.storage_offset()
                if (count := min(GLANCED_VALUES, each.numel(), room)) > 0 and not each.is_conj():
                    view = each.detach().as_strided([count], [1]).view(torch.uint8)
                    self._views.setdefault(each.device, []).append(view)
                    self._sizes.setdefault(each.device, {})[path] = len(view)
        return _Glance(self._sizes, list(map(torch.cat, self._views.values())))
