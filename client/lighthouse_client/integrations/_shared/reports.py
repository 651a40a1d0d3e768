"""Trees of tensors and plain values as bytes, and the reports of a step's passes, which all members get."""

import base64
import json
from collections.abc import Iterable
from typing import Any

import torch

from lighthouse_client.training import StateError
from lighthouse_client.training.collectives.ranks import Ranks
from lighthouse_client.training.state.tensors import CPU
from lighthouse_client.training.state.tree import rebuild_state, split_state, tensor_specs


def can_be_sent(tree: object) -> bool:
    try:
        split_state(tree)
    except StateError:
        return False
    return True


def copy_to_send(tree: object, limit: int) -> Any:
    """None if it cannot be sent, is sharded, or has more than so many bytes in tensors."""
    try:
        skeleton, tensors = split_state(tree)
    except StateError:
        return None
    if skeleton["meshes"] or sum(each.nbytes for each in tensors) > limit:
        return None
    return rebuild_state(skeleton, [each.clone() for each in tensors])


def packed(tree: object) -> bytes:
    skeleton, tensors = split_state(tree)
    text = json.dumps(skeleton).encode()
    values = (each.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data for each in tensors)
    return b"".join([len(text).to_bytes(8), text, *values])


def unpacked(data: bytes, device: torch.device) -> Any:
    """`device` is for the tensors that were not in host memory."""
    start = 8 + int.from_bytes(data[:8])
    skeleton, tensors = json.loads(data[8:start]), []
    for spec in tensor_specs(skeleton):
        tensor = torch.empty(spec.shape, dtype=spec.dtype, device=CPU)
        tensor.view(-1).view(torch.uint8).numpy().data[:] = data[start : (start := start + tensor.nbytes)]
        tensors.append(tensor if spec.on_cpu else tensor.to(device))
    return rebuild_state(skeleton, tensors)


class Reports:
    """They travel in the notes on the data, and so with the gradients of the same batches."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self.own: dict[int, dict[str, Any]] = {}
        """This rank's since it last sealed them, by the batch's number."""
        self.sealed: list[str] = []
        """This replica's."""
        self._heard: dict[str, None] = {}
        self._ranks, self._device = ranks, device

    def seal(self) -> None:
        """All ranks call this together."""
        own, self.own = base64.b64encode(packed(self.own)).decode() if self.own else None, {}
        self.sealed += filter(None, self._ranks.gather(own))

    def hear(self, sealed: Iterable[str]) -> None:
        self._heard |= dict.fromkeys(sealed)

    def read(self) -> list[Any]:
        """In the order of the batches. Of one that was run again for a lost member, the later report counts."""
        found: dict[int, Any] = {}
        for text in self._heard or self.sealed:  # A step to warm up has no notes.
            found |= unpacked(base64.b64decode(text), self._device)
        return [found[number] for number in sorted(found)]

    def forget(self) -> None:
        self.own, self.sealed, self._heard = {}, [], {}
