"""A replica whose ranks are joined by DistributedDataParallel.

Autograd's hooks show a rank's own gradient, which DDP then averages over the ranks in its own buckets. So the members'
buckets are filled from DDP's, as each of those is finished, and both averages overlap with the backward pass.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lighthouse_client.connection import logger
from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.training_state import TrainingState

OnAveraged = Callable[[torch.Tensor, torch.Tensor], None]


class DdpWrappers:
    """Every DDP wrapper in the state. Most replicas have none."""

    def __init__(self, state: TrainingState) -> None:
        modules = dict.fromkeys(each for root in state.modules().values() for each in root.modules())
        self._wrappers = [each for each in modules if isinstance(each, DistributedDataParallel)]
        self._owners: dict[int, DistributedDataParallel] = {}
        self._frozen: list[torch.Tensor] = []
        for wrapper in self._wrappers:
            for name, parameter in wrapper.module.named_parameters():
                if name in wrapper.parameters_to_ignore:
                    continue
                if parameter.requires_grad:
                    self._owners[id(parameter)] = wrapper
                elif wrapper.process_group.size() > 1:
                    self._frozen.append(parameter)
        self._on_averaged: OnAveraged | None = None
        self._followed: set[DistributedDataParallel] = set()
        self._unaveraged: set[DistributedDataParallel] = set()

    def __bool__(self) -> bool:
        return bool(self._wrappers)

    @property
    def ranks(self) -> int:
        """How many ranks every wrapper averages over."""
        return min((each.process_group.size() for each in self._wrappers), default=1)

    def begin_step(self, on_averaged: OnAveraged) -> None:
        """`on_averaged(parameter, gradient)` is called on any thread, before DDP has written the parameter's `grad`."""
        self._unaveraged.clear()
        if self._on_averaged is not None:
            return
        self._on_averaged = on_averaged
        for wrapper in self._wrappers:
            try:
                wrapper.register_comm_hook(wrapper, self._average)
            except RuntimeError:
                logger.info("DDP has a communication hook already, so replicas average gradients in commit() alone")
            else:
                self._followed.add(wrapper)

    def close(self) -> None:
        self._on_averaged = lambda parameter, gradient: None  # DDP cannot drop a hook.

    def takes(self, parameter: torch.Tensor) -> bool:
        """This rank's own gradient has arrived. Returns whether DDP has yet to average it."""
        if (wrapper := self._owners.get(id(parameter))) is None:
            return False
        self._unaveraged.add(wrapper)
        return True

    def check(self) -> None:
        """Refuse a step that would leave the ranks with different gradients."""
        if any(each.requires_grad for each in self._frozen):
            raise StateError("a parameter was unfrozen after the model was wrapped in DDP, which does not average it")
        if any(each.process_group.size() > 1 for each in self._unaveraged & self._followed):
            raise ConfigurationError(
                "DDP has not averaged this step's gradients: call the wrapper itself in the step's last forward pass, "
                "and outside no_sync()"
            )

    @contextlib.contextmanager
    def keeping_versions(self) -> Iterator[None]:
        """Of the buffers that DDP sends to the ranks, as torch 2.13 does. Or that looks like a forward pass's write."""
        with contextlib.ExitStack() as patches:
            for wrapper in self._wrappers:
                patches.enter_context(patch.object(wrapper, "_sync_buffers", functools.partial(_send_buffers, wrapper)))
            yield

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for wrapper in self._wrappers:
                if not getattr(wrapper, "_static_graph_delay_allreduce_enqueued", True):  # torch fails an assertion.
                    raise ConfigurationError("DDP cannot accumulate gradients with static_graph=True: turn that off")
                stack.enter_context(wrapper.no_sync())
            yield

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """For passes under `no_sync` whose gradients are dropped.

        DDP would count their parameters as used in the step, and fail on one that no later pass uses. It does not
        count one that has no gradient while its own hook runs, which is between these two.
        """
        hidden: dict[int, torch.Tensor | None] = {}

        def hide(parameter: torch.Tensor) -> None:
            hidden[id(parameter)], parameter.grad = parameter.grad, None

        def show(parameter: torch.Tensor, *gradients: object) -> None:
            parameter.grad = hidden.pop(id(parameter), parameter.grad)

        with contextlib.ExitStack() as hooks:
            for wrapper in (each for each in self._wrappers if each.find_unused_parameters):
                for each in (each for each in wrapper.parameters() if each.requires_grad):
                    hooks.enter_context(each.register_post_accumulate_grad_hook(hide))
                    hooks.enter_context(get_gradient_edge(each).node.register_hook(functools.partial(show, each)))
            yield

    def _average(
        self,
        wrapper: DistributedDataParallel,
        bucket: dist.GradBucket,  # type: ignore[name-defined]  # DDP insists on exactly this annotation.
    ) -> torch.futures.Future[torch.Tensor]:
        self._unaveraged.discard(wrapper)
        group = wrapper.process_group
        flat: torch.Tensor = bucket.buffer()
        pairs = list(zip(bucket.parameters(), bucket.gradients(), strict=True))

        def hand_on(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
            done.value()  # Raises if a rank has gone.
            assert self._on_averaged is not None
            for parameter, gradient in pairs:
                # DDP lays a gradient out as its parameter is, such as channels last, but shows it row by row.
                dense = torch.empty_like(parameter, device="meta").stride()
                self._on_averaged(parameter, gradient.as_strided(parameter.shape, dense))
            return flat

        summed = dist.all_reduce(flat.div_(group.size()), group=group, async_op=True).get_future()
        averaged: torch.futures.Future[torch.Tensor] = summed.then(hand_on)
        return averaged


def _send_buffers(wrapper: DistributedDataParallel) -> None:
    buffers = tuple(each for each in wrapper.modules_buffers if not each.is_inference())
    with _unsafe_preserve_version_counter(buffers):
        DistributedDataParallel._sync_buffers(wrapper)


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: call this once the backward pass is over and DDP has written its gradients."""
    if torch._C._current_graph_task_id() < 0:  # FSDP's hooks can also be run by hand, outside any pass.
        return
    engine = torch.autograd.Variable._execution_engine
    # DDP's own callback is queued later than this one, but before the one that this one queues.
    engine.queue_callback(lambda: engine.queue_callback(callback))
