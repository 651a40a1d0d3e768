"""GPU memory over many regroups, and the cost of a step beside DDP. Nothing else should be using the GPUs."""

import dataclasses
import json
import threading
import warnings
from pathlib import Path

import pytest
import torch

from lighthouse_client.training import Options, Replica
from tests.gpu import gpt, problem, trainer
from tests.gpu.jobs import ON_GPU, Trainer, assert_as_plain
from tests.launch.launcher import Launcher
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.long_gpu_check, pytest.mark.timeout(400)]

WARM_UP_VISITS, VISITS = 2, 25  # A visit is two regroups.


def test_50_regroups_leak_no_memory_and_no_threads(run):
    residents = [run.start(seat) for seat in range(2)]
    run.together(*residents)
    visitor = run.start(2, visits=WARM_UP_VISITS + VISITS + 1)
    wait_until(lambda: visitor.events("end") or not visitor.processes[0].is_alive(), "the visits", 350)
    assert_as_plain(run.finish(*residents))
    # The residents' steps with the visitor, so that the same communicators are open at each.
    steps = {event["quorum"]: event for event in reversed(residents[0].events("step")) if event["replicas"] == 3}
    steps = [steps[quorum] for quorum in sorted(steps)][WARM_UP_VISITS:]
    assert len(steps) > VISITS

    def growth(measure):
        return min(map(measure, steps[-3:])) - max(map(measure, steps[:3]))

    assert growth(lambda step: step["memory_mb"][0]) < (0.5 if ON_GPU else 20), "MB held by tensors"
    assert growth(lambda step: step["memory_mb"][1]) < 50, "MB in use on the device"
    assert growth(lambda step: step["threads"]) < 5


def count_in_a_calm_step(spec):
    def note(message, *rest):
        waits.append(threading.current_thread() is threading.main_thread() and "synchronizing" in str(message))

    def measure(commit):
        """The waits of a step, and the most bytes that it takes on top of the state."""
        waits.clear()
        optimizer.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_sync_debug_mode("warn")
        (loss := model(inputs).square().mean()).backward()
        commit(loss)
        optimizer.step()
        torch.cuda.set_sync_debug_mode("default")
        return sum(waits), torch.cuda.max_memory_allocated()

    with trainer.on_device(spec):
        waits, warnings.showwarning = [], note
        warnings.simplefilter("always")
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16))).to(spec.device)
        optimizer, inputs = problem.optimizer_for(model), torch.ones(2, 256, device=spec.device)
        _, plain_bytes = [measure(lambda loss: None) for _ in range(3)][-1]
        options = Options(backend=spec.backend, bucket_mb=0.5, audit_every=0)
        with Replica(model, optimizer, options=options, min_replicas=2) as replica:
            means = lambda loss: replica.commit(means={"loss": loss, "twice": 2 * loss})  # noqa: E731
            counts, peak_bytes = [measure(means) for _ in replica.steps(8)][-1]
            copies = (peak_bytes - plain_bytes) / sum(each.nbytes for each in model.parameters())
            spec.log("calm", waits=counts, copies=copies, **replica.reduced)


@pytest.mark.skipif(not ON_GPU, reason="only CUDA counts its waits and its memory")
def test_a_calm_step_waits_for_the_device_once_and_adds_one_copy_of_the_gradients(run):
    run.processes = 2
    replicas = [run.start(seat, main=count_in_a_calm_step) for seat in range(2)]
    assert [each.exit_codes() for each in replicas] == [{0}, {0}]
    for (calm,) in (each.events("calm") for each in replicas):
        print(calm)
        assert calm["waits"] == 1 and calm["copies"] < 1.02
        assert calm["twice"] == pytest.approx(2 * calm["loss"]) and calm["loss"] > 0


def test_the_cost_of_a_step_beside_ddp(run, capsys):
    def cost(*replicas):
        assert [each.exit_codes() for each in replicas] == [{0}] * len(replicas)
        return [each.events("cost")[0] for each in replicas]

    run.processes = 2
    (ddp,) = cost(run.start(0, ranks=2, wrap="ddp", main=gpt.main))
    ours = cost(*(run.start(seat, main=gpt.main, min_replicas=2) for seat in range(2)))
    assert any(each["loss"] == pytest.approx(ddp["loss"], rel=0.01) for each in ours)
    where = f"{min(torch.cuda.device_count(), 2)} {torch.cuda.get_device_name()}" if ON_GPU else "the CPU (no GPU run)"
    with torch.device("meta"):
        parameters = sum(each.numel() for each in gpt.Gpt().parameters())
    with capsys.disabled():
        print(f"\n{run.backend}: two processes on {where}, {parameters / 1e6:.1f}M parameters, {gpt.TOKENS} tokens")
        for label, key in (
            ("ms a step", "step_ms"),
            ("peak MB of tensors", "peak_mb"),
            ("MB on the device", "used_mb"),
        ):
            theirs, own = ddp[key], ours[0][key]
            print(f"  {label:<20} DDP {theirs:9.1f}   Lighthouse {own:9.1f}   added {own - theirs:+9.1f}")


@pytest.mark.parametrize("run", ["nccl"], indirect=True)
def test_the_cost_of_one_copy_beside_the_plain_script(run, tmp_path, capsys):
    def cost(name, *flags, way=None):
        run.rename()
        (directory := tmp_path / f"{name}.events").mkdir()
        spec = dataclasses.replace(run.spec(0, way=way, steps=gpt.LONG_RUN_STEPS), directory=str(directory))
        command = [*flags, "-m", gpt.__name__, json.dumps(dataclasses.asdict(spec))]
        launcher = Launcher(tmp_path / name, *command, cwd=Path(__file__).parents[2], env=run.environment)
        try:
            assert launcher.status() == 0, launcher.log()
        finally:
            launcher.process.kill()
            launcher.process.wait()
        print(launcher.log())
        return Trainer([spec], []).events("cost")[0]

    run.processes = 1
    costs = {
        "plain script": cost("plain", "--no-snapshots", way="plain"),
        "no snapshots": cost("bare", "--no-snapshots"),
        "snapshots": cost("snapshots"),
    }
    assert [each["loss"] for each in costs.values()] == pytest.approx([costs["plain script"]["loss"]] * 3, rel=0.01)
    with capsys.disabled():
        print(f"\none process, {gpt.TOKENS} tokens")
        for name, each in costs.items():
            print(f"  {name:<14}", "{step_ms:.1f} ms a step, mean {mean_ms:.1f}; peak {peak_mb:.0f} MB".format(**each))
