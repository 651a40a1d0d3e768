"""The CUDA and NCCL paths. NCCL needs a GPU for each member."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import torch

from lighthouse_client.training.errors import PeerError
from lighthouse_client.training.state.tensors import checksum, checksum_all
from lighthouse_client.training.transport import CheckpointTransport, HTTPTransport, ProcessGroupTransport, Transfer
from tests.harness.run import Run
from tests.training.members import HOST, running_cluster

one_gpu = pytest.mark.skipif(torch.cuda.device_count() < 1, reason="needs a GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def mixed_tensors(seed: int, device: torch.device | str) -> dict[str, torch.Tensor]:
    torch.manual_seed(seed)
    return {
        "large": torch.randn(3_000_001).to(device),
        "transposed": torch.randn(701, 903).to(device).T,
        "unaligned": torch.randn(50_001).half().to(device)[1:],
        "small": torch.randn(7).to(device),
        "step": torch.tensor(float(seed)),
    }


@one_gpu
def test_checksums_agree_between_devices():
    on_gpu, on_cpu = mixed_tensors(1, "cuda").values(), mixed_tensors(1, "cpu").values()
    assert list(map(checksum, on_gpu)) == list(map(checksum, on_cpu))
    assert checksum_all(on_gpu) == checksum_all(on_cpu)


def reduce(own: Any) -> None:
    own.group.all_reduce(torch.ones(4, device=own.group.device)).wait()


@two_gpus
def test_a_sum_follows_the_launching_stream_and_is_visible_on_any_other():
    with running_cluster() as cluster:
        group = cluster.form(other := cluster.member(), device="cuda")
        other.begin(reduce)
        with torch.cuda.stream(torch.cuda.Stream(group.device)):
            tensor = torch.zeros(4, device=group.device)
            torch.cuda._sleep(10**8)
            pending = group.all_reduce(tensor.add_(2))
        pending.wait()
        assert tensor.tolist() == [3] * 4


@two_gpus
def test_an_abort_frees_the_caller_and_the_gpu_from_a_frozen_member():
    with running_cluster() as cluster:
        group = cluster.form(other := cluster.member(), device="cuda")
        other.freeze()
        pending = group.all_reduce(torch.ones(4, device=group.device))
        group.abort("silent")
        with pytest.raises(PeerError, match="silent"):
            pending.wait()
        group.wait_released()
        torch.cuda.synchronize(group.device)


@one_gpu
def test_connecting_to_an_absent_member_can_be_aborted():
    with running_cluster() as cluster, ThreadPoolExecutor() as pool:
        group = cluster.invite(absent=1, device="cuda")
        connecting = pool.submit(group.connect)
        group.abort("absent")
        with pytest.raises(PeerError, match="absent"):
            connecting.result()


def serve(own: Any, kind: type[CheckpointTransport], device: str) -> None:
    transport = kind()
    transport.open(HOST)
    own.report(transport.metadata())
    transfer = Transfer(own.group, 1, 1, 1, transport.metadata(), (0,), lambda _: None, lambda: None)
    transport.send(transfer, {"model": mixed_tensors(1, device), "new": mixed_tensors(2, device)})


@pytest.mark.parametrize("kind", [ProcessGroupTransport, HTTPTransport])
@pytest.mark.parametrize(
    ("backend", "source_device"),
    [pytest.param("cpu", "cuda:0", marks=one_gpu), pytest.param("cuda", "cuda:1", marks=two_gpus)],
)
def test_a_state_on_a_gpu_heals_and_its_cpu_tensors_stay_on_the_cpu(kind, backend, source_device):
    with running_cluster() as cluster:
        group = cluster.form(source := cluster.member(), device=backend)
        transfer = Transfer(group, 1, 1, 1, source.call(serve, kind, source_device), (0,), lambda _: None, lambda: None)
        into = {"model": mixed_tensors(0, "cuda:0")}
        state = kind().receive(transfer, into, in_place=True)
        torch.testing.assert_close(into["model"], mixed_tensors(1, "cuda:0"), rtol=0, atol=0)
        torch.testing.assert_close(state["new"], mixed_tensors(2, "cuda:0"), rtol=0, atol=0)


@two_gpus
def test_replicas_on_gpus_survive_a_kill_and_end_with_the_same_bits(lighthouse, job, tmp_path):
    with Run(lighthouse.url, job, tmp_path) as run:

        def start(number):
            flags = [f"--device=cuda:{number}", "--steps=200", "--min-replicas=2", "--step-delay-s=0.02"]
            return run.start_example(str(number), "train.py", *flags)

        first, second = start(0), start(1)
        run.together(first, second)
        second.kill()
        second = start(1)
        assert (first.exit_code(), second.exit_code()) == (0, 0)
        assert first.last("end")["digest"] == second.last("end")["digest"]
        run.check()
