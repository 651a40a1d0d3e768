"""Flat buffers in which gradients and module buffers are summed.

An operation of a failed group may go on writing to its tensor. So nothing of the script's is ever reduced
directly, and these buffers are thrown away with the group.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, compress, repeat

import torch

from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.tensor_bytes import digest
from lighthouse_client.training.state.tensors import local
from lighthouse_client.training.sync.traces import Trace

_LARGE_ELEMENTS = 2**14  # For each parameter, on average.
_ALIGNED_ELEMENTS = 16
RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's memory of a tensor, as real numbers."""
    if type(tensor) is not torch.Tensor:
        tensor = local(tensor)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One grouped copy for each pair of dtypes: on a GPU, torch 2.10 takes all targets to have the first one's."""
    if len({each.dtype for each in targets}) == 1 == len({each.dtype for each in sources}):
        torch._foreach_copy_(list(targets), list(sources))
        return
    groups: dict[tuple[torch.dtype, torch.dtype], tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        group = groups.setdefault((target.dtype, source.dtype), ([], []))
        group[0].append(target)
        group[1].append(source)
    for group in groups.values():
        torch._foreach_copy_(*group)


def views_of(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    ends = accumulate(tensor.numel() for tensor in like)
    return [flat[end - tensor.numel() : end].view(tensor.shape) for tensor, end in zip(like, ends, strict=True)]


def split_by_size(tensors: Sequence[torch.Tensor], limit_bytes: int) -> list[list[int]]:
    """Indices in runs of one dtype and about the limit's size, each run ordered by its last index."""
    full: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        indices, size = filling.pop(tensor.dtype, ([], 0))
        indices.append(index)
        if size + tensor.nbytes >= limit_bytes:
            full.append(indices)
        else:
            filling[tensor.dtype] = (indices, size + tensor.nbytes)
    return sorted([*full, *(indices for indices, _ in filling.values())], key=lambda indices: indices[-1])


class Bucket:
    """The gradients of some parameters, side by side in `flat`."""

    def __init__(self, parameters: list[torch.Tensor], flat: torch.Tensor, views: list[torch.Tensor]) -> None:
        self.parameters = parameters
        self.flat = flat
        self.views = views
        self.weight = 0.0
        self.sent: Trace | None = None
        """What the gradients were like when they were sent."""
        # Known ahead, since a GPU may be idle while the methods below loop over the parameters.
        self._ordinary = all(type(each) is torch.nn.Parameter and not each.is_complex() for each in parameters)

    def fill(self, weight: float, stand_ins: Mapping[int, torch.Tensor] | None = None) -> None:
        """`stand_ins` are read in place of the gradients of the parameters with those ids."""
        self.weight = weight
        gradients = [each.grad for each in self.parameters] if weight else []
        if stand_ins:
            gradients = [stand_ins.get(id(each), own) for each, own in zip(self.parameters, gradients, strict=False)]
        views, given = self.views, [each for each in gradients if each is not None]
        if len(given) < len(views):  # The loss of an empty batch is NaN, and 0 times that is too.
            views = [view for view, each in zip(views, gradients, strict=False) if each is not None]
            self.flat.zero_()
        given = given if self._ordinary else [plain(each) for each in given]
        # One pass over memory on a CPU, and two launches in all on a GPU.
        large = self.flat.is_cpu and self.flat.numel() >= _LARGE_ELEMENTS * len(given)
        if large and all(each.dtype == self.flat.dtype for each in given):
            for view, each in zip(views, given, strict=True):
                torch.mul(each, weight, out=view)
        elif given:
            copy_all(views, given)
            self.flat.mul_(weight)

    def spread(self, used: Sequence[float], scale: float, *, lends: bool) -> None:
        """A parameter that no member used keeps no gradient, so that the optimizer passes it over."""
        if scale != 1:
            self.flat.mul_(scale)
        targets, sources = [], []
        for parameter, view, users, lent in zip(
            self.parameters, self.views, used, self._lend() if lends else repeat(False), strict=False
        ):
            if not (users and scale):
                parameter.grad = None
            # The script may have cast its model since, or changed its memory format.
            elif lent and parameter.dtype is view.dtype and parameter.stride() == view.stride():
                parameter.grad = view.data  # With a version counter of its own.
            else:
                if (gradient := parameter.grad) is None:
                    gradient = parameter.grad = torch.zeros_like(parameter)
                targets.append(gradient if self._ordinary else plain(gradient))
                sources.append(view)
        copy_all(targets, sources)

    def gradients(self) -> list[torch.Tensor | None]:
        return [parameter.grad for parameter in self.parameters]

    def _lend(self) -> Iterable[bool]:
        """For each parameter, whether it gets this bucket's own memory as its gradient."""
        return repeat(False)


class EarlyBucket(Bucket):
    """A bucket that can be sent during the backward pass.

    If it `lends`, its own memory becomes the parameters' gradients, which saves copying them. A script that still holds
    any of that memory at the next fill keeps it, and gets copies from then on.
    """

    def __init__(self, parameters: list[torch.Tensor], device: torch.device, *, lends: bool) -> None:
        super().__init__(parameters, *_allocate(parameters, device))
        self.ready: set[int] = set()
        self._lends = lends
        self._fits = [
            type(each) is torch.nn.Parameter
            and (each.dtype, each.device, each.stride()) == (view.dtype, view.device, view.stride())
            for each, view in zip(parameters, self.views, strict=True)
        ]
        self._device, self._on_cpu = device, device.type == "cpu"
        self._holders: int | None = None  # Of its memory, before that was lent.
        # On a CPU, each replaced gradient is freed only as its successor arrives, and the next one reuses its pages.
        # Freed all at once they go back to the system, and faulting them in again costs more than the all-reduce.
        self._replaced: dict[int, tuple[torch.Tensor, int]] = {}
        self._streams: set[torch.cuda.Stream] = set()

    @property
    def is_ready(self) -> bool:
        return len(self.ready) == len(self.parameters)

    def note_ready(self, parameter: torch.Tensor) -> None:
        self.ready.add(key := id(parameter))
        self._replaced.pop(key, None)
        self.sent = None  # If it has gone already, this is a second backward pass.
        if (stream := current_stream(self._device)) is not None:
            self._streams.add(stream)

    def fill(self, weight: float, stand_ins: Mapping[int, torch.Tensor] | None = None) -> None:
        self._replaced.clear()
        if self._holders is not None and _holders_of(self.flat) > self._holders:
            self.flat, self.views = _allocate(self.parameters, self.flat.device)
            self._lends = not weight  # A member that has run no step has had no reason to drop its gradients.
        self._holders = None
        # FSDP finishes gradients on a stream of its own, and autograd finishes those of plain parameters on another.
        if self._streams and (current := current_stream(self.flat.device)) is not None:
            for stream in self._streams - {current}:
                current.wait_stream(stream)
            self._streams.clear()
        super().fill(weight, stand_ins)

    def give_back(self) -> None:
        """The script has written to gradients that this bucket's memory has replaced, so they count after all."""
        for parameter in self.parameters:
            gradient, version = self._replaced.get(id(parameter), (None, 0))
            if gradient is not None and gradient._version != version:
                parameter.grad = gradient

    def _lend(self) -> Iterable[bool]:
        if not self._lends:
            return repeat(False)
        self._holders = _holders_of(self.flat)
        if self._on_cpu:
            replaced = ((id(each), each.grad) for each in compress(self.parameters, self._fits))
            self._replaced = {key: (gradient, gradient._version) for key, gradient in replaced if gradient is not None}
        return self._fits


def _allocate(parameters: list[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, list[torch.Tensor]]:
    like = [plain(each) for each in parameters]
    dtype = torch.float32 if like[0].dtype == torch.float16 else like[0].dtype  # Times a count, float16 overflows.
    # GPU kernels sum in another order at an odd address, which would give members that lend other bits than the rest.
    sizes = [-(-each.numel() // _ALIGNED_ELEMENTS) * _ALIGNED_ELEMENTS for each in like]
    flat = torch.zeros(sum(sizes), dtype=dtype, device=device)
    return flat, [part[: each.numel()].view(each.shape) for part, each in zip(flat.split(sizes), like, strict=True)]


def _holders_of(tensor: torch.Tensor) -> int:
    """How many tensors share this one's memory."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class ModuleBuffers:
    """The models' persistent buffers, such as BatchNorm's statistics, which every forward pass changes.

    The first member's are spread by summing them with the others' zeros. Floats of up to 32 bits come through that
    as they are, and other types as their single bytes.
    """

    def __init__(self, models: Iterable[torch.nn.Module]) -> None:
        places = [
            (module, name)
            for module in dict.fromkeys(each for model in models for each in model.modules())
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        # By name, because a module may put a new tensor in a buffer's place.
        self._places = [(module._buffers, name) for module, name in places]
        self._names = [None if name in RUNNING_STATISTICS else f"{type(one).__name__}.{name}" for one, name in places]
        self._before = [buffer.clone(memory_format=torch.contiguous_format) for buffer in self._current()]
        self._staged = [torch.empty_like(buffer) for buffer in self._before]
        self.wire = [_as_wire(buffer) for buffer in self._staged]

    def remember(self) -> None:
        copy_all(self._before, self._checked())

    def restore(self) -> None:
        copy_all(self._checked(), self._before)

    def first_changed(self) -> str | None:
        """Since `remember`, and apart from BatchNorm's, on which no gradient depends."""
        pairs = zip(self._names, self._before, self._checked(), strict=True)
        return next((name for name, then, now in pairs if name and digest([then]) != digest([now])), None)

    @contextlib.contextmanager
    def as_remembered(self) -> Iterator[None]:
        now = [buffer.clone() for buffer in self._checked()]
        self.restore()
        try:
            yield
        finally:
            copy_all(self._checked(), now)

    def write(self, views: list[torch.Tensor]) -> None:
        copy_all(self._staged, self._checked())
        copy_all(views, self.wire)

    def read(self, views: list[torch.Tensor]) -> None:
        copy_all(self.wire, views)
        copy_all(self._checked(), self._staged)

    def _current(self) -> list[torch.Tensor]:
        return [plain(buffer).detach() for table, name in self._places if (buffer := table[name]) is not None]

    def _checked(self) -> list[torch.Tensor]:
        current = self._current()
        if [buffer.shape for buffer in current] != [buffer.shape for buffer in self._before]:
            raise StateError("a buffer of the model has changed its shape; register such a cache with persistent=False")
        return current


def _as_wire(buffer: torch.Tensor) -> torch.Tensor:
    if buffer.dtype in (torch.float32, torch.float16, torch.bfloat16):
        return buffer
    return buffer.view(-1).view(torch.uint8)
