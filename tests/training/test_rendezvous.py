import contextlib
import math
import os
import signal
import socket
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from lighthouse_client.net import listener
from lighthouse_client.net.handshake import Ticket
from lighthouse_client.net.sockets import Dialer
from lighthouse_client.training.collectives import rendezvous
from lighthouse_client.training.collectives.rendezvous import RendezvousClient, RendezvousServer, RendezvousStore
from lighthouse_client.training.driver.link.relay import Follower
from lighthouse_client.training.errors import PeerError
from tests.training.members import HOST, wait_until


@pytest.fixture
def server() -> Iterator[RendezvousServer]:
    with contextlib.closing(RendezvousServer(HOST)) as running:
        yield running


@pytest.fixture
def client(server) -> Iterator[RendezvousClient]:
    with contextlib.closing(RendezvousClient(server.ticket)) as connected:
        yield connected


def test_values_are_shared_between_the_server_and_its_clients(server, client):
    assert (server.get("é"), client.wait("é", 0.01)) == (None, None)
    client.set("é", b"")
    server.set("large", large := bytes(range(256)) * 4096)
    assert (server.get("é"), client.wait("é", 0), client.wait("large", 0)) == (b"", b"", large)


def test_a_wait_ends_when_the_value_comes(server, client):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait, "key", math.inf)
        server.set("other", b"0")
        server.set("key", b"1")
        assert waiting.result() == b"1"


@pytest.mark.parametrize("call", [lambda c: c.wait("key", math.inf), lambda c: c.set("key", b"")], ids=["wait", "set"])
def test_an_abort_ends_a_call_to_a_frozen_server_and_all_later_ones(call):
    with socket.create_server((HOST, 0)) as frozen, ThreadPoolExecutor() as pool:
        client = RendezvousClient(Ticket(f"{HOST}:{frozen.getsockname()[1]}", ""))
        calling = pool.submit(call, client)
        with frozen.accept()[0] as connection:
            connection.recv(1)
            client.abort()
            for attempt in (calling.result, lambda: call(client)):
                with pytest.raises(PeerError, match="aborted"):
                    attempt()


def test_a_wait_on_a_frozen_server_keeps_its_timeout(monkeypatch):
    monkeypatch.setattr(rendezvous, "_REPLY_GRACE_S", 0.01)
    with socket.create_server((HOST, 0)) as frozen:
        assert RendezvousClient(Ticket(f"{HOST}:{frozen.getsockname()[1]}", "")).wait("key", 0.01) is None


def test_a_key_that_is_left_for_the_hang_up_is_set_after_the_connections_other_keys(server, client):
    client.set_on_hang_up("gone")
    client.set("left", b"")
    assert (server.get("left"), server.get("gone")) == (b"", None)
    client.close()
    wait_until(lambda: server.get("gone") == b"")


def serve(own):
    own.server = RendezvousServer(HOST)
    return own.server.ticket


def holds(own, key):
    return own.server.get(key) is not None


def test_a_ranks_goodbye_reaches_a_rank_0_that_is_held_up(cluster):
    leader = cluster.member()
    follower = Follower(leader.call(serve), 1, 1, lambda: None)
    wait_until(lambda: leader.call(holds, "rank/1"))
    leader.freeze()
    follower.close()
    os.kill(leader.process.pid, signal.SIGCONT)
    wait_until(lambda: leader.call(holds, "gone/1/1"))
    assert leader.call(holds, "left/1/1")


def test_without_the_secret_nothing_is_read_or_written(server):
    server.set("key", b"value")
    stranger = RendezvousClient(server.ticket._replace(secret="a guess"))
    for call in (lambda: stranger.wait("key", 0), lambda: stranger.set("key", b"other")):
        with pytest.raises(PeerError, match="another secret") as caught:
            call()
        assert "a guess" not in str(caught.value)
    assert server.get("key") == b"value"


def test_closing_the_server_fails_its_waiters(server, client):
    client.set("connected", b"")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait, "key", math.inf)
        server.close()
        with pytest.raises(PeerError):
            waiting.result()


@pytest.mark.parametrize("address", ["", "no-port", f"{HOST}:99999"])
def test_a_bad_address_is_a_peers_fault(address):
    with pytest.raises(PeerError, match="host:port"):
        RendezvousClient(Ticket(address, "")).set("key", b"")


def test_the_oldest_keys_make_room(server):
    for number in range(rendezvous.MAX_KEYS + 1):
        server.set(str(number), b"x")
    assert (server.get("0"), server.get("1")) == (None, b"x")
    large = bytes(rendezvous.MAX_VALUE_BYTES)
    for number in range(rendezvous.MAX_STORED_BYTES // len(large) + 1):
        server.set(f"large {number}", large)
    assert (server.get("large 0"), server.get("large 1")) == (None, large)
    with pytest.raises(ValueError, match="value"):
        server.set("key", large + b"x")


@pytest.mark.parametrize("request_", [b"GET / HTTP/1.1", struct.pack("!4sHII", b"LHs1", 1, 2**32 - 1, 0)])
def test_a_bad_request_costs_only_its_connection(server, client, request_):
    with Dialer(server.ticket).connection() as caller:
        caller.sendall(request_)
        assert caller.recv(1) == b""
    client.set("key", b"value")


def test_connections_past_the_limit_are_turned_away(monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 1)
    with (
        contextlib.closing(RendezvousServer(HOST)) as server,
        contextlib.closing(RendezvousClient(server.ticket)) as c,
    ):
        c.set("key", b"")
        with pytest.raises(PeerError):
            RendezvousClient(server.ticket).set("key", b"")


def test_torch_can_use_the_store_and_its_check_needs_no_server(server, client):
    store = RendezvousStore(client, "group")
    through_torch = dist.PrefixStore("0", store)
    through_torch.set("key", b"\xff")
    server.set("group/0/other", b"1")
    assert (server.get("group/0/key"), through_torch.get("other")) == (b"\xff", b"1")
    server.close()
    assert through_torch.check(["key"])
    assert not through_torch.check(["absent"])
