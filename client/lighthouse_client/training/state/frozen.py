"""Strong digests of the parameters that are not trained, by which a heal or a save can leave them out.

Nothing is cached: a write through `.data` leaves no trace on a tensor, and a stale digest would lose it silently.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from lighthouse_client.training.state.tensor_bytes import read_bytes
from lighthouse_client.training.state.tensors import local, synchronize
from lighthouse_client.training.state.tree import memory_identity

_SLAB_BYTES = 16 << 20
_MAX_THREADS = 8


def frozen_tensors(tree: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """This rank's part of each entry of "model" that the tree lists under "frozen"."""
    if "model" not in tree:
        return {}
    return {key: local(tree["model"][key]) for key in tree.get("frozen", ())}


def strong_digest(tensor: torch.Tensor, check: Callable[[], None] = lambda: None) -> str:
    """SHA-256 of a plain tensor's dtype, shape and bytes. `check` is called now and then, and may raise."""
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    for start in range(0, tensor.nbytes, _SLAB_BYTES):
        check()
        digest.update(read_bytes(tensor, start, min(start + _SLAB_BYTES, tensor.nbytes)).cpu().numpy().data)
    return digest.hexdigest()


def strong_digests(tensors: Mapping[str, torch.Tensor], check: Callable[[], None] = lambda: None) -> dict[str, str]:
    """For a caller that training waits for: several threads share the work, and tied tensors are read once."""
    if not tensors:
        return {}
    synchronize(tensors.values())
    distinct = {memory_identity(tensor): tensor for tensor in tensors.values()}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "lighthouse-digest") as pool:
        digests = dict(zip(distinct, pool.map(lambda each: strong_digest(each, check), distinct.values()), strict=True))
    return {key: digests[memory_identity(tensor)] for key, tensor in tensors.items()}
