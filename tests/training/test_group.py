"""What groups over gloo promise beyond test_group_contract.py. This process is rank 0, and the others are real."""

import contextlib
import ctypes
import errno
import gc
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import tomllib
import types
from collections.abc import Iterator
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
from lighthouse_client.net import sockets
from lighthouse_client.net.address import split_address
from lighthouse_client.training.collectives import backend, gloo, gloo_store, small_sums
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.rendezvous import RendezvousClient, RendezvousServer
from lighthouse_client.training.errors import PeerError
from tests.training.members import (
    HOST,
    LARGE,
    SMALL,
    Cluster,
    Member,
    abort,
    group_threads,
    join,
    reduce,
    running_cluster,
    wait_until,
)

CPU = torch.device("cpu")


@pytest.fixture
def cluster() -> Iterator[Cluster]:
    with running_cluster() as running:
        yield running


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
    group = Group("not an address", "alone", 0, 1, host="nor a host", device=CPU)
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
    group = Group(cluster.server.address, "scanned", 0, 2, host=HOST, device=CPU)
    with ThreadPoolExecutor() as pool, contextlib.closing(group):
        connecting = pool.submit(group.connect)
        wait_until(lambda: cluster.server.get("scanned/tree/0"))
        for words in (b"", b"GET / HTTP/1.1\r\n\r\n"):
            with socket.create_connection(split_address(cluster.server.get("scanned/tree/0").decode())) as stranger:
                stranger.sendall(words)
        (other := cluster.member()).call(join, cluster.server.address, "scanned", 1, 2, HOST, "cpu")
        connecting.result()
        other.begin(reduce)
        assert reduce(types.SimpleNamespace(group=group)) == other.result() == 3


@pytest.mark.parametrize("fault", ["a late greeting", "no descriptor left"])
def test_a_connection_that_cannot_be_taken_fails_the_member_that_made_it(cluster, monkeypatch, fault):
    if fault == "a late greeting":
        monkeypatch.setattr(sockets, "read_exactly", mock.Mock(side_effect=TimeoutError))
    else:
        refusing = mock.Mock(wraps=sockets, **{"accept.side_effect": OSError(errno.EMFILE, "Too many open files")})
        monkeypatch.setattr(small_sums, "sockets", refusing)
    parent, child = (Group(cluster.server.address, "late", rank, 2, host=HOST, device=CPU) for rank in (0, 1))
    with ThreadPoolExecutor() as pool, contextlib.closing(parent), contextlib.closing(child):
        pool.submit(parent.connect)
        assert isinstance(pool.submit(child.connect).exception(timeout=60), PeerError)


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


def join_in_background(own: Any, address: str, name: str) -> None:
    """As rank 0."""
    own.group = Group(address, name, 0, 2, host=HOST, device=CPU)
    own.connecting = own.pool.submit(own.group.connect)


def suffer(own: Any, stage: str) -> None:
    if stage != "connect":
        own.connecting.result()
        tensor = torch.ones(1 << 18)
        own.pendings = [own.group.all_reduce(tensor), own.group.send(tensor, 1, 0), own.group.recv(tensor + 1, 1, 0)]


def recover(own: Any, stage: str) -> None:
    if stage != "kill":
        own.group.abort("the quorum is broken")
    for call in [own.connecting.result] if stage == "connect" else [pending.wait for pending in own.pendings]:
        with pytest.raises(PeerError):
            call()
    own.group.close()
    # A caller may well hold on to these.
    own.kept.append((own.group, own.pendings))


def footprint(own: Any) -> tuple[int, int, int]:
    if not hasattr(own, "pool"):
        own.pool, own.kept, own.pendings = ThreadPoolExecutor(1), [], []
    wait_until(lambda: group_threads() == 0)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Each new thread may get an arena of its own, which keeps freed pages.
    process = psutil.Process()
    return process.num_threads(), process.num_fds(), process.memory_info().rss


def join_many(own: Any, address: str, name: str) -> None:
    """Connect as rank 1, and leave the earlier groups open."""
    own.groups = [*getattr(own, "groups", []), Group(address, name, 1, 2, host=HOST, device=CPU)]
    own.groups[-1].connect()
    if len(own.groups) % 2:  # The others leave the survivor's gloo groups half made.
        own.groups[-1].recv(torch.ones(1), 0, 1)


def test_200_failures_leak_nothing_and_are_quiet(cluster, tmp_path):
    survivor = cluster.member(log=tmp_path / "log")
    survivor.call(footprint)
    idle = cluster.member()
    baseline = None
    for number in range(210):
        if number == 10:
            baseline = survivor.call(footprint)
        # A member that never answers looks just like a frozen one, and costs no new process.
        stage = {3: "kill", 7: "freeze"}.get(number % 10, "connect" if number % 2 else "silence")
        peer = cluster.member() if stage in ("kill", "freeze") else idle
        survivor.call(join_in_background, cluster.server.address, f"leak-{number}")
        if stage == "connect":
            wait_until(lambda number=number: cluster.server.get(f"leak-{number}/tree/0"))
        else:
            peer.call(join_many, cluster.server.address, f"leak-{number}")
        survivor.call(suffer, stage)
        if peer is not idle:
            peer.kill() if stage == "kill" else peer.freeze()
        survivor.call(recover, stage)

    # The kernel lists a thread for a moment after Python has seen it end.
    wait_until(lambda: survivor.call(footprint)[0] <= baseline[0])
    _, descriptors, memory = survivor.call(footprint)
    assert descriptors <= baseline[1]
    assert memory - baseline[2] < 40 << 20, "the tensors of these operations came to 280 MB"
    # gloo cannot be silenced. It reports a peer that goes in the instant of connecting, as one here rarely does, and
    # that of torch 2.10 announces every connection.
    log = (tmp_path / "log").read_text()
    gloos_own = ("ERROR failed to connect", "connectFullMesh failed", "[Gloo] Rank")
    assert [line for line in log.splitlines() if not any(words in line for words in gloos_own)] == []
    assert log.count("connectFullMesh failed") < 10, "an abort by itself must not make gloo report anything"


def throttle() -> None:
    """Give gloo's connections small buffers, so that a payload is long under way, as on a real network."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_ESTABLISHED:
            with socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
                duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)


def keep_busy(own: Any, kind: str) -> None:
    tensor = torch.ones(16 << 20)
    move = own.group.send if own.group.rank else own.group.recv
    for count in range(10**6):
        (own.group.all_reduce(tensor) if kind == "all_reduce" else move(tensor, 1 - own.group.rank, 0)).wait()
        if count == 0:
            throttle()
            own.report("under way")


def cut_in_mid_payload(cluster: Cluster, kind: str, survivor: Member, rank: int, name: str) -> None:
    victim = cluster.member()
    pair = (survivor, victim) if rank == 0 else (victim, survivor)
    for place, member in enumerate(pair):
        member.begin(join, cluster.server.address, name, place, 2, HOST, "cpu")
        member.begin(keep_busy_until_signalled, kind)
    assert [member.result() for member in (*pair, *pair)] == [None, None, "under way", "under way"]
    victim.freeze()
    os.kill(survivor.process.pid, signal.SIGUSR1)
    with pytest.raises(PeerError, match="silent"):
        survivor.result()


def keep_busy_until_signalled(own: Any, kind: str) -> None:
    signal.signal(signal.SIGUSR1, lambda *_: own.group.abort("the peer is silent"))
    keep_busy(own, kind)


def test_a_message_cut_in_mid_payload_leaves_no_thread(cluster):
    survivor = cluster.member()
    for rank in (0, 1):
        cut_in_mid_payload(cluster, "message", survivor, rank, f"cut-{rank}")
    survivor.call(footprint)


def resident_bytes(own: Any) -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


def test_an_all_reduce_cut_in_mid_payload_gives_its_memory_back(cluster):
    survivor = cluster.member()
    baseline = survivor.call(resident_bytes)
    for attempt in range(4):
        cut_in_mid_payload(cluster, "all_reduce", survivor, 0, f"cut-{attempt}")
    wait_until(lambda: survivor.call(resident_bytes) - baseline < 60 << 20)


def fork_a_worker(own: Any) -> tuple[int, str]:
    own.server = RendezvousServer(HOST)
    ready, announce = os.pipe()
    if (worker := os.fork()) == 0:
        os.write(announce, b"x")
        while True:
            signal.pause()
    os.read(ready, 1)
    return worker, own.server.address


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_forked_worker_does_not_keep_a_killed_members_sockets_open(cluster, size):
    group = cluster.form(trainer := cluster.member())
    assert cluster.everyone(partial(reduce, size=size)) == [3, 3]
    worker, address = trainer.call(fork_a_worker)
    try:
        assert cluster.everyone(partial(reduce, size=size)) == [3, 3], "the fork must not disturb the parent"
        pending = group.all_reduce(torch.ones(size))
        trainer.kill()
        with pytest.raises(PeerError):
            pending.wait()
        with pytest.raises(PeerError, match="refused"):
            RendezvousClient(address).set("key", b"")
    finally:
        os.kill(worker, signal.SIGKILL)


LEAVES_EVERYTHING_OPEN = """
import os, sys, threading, torch
from lighthouse_client.training.errors import PeerError
from lighthouse_client.training.collectives.group import Group

def member(name):
    return Group(sys.argv[1], name, 0, 2, host="127.0.0.1", device=torch.device("cpu"))

def wait_for_nobody():
    try:
        member("nobody").connect()
    except PeerError:
        pass

threading.Thread(target=wait_for_nobody, daemon=True).start()
group = member("exit")
group.connect()
group.all_reduce(torch.ones(1000))
group.all_reduce(torch.ones(1000), provisional=True)
group.recv(torch.ones(1000), 1, 0)
if os.fork() == 0:
    sys.exit(0)
assert os.wait()[1] == 0
"""


def test_a_process_with_blocked_groups_exits_cleanly_and_so_does_its_fork(cluster):
    cluster.member().begin(join, cluster.server.address, "exit", 1, 2, HOST, "cpu")
    command = [sys.executable, "-W", "ignore", "-c", LEAVES_EVERYTHING_OPEN, cluster.server.address]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stderr) == (0, "")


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
