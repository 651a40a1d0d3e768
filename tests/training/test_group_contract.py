"""What a group promises under every backend. This process is rank 0, and the other members are real processes."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist

from lighthouse_client.training.errors import PeerError
from lighthouse_client.training.transport import ProcessGroupTransport, Transfer
from tests.training.members import LARGE, ON_GPU, SMALL, abort, group_threads, reduce, running_cluster, wait_until


@pytest.fixture(params=["cpu", "staged-model", "nccl-model", *ON_GPU])
def cluster(request):
    with running_cluster(kind=request.param) as running:
        yield running


def ones(group, size=4):
    return torch.ones(size, device=group.device)


def sum_several(own):
    group = own.group
    tensors = [ones(group, 2000).to(dtype) * (group.rank + 1) for dtype in (torch.float32, torch.bfloat16, torch.int64)]
    pendings = [group.all_reduce(tensor, provisional=tensor is not tensors[-1]) for tensor in tensors]
    for pending in reversed(pendings):
        pending.wait()
    return [tensor.unique().tolist() for tensor in tensors]


def test_members_sum_in_order_without_a_default_group(cluster):
    others = [cluster.member(), cluster.member()]
    group = cluster.form(*others)
    pending = group.all_reduce(tensor := ones(group))
    assert not pending.done()
    for member in others:
        member.begin(reduce)
    wait_until(pending.done)
    pending.wait()
    assert [tensor[0].item(), *(member.result() for member in others)] == [6, 6, 6]
    assert cluster.everyone(sum_several) == [[[6]] * 3] * 3
    assert (group.failure, dist.is_initialized()) == (None, False)


def heal(own):
    group = own.group
    torch.manual_seed(group.rank)
    state = {"model": {"large": torch.randn(300_001).to(group.device), "small": torch.randn(3, 5).to(group.device).T}}
    healers = (group.rank,) if group.rank else tuple(range(1, group.size))
    transfer = Transfer(group, 1, 1, 0, "", healers, lambda _: None, lambda: None)
    if group.rank == 0:
        ProcessGroupTransport().send(transfer, state)
    else:
        ProcessGroupTransport().receive(transfer, state, in_place=True)
    return [tensor.cpu().contiguous().numpy().tobytes() for tensor in state["model"].values()]


def test_a_state_is_relayed_from_the_source_through_one_healer_to_the_next(cluster):
    cluster.form(cluster.member(), cluster.member())
    source, *healers = cluster.everyone(heal)
    assert healers == [source, source]


def start_to_receive(own):
    own.pending = own.group.recv(ones(own.group, 9), 0, 0)


def test_a_tensor_that_the_library_refuses_fails_at_the_wait(cluster):
    group = cluster.form(other := cluster.member())
    other.call(start_to_receive)
    pending = group.send(ones(group, 18).view(3, 6)[:, ::2], 1, 0)
    with pytest.raises(PeerError, match=r"contiguous|dense"):
        pending.wait()


def test_an_absent_member_is_waited_for_until_the_abort(cluster):
    group = cluster.invite(absent=1)
    with ThreadPoolExecutor() as pool:
        connecting = pool.submit(group.connect)
        wait_until(group_threads)
        group.abort("rank 1 is dead")
        with pytest.raises(PeerError, match="rank 1 is dead"):
            connecting.result()
    wait_until(lambda: group_threads() == 0)


def test_a_dead_rendezvous_fails_the_connect(cluster):
    cluster.server.close()
    with pytest.raises(PeerError, match="rendezvous"):
        cluster.invite(absent=1).connect()


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_killed_member_fails_everyone_and_the_survivors_regroup(cluster, size):
    survivor, victim = cluster.member(), cluster.member()
    group = cluster.form(survivor, victim)
    assert cluster.everyone(partial(reduce, size=size)) == [6, 6, 6]
    survivor.begin(reduce, size)
    pending = group.all_reduce(ones(group, size))
    victim.kill()
    if cluster.kind == "cuda-nccl":  # Over NVLink, only the lighthouse tells of a death.
        group.abort("the quorum is broken")
        survivor.interrupt()
    # Nobody is waiting here, and the group fails all the same.
    wait_until(lambda: group.failure)
    for call in (survivor.result, pending.wait, group.all_reduce(ones(group)).wait):
        with pytest.raises(PeerError):
            call()
    cluster.form(survivor)
    assert cluster.everyone(reduce) == [3, 3]


def test_an_abort_frees_the_caller_from_a_frozen_member_and_leaves_nothing(cluster):
    group = cluster.form(other := cluster.member())
    other.freeze()
    before = signal.signal(signal.SIGUSR1, lambda *_: group.abort("the handler ran"))
    try:
        pendings = [group.all_reduce(ones(group), provisional=True), group.all_reduce(ones(group))]
        threading.Timer(0.03, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        for pending in pendings:
            with pytest.raises(PeerError, match="the handler ran"):
                pending.wait()
    finally:
        signal.signal(signal.SIGUSR1, before)
    wait_until(lambda: group_threads() == 0)
    if group.device.type == "cuda":
        torch.cuda.synchronize(group.device)


def start_to_reduce(own):
    own.pending = own.group.all_reduce(ones(own.group))


def wait_released(own):
    own.group.wait_released()


def test_a_sum_with_a_member_that_has_aborted_never_succeeds(cluster):
    leaver, other = cluster.member(), cluster.member()
    group = cluster.form(leaver, other)
    leaver.call(start_to_reduce)
    leaver.call(abort)
    leaver.call(wait_released)  # An abort closes the connections in the background.
    other.call(start_to_reduce)
    pending = group.all_reduce(ones(group))
    other.call(abort)
    # NCCL need not notice, and then it is the lighthouse that ends the wait.
    timer = threading.Timer(0.3, group.abort, ["the quorum is broken"])
    timer.start()
    with pytest.raises(PeerError):
        pending.wait()
    timer.cancel()
