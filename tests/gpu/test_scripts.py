"""Loaders, audits, runs, fused optimizers, torch.compile and CUDA graphs, each held against one plain process."""

import pytest
import torch

from lighthouse_client.integrations._shared.script.attributes import Attributes
from lighthouse_client.integrations._shared.script.keeper import Keeper
from lighthouse_client.integrations._shared.script.places import Places
from lighthouse_client.training.state.tree import rebuild_state, split_state
from lighthouse_client.training.sync.buckets import ModuleBuffers
from tests.gpu import problem, scripts
from tests.gpu.jobs import ON_GPU
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]
long = pytest.mark.long_gpu_check


@long
@pytest.mark.parametrize("way", ["loader", "fused", "traced", "fixed", "compiled", "graph"])
def test_through_audits_a_kill_and_a_rolling_heal(run, way):
    if way in ("compiled", "graph") and not ON_GPU:
        pytest.skip("the CPU model has no kernels of its own")
    run.processes = 2
    first, victim = (run.start(seat, main=scripts.main, way=way) for seat in range(2))
    run.together(first, victim)
    wait_until(lambda: victim.events("audit"), "an audit", 150)
    victim.kill()
    run.together(first)
    newcomer = run.start(1, main=scripts.main, way=way)
    run.together(first, newcomer)
    wait_until(lambda: newcomer.events("audit"), "an audit", 150)
    steps, weights = run.finish(first, newcomer)
    assert problem.error_of(weights, scripts.plain_result(way, steps)) < 2e-3
    assert len(newcomer.events("update")) > len(newcomer.events("step")), "it followed the others"
    assert "differ" not in first.output() + newcomer.output(), "only a second heal made them level"


@long
def test_two_runs_in_one_script_and_a_restart_that_only_loads_their_results(run):
    expected = problem.build("cpu")
    for _ in range(2):
        problem.train_alone(expected, problem.optimizer_for(expected), range(4))
    for count, trained in ((2, 8), (1, 0)):
        replicas = [run.start(seat, main=scripts.two_runs, steps=4) for seat in range(count)]
        assert problem.error_of(run.result(*replicas)[1], problem.weights(expected)) < 2e-3
        assert {len(each.events("step")) for each in replicas} == {trained}


def test_buffers_of_mixed_dtypes_come_through_the_wire_whole(monkeypatch):
    def checked_copy(targets, sources):
        assert len({each.dtype for each in targets}) == 1, "on a GPU, torch 2.10 would write the first one's dtype"
        grouped_copy(targets, sources)

    grouped_copy, device = torch._foreach_copy_, "cuda" if ON_GPU else "cpu"
    monkeypatch.setattr(torch, "_foreach_copy_", checked_copy)
    giver, taker = (torch.nn.BatchNorm1d(3, device=device) for _ in range(2))
    giver.num_batches_tracked.fill_(20)
    giver.running_mean.fill_(0.5)
    views = [torch.zeros(each.shape, device=device) for each in ModuleBuffers([giver]).wire]
    ModuleBuffers([giver]).write(views)
    ModuleBuffers([taker]).read(views)
    assert (taker.num_batches_tracked.item(), taker.running_mean.tolist()) == (20, [0.5] * 3)


def test_attributes_come_back_from_a_save_to_the_device_that_they_were_on():
    class Network(torch.nn.Linear):
        pass

    device = "cuda" if ON_GPU else "cpu"
    giver, taker = (Network(2, 2, device=device) for _ in range(2))
    giver.centre, taker.centre = (torch.zeros(3, device=device) for _ in range(2))
    given, taken = (Attributes(Keeper(Places({"model": each}, {}), is_per_replica=False)) for each in (giver, taker))
    giver.centre.data.add_(1)
    giver.norms, giver.on_host = [torch.ones(2, device=device)], torch.ones(2)
    skeleton, tensors = split_state(given.state_dict())
    taken.load_state_dict(rebuild_state(skeleton, [each.to("cpu", copy=True) for each in tensors]))
    for name in ("centre", "norms", "on_host"):
        torch.testing.assert_close(getattr(taker, name), getattr(giver, name))
