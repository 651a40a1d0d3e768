"""Keeps FSDP2 from reusing the memory of an all-gather that is still running.

After a forward pass that has no backward pass, as in an evaluation, the next backward pass prefetches a module that it
never uses. FSDP2 then frees that memory after a wait that does nothing, since it gives a CUDA event to a stream of
`torch.accelerator`. A rank whose prefetch is late spoils the weights of the next forward pass, and nothing shows it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from lighthouse_client.training.state.tensors import is_fully_sharded


def wait_for_prefetches(modules: Iterable[torch.nn.Module]) -> list[RemovableHandle]:
    """Hooks the outermost modules that FSDP2 shards. The wait is between two streams, and does not stop the host."""
    handles = []
    for module in modules:
        if is_fully_sharded(module):
            handles.append(module.register_forward_pre_hook(torch.compiler.disable(_wait), prepend=True))
        else:
            handles += wait_for_prefetches(module.children())
    return handles


def _wait(module: Any, inputs: object) -> None:
    streams = module._get_fsdp_state()._comm_ctx
    if hasattr(streams, "all_gather_stream"):  # The first forward pass makes them.
        streams.all_gather_copy_in_stream.wait_stream(streams.all_gather_stream)
