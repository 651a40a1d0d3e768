"""What groups over gloo promise beyond test_group_contract.py. This process is rank 0, and the others are real."""

import contextlib
import errno
import resource
import socket
import threading
import tomllib
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from lighthouse_client import ConfigurationError
from lighthouse_client.net import sealing
from lighthouse_client.net.address import split_address
from lighthouse_client.net.handshake import Ticket
from lighthouse_client.training.collectives import backend, gloo, gloo_store, small_sums
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.errors import PeerError
from tests.training.members import (
    HOST,
    LARGE,
    SMALL,
    Member,
    abort,
    group_threads,
    join,
    publish_early,
    reduce,
    running_cluster,
    wait_until,
)

CPU = torch.device("cpu")


def test_members_connect_over_ipv6():
    with running_cluster("::1") as cluster:
        cluster.form(cluster.member(), cluster.member())
        assert cluster.everyone(reduce) == [6, 6, 6]


def exchange(own: Any) -> list[float]:
    received = [torch.zeros(3), torch.zeros(3), torch.zeros(0)]
    pendings = [own.group.recv(tensor, 0, tag) for tensor, tag in zip(received, (2, 1, 1), strict=True)]
    own.group.send(torch.tensor([9.0]), 0, 1).wait()
    for pending in pendings:
        pending.wait()
    return [received[0][0].item(), received[1][0].item()]


def test_messages_are_matched_by_tag_and_cross_without_deadlock(cluster):
    group = cluster.form(other := cluster.member())
    other.begin(exchange)
    reply = group.recv(answer := torch.zeros(1), 1, 1)
    for tensor, tag in ((torch.full((3,), 1.0), 1), (torch.zeros(0), 1), (torch.full((3,), 2.0), 2)):
        group.send(tensor, 1, tag).wait()
    reply.wait()
    assert (answer.item(), other.result()) == (9, [2, 1])


def echo(own: Any, times: int) -> None:
    for _ in range(times):
        own.group.recv(tensor := torch.zeros(1), 0, 0).wait()
        own.group.send(tensor, 0, 0).wait()


def test_messages_share_their_threads_since_torch_keeps_memory_for_each(cluster, monkeypatch):
    threads, finish = set(), gloo._Message.finish
    monkeypatch.setattr(gloo._Message, "finish", lambda each: threads.add(threading.current_thread()) or finish(each))
    group = cluster.form(other := cluster.member())
    other.begin(echo, 50)
    for number in range(50):
        group.send(torch.tensor([float(number)]), 1, 0).wait()
        group.recv(answer := torch.zeros(1), 1, 0).wait()
        assert answer.item() == number
    assert len(threads) <= 2, "one for each direction"
    group.close()
    wait_until(lambda: not any(thread.is_alive() for thread in threads))


def test_a_group_of_one_needs_no_network():
    group = Group(Ticket("not an address", ""), "alone", 0, 1, host="nor a host", device=CPU)
    group.connect()
    group.all_reduce(tensor := torch.ones(2)).wait()
    assert tensor.tolist() == [1, 1]
    group.close()
    with pytest.raises(PeerError, match="closed"):
        group.all_reduce(tensor).wait()


def test_the_first_abort_is_final_even_before_connecting(cluster):
    group = cluster.invite(absent=1)
    group.abort("first")
    group.abort("second")
    assert group.failure == "first"
    pending = group.all_reduce(torch.ones(1))
    for call in (group.connect, pending.wait, pending.wait):
        with pytest.raises(PeerError, match="first"):
            call()


def start_a_large_sum(own: Any) -> None:
    own.pending = own.group.all_reduce(torch.ones(LARGE))


@pytest.mark.parametrize("fault", [Member.freeze, Member.kill])
def test_a_member_lost_after_it_gave_gloo_its_address(cluster, monkeypatch, fault):
    monkeypatch.setattr(gloo, "CONNECT_TIMEOUT_S", 0.5)
    # Which side dials depends on the ports, so try until both cases are all but certain.
    for _ in range(6):
        group = cluster.form(victim := cluster.member())
        publish_early(cluster, group)
        victim.call(start_a_large_sum)
        wait_until(lambda group=group: cluster.server.get(f"{group._name}/all/0/1"))
        fault(victim)
        pending = group.all_reduce(torch.ones(LARGE))
        if fault is Member.freeze:
            threading.Timer(0.05, group.abort, ["the quorum is broken"]).start()
        with pytest.raises(PeerError):
            pending.wait()
    wait_until(lambda: group_threads() == 0)


def test_small_sums_need_no_gloo_group_and_a_message_needs_one_only_at_its_two_ends(cluster):
    group = cluster.form(receiver := cluster.member(), cluster.member())
    assert cluster.everyone(reduce) == [6, 6, 6]
    assert cluster.everyone(gloo_groups) == [0, 0, 0]
    receiver.begin(receive_one)
    group.send(torch.tensor([7.0]), 1, 0).wait()
    assert receiver.result() == 7
    assert cluster.everyone(gloo_groups) == [1, 1, 0]


def gloo_groups(own: Any) -> int:
    return len(own.group._backend._parts)


def receive_one(own: Any) -> float:
    own.group.recv(tensor := torch.zeros(1), 0, 0).wait()
    return tensor.item()


def test_small_sums_of_different_sizes_fail_and_say_so(cluster):
    group = cluster.form(other := cluster.member())
    other.begin(reduce, 5)
    with pytest.raises(PeerError, match="rank 1 sums a tensor of another size"):
        group.all_reduce(torch.ones(4)).wait()
    with pytest.raises(PeerError):
        other.result()


def test_a_stranger_at_the_listener_is_not_taken_for_a_member(cluster):
    group = Group(cluster.server.ticket, "scanned", 0, 2, host=HOST, device=CPU)
    with ThreadPoolExecutor() as pool, contextlib.closing(group):
        connecting = pool.submit(group.connect)
        wait_until(lambda: cluster.server.get("scanned/tree/0"))
        for words in (b"", b"GET / HTTP/1.1\r\n\r\n"):
            with socket.create_connection(split_address(cluster.server.get("scanned/tree/0").decode())) as stranger:
                stranger.sendall(words)
        (other := cluster.member()).call(join, cluster.server.ticket, "scanned", 1, 2, HOST, "cpu")
        connecting.result()
        other.begin(reduce)
        assert reduce(types.SimpleNamespace(group=group)) == other.result() == 3


@pytest.mark.parametrize("call", ["accept", "dup"])
def test_a_connection_that_cannot_be_taken_fails_the_member_that_made_it(cluster, monkeypatch, call):
    real = getattr(socket.socket, call)

    def out_of_descriptors(self):
        if threading.current_thread().name == "lighthouse-tree":
            raise OSError(errno.EMFILE, "Too many open files")
        return real(self)

    monkeypatch.setattr(socket.socket, call, out_of_descriptors)
    monkeypatch.setattr(small_sums, "CONNECT_TIMEOUT_S", 0.3)
    parent, child = (Group(cluster.server.ticket, "late", rank, 2, host=HOST, device=CPU) for rank in (0, 1))
    with ThreadPoolExecutor() as pool, contextlib.closing(parent), contextlib.closing(child):
        pool.submit(parent.connect)
        assert isinstance(pool.submit(child.connect).exception(timeout=60), PeerError)


def listening_ports(own: Any) -> set[int]:
    return {each.laddr.port for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN}


def test_gloo_listens_only_once_all_have_come_and_takes_no_connection_afterwards(cluster):
    group = cluster.form(other := cluster.member())
    before = other.call(listening_ports)
    other.call(start_a_large_sum)
    wait_until(lambda: cluster.server.get(f"{group._name}/all/present-1") is not None)
    assert other.call(listening_ports) == before
    group.all_reduce(torch.ones(LARGE)).wait()
    (port,) = other.call(listening_ports) - before
    with pytest.raises(TimeoutError):
        socket.create_connection((HOST, port), timeout=0.2)
    assert cluster.everyone(partial(reduce, size=LARGE)) == [3, 3]


def test_a_system_without_socket_filters_trains_and_is_warned_of(cluster, monkeypatch, caplog):
    gloo._warn_of_open_listener.cache_clear()
    monkeypatch.setattr(sealing, "_SO_ATTACH_FILTER", 9999)
    cluster.form(cluster.member())
    assert cluster.everyone(partial(reduce, size=LARGE)) == [3, 3]
    assert "guard it with a firewall" in caplog.text


def test_a_group_raises_the_limit_on_open_files_for_its_members(cluster):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
    try:
        cluster.form(cluster.member())
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 1016
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_small_sum_that_is_interrupted_in_its_work_never_passes_for_done(cluster, monkeypatch):
    group = cluster.form(cluster.member())
    monkeypatch.setattr(small_sums, "_receive", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        group.all_reduce(torch.ones(4))
    with pytest.raises(PeerError, match="interrupted"):
        group.all_reduce(torch.ones(4)).wait()


def test_an_abort_releases_the_other_members(cluster):
    group = cluster.form(other := cluster.member())
    pendings = [group.all_reduce(torch.ones(4)), group.recv(torch.ones(4), 1, 0), group.send(torch.ones(4), 1, 0)]
    other.call(abort)
    for pending in pendings:
        with pytest.raises(PeerError):
            pending.wait()


def reduce_and_close(own: Any, size: int) -> float:
    total = reduce(own, size)
    own.group.close()
    return total


@pytest.mark.parametrize("size", [SMALL, 100_000, LARGE])
def test_a_member_that_closes_after_a_collective_does_not_fail_it_for_the_others(cluster, size):
    others = [cluster.member(), cluster.member()]
    for _ in range(10):
        group = cluster.form(*others)
        for member in others:
            member.begin(reduce_and_close, size)
        group.all_reduce(torch.ones(size)).wait()
        group.close()
        assert [member.result() for member in others] == [6, 6]


def test_the_declared_range_of_torch_is_the_one_that_is_not_warned_of(caplog):
    declared = tomllib.loads((Path(__file__).parents[2] / "client/pyproject.toml").read_text())
    requirement = Requirement(declared["project"]["optional-dependencies"]["torch"][0])
    for version in ("2.9.1", "2.10.0+cu128", "2.14.1", "2.15.0", "3.0.0"):
        caplog.clear()
        backend.warn_of_untested_torch.__wrapped__(version)
        assert (f"supports torch 2.10 to 2.14, and this is torch {version}" in caplog.text) != (
            version in requirement.specifier
        )


def test_a_gloo_with_other_private_names_is_named_and_not_retried(cluster, monkeypatch):
    gloo.check_gloo.cache_clear()
    monkeypatch.setattr(dist, "ProcessGroupGloo", type("NewerGloo", (), {}))
    with pytest.raises(ConfigurationError, match=r"gloo of torch .* '_Options'.* Install torch 2.10 to 2.14"):
        cluster.invite(absent=1).connect()


def test_addresses_in_another_layout_are_warned_of(caplog):
    gloo_store._warn_of_unknown_layout.cache_clear()
    assert gloo_store.MemberAddress.parse(b"tcp://somewhere:1") is None
    assert "cannot read" in caplog.text
