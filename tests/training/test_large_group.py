"""Groups of eight or more, which connect only some pairs. Most members here are threads of this process."""

import contextlib
import itertools
import subprocess
import sys
import threading

import psutil
import pytest
import torch

from lighthouse_client.training.collectives import gloo, small_sums
from lighthouse_client.training.collectives.group import MAX_TAG
from lighthouse_client.training.errors import PeerError
from tests.support.replicas import together
from tests.training.members import (
    HOST,
    LARGE,
    SMALL,
    Member,
    group_threads,
    join,
    make_group,
    publish_early,
    running_cluster,
    wait_until,
)

SIZE = 9
LAST, FAR = SIZE - 1, 5  # These two are no neighbours, in the tree or in the ring.
_names = itertools.count()


@pytest.fixture
def cluster(capfd):
    with running_cluster() as running:
        yield running
    wait_until(lambda: group_threads() == 0)
    assert "rror" not in capfd.readouterr().err


@contextlib.contextmanager
def groups_of(cluster, size=SIZE, last=None, connect=True, local=None):
    """Every member's group, except for the last one's if that is a process."""
    name = f"large-{next(_names)}"
    if last is not None:
        last.begin(join, cluster.server.ticket, name, size - 1, size, HOST, "cpu")
        wait_until(lambda: cluster.server.get(f"{name}/tree/{size - 1}"))
    ranks = range(local or size - (last is not None))
    groups = [make_group(cluster.server.ticket, name, rank, size, HOST, "cpu") for rank in ranks]
    try:
        if connect:
            together(*(group.connect for group in groups))
            last and last.result()
        yield groups
    finally:
        for group in groups:
            group.close()


def fails(call):
    with pytest.raises(PeerError) as caught:
        call()
    return str(caught.value)


def connections():
    return sum(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections("tcp")) // 2


def test_connections_grow_with_the_size_and_not_with_its_square(cluster):
    before = connections()
    with groups_of(cluster, 24) as groups:
        wait_until(lambda: connections() - before <= 24)
        for pending in [group.all_reduce(torch.ones(LARGE)) for group in groups]:
            pending.wait()
        wait_until(lambda: connections() - before <= 2 * 24)  # Every pair would be 276.


def test_small_and_large_sums_are_right_and_have_the_same_bits_everywhere(cluster):
    torch.manual_seed(0)
    shares = [torch.randn(SIZE, size) for size in (SMALL, LARGE, 1)] + [torch.randint(2**40, (SIZE, 3, 3))]
    expected = [each.sum(0) for each in shares]
    with groups_of(cluster) as groups:
        for pending in [group.all_reduce(each[group.rank]) for group in groups for each in shares]:
            pending.wait()
    for sums, total in zip(shares, expected, strict=True):
        torch.testing.assert_close(sums[0], total)
        assert (sums == sums[0]).all()


def test_a_member_that_closes_after_a_sum_does_not_fail_it_for_the_others(cluster):
    def sum_and_close(group):
        group.all_reduce(tensor := torch.ones(10_000)).wait()
        group.close()
        return tensor[-1].item()

    for _ in range(3):
        with groups_of(cluster) as groups:
            assert together(*(lambda group=group: sum_and_close(group) for group in groups)) == [SIZE] * SIZE


def test_any_two_members_can_exchange_messages_in_order(cluster):
    with groups_of(cluster) as groups:
        pairs = list(itertools.permutations(range(SIZE), 2))
        received = torch.zeros(SIZE, SIZE, 2, 1, dtype=torch.int64)
        pendings = [groups[a].send(torch.tensor([100 * a + 10 * b + n]), b, MAX_TAG) for a, b in pairs for n in (0, 1)]
        pendings += [groups[b].recv(received[a, b, n], a, MAX_TAG) for a, b in pairs for n in (0, 1)]
        for pending in pendings:
            pending.wait()
        assert all(received[a, b, n] == 100 * a + 10 * b + n for a, b in pairs for n in (0, 1))


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_killed_member_fails_everyones_sum(cluster, size):
    with groups_of(cluster, last=(victim := cluster.member())) as groups:
        pendings = [group.all_reduce(torch.ones(size)) for group in groups]
        victim.kill()
        assert all(fails(pending.wait) for pending in pendings)


@pytest.mark.parametrize("fault", [Member.kill, lambda member: member.call(close)], ids=["killed", "closed"])
def test_a_message_fails_when_its_peer_goes_before_they_have_connected(cluster, fault):
    with groups_of(cluster, last=(victim := cluster.member())) as groups:
        pending = groups[FAR].recv(torch.ones(4), LAST, 0)
        wait_until(lambda: any(thread.name == "lighthouse-p2p" for thread in threading.enumerate()))
        fault(victim)
        assert f"lost rank {LAST}" in fails(pending.wait)


def close(own):
    own.group.close()


def test_an_abort_frees_everyone_from_a_frozen_member(cluster):
    with groups_of(cluster, last=(victim := cluster.member())) as groups:
        victim.freeze()
        pendings = [group.all_reduce(torch.ones(SMALL)) for group in groups for _ in range(2)]
        pendings += [group.send(torch.ones(4), LAST, 0) for group in groups]
        groups[0].abort("the quorum is broken")
        groups[3].abort("the quorum is broken")
        assert all(fails(pending.wait) for pending in pendings)
        wait_until(lambda: group_threads() == 0)


def test_a_member_that_dies_while_it_waits_fails_a_small_sum_for_all(cluster):
    with groups_of(cluster, last=(victim := cluster.member())) as groups:
        victim.call(start_a_sum, SMALL)
        early = [group.all_reduce(torch.ones(SMALL)) for group in groups[1:]]
        victim.kill()
        assert fails(early[0].wait), "rank 1 lies between the victim and rank 0"
        groups[1].wait_released()
        assert all(fails(pending.wait) for pending in [groups[0].all_reduce(torch.ones(SMALL)), *early])


def start_a_sum(own, size):
    own.pending = own.group.all_reduce(torch.ones(size))


def test_nobody_gives_up_on_a_member_that_is_late_for_the_first_large_sum(cluster, monkeypatch):
    monkeypatch.setattr(gloo, "CONNECT_TIMEOUT_S", 0.01)
    with groups_of(cluster) as groups:
        pendings = [group.all_reduce(torch.ones(LARGE)) for group in groups if group.rank != FAR]
        threading.Timer(0.3, lambda: [group.abort("late") for group in groups]).start()
        assert not any("imed out" in fails(pending.wait) for pending in pendings)
        assert groups[0].failure == "late"


def test_nobody_gives_up_on_an_absent_member_before_the_abort(cluster, monkeypatch):
    monkeypatch.setattr(small_sums, "CONNECT_TIMEOUT_S", 1.0)
    with groups_of(cluster, connect=False, local=LAST) as groups:
        threading.Timer(1.3, lambda: [group.abort("absent") for group in groups]).start()
        assert together(*(lambda group=group: fails(group.connect) for group in groups))[0] == "absent"


@pytest.mark.parametrize("fault", [Member.freeze, Member.kill])
def test_a_member_lost_after_it_published_its_address_leaves_nothing(cluster, monkeypatch, fault, capfd):
    monkeypatch.setattr(gloo, "CONNECT_TIMEOUT_S", 0.5)
    for _ in range(3):
        with groups_of(cluster, last=(victim := cluster.member())) as groups:
            publish_early(cluster, groups[0])
            victim.call(start_a_sum, LARGE)
            wait_until(lambda groups=groups: cluster.server.get(f"{groups[0]._name}/all/0/{LAST}"))
            fault(victim)
            pendings = [group.all_reduce(torch.ones(LARGE)) for group in groups]
            threading.Timer(0.2, lambda those=groups: [group.abort("the quorum is broken") for group in those]).start()
            assert all(fails(pending.wait) for pending in pendings)
    wait_until(lambda: group_threads() == 0)
    capfd.readouterr()  # gloo logs a refused connection.


LEAVES_EVERYTHING_OPEN = """
import threading, torch
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.rendezvous import RendezvousServer

server = RendezvousServer("127.0.0.1")
groups = [Group(server.ticket, "exit", rank, 9, host="127.0.0.1", device=torch.device("cpu")) for rank in range(9)]
threads = [threading.Thread(target=group.connect) for group in groups]
[thread.start() for thread in threads], [thread.join() for thread in threads]
groups[5].all_reduce(torch.ones(4))
groups[5].all_reduce(torch.ones(4), provisional=True)
groups[5].recv(torch.ones(4), 8, 0)
"""


def test_a_process_with_blocked_large_groups_exits_cleanly():
    result = subprocess.run([sys.executable, "-c", LEAVES_EVERYTHING_OPEN], capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stderr) == (0, "")
