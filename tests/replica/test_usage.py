"""What a script may get wrong, and the main job as the demo runs it."""

import subprocess
import sys

import psutil
import pytest
import torch

from lighthouse_client import ConfigurationError, LighthouseClient, UnavailableError
from lighthouse_client.training import ElasticSampler, Options, Replica, StateError
from tests.harness.run import EXAMPLES
from tests.support.servers import free_port
from tests.support.waiting import wait_until


@pytest.fixture
def replica_with(lighthouse, job, monkeypatch):
    monkeypatch.setenv("LIGHTHOUSE_URL", lighthouse.url)
    monkeypatch.setenv("LIGHTHOUSE_JOB", job)

    def make(*state, **arguments):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        return model, Replica(model, torch.optim.SGD(model.parameters(), 0.1), *state, **arguments)

    return make


def test_the_demo_shows_a_kill_and_a_heal_in_a_few_lines(shared_redis):
    command = [sys.executable, EXAMPLES / "demo.py", "--redis-url", shared_redis.url]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    losses = [float(line.split("loss ")[1].split(",")[0]) for line in output.splitlines() if "loss" in line]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 2
    assert "kill -9 b" in output and "b healed to step" in output and "bit-identical" in output
    assert len(output.splitlines()) < 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"min_replica": 2}, "no argument min_replica"),
        ({"bucket_mb": 2}, "belongs in options"),
        ({"sync": "diloco"}, "sync must be"),
        ({"checkpoint_every": 0}, "checkpoint_every"),
        ({"checkpoint_dir": "/proc/nowhere"}, "cannot be written"),
    ],
)
def test_a_bad_argument_is_named(replica_with, arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        replica_with(**arguments)


def test_state_that_cannot_travel_is_refused_before_training(replica_with):
    with pytest.raises(StateError, match="handle"):
        replica_with({"handle": object()})


def test_timeouts_in_an_order_that_cannot_work_are_refused_with_both_values(replica_with):
    with replica_with(options=Options(quorum_timeout_s=10), join_timeout_s=20)[1] as replica:
        with pytest.raises(ConfigurationError, match=r"quorum_timeout_s is 10.*join_timeout_s is 20"):
            next(replica.steps(1))


def test_a_lighthouse_that_is_not_there_is_named(replica_with):
    client = LighthouseClient(address := f"127.0.0.1:{free_port()}")
    with client, replica_with(client=client, options=Options(connect_timeout_s=0.01))[1] as replica:
        with pytest.raises(UnavailableError, match=address):
            next(replica.steps(1))


def test_the_job_of_torchruns_nodes_is_refused(replica_with, monkeypatch, job):
    monkeypatch.setenv("LIGHTHOUSE_TORCHRUN_JOB", job)
    with pytest.raises(ConfigurationError, match="must not be --rdzv-id"):
        replica_with()


def test_calls_out_of_order_are_explained(replica_with):
    _, replica = replica_with()
    with pytest.raises(ConfigurationError, match="inside `with"):
        replica.steps(1)
    with replica:
        for _ in replica.steps(1):
            with pytest.raises(ConfigurationError, match="before steps"):
                ElasticSampler(replica, 10, 1)
            replica.commit()
            with pytest.raises(ConfigurationError, match="once in each step"):
                replica.commit()


@pytest.mark.parametrize("hold", [lambda scaler: scaler, lambda scaler: {"main": [scaler]}], ids=["plain", "nested"])
def test_a_scaler_that_unscales_before_the_commit_is_refused(lighthouse, job, hold):
    model, state = torch.nn.Linear(2, 2), {"scaler": hold(torch.amp.GradScaler("cpu"))}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Replica(model, optimizer, state, client=LighthouseClient(lighthouse.url, job)) as replica:
        for step in replica.steps(2):
            scaler = torch.amp.GradScaler("cpu")
            state["scaler"] = hold(scaler)  # A script may replace what is in its state.
            scaler.scale(model(torch.rand(4, 2)).sum()).backward()
            if step == 1:
                scaler.unscale_(optimizer)
                with pytest.raises(ConfigurationError, match=r"unscale_.*after commit"):
                    replica.commit()
                break
            assert replica.commit()
    assert step == 1


def test_a_discarded_step_comes_again_with_its_buffers_restored(replica_with):
    model, replica = replica_with()
    votes, steps = [True, False, True, True], []
    with replica:
        for step in replica.steps(3):
            steps.append(step)
            model(torch.rand(4, 2)).sum().backward()
            assert replica.commit(ok=votes[0]) == votes.pop(0)
    assert (steps, int(model[1].num_batches_tracked), replica.stop_reason) == ([0, 1, 1, 2], 3, "finished")


def test_a_finished_job_goes_on_for_a_holder_with_a_larger_target(replica_with):
    with replica_with()[1] as replica:
        for total, expected in ((2, [0, 1]), (2, []), (4, [2, 3])):
            assert [step for step in replica.steps(total) if replica.commit()] == expected
            assert replica.stop_reason == "finished"


@pytest.mark.long
def test_200_broken_quorums_leak_no_thread_socket_or_memory(run):
    run.configure(step_s=0)
    a, b = run.launch("ab")
    process = psutil.Process(a.process.pid)

    def usage_after(failures):
        for _ in range(failures):
            quorum = a.last()["quorum"]
            b.set_trap("optimizer", "abort")
            wait_until(lambda quorum=quorum: a.last()["quorum"] > quorum, run.logs)
        return process.num_threads(), process.num_fds(), process.memory_info().rss

    threads, descriptors, memory = usage_after(20)
    assert usage_after(200)[2] - memory < 20e6
    wait_until(lambda: process.num_threads() <= threads + 4 and process.num_fds() <= descriptors + 4)
