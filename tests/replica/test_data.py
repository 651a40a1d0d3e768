"""Committed steps cover each sample of an epoch once."""

import os
import signal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lighthouse_client.training import ElasticSampler
from lighthouse_client.training.data.shuffle import shuffled
from tests.harness import history, journal, scenarios
from tests.harness.trainer import SAMPLES


@pytest.mark.parametrize("sampler", [{}, {"global_batch_size": 10}])
def test_each_sample_comes_once_while_the_members_go_3_2_3_and_steps_are_redone(run, sampler):
    run.configure(sampler=sampler)
    a, c = scenarios.kill_in_backward(run, *run.launch())
    b = run.start("b")
    run.together(a, b, c)
    a.set_trap("result", "lose")
    c.send(signal.SIGTERM)
    run.together(a, b)
    b.set_trap("forward", "break")
    run.together(a, steps=60)
    a.kill()
    assert history.check_each_sample_once(run.records(), SAMPLES) >= 2


def test_the_example_loads_through_workers_and_finishes_its_epochs_through_a_kill(run, tmp_path):
    (text := tmp_path / "text").write_text("All work and no play. " * 730)
    flags = ("exact_data.py", f"--text={text}", "--epochs=3", "--batches-per-step=3", "--min-replicas=3")
    a, b, c = (run.start_example(name, *flags, "--step-delay-s=0.05") for name in "abc")
    run.together(a, b, c)
    b.kill()
    b = run.start_example("b", *flags)

    assert [each.exit_code() for each in (a, b, c)] == [0, 0, 0]
    assert {each.last("end")["reason"] for each in (a, b, c)} == {"finished"}
    assert history.check_each_sample_once(run.records(), (22 * 730 - 1) // 32) == 3


def add_up_samples(votes_on_step_1):
    """Each sample's gradient is its own unit vector, so the weights show with what weight the loader brought it."""
    model = torch.nn.Linear(23, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with journal.JournaledReplica(model, optimizer, min_replicas=int(os.environ["REPLICAS"])) as replica:
        sampler = ElasticSampler(replica, 23, 2, global_batch_size=7, epochs=1)
        loader = sampler.loader(torch.eye(23), num_workers=2, prefetch_factor=3)
        for step in replica.steps():
            optimizer.zero_grad()
            for batch, share in loader:
                (-model(batch).mean() * share).backward()
            if replica.commit(ok=step != 1 or votes_on_step_1.pop()):
                optimizer.step()
    journal.write("weights", values=model.weight.flatten().tolist())


@pytest.mark.parametrize("replicas", [1, 3])
def test_every_sample_has_its_weight_with_any_number_of_replicas_and_a_short_last_batch(run, replicas):
    env = {"REPLICAS": str(replicas)}
    processes = [run.start(str(number), add_up_samples, [True, False], env=env) for number in range(replicas)]
    assert [each.exit_code() for each in processes] == [0] * replicas, run.logs()
    order, weights = shuffled(0, 23, 23, 0, 0), processes[0].last("weights")["values"]
    assert [weights[sample] for sample in order] == pytest.approx([1 / 7] * 21 + [1 / 2] * 2)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(1, 3000), st.integers(0, 2**40), st.integers(0, 1000))
def test_an_epochs_order_is_a_permutation(size, seed, epoch):
    assert sorted(shuffled(0, size, size, seed, epoch)) == list(range(size))


def test_the_order_is_part_of_the_stored_format():
    assert shuffled(0, 6, 10**10, 7, 1) == [8232846720, 4348254212, 3463225036, 1999810545, 1993251728, 5354554028]
    assert shuffled(0, 100, 100, 0, 0) != shuffled(0, 100, 100, 0, 1)
