"""Sends state through the quorum's own process group.

The source tells each healer its parent and children, and every healer passes each chunk on as it arrives.
So any number of healers take about as long as one. A source that has frozen tensors first asks the healers for the
digests of theirs. All get one stream, which leaves out what all of them hold.
"""

import struct
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lighthouse_client.training.collectives.group import MAX_TAG, Group, Pending
from lighthouse_client.training.errors import PeerError
from lighthouse_client.training.state.frozen import frozen_tensors
from lighthouse_client.training.transport.base import CheckpointTransport, Transfer, aborting_on_failure
from lighthouse_client.training.transport.stream import (
    MAX_HOLDINGS_BYTES,
    Holdings,
    Incoming,
    Outgoing,
    Slot,
    as_tensor,
    chunk_bytes_for,
)

_TAG = MAX_TAG
_BUFFERS = 2
_ROUTE = struct.Struct("!iii")  # the parent and two children, -1 where there is none
_ASK_FOR_HOLDINGS = b"holdings, please"  # Sent ahead of a route, and as long as one.
_SIZE = struct.Struct("!II")  # twice the same, so that damage never makes the source expect a wrong size
_ROUTE_BYTES = _ROUTE.size + 4


class ProcessGroupTransport(CheckpointTransport):
    """The default transport: gloo or NCCL, straight from and into the tensors' memory."""

    def send(self, transfer: Transfer, state: dict[str, Any]) -> None:
        group = transfer.group
        with aborting_on_failure(group):
            outgoing = Outgoing(transfer, state, _ask_what_is_held(transfer, state))
            chunks = outgoing.tensor_bytes // chunk_bytes_for(outgoing.tensor_bytes)
            children = relay_tree(group.rank, transfer.destination_ranks, chunks)
            routes = [
                group.send(as_tensor(_pack_route(parent, children[healer]), group.device), healer, _TAG)
                for parent, healers in children.items()
                for healer in healers
            ]
            leaving = _Window(group, lambda slot: transfer.on_progress(len(slot.buffer)))
            for slot in outgoing.messages(group.device, _BUFFERS):
                leaving.add(slot, [group.send(slot.buffer, child, _TAG) for child in children[group.rank]])
            leaving.drain()
            for route in routes:
                route.wait()

    def receive(self, transfer: Transfer, into: dict[str, Any], *, in_place: bool) -> dict[str, Any]:
        group = transfer.group
        with aborting_on_failure(group):
            if (route := _receive(group, transfer.source_rank, _ROUTE_BYTES)) == _ASK_FOR_HOLDINGS:
                holdings = Holdings(transfer, into).pack()
                for message in (_SIZE.pack(len(holdings), len(holdings)), holdings):
                    group.send(as_tensor(message, group.device), transfer.source_rank, _TAG).wait()
                route = _receive(group, transfer.source_rank, _ROUTE_BYTES)
            parent, children = _parse_route(route, group)
            leaving = _Window(group, lambda _: None)

            def relay(slot: Slot) -> None:
                if children:
                    leaving.add(slot, [group.send(slot.buffer, child, _TAG) for child in children])

            def read(size: int) -> bytes:
                data = _receive(group, parent, size)
                relay(Slot(as_tensor(data, group.device)))
                return data

            def accept(slot: Slot) -> None:
                relay(slot)
                incoming.accept(slot)

            incoming = Incoming(transfer, read, into, in_place)
            arriving = _Window(group, accept)
            # A relay needs more buffers: its children are still reading some when the next chunks arrive.
            for slot in incoming.slots(group.device, 2 * _BUFFERS - 1 if children else _BUFFERS):
                arriving.add(slot, [group.recv(slot.buffer, parent, _TAG)])
            arriving.drain()
            state = incoming.finish()
            leaving.drain()
            return state


def relay_tree(source: int, healers: Sequence[int], chunks: int) -> dict[int, list[int]]:
    """Give each rank its children.

    A chain takes about `chunks + healers` chunk times, and a binary tree, in which every link is shared,
    about twice `chunks`.
    """
    width = 1 if len(healers) <= chunks else 2
    ranks = [source, *healers]
    return {rank: ranks[width * place + 1 : width * (place + 1) + 1] for place, rank in enumerate(ranks)}


class _Window:
    """Messages in flight, in order. After `add`, fewer than `_BUFFERS` of them hold a staging buffer."""

    def __init__(self, group: Group, on_done: Callable[[Slot], None]) -> None:
        # Starting a gloo message contends with the thread that moves the bytes, so many are started at a time.
        # NCCL runs a rank's messages in order, so there each waiting receive would hold up a relay's sends.
        self._limit = 128 if group.device.type == "cpu" else 2
        self._on_done = on_done
        self._messages: deque[tuple[Slot, list[Pending]]] = deque()
        self._staged = 0

    def add(self, slot: Slot, operations: list[Pending]) -> None:
        self._messages.append((slot, operations))
        self._staged += slot.staged is not None
        self.drain(leave=self._limit // 2 if len(self._messages) >= self._limit else self._limit)

    def drain(self, leave: int = 0) -> None:
        while len(self._messages) > leave or self._staged >= _BUFFERS:
            slot, operations = self._messages.popleft()
            for operation in operations:
                operation.wait()
            self._staged -= slot.staged is not None
            self._on_done(slot)


def _ask_what_is_held(transfer: Transfer, state: dict[str, Any]) -> list[str]:
    if not frozen_tensors(state):
        return []
    group, answers = transfer.group, []
    for healer in transfer.destination_ranks:
        group.send(as_tensor(_ASK_FOR_HOLDINGS, group.device), healer, _TAG).wait()
    own = Holdings(transfer, state)  # The healers digest theirs meanwhile.
    for healer in transfer.destination_ranks:
        size, again = _SIZE.unpack(_receive(group, healer, _SIZE.size))
        if size != again or not 0 < size <= MAX_HOLDINGS_BYTES:
            raise PeerError(f"rank {healer} announced a list of frozen tensors of {size:,} bytes")
        answers.append(_receive(group, healer, size))
    return own.shared_with(answers)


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
