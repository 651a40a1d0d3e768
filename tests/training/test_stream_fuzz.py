"""Whatever arrives, the decoder gives a state, a PeerError or a StateError. Seeds replay."""

import contextlib
import io
import json
import random
import zlib
from typing import Any

import pytest
import torch

from lighthouse_client.net.handshake import Ticket
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.errors import PeerError, StateError
from lighthouse_client.training.state.tensors import CPU
from lighthouse_client.training.state.tree import split_state, tensor_specs
from lighthouse_client.training.transport import Transfer
from lighthouse_client.training.transport.stream import PREAMBLE_BYTES, Incoming, Outgoing, Preamble
from tests.training.states import assert_same, oddities

TRANSFER = Transfer(
    Group(Ticket("", ""), "", 0, 1, host="", device=CPU), 1, 2, 0, "", (0,), lambda _: None, lambda: None
)
STATE = {"model": {"weight": torch.ones(2, 3)}, "odd": oddities(1)}
STREAM = b"".join(slot.buffer.numpy().tobytes() for slot in Outgoing(TRANSFER, STATE).messages(CPU, 1))
SKELETON = json.dumps(split_state(STATE)[0])

JUNK = [
    *(None, True, -1, 0, 1, 3, 2**31, 2**62, 10**30, 0.5, "", "x", "|O8", "<U999999999", "qint8", "int4", "bits8"),
    *([], {}, [[]], [0] * 70, [2**40, 2**40], [2**62, 0], ["tensor", 0, None], ["tensor", -1, None]),
    *(["tensor", 0, [0, [["Shard", 0]], [2], [1]]], ["set", [["list", []]]], ["deque", [], -1], ["device", "no"]),
    *(["defaultdict", [], "eval"], ["numpy_array", 0, "|O", [3]], ["numpy_scalar", "<f8", ""], ["Size", ["x"]]),
]


def decode(stream: bytes) -> dict[str, Any]:
    source = io.BytesIO(stream)

    def read(size: int) -> bytes:
        if len(data := source.read(size)) < size:
            raise PeerError("cut short")
        return data

    incoming = Incoming(TRANSFER, read, {"model": {"weight": torch.zeros(2, 3)}}, True)
    for slot in incoming.slots(CPU, 1):
        slot.buffer.numpy().data[:] = read(len(slot.buffer))
        incoming.accept(slot)
    return incoming.finish()


def sealed(text: bytes, tensor_bytes: int) -> bytes:
    """A stream whose checks all pass, as far as the skeleton."""
    rest = STREAM[PREAMBLE_BYTES + Preamble.parse(STREAM[:PREAMBLE_BYTES], TRANSFER).skeleton_bytes :]
    return Preamble(1, 2, tensor_bytes, len(text), zlib.crc32(text)).pack() + text + rest


def places(node: Any) -> list[tuple[Any, Any]]:
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [place for key in keys for place in ((node, key), *places(node[key]))]


def test_the_undamaged_stream_decodes():
    assert_same(decode(STREAM), STATE)


def test_every_cut_and_every_changed_byte_is_a_peer_error():
    rng = random.Random(0)
    for position in [*range(PREAMBLE_BYTES), *rng.sample(range(len(STREAM)), 100), *range(-4, 0)]:
        changed = bytearray(STREAM)
        changed[position] ^= rng.randrange(1, 256)
        for stream in (bytes(changed), STREAM[:position]):
            with pytest.raises(PeerError):
                decode(stream)


@pytest.mark.parametrize("seed", range(4))
def test_a_mutated_skeleton_with_valid_checksums(seed):
    rng = random.Random(seed)
    for _ in range(150):
        skeleton = json.loads(SKELETON)
        for parent, key in rng.sample(places(skeleton), rng.randint(1, 2)):
            parent[key] = rng.choice(JUNK)
        size = 0
        with contextlib.suppress(StateError):
            size = sum(spec.nbytes for spec in tensor_specs(skeleton)) % 2**64
        with contextlib.suppress(PeerError, StateError):
            decode(sealed(json.dumps(skeleton).encode(), size))


@pytest.mark.parametrize("text", [b"\xff", b"[" * 100_000, b"1" * 10_000, b"null", b"{}", b'{"format": 1}'], ids=len)
def test_a_skeleton_that_is_none(text):
    with pytest.raises((PeerError, StateError)):
        decode(sealed(text, 0))


def test_a_header_cannot_ask_for_more_memory_than_there_is():
    with pytest.raises(PeerError, match="announced"):
        decode(Preamble(1, 2, 0, 2**32 - 1, 0).pack())
    skeleton = json.loads(SKELETON)
    skeleton["tensors"].append(["uint8", [2**50], True, [0]])
    with pytest.raises(StateError, match="more than it has"):
        decode(sealed(json.dumps(skeleton).encode(), sum(spec.nbytes for spec in tensor_specs(skeleton))))
