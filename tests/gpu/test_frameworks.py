"""Trainer, Lightning and Accelerate, under FSDP2 and in mixed precision, each held against its stock script."""

import functools
import importlib.util
from multiprocessing import forkserver

import pytest
import torch

from tests.gpu import frameworks
from tests.gpu.jobs import ON_GPU
from tests.integrations.scenarios import Scenario, result, steps

pytestmark = [pytest.mark.gpu, pytest.mark.long_gpu_check, pytest.mark.timeout(600)]


@pytest.fixture(scope="module", params=["transformers", "lightning", "accelerate"])
def framework(request):
    """Its name. A fork server imports it once for all processes, and leaves CUDA to them."""
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    server = forkserver.ForkServer()
    server.set_forkserver_preload([f"lighthouse_client.integrations.{request.param}", "torch._dynamo", "pytest"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # Or asking whether there is a GPU would start CUDA.
        patch.setattr(forkserver, "connect_to_new_process", server.connect_to_new_process)
        yield request.param
    server._stop()


@pytest.mark.parametrize("backend", ["nccl", "gloo"] if ON_GPU else ["gloo"])
def test_a_framework_trains_as_stock_through_a_kill_and_a_heal(lighthouse_in_memory, job, tmp_path, backend, framework):
    script = functools.partial(frameworks.run, script=getattr(frameworks, framework), backend=backend)
    with Scenario(lighthouse_in_memory, job, tmp_path) as scenario:
        scenario.env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "250"  # Or the dead rank's partner lingers for a minute.
        ranks = scenario.kill_and_restart_ranks(script)
        outcomes, expected = list(map(result, ranks)), scenario.stock(script)
        assert (steps(ranks[0]), steps(ranks[-1])[-1]) == (list(range(1, 9)), 8)
        assert not any("replicas differ" in each.log() for each in ranks), scenario.logs()
    for outcome in outcomes:
        assert outcome["sharded"] and outcome["on_gpu"] == ON_GPU
        torch.testing.assert_close(outcome["weights"], outcomes[0]["weights"], atol=0, rtol=0, check_device=False)
        torch.testing.assert_close(outcome["weights"], expected["weights"], atol=1e-4, rtol=0, check_device=False)


@pytest.mark.parametrize("precision", ["bf16", "fp16"] if ON_GPU else ["bf16"])
def test_mixed_precision_through_a_kill_and_a_heal(lighthouse_in_memory, job, tmp_path, precision, framework):
    script = getattr(frameworks, framework)
    script = functools.partial(frameworks.run, script=script, backend="nccl", precision=precision)
    with Scenario(lighthouse_in_memory, job, tmp_path) as scenario:
        replicas = scenario.kill_and_restart(script, killed_at=1, back_at=2)
        (survivor, newcomer), expected = map(result, replicas), scenario.stock(script)
        assert not any("replicas differ" in each.log() for each in replicas), scenario.logs()
    torch.testing.assert_close(newcomer["weights"], survivor["weights"], atol=0, rtol=0)
    print(max((survivor["weights"][name].cpu() - each.cpu()).abs().max() for name, each in expected["weights"].items()))
    torch.testing.assert_close(survivor["weights"], expected["weights"], atol=1e-4, rtol=0, check_device=False)
