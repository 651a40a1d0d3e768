"""The byte stream that both transports carry: preamble, skeleton, chunks, trailer.

The preamble checks itself and the skeleton, and those two fix the size of everything after them. So damage
never makes a receiver expect a message of the wrong size. The trailer is the digest of all chunks.
The skeleton lists under "held" the frozen tensors that the healer has already, and the chunks leave those out.
"""

import json
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lighthouse_client.training.errors import PeerError, StateError
from lighthouse_client.training.state.frozen import frozen_tensors, strong_digests
from lighthouse_client.training.state.landing import prepare_landing
from lighthouse_client.training.state.tensor_bytes import digest, is_flat, read_bytes, write_bytes
from lighthouse_client.training.state.tensors import staging_buffer, synchronize
from lighthouse_client.training.state.tree import Path, split_state, tensor_leaves
from lighthouse_client.training.transport.base import Transfer

MAX_SKELETON_BYTES = 128 << 20
MAX_HOLDINGS_BYTES = 32 << 20
MIN_CHUNK_BYTES = 256 << 10
MAX_CHUNK_BYTES = 16 << 20

_MAGIC = b"LHSTATE1"
_FIELDS = struct.Struct("!8sQQQII")  # magic, quorum id, step, tensor bytes, skeleton bytes, the skeleton's CRC
_CRC = struct.Struct("!I")
PREAMBLE_BYTES = _FIELDS.size + _CRC.size
TRAILER_BYTES = _CRC.size


@dataclass(frozen=True)
class Preamble:
    quorum_id: int
    step: int
    tensor_bytes: int
    skeleton_bytes: int
    skeleton_crc: int

    def pack(self) -> bytes:
        fields = _FIELDS.pack(
            _MAGIC, self.quorum_id, self.step, self.tensor_bytes, self.skeleton_bytes, self.skeleton_crc
        )
        return fields + _CRC.pack(zlib.crc32(fields))

    @classmethod
    def parse(cls, data: bytes, transfer: Transfer) -> "Preamble":
        fields = data[: _FIELDS.size]
        if not data.startswith(_MAGIC) or data[_FIELDS.size :] != _CRC.pack(zlib.crc32(fields)):
            raise PeerError("the state's preamble was damaged on the way")
        preamble = cls(*_FIELDS.unpack(fields)[1:])
        if (preamble.quorum_id, preamble.step) != (transfer.quorum_id, transfer.step):
            raise PeerError(
                f"the source sent step {preamble.step} of quorum {preamble.quorum_id}, "
                f"not step {transfer.step} of quorum {transfer.quorum_id}"
            )
        if not 0 < preamble.skeleton_bytes <= MAX_SKELETON_BYTES:
            raise PeerError(f"the source announced a skeleton of {preamble.skeleton_bytes:,} bytes")
        return preamble


@dataclass(frozen=True)
class Chunk:
    """Part of one large tensor, or several small ones end to end."""

    pieces: list[tuple[torch.Tensor, int, int]]
    """A tensor, and the first byte and the end of its part."""
    size: int

    def view(self, device: torch.device) -> torch.Tensor | None:
        """The tensor's own memory, if the chunk can travel without a copy."""
        tensor, start, stop = self.pieces[0]
        if len(self.pieces) == 1 and tensor.device == device and is_flat(tensor):
            return read_bytes(tensor, start, stop)
        return None

    def gather(self, buffer: torch.Tensor) -> None:
        parts = [read_bytes(*piece) for piece in self.pieces]
        if all(part.device == buffer.device for part in parts):
            torch.cat(parts, out=buffer)
            return
        for part, place in zip(parts, buffer.split(list(map(len, parts))), strict=True):
            place.copy_(part)

    def scatter(self, buffer: torch.Tensor) -> None:
        places = buffer.split([stop - start for _, start, stop in self.pieces])
        for (tensor, start, _), place in zip(self.pieces, places, strict=True):
            write_bytes(tensor, start, place)


def chunk_bytes_for(total_bytes: int) -> int:
    """Small enough that the few chunks in flight are a small part of the state. Ends fall between elements."""
    return min(max(total_bytes // 48 // 4096 * 4096, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)


def plan_chunks(tensors: list[torch.Tensor]) -> Iterator[Chunk]:
    """Both sides derive the same chunks from the sizes alone."""
    limit = chunk_bytes_for(sum(tensor.nbytes for tensor in tensors))
    small: list[tuple[torch.Tensor, int, int]] = []
    small_bytes = 0
    for tensor in tensors:
        size = tensor.nbytes
        # From here up, a message of its own costs less than copying the tensor on both sides.
        if size >= min(limit, 1 << 20):
            for start in range(0, size, limit):
                stop = min(start + limit, size)
                yield Chunk([(tensor, start, stop)], stop - start)
        elif size:
            if small_bytes + size > min(limit, 4 << 20):
                yield Chunk(small, small_bytes)
                small, small_bytes = [], 0
            small.append((tensor, 0, size))
            small_bytes += size
    if small:
        yield Chunk(small, small_bytes)


@dataclass(frozen=True)
class Slot:
    """The memory that one message is sent from or received into."""

    buffer: torch.Tensor
    staged: Chunk | None = None
    """Set if `buffer` is one of the few staging buffers, which a later slot will use again."""


class _Staging:
    """Hands `count` buffers out in turn to the chunks that need one, and makes each when it is first needed."""

    def __init__(self, tensors: list[torch.Tensor], device: torch.device, count: int) -> None:
        self._size = chunk_bytes_for(sum(tensor.nbytes for tensor in tensors))
        self._pinned = any(tensor.is_cuda for tensor in tensors)
        self._device = device
        self._count = count
        self._buffers: list[torch.Tensor] = []

    def slot_for(self, chunk: Chunk) -> Slot:
        if (view := chunk.view(self._device)) is not None:
            return Slot(view)
        if len(self._buffers) < self._count:
            self._buffers.append(staging_buffer(self._size, self._device, pinned=self._pinned))
        else:
            self._buffers.append(self._buffers.pop(0))
        return Slot(self._buffers[-1][: chunk.size], chunk)


class Holdings:
    """The digests of one side's frozen tensors. What both sides hold alike is left out of the stream."""

    def __init__(self, transfer: Transfer, state: dict[str, Any]) -> None:
        self.digests = strong_digests(frozen_tensors(state), transfer.group.check)

    def pack(self) -> bytes:
        return json.dumps(self.digests, separators=(",", ":")).encode()

    def shared_with(self, healers: Iterable[bytes]) -> list[str]:
        """The keys under "model" that every healer holds, given what each has packed."""
        try:
            theirs = [dict(json.loads(packed)) for packed in healers]
        except (ValueError, TypeError, RecursionError):
            raise PeerError("a healer's list of frozen tensors was damaged on the way") from None
        return [key for key, digest in self.digests.items() if all(each.get(key) == digest for each in theirs)]


class Outgoing:
    """A state ready to be streamed, to any number of readers at once. `held` is from `Holdings.shared_with`."""

    def __init__(self, transfer: Transfer, state: dict[str, Any], held: Sequence[str] = ()) -> None:
        skeleton, self._tensors = split_state(state)
        if held:
            leaves = tensor_leaves(skeleton)
            left_out = {leaves["model", key].index for key in held}
            self._tensors = [tensor for index, tensor in enumerate(self._tensors) if index not in left_out]
            skeleton["held"] = list(held)
        self._skeleton = json.dumps(skeleton, separators=(",", ":"), allow_nan=False).encode()
        if len(self._skeleton) > MAX_SKELETON_BYTES:
            raise StateError(
                f"Apart from its tensors the state takes {len(self._skeleton):,} bytes, and the limit is "
                f"{MAX_SKELETON_BYTES:,}. Keep bulk data in tensors or numpy arrays."
            )
        self.tensor_bytes = sum(tensor.nbytes for tensor in self._tensors)
        self.size = PREAMBLE_BYTES + len(self._skeleton) + self.tensor_bytes + TRAILER_BYTES
        self._preamble = Preamble(
            transfer.quorum_id, transfer.step, self.tensor_bytes, len(self._skeleton), zlib.crc32(self._skeleton)
        )
        synchronize(self._tensors)

    def messages(self, device: torch.device, buffers: int) -> Iterator[Slot]:
        """Yield the stream's messages on `device`. Of the staged ones, only the last `buffers` are valid."""
        yield Slot(as_tensor(self._preamble.pack(), device))
        yield Slot(as_tensor(self._skeleton, device))
        staging = _Staging(self._tensors, device, buffers)
        value = 0
        for chunk in plan_chunks(self._tensors):
            slot = staging.slot_for(chunk)
            if slot.staged is not None:
                chunk.gather(slot.buffer)
            value = digest([slot.buffer], value)
            yield slot
        yield Slot(as_tensor(_CRC.pack(value), device))


class Incoming:
    """A state that is arriving. `read(size)` returns the next message that is not a chunk."""

    def __init__(self, transfer: Transfer, read: Callable[[int], bytes], into: dict[str, Any], in_place: bool) -> None:
        preamble = Preamble.parse(read(PREAMBLE_BYTES), transfer)
        text = read(preamble.skeleton_bytes)
        if zlib.crc32(text) != preamble.skeleton_crc:
            raise PeerError("the state's skeleton was damaged on the way")
        try:
            skeleton = json.loads(text)
        except (ValueError, RecursionError):
            raise PeerError("the state's skeleton is not JSON") from None
        held = _held_paths(skeleton, into)
        self._landing = prepare_landing(skeleton, into, in_place=in_place, device=transfer.group.device, held=held)
        if sum(tensor.nbytes for tensor in self._landing.tensors) != preamble.tensor_bytes:
            raise PeerError("the state's skeleton and preamble disagree on its size")
        if not isinstance(self._landing.state, dict):
            raise PeerError("the source sent something other than a dict")
        self._transfer = transfer
        self._read = read
        self._digest = 0

    def slots(self, device: torch.device, buffers: int) -> Iterator[Slot]:
        """Yield a slot for each chunk. At most `buffers` staged ones may be in use at a time."""
        tensors = self._landing.tensors
        synchronize(tensors)
        if self._landing.overwrites:
            self._transfer.on_overwrite()
        staging = _Staging(tensors, device, buffers)
        yield from map(staging.slot_for, plan_chunks(tensors))

    def accept(self, slot: Slot) -> None:
        """Take in a filled slot. Slots must come in order."""
        self._digest = digest([slot.buffer], self._digest)
        if slot.staged is not None:
            slot.staged.scatter(slot.buffer)
        self._transfer.on_progress(len(slot.buffer))

    def finish(self) -> dict[str, Any]:
        if self._read(TRAILER_BYTES) != _CRC.pack(self._digest):
            raise PeerError("the state's tensors were damaged on the way: the checksum differs")
        synchronize(self._landing.tensors)
        state: dict[str, Any] = self._landing.state
        return state


def _held_paths(skeleton: Any, into: dict[str, Any]) -> list[Path]:
    held, own = skeleton.get("held", []) if isinstance(skeleton, dict) else [], frozen_tensors(into)
    if not isinstance(held, list) or not all(isinstance(key, str) and key in own for key in held):
        raise PeerError("the source left out a tensor that this replica does not hold")
    return [("model", key) for key in held]


def as_tensor(data: bytes, device: torch.device) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
