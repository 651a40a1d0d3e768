"""A group over gloo leaves no thread, socket or memory behind after a failure, a fork or an exit."""

import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
import pytest
import torch

from lighthouse_client.net.handshake import Ticket
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.rendezvous import RendezvousClient, RendezvousServer
from lighthouse_client.training.errors import PeerError
from tests.training.members import (
    HOST,
    LARGE,
    SMALL,
    Cluster,
    Member,
    group_threads,
    join,
    reduce,
    wait_until,
)

CPU = torch.device("cpu")


def join_in_background(own: Any, store: Ticket, name: str) -> None:
    """As rank 0."""
    own.group = Group(store, name, 0, 2, host=HOST, device=CPU)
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


def join_many(own: Any, store: Ticket, name: str) -> None:
    """Connect as rank 1, and leave the earlier groups open."""
    own.groups = [*getattr(own, "groups", []), Group(store, name, 1, 2, host=HOST, device=CPU)]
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
        survivor.call(join_in_background, cluster.server.ticket, f"leak-{number}")
        if stage == "connect":
            wait_until(lambda number=number: cluster.server.get(f"leak-{number}/tree/0"))
        else:
            peer.call(join_many, cluster.server.ticket, f"leak-{number}")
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
    lines = [line for line in log.splitlines() if not line.startswith("[Gloo] Rank")]
    assert [
        line for line in lines if "ERROR failed to connect" not in line and "connectFullMesh failed" not in line
    ] == []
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
        member.begin(join, cluster.server.ticket, name, place, 2, HOST, "cpu")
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


def fork_a_worker(own: Any) -> tuple[int, Ticket]:
    own.server = RendezvousServer(HOST)
    ready, announce = os.pipe()
    if (worker := os.fork()) == 0:
        os.write(announce, b"x")
        while True:
            signal.pause()
    os.read(ready, 1)
    return worker, own.server.ticket


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_forked_worker_does_not_keep_a_killed_members_sockets_open(cluster, size):
    group = cluster.form(trainer := cluster.member())
    assert cluster.everyone(partial(reduce, size=size)) == [3, 3]
    worker, store = trainer.call(fork_a_worker)
    try:
        assert cluster.everyone(partial(reduce, size=size)) == [3, 3], "the fork must not disturb the parent"
        pending = group.all_reduce(torch.ones(size))
        trainer.kill()
        with pytest.raises(PeerError):
            pending.wait()
        with pytest.raises(PeerError, match="refused"):
            RendezvousClient(store).set("key", b"")
    finally:
        os.kill(worker, signal.SIGKILL)


LEAVES_EVERYTHING_OPEN = """
import os, sys, threading, torch
from lighthouse_client.training.errors import PeerError
from lighthouse_client.net.handshake import Ticket
from lighthouse_client.training.collectives.group import Group

def member(name):
    return Group(Ticket(*sys.argv[1:]), name, 0, 2, host="127.0.0.1", device=torch.device("cpu"))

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
    cluster.member().begin(join, cluster.server.ticket, "exit", 1, 2, HOST, "cpu")
    command = [sys.executable, "-W", "ignore", "-c", LEAVES_EVERYTHING_OPEN, *cluster.server.ticket]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stderr) == (0, "")
