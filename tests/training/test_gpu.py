"""What only a GPU can show of groups and transports. tests/gpu has whole trainers."""

import pytest
import torch

from lighthouse_client.training.state.tensors import checksum, checksum_all
from lighthouse_client.training.transport import HTTPTransport, ProcessGroupTransport, Transfer
from tests.training.members import HOST, ON_GPU, needs_gpu, reduce, running_cluster

pytestmark = [pytest.mark.gpu, needs_gpu]


def mixed_tensors(seed, device):
    torch.manual_seed(seed)
    return {
        "large": torch.randn(3_000_001).to(device),
        "transposed": torch.randn(701, 903).to(device).T,
        "unaligned": torch.randn(50_001).half().to(device)[1:],
        "small": torch.randn(7).to(device),
        "step": torch.tensor(float(seed)),
    }


def test_checksums_agree_between_devices():
    on_gpu, on_cpu = mixed_tensors(1, "cuda").values(), mixed_tensors(1, "cpu").values()
    assert list(map(checksum, on_gpu)) == list(map(checksum, on_cpu))
    assert checksum_all(on_gpu) == checksum_all(on_cpu)


@pytest.mark.parametrize("kind", ON_GPU)
def test_a_sum_follows_the_launching_stream_without_a_host_wait_and_is_visible_on_any_other(kind):
    with running_cluster(kind=kind) as cluster:
        group = cluster.form(other := cluster.member())
        other.begin(reduce)
        with torch.cuda.stream(stream := torch.cuda.Stream(group.device)):
            tensor = torch.zeros(4, device=group.device).add_(1)
            torch.cuda._sleep(2 * 10**9)
            pending = group.all_reduce(tensor.add_(1))
        assert not stream.query()
        pending.wait()
        assert tensor.tolist() == [4] * 4


def reduce_much(own):
    return reduce(own, 1 << 20)


def test_pinned_buffers_are_reused_by_later_steps_and_groups():
    with running_cluster(kind="cuda-gloo") as cluster:
        other, allocations = cluster.member(), []
        for _ in range(10):
            group = cluster.form(other)
            assert cluster.everyone(reduce_much) == cluster.everyone(reduce_much) == [3, 3]
            group.close()
            allocations.append(torch.cuda.host_memory_stats()["num_host_alloc"])
        # gloo's thread may let go of a buffer a moment after the next one is asked for.
        assert allocations[-1] - allocations[0] <= 2


def serve(own, transport_type):
    transport = transport_type()
    transport.open(HOST)
    own.report(transport.metadata())
    transfer = Transfer(own.group, 1, 1, 1, transport.metadata(), (0,), lambda _: None, lambda: None)
    transport.send(transfer, {"model": mixed_tensors(1, own.group.device), "new": mixed_tensors(2, own.group.device)})


@pytest.mark.parametrize("transport_type", [ProcessGroupTransport, HTTPTransport])
@pytest.mark.parametrize("kind", ON_GPU)
def test_a_state_on_a_gpu_heals_and_its_cpu_tensors_stay_on_the_cpu(kind, transport_type):
    with running_cluster(kind=kind) as cluster:
        group = cluster.form(source := cluster.member())
        transfer = Transfer(group, 1, 1, 1, source.call(serve, transport_type), (0,), lambda _: None, lambda: None)
        into = {"model": mixed_tensors(0, "cuda:0")}
        state = transport_type().receive(transfer, into, in_place=True)
        torch.testing.assert_close(into["model"], mixed_tensors(1, "cuda:0"), rtol=0, atol=0)
        torch.testing.assert_close(state["new"], mixed_tensors(2, "cuda:0"), rtol=0, atol=0, check_device=False)
        assert state["new"]["step"].is_cpu
