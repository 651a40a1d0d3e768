"""Sends state through the quorum's own process group.

The source tells each healer its parent and children, and every healer passes each chunk on as it arrives.
So any number of healers take about as long as one.
"""

import struct
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from lighthouse_client.training.errors import PeerError
from lighthouse_client.training.group import MAX_TAG, Group, Pending
from lighthouse_client.training.transport.base import CheckpointTransport, Transfer, aborting_on_failure
from lighthouse_client.training.transport.stream import Incoming, Outgoing, Slot, as_tensor, chunk_bytes_for

_TAG = MAX_TAG
_IN_FLIGHT = 3
_ROUTE = struct.Struct("!iii")  # the parent and two children, -1 where there is none
_ROUTE_BYTES = _ROUTE.size + 4


class ProcessGroupTransport(CheckpointTransport):
    """The default transport: gloo or NCCL, straight from and into the tensors' memory."""

    def send(self, transfer: Transfer, state: dict[str, Any]) -> None:
        group = transfer.group
        with aborting_on_failure(group):
            outgoing = Outgoing(transfer, state)
            chunks = outgoing.tensor_bytes // chunk_bytes_for(outgoing.tensor_bytes)
            children = relay_tree(group.rank, transfer.destination_ranks, chunks)
            routes = [
                group.send(as_tensor(_pack_route(parent, children[healer]), group.device), healer, _TAG)
                for parent, healers in children.items()
                for healer in healers
            ]
            outbox = _Outbox(group, children[group.rank])
            for message in outgoing.messages(group.device, _IN_FLIGHT):
                outbox.post(message)
                transfer.on_progress(outbox.drain(leave=_IN_FLIGHT - 1))
            transfer.on_progress(outbox.drain())
            for route in routes:
                route.wait()

    def receive(self, transfer: Transfer, into: dict[str, Any], *, in_place: bool) -> dict[str, Any]:
        group = transfer.group
        with aborting_on_failure(group):
            parent, children = _parse_route(_receive(group, transfer.source_rank, _ROUTE_BYTES), group)
            outbox = _Outbox(group, children)

            def read(size: int) -> bytes:
                data = _receive(group, parent, size)
                outbox.post(as_tensor(data, group.device))
                return data

            def accept_oldest() -> None:
                slot, pending = arriving.popleft()
                pending.wait()
                outbox.post(slot.buffer)
                incoming.accept(slot)
                outbox.drain(leave=1)

            incoming = Incoming(transfer, read, into, in_place)
            arriving: deque[tuple[Slot, Pending]] = deque()
            # One more buffer than are arriving: the children may still be reading the chunk before them.
            for slot in incoming.slots(group.device, _IN_FLIGHT + bool(children)):
                arriving.append((slot, group.recv(slot.buffer, parent, _TAG)))
                if len(arriving) == _IN_FLIGHT:
                    accept_oldest()
            while arriving:
                accept_oldest()
            state = incoming.finish()
            outbox.drain()
            return state


def relay_tree(source: int, healers: Sequence[int], chunks: int) -> dict[int, list[int]]:
    """Give each rank its children.

    A chain takes about `chunks + healers` chunk times, and a binary tree, in which every link is shared,
    about twice `chunks`.
    """
    width = 1 if len(healers) <= chunks else 2
    ranks = [source, *healers]
    return {rank: ranks[width * place + 1 : width * (place + 1) + 1] for place, rank in enumerate(ranks)}


class _Outbox:
    """Messages on their way to this rank's children."""

    def __init__(self, group: Group, children: list[int]) -> None:
        self._group = group
        self._children = children
        self._posted: deque[tuple[int, list[Pending]]] = deque()

    def post(self, message: torch.Tensor) -> None:
        self._posted.append((len(message), [self._group.send(message, child, _TAG) for child in self._children]))

    def drain(self, leave: int = 0) -> int:
        """Wait for all but the latest `leave` messages, and return the bytes that were delivered."""
        delivered = 0
        while len(self._posted) > leave:
            size, sends = self._posted.popleft()
            for send in sends:
                send.wait()
                delivered += size
        return delivered


def _receive(group: Group, source: int, size: int) -> bytes:
    buffer = torch.zeros(size, dtype=torch.uint8, device=group.device)
    group.recv(buffer, source, _TAG).wait()
    return buffer.cpu().numpy().tobytes()


def _pack_route(parent: int, children: list[int]) -> bytes:
    fields = _ROUTE.pack(parent, *[*children, -1, -1][:2])
    return fields + zlib.crc32(fields).to_bytes(4)


def _parse_route(data: bytes, group: Group) -> tuple[int, list[int]]:
    parent, *places = _ROUTE.unpack_from(data)
    children = [child for child in places if child != -1]
    possible = all(0 <= rank < group.size and rank != group.rank for rank in (parent, *children))
    if not possible or data != _pack_route(parent, children):
        raise PeerError("the source's directions were damaged on the way")
    return parent, children
