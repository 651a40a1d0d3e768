"""The contract of a transport, run against both. This process is rank 0; the others are real processes."""

import dataclasses
import http.client
import itertools
import json
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import torch

from lighthouse_client.net.handshake import Ticket
from lighthouse_client.net.listener import Listener
from lighthouse_client.net.sockets import Dialer
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.errors import PeerError, StateError
from lighthouse_client.training.state.tree import tensors_by_path
from lighthouse_client.training.transport import CheckpointTransport, HTTPTransport, ProcessGroupTransport, Transfer
from lighthouse_client.training.transport.process_group import relay_tree
from lighthouse_client.training.transport.stream import Outgoing
from tests.training.members import HOST, Cluster, Member, running_cluster
from tests.training.states import assert_same, oddities, training_state

QUORUM_ID, STEP = 7, 11


@pytest.fixture(params=[ProcessGroupTransport, HTTPTransport])
def transport(request: pytest.FixtureRequest) -> Iterator[CheckpointTransport]:
    opened = request.param()
    opened.open(HOST)
    yield opened
    opened.close()


def mixed_state(seed: int) -> dict[str, Any]:
    state = {**training_state(seed, steps=seed), "odd": oddities(seed)}
    state["large"] = [torch.randn(300_001), torch.randn(701, 403).T, torch.randn(2, 5, 300, 101).permute(0, 2, 3, 1)]
    state["small"] = [torch.randn(999) for _ in range(400)]
    return state


def large_state(seed: int) -> dict[str, Any]:
    return {"model": {"weight": torch.full((8 << 20,), float(seed))}}


def transfer_for(group: Group, source: int, metadata: str, *destinations: int, **changes: Any) -> Transfer:
    transfer = Transfer(group, QUORUM_ID, STEP, source, metadata, destinations, lambda _: None, lambda: None)
    return dataclasses.replace(transfer, **changes)


def open_transport(own: Any, kind: type[CheckpointTransport], host: str) -> str:
    own.transport = kind()
    own.transport.open(host)
    return own.transport.metadata()


def send(own: Any, make: Callable[[int], Any], halt: signal.Signals | None = None) -> int:
    moved, messages = [], Outgoing.messages

    def halting(*arguments: Any) -> Iterator[Any]:
        """Progress would be too late a sign: by the first report, gloo may have sent everything."""
        yield from itertools.islice(messages(*arguments), 5)
        os.kill(os.getpid(), halt)

    if halt:
        Outgoing.messages = halting
    state = make(2)
    own.transport.send(transfer_for(own.group, own.group.rank, "", 0, on_progress=moved.append), state)
    # Whatever happens to the state from now on must not reach the healer.
    if make is large_state:
        state["model"]["weight"].zero_()
    return sum(moved)


def receive(own: Any, metadata: str, make: Callable[[int], Any], halt: signal.Signals | None = None) -> None:
    transfer = transfer_for(own.group, 0, metadata, own.group.rank)
    if halt:
        transfer = dataclasses.replace(transfer, on_progress=lambda _: os.kill(os.getpid(), halt))
    assert_same(own.transport.receive(transfer, make(0), in_place=True), make(2))


def with_source(cluster: Cluster, transport: CheckpointTransport, **changes: Any) -> tuple[Member, Transfer]:
    source = cluster.member()
    group = cluster.form(source)
    return source, transfer_for(group, 1, source.call(open_transport, type(transport), cluster.host), 0, **changes)


def with_healers(cluster: Cluster, transport: CheckpointTransport, count: int) -> tuple[list[Member], Transfer]:
    healers = [cluster.member() for _ in range(count)]
    group = cluster.form(*healers)
    for healer in healers:
        healer.call(open_transport, type(transport), HOST)
    return healers, transfer_for(group, 0, transport.metadata(), *range(1, count + 1))


def test_a_state_lands_in_place_and_what_the_healer_lacks_is_allocated(cluster, transport):
    into, moved, intact_at_overwrite = mixed_state(0), [], []

    def on_overwrite() -> None:
        assert_same(into, mixed_state(0))
        intact_at_overwrite.append(True)

    source, transfer = with_source(cluster, transport, on_progress=moved.append, on_overwrite=on_overwrite)
    source.begin(send, mixed_state)
    state = transport.receive(transfer, into, in_place=True)

    assert_same(state, mixed_state(2))
    for key in ("model", "large", "small"):
        assert_same(into[key], state[key])
    assert state["model"]["3.weight"] is state["model"]["4.weight"]
    assert state["optimizer"]["state"][0]["exp_avg"].is_contiguous(memory_format=torch.channels_last)
    assert intact_at_overwrite == [True]
    assert source.result() >= sum(moved) > sum(tensor.nbytes for tensor in into["large"])
    assert len(moved) < len(into["small"]) / 5, "small tensors must share chunks"
    assert len(transfer.source_metadata) < 1000


def test_a_staged_state_leaves_the_healers_own_untouched(cluster, transport):
    source, transfer = with_source(cluster, transport, on_overwrite=lambda: pytest.fail("nothing is overwritten"))
    source.begin(send, mixed_state)
    into = mixed_state(0)
    state = transport.receive(transfer, into, in_place=False)
    assert_same(state, mixed_state(2))
    assert_same(into, mixed_state(0))


def with_frozen(seed: int, *, edited: str = "") -> dict[str, Any]:
    """Only "adapter" depends on the seed. An edit swaps two rows, which the quick checksum can miss."""
    model = {name: torch.arange(2042.0 * 100).view(100, -1) + ord(name) for name in "ab"}
    model |= {"tied": model["a"], "adapter": torch.full((10,), float(seed))}
    if edited:
        model[edited][:2] = model[edited][:2].flip(0)
    return {"model": model, "frozen": ["a", "b", "tied"]}


@pytest.mark.parametrize("in_place", [True, False])
def test_frozen_tensors_travel_only_if_the_healers_differ(cluster, transport, in_place):
    moved = []
    source, transfer = with_source(cluster, transport, on_progress=moved.append)
    tensor_bytes = with_frozen(0)["model"]["a"].nbytes
    for edited, sent in (("", 0), ("a", 1), ("b", 1)):
        moved.clear()
        into = with_frozen(0, edited=edited)
        source.begin(send, with_frozen)
        assert_same(transport.receive(transfer, into, in_place=in_place), with_frozen(2))
        source.result()
        assert sent * tensor_bytes < sum(moved) < sent * tensor_bytes + 1000
        assert_same(into, with_frozen(2) if in_place else with_frozen(0, edited=edited))


def test_healers_that_hold_different_frozen_tensors_are_served_together(cluster, transport):
    healers, transfer = with_healers(cluster, transport, 2)
    for healer, edited in zip(healers, ("", "b"), strict=True):
        healer.begin(receive_frozen, transfer.source_metadata, edited)
    transport.send(transfer, with_frozen(2))
    for healer in healers:
        healer.result()


def receive_frozen(own: Any, metadata: str, edited: str) -> None:
    receive(own, metadata, lambda seed: with_frozen(seed, edited="" if seed else edited))


def no_tensors(seed: int) -> dict[str, Any]:
    return {"seed": seed}


def test_one_group_carries_several_transfers_and_then_a_collective(cluster, transport):
    source, transfer = with_source(cluster, transport)
    for make in (no_tensors, large_state, no_tensors):
        source.begin(send, make)
        assert_same(transport.receive(transfer, make(0), in_place=True), make(2))
        source.result()
    source.begin(add_one)
    total = torch.ones(1)
    transfer.group.all_reduce(total).wait()
    assert total == 2


def add_one(own: Any) -> None:
    own.group.all_reduce(torch.ones(1)).wait()


def test_ipv6_only(transport):
    with running_cluster("::1") as cluster:
        source, transfer = with_source(cluster, transport)
        source.begin(send, no_tensors)
        assert transport.receive(transfer, {}, in_place=True) == {"seed": 2}


@pytest.mark.parametrize("make", [mixed_state, no_tensors])
def test_many_healers_are_served_together(cluster, transport, make):
    healers, transfer = with_healers(cluster, transport, 4)
    for healer in healers:
        healer.begin(receive, transfer.source_metadata, make)
    transport.send(transfer, make(2))
    for healer in healers:
        healer.result()


@pytest.mark.parametrize("chunks", [0, 1000])
def test_the_relay_tree_reaches_each_healer_once_and_spares_the_source(chunks):
    healers = [rank for rank in range(100) if rank != 40]
    children = relay_tree(40, healers, chunks)
    reached, level, depth = [], [40], 0
    while level := [child for parent in level for child in children[parent]]:
        reached, depth = reached + level, depth + 1
    assert sorted(reached) == healers
    assert (len(children[40]), depth) == ((1, 99) if chunks else (2, 6))


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ({"weight": torch.zeros(3)}, r"state\['model'\]\['weight'\] is torch.float32 \(8388608,\) at the source"),
        ({"weight": torch.zeros(1, dtype=torch.half).expand(8 << 20)}, "but torch.float16"),
        ({}, r"\['weight'\] exists at the source"),
        ({**large_state(0)["model"], "bias": torch.zeros(1)}, r"\['bias'\] exists in this replica"),
    ],
    ids=["shape", "dtype", "missing", "extra"],
)
def test_another_model_is_refused_before_anything_is_overwritten(cluster, transport, model, complaint):
    source, transfer = with_source(cluster, transport, on_overwrite=lambda: pytest.fail("nothing is overwritten"))
    source.begin(send, large_state)
    with pytest.raises(StateError, match=complaint):
        transport.receive(transfer, {"model": model}, in_place=True)
    assert not any(tensor.any() for _, tensor in tensors_by_path(model))
    with pytest.raises(PeerError):
        source.result()


def test_a_state_that_cannot_be_sent_is_named_and_fails_the_group(cluster, transport):
    _, transfer = with_healers(cluster, transport, 1)
    with pytest.raises(StateError, match=r"state\['lock'\]"):
        transport.send(transfer, {"lock": threading.Lock()})
    assert transfer.group.failure


def test_the_state_of_another_step_is_refused(cluster, transport):
    source, transfer = with_source(cluster, transport, step=STEP + 1)
    source.begin(send, large_state)
    with pytest.raises(PeerError):
        transport.receive(transfer, large_state(0), in_place=True)


def test_a_source_killed_in_mid_transfer(cluster, transport):
    source, transfer = with_source(cluster, transport)
    source.begin(send, large_state, signal.SIGKILL)
    with pytest.raises(PeerError):
        transport.receive(transfer, large_state(0), in_place=True)


def test_a_source_frozen_in_mid_transfer_is_left_on_abort(cluster, transport):
    source, transfer = with_source(cluster, transport)
    source.begin(send, large_state, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        receiving = pool.submit(transport.receive, transfer, large_state(0), in_place=True)
        source.wait_frozen()
        transfer.group.abort("the source is silent")
        with pytest.raises(PeerError, match="the source is silent"):
            receiving.result()


def test_a_healer_killed_in_mid_transfer(cluster, transport):
    (healer,), transfer = with_healers(cluster, transport, 1)
    healer.begin(receive, transfer.source_metadata, large_state, signal.SIGKILL)
    with pytest.raises(PeerError):
        transport.send(transfer, large_state(2))


def test_a_healer_frozen_in_mid_transfer_is_left_on_abort(cluster, transport):
    (healer,), transfer = with_healers(cluster, transport, 1)
    healer.begin(receive, transfer.source_metadata, large_state, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(transport.send, transfer, large_state(2))
        healer.wait_frozen()
        transfer.group.abort("the healer is silent")
        with pytest.raises(PeerError, match="the healer is silent"):
            sending.result()


def test_a_source_that_never_sends_is_left_on_abort(cluster, transport):
    _, transfer = with_source(cluster, transport)
    with ThreadPoolExecutor() as pool:
        receiving = pool.submit(transport.receive, transfer, {}, in_place=True)
        transfer.group.abort("gone")
        with pytest.raises(PeerError, match="gone"):
            receiving.result()


class DamagingGroup:
    """Stands between a transport and its real group, and flips a bit of the byte at `offset` of what is sent."""

    def __init__(self, group: Group, offset: int) -> None:
        self._group = group
        self._offset = offset

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def send(self, tensor: torch.Tensor, dst: int, tag: int) -> Any:
        if 0 <= self._offset < len(tensor):
            tensor = tensor.clone()
            tensor[self._offset] ^= 1
        self._offset -= len(tensor)
        return self._group.send(tensor, dst, tag)


def damaging_proxy(metadata: str, offset: int, *, cut: bool) -> Listener:
    def serve(healer: socket.socket) -> None:
        with Dialer(Ticket(**json.loads(metadata))).connection() as source:
            request, position = healer.recv(4096), 0
            source.sendall(request)
            while not (head := source.recv(len(b"HTTP/1.1 200"), socket.MSG_PEEK)).endswith(b"200"):
                assert head
                while not head.endswith(b"\r\n\r\n"):
                    head += source.recv(1)
                source.sendall(request)
            while data := bytearray(source.recv(1 << 20)):
                if position <= offset < position + len(data):
                    if cut:
                        return
                    data[offset - position] ^= 1
                position += len(data)
                healer.sendall(data)

    return Listener(HOST, serve, name="proxy")


def through(proxy: Listener) -> str:
    return json.dumps(proxy.ticket._asdict())


@pytest.mark.parametrize("offset", [60, 130, 20_000_000], ids=["preamble", "skeleton", "tensor"])
def test_a_changed_bit_is_noticed(cluster, transport, offset):
    (healer,), transfer = with_healers(cluster, transport, 1)
    metadata, proxy = transfer.source_metadata, None
    if isinstance(transport, HTTPTransport):
        proxy = damaging_proxy(metadata, offset, cut=False)
        metadata = through(proxy)
    else:
        transfer = dataclasses.replace(transfer, group=DamagingGroup(transfer.group, offset - 20))
    with ThreadPoolExecutor() as pool:
        pool.submit(transport.send, transfer, large_state(2))
        try:
            with pytest.raises(PeerError, match="damaged on the way"):
                healer.call(receive, metadata, large_state)
        finally:
            transfer.group.close()
            if proxy:
                proxy.close()


only_http = pytest.mark.parametrize("transport", [HTTPTransport], indirect=True)


@only_http
def test_a_cut_stream_fails_both_sides(cluster, transport):
    (healer,), transfer = with_healers(cluster, transport, 1)
    proxy = damaging_proxy(transfer.source_metadata, 5_000_000, cut=True)
    healer.begin(receive, through(proxy), large_state)
    with pytest.raises(PeerError):
        transport.send(transfer, large_state(2))
    with pytest.raises(PeerError, match="cut short"):
        healer.result()
    proxy.close()


@only_http
def test_http_serves_only_the_right_request_and_only_during_send(cluster, transport):
    (healer,), transfer = with_healers(cluster, transport, 1)
    metadata = json.loads(transfer.source_metadata)

    def status(path: str, secret: str = metadata["secret"]) -> int:
        connection = http.client.HTTPConnection("source")
        connection.sock = Dialer(Ticket(metadata["address"], secret)).connection()
        connection.request("GET", path)
        code = connection.getresponse().status
        connection.close()
        return code

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(transport.send, transfer, no_tensors(2))
        try:
            while (answer := status(f"/state/{QUORUM_ID}/{STEP + 1}/1")) == 503:
                pass
            assert answer == 404
            with pytest.raises(PermissionError):
                status(f"/state/{QUORUM_ID}/{STEP}/1", "wrong é")
            assert status(f"/state/{QUORUM_ID}/{STEP}/2") == 404
            assert status(f"/state/{QUORUM_ID - 1}/{STEP}/1") == 410
            assert status("/") == 404
            healer.call(receive, transfer.source_metadata, no_tensors)
            sending.result()
        finally:
            transfer.group.close()
    assert status(f"/state/{QUORUM_ID}/{STEP}/1") == 503


@only_http
def test_http_ignores_proxy_settings(cluster, transport, monkeypatch):
    proxy = Listener(HOST, lambda _: None, name="proxy")
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://{proxy.ticket.address}")
    monkeypatch.setenv("no_proxy", "")
    source, transfer = with_source(cluster, transport)
    source.begin(send, no_tensors)
    assert transport.receive(transfer, {}, in_place=True) == {"seed": 2}
    proxy.close()


@only_http
def test_a_source_with_another_transport_is_named(cluster, transport):
    with pytest.raises(PeerError, match="the same transport"):
        transport.receive(transfer_for(cluster.form(), 1, "", 0), {}, in_place=True)
