"""Whole replicas under both backends: on GPUs under `make test-gpu`, and otherwise on the CPU model of one."""

import signal
import subprocess
import sys

import pytest
import torch

from tests.gpu import problem
from tests.gpu.jobs import ON_GPU, assert_as_plain
from tests.support.servers import clean_environment
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]
long = pytest.mark.long_gpu_check


@pytest.mark.parametrize("gives_update", [False, pytest.param(True, marks=long)], ids=["blocking", "rolling"])
def test_a_killed_replica_is_replaced_and_healed(run, gives_update):
    first, second, victim = (run.start(seat, gives_update=gives_update) for seat in range(3))
    run.together(first, second, victim)
    victim.kill()
    run.together(first, second)
    newcomer = run.start(2, gives_update=gives_update)
    run.together(first, second, newcomer)
    assert newcomer.events("step")[0]["step"] > victim.events("step")[-1]["step"]
    assert_as_plain(run.finish(first, second, newcomer))
    assert (len(newcomer.events("update")) > len(newcomer.events("step"))) == gives_update, "it followed the others"


@long
def test_a_frozen_replica_is_left_behind_and_heals_when_it_wakes(run):
    first, second, sleeper = (run.start(seat) for seat in range(3))
    run.together(first, second, sleeper)
    sleeper.signal(signal.SIGSTOP)
    run.together(first, second)
    sleeper.signal(signal.SIGCONT)
    run.together(first, second, sleeper)
    assert_as_plain(run.finish(first, second, sleeper))


@long
def test_newcomers_are_killed_while_the_group_is_set_up_and_while_they_heal(run):
    residents = [run.start(seat) for seat in range(2)]
    run.together(*residents)
    (run.directory / "armed").touch()
    # At once, it is absent from the rendezvous. A little later, NCCL is building its communicator.
    for fault in ({"dies_after_quorum_s": 0}, {"dies_after_quorum_s": 0.15}, {"dies_in_heal": "healer"}):
        victim = run.start(2, **fault)
        assert (victim.exit_codes(), len(victim.events("died"))) == ({-signal.SIGKILL}, 1)
        run.together(*residents)
    assert_as_plain(run.finish(*residents))


@long
def test_the_source_is_killed_during_a_heal(run):
    replicas = [run.start(seat, dies_in_heal="source") for seat in range(2)]
    run.together(*replicas)
    (run.directory / "armed").touch()
    replicas.append(run.start(2))
    (victim,) = wait_until(lambda: [each for each in replicas if each.events("died")], "a source to die", 150)
    replicas.remove(victim)
    run.together(*replicas)
    assert_as_plain(run.finish(*replicas))


@long
@pytest.mark.parametrize(("wrap", "tolerance"), [("fsdp", 2e-3), ("fsdp-bf16", 0.05), ("ddp", 2e-3)])
def test_a_replica_of_two_ranks_is_killed_and_healed(run, wrap, tolerance):
    run.processes = 4
    first, victim = (run.start(seat, ranks=2, wrap=wrap) for seat in range(2))
    run.together(first, victim)
    victim.kill()
    run.together(first)
    newcomer = run.start(1, ranks=2, wrap=wrap)
    run.together(first, newcomer)
    assert_as_plain(run.finish(first, newcomer), tolerance)


@long
def test_a_model_in_bf16(run):
    replicas = [run.start(seat, bf16=True, steps=8, min_replicas=2) for seat in range(2)]
    assert_as_plain(run.result(*replicas), 0.1, torch.bfloat16)


@long
def test_diloco_follows_the_paper(run):
    steps, weights = run.result(*(run.start(seat, diloco={}, steps=12, min_replicas=2) for seat in range(2)))
    assert problem.error_of(weights, problem.diloco_result(steps, replicas=2)) < 2e-3


@long
def test_streaming_diloco_in_8_bits_survives_a_kill(run):
    streaming = {"fragments": 2, "delay": 1, "bits": 8, "offload": True}
    first, second, victim = (run.start(seat, diloco=streaming) for seat in range(3))
    run.together(first, second, victim)
    victim.kill()
    run.together(first, second)
    _, weights = run.finish(first, second)
    assert not torch.equal(weights, problem.weights(problem.build("cpu")))


@long
def test_a_new_job_resumes_from_the_checkpoint(run):
    for total in (5, 10):
        replicas = [run.start(seat, checkpoints=True, steps=total, min_replicas=2) for seat in range(2)]
        assert_as_plain(run.result(*replicas))
        assert {each.events("step")[0]["step"] for each in replicas} == {total - 5}
        run.rename()


@long
def test_a_script_exits_with_status_0_and_no_complaint(run):
    commands = [
        [sys.executable, "-m", "tests.gpu.trainer", run.arguments(seat, steps=5, min_replicas=2)] for seat in range(2)
    ]
    environment = clean_environment(**run.environment)
    scripts = [subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        for script in scripts:
            complaints = script.communicate(timeout=200)[1]
            assert script.returncode == 0, complaints
            assert not any(word in complaints for word in ("Traceback", "terminate called", "leak")), complaints
    finally:
        for script in scripts:
            script.kill()


@pytest.mark.skipif(ON_GPU, reason="only the model can be told when to abort")
@pytest.mark.parametrize("run", ["nccl"], indirect=True)
def test_the_garbage_of_an_aborted_peer_is_not_committed(run):
    """The peer aborts between the two channels of the step's last sum: the ballot is whole, and gradients are not."""
    fields = {"steps": 6, "min_replicas": 2, "bucket_mb": 25}
    victim, peer = run.start(0, **fields), run.start(1, aborts_at_step=3, **fields)
    assert_as_plain(run.result(victim, peer))
    assert "aborted between two channels" in peer.output()
    assert "differ" not in victim.output(), "the garbage was committed, and only a heal took it back"
