"""Real replicas on the script's own loader, against that script in one plain process."""

import dataclasses
import signal
from collections import Counter

import pytest

from lighthouse_client.training import DiLoCo, LocalSGD
from tests.harness import history
from tests.loader.datasets import SIZE
from tests.loader.jobs import assert_same
from tests.loader.loop import train
from tests.support.waiting import wait_until


def passes_in(step, *members):
    records = (record for each in members for record in each.records("pass") if record["step"] == step)
    return Counter(tuple(record["batch"]) for record in records)


def attempts_at(step, member):
    return sum(record["step"] == step for record in member.records("begin"))


@pytest.mark.parametrize(
    "fields",
    [
        {"loader": "workers"},
        {"loader": "grouped", "weighted": True, "width": 64},  # Wide enough for a rolling heal.
        {"loader": "own state", "penalty": True},
        {"loader": "iterable", "options": {"warm_up_steps": 1}},
        {"loader": "iterable, workers", "width": 64},
        {"wrapper": "ddp", "batches_per_step": 9},
        {"wrapper": "fsdp", "batches_per_step": 9, "loader": "iterable", "weighted": True},
    ],
    ids=str,
)
def test_members_go_3_2_3_redo_a_step_and_resume_with_the_plain_scripts_result(elastic, fields):
    elastic.configure(**fields)
    a, b, c = elastic.launch()
    elastic.kill(b)
    elastic.at_work(a, c)
    c.set_trap("commit", "discard")
    c.await_trap()
    elastic.run.env["SEED"] = "7"
    elastic.at_work(a, elastic.start("b"), c)
    elastic.assert_plain_result("de")


def test_dropout_and_augmentation_are_those_of_a_calm_job_of_one(elastic, lighthouse, job):
    elastic.configure(loader="augmented", dropout=0.3)
    a, b, c = elastic.launch()
    elastic.kill(a)
    elastic.at_work(b, c, elastic.start("a"))
    result = elastic.finish("de")

    def alone(seed):
        loop = dataclasses.replace(elastic.run.script, seed=seed, replica={}, pass_s=0)
        process = elastic.run.start("z", train, loop, env={"LIGHTHOUSE_JOB": f"{job}-{seed}", "SEED": ""})
        assert process.exit_code() == 0, process.log()
        elastic.run.processes.remove(process)
        draws = [sample % 1 for record in process.records("pass") for sample in record["batch"]]
        process.journal_path.unlink()
        return process._records[-1], draws

    calm, draws = alone(0)
    assert_same(result, calm)
    assert len(set(draws)) == len(draws), "each batch has numbers of its own"
    assert not set(draws) & set(alone(1)[1]), "they follow the script's seed"


@pytest.mark.parametrize("loader", ["shuffled", "iterable, even"])
def test_a_death_costs_only_the_dead_members_batches(elastic, loader):
    elastic.configure(loader=loader, batches_per_step=12)
    a, b, c, d = elastic.launch("abcd")
    step = elastic.kill(b)
    elastic.at_work(a, c, d)

    passes = passes_in(step, a, c, d)
    assert set(passes.values()) == {1} and passes.keys() >= passes_in(step, b).keys()
    assert [attempts_at(step, each) for each in (a, c, d)] == [1, 1, 1]
    elastic.assert_plain_result()


@pytest.mark.parametrize("logs_loss", [False, True])
def test_after_the_sum_a_death_costs_the_step_only_if_it_takes_shared_numbers_with_it(elastic, logs_loss):
    elastic.configure(logs_loss=logs_loss)
    a, b, c = elastic.launch()
    b.set_trap("commit", "hang")
    b.await_trap()
    step = b.last("begin")["step"]
    wait_until(lambda: all(each.last("offer")["state"][1] == step for each in (a, c)), elastic.run.logs)
    b.kill()
    elastic.at_work(a, c)
    assert attempts_at(step, a) == 1 + logs_loss
    elastic.assert_plain_result()


def test_a_step_with_an_evaluation_that_is_split_by_rank_is_done_again_whole(elastic):
    elastic.configure(evaluates=True)
    a, b, c = elastic.launch()
    step = elastic.kill(b)
    elastic.at_work(a, c)
    assert attempts_at(step, a) == 2
    elastic.assert_plain_result()


@pytest.mark.parametrize("salvage", [True, False])
def test_the_others_run_the_batches_of_a_member_that_breaks_off_or_raises(elastic, salvage):
    elastic.configure(options={"salvage": salvage})
    a, b, c = elastic.launch()
    for leaver, action, others in ((c, "break", (a, b)), (a, "raise", (b,))):
        leaver.set_trap("pass", action)
        assert leaver.exit_code() == (action == "raise")
        elastic.at_work(*others)
    assert not list(elastic.directory.glob("step-*")), "nobody saves while another member holds the state"
    elastic.assert_plain_result()


@pytest.mark.parametrize(
    ("loader", "sync"),
    [("shuffled", DiLoCo(4, fragments=2, delay=1)), ("iterable", LocalSGD(5, wait_for_slow=False))],
    ids=["diloco", "local sgd that skips"],
)
def test_with_local_steps_every_sample_is_in_one_sync_through_a_kill_between_two(elastic, loader, sync):
    elastic.configure(loader=loader, batches_per_step=None, sync=sync)
    a, b, c = elastic.launch()
    elastic.kill(b, "commit")
    elastic.at_work(a, c, b := elastic.start("b"))
    c.send(signal.SIGTERM)
    elastic.at_work(a, b)
    elastic.finish()
    assert history.check_each_sample_once(elastic.run.records(), SIZE) == elastic.run.script.epochs


@pytest.mark.parametrize("loader", ["shuffled", "iterable, drop_last"])
def test_without_batches_per_step_each_member_gets_a_batch_and_a_lost_one_comes_next(elastic, loader):
    elastic.configure(loader=loader, batches_per_step=None)
    a, b, c = elastic.launch()
    step = elastic.kill(b)
    elastic.at_work(a, c, elastic.start("b"))
    elastic.finish()
    assert attempts_at(step, a) == 1 or not passes_in(step, a, c)
    assert max(each.total() for each in (passes_in(at, *elastic.run.processes) for at in range(step))) == 3
    size = SIZE if loader == "shuffled" else 100
    epochs = history.samples_by_epoch(elastic.run.records()).values()
    assert [(len(each), len(set(each))) for each in epochs] == [(size, size)] * elastic.run.script.epochs
