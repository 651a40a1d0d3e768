"""The ranks of one replica, and the few things that they must agree on.

They talk over a small group of their own, so that nothing here is ordered among the script's collectives.
"""

import contextlib
import json
import time
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist

from lighthouse_client.net.handshake import Ticket
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.rendezvous import RendezvousClient
from lighthouse_client.training.errors import PeerError, ReplicaError
from lighthouse_client.training.state.tensors import CPU

_TICKET_BYTES = 256


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._torch_group = group
        several = group is not None or (dist.is_available() and dist.is_initialized())
        self.rank = dist.get_rank(group) if several else 0
        self.size = dist.get_world_size(group) if several else 1
        self.leader = Ticket("", "")
        self._group: Group | None = None

    def connect(self, store: Ticket, host: str, device: torch.device) -> None:
        """Meet at rank 0's `store`. Sending its ticket is the one use made of the script's process group."""
        self.leader = store
        if self.size == 1:
            return
        padded = list(" ".join(store).encode().ljust(_TICKET_BYTES))
        message = torch.tensor(padded, dtype=torch.uint8, device=broadcast_device(self._torch_group, device))
        dist.broadcast(message, group=self._torch_group, group_src=0)
        self.leader = Ticket(*bytes(message.tolist()).decode().split())
        self._group = Group(self.leader, "ranks", self.rank, self.size, host=host, device=CPU, backend="gloo")
        try:
            self._group.connect()
        except PeerError as error:
            raise ReplicaError(f"the ranks of this replica could not connect to each other: {error}") from None

    def sum(self, values: Sequence[int]) -> list[int]:
        if self._group is None:
            return list(values)
        return self._reduce(torch.tensor(values, dtype=torch.int64)).tolist()

    def sum_floats(self, values: Sequence[float]) -> list[float]:
        """In 64 bits, with the same result on every rank."""
        if self._group is None:
            return list(values)
        return self._reduce(torch.tensor(values, dtype=torch.float64)).tolist()

    def any(self, *flags: bool) -> list[bool]:
        return [total > 0 for total in self.sum(flags)]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must be JSON, on every rank."""
        if self._group is None:
            return [value]
        return list(map(json.loads, self.gather_bytes(json.dumps(value).encode())))

    def gather_bytes(self, data: bytes) -> list[bytes]:
        if self._group is None:
            return [data]
        ends = [0, *accumulate(self.sum([len(data) if rank == self.rank else 0 for rank in range(self.size)]))]
        joined = torch.zeros(ends[-1], dtype=torch.uint8, device=CPU)
        joined.numpy().data[ends[self.rank] : ends[self.rank + 1]] = data
        everything = self._reduce(joined).numpy()
        return [everything[start:end].tobytes() for start, end in pairwise(ends)]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        return self.gather(value if self.rank == 0 else None)[0]

    def all_come(self, name: str, timeout_s: float) -> bool:
        """Whether every rank calls this in time. It is no collective, so the others may be anywhere."""
        if self._group is None or self._group.failure is not None:
            return self.size == 1
        deadline = time.monotonic() + timeout_s
        with contextlib.suppress(PeerError), contextlib.closing(RendezvousClient(self.leader)) as store:
            store.set(f"{name}/{self.rank}", b"", timeout_s)
            keys = (f"{name}/{rank}" for rank in range(self.size))
            return all(store.wait(key, max(deadline - time.monotonic(), 0)) is not None for key in keys)
        return False

    def close(self) -> None:
        if self._group is not None:
            self._group.close()

    def _reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self._group is not None
        try:
            self._group.all_reduce(tensor).wait()
        except PeerError as error:
            raise ReplicaError(f"another rank of this replica has gone, so the replica must restart: {error}") from None
        return tensor


def broadcast_device(group: dist.ProcessGroup | None, model_device: torch.device) -> torch.device:
    """Where a tensor must be for torch's `group`. With FSDP's CPU offload, that is not where the model is."""
    if "cpu:" in dist.get_backend_config(group):
        return CPU
    if model_device.type == "cuda":
        return model_device
    return getattr(group or dist.group.WORLD, "bound_device_id", None) or torch.device("cuda")
