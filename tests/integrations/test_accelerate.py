import json

import pytest
import safetensors.torch
import torch

from lighthouse_client.training import Options
from tests.integrations import scenarios
from tests.integrations.scenarios import assert_close, result, scripts_of, steps

script = scripts_of("accelerate_scripts")


def assert_as_stock(scenario, train, *replicas):
    outcome = scenario.assert_as_stock(train, *replicas)
    assert_same_logs(scenario)
    return outcome


def assert_same_logs(scenario):
    logs = ((directory / "log").read_text().splitlines() for directory in (scenario.output, scenario.stock_output))
    assert_close(*(list(map(json.loads, lines)) for lines in logs))


@pytest.mark.parametrize("kind", [{}, {"by_token": True, "with_update": True, "shares": True}])
def test_a_killed_writer_changes_neither_weights_nor_logs_nor_checkpoints(scenario, kind):
    train = script("train", **kind)
    survivor, newcomer = scenario.kill_and_restart(train, killed_at=4, back_at=8)
    assert assert_as_stock(scenario, train, survivor, newcomer)["steps"] == 24
    assert steps(newcomer)[0] > 9, "the survivor did not train during the heal"
    assert "rolling heal does not work" not in newcomer.log()
    assert [steps(each, "held out").count(24) for each in (survivor, newcomer)] == [2 if kind else 4] * 2


def test_a_replica_that_only_loads_the_result_goes_on_with_the_stock_random_numbers(scenario):
    expected = result(scenario.replica("a", script("train")))
    assert_close(result(scenario.replica("late", script("train"))), expected)


def test_the_save_that_a_killed_writer_owed_is_made(scenario):
    train = script("train", streams=True)
    _, survivor = scenario.pair(train, {}, [("a", "step", "kill", 6)])
    assert_as_stock(scenario, train, survivor)


def test_a_replica_that_has_no_batches_or_falls_behind_stays_level(scenario):
    train = script("train", accumulation=1, stop_at=30)
    scenario.assert_as_stock(train, *scenario.freeze_and_thaw(train, frozen_at=4, back_at=10))
    assert "make the batch size 2 times smaller, and gradient_accumulation_steps as many times" in scenario.logs()


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.long)])
def test_replicas_of_two_ranks_train_as_one_process_through_a_kill(scenario, sharded):
    ranks = scenario.kill_and_restart_ranks(train := script("train", sharded=sharded, shares=True))
    assert_close(list(map(result, ranks)), [scenario.stock(train)] * 4)
    assert "stand idle" not in scenario.logs()
    assert_same_logs(scenario)
    assert [steps(each, "pass").count(19) for each in ranks] == [1] * 4, "the ranks do not divide the step"
    assert len(list((scenario.output / "checkpoints").iterdir())) == 4


def test_preemption_loses_no_step_and_a_break_ends_the_job(scenario):
    train = script("train", stop_at=15)
    assert assert_as_stock(scenario, train, scenario.preempt_and_resume(train, at=7))["steps"] == 15
    late = scenario.replica("late", train)
    assert late.exit_code() == 0 and not steps(late), scenario.logs()


@pytest.mark.parametrize("shares", [False, pytest.param(True, marks=pytest.mark.long)])
def test_an_evaluation_may_have_the_training_loaders_generator(scenario, shares):
    assert_as_stock(
        scenario, train := script("train", seed=3, shares=shares), scenario.preempt_and_resume(train, at=14)
    )


def test_a_teacher_that_moves_with_each_step_is_as_stock(scenario):
    scenario.assert_as_stock(script("distilled"), *scenario.kill_and_restart(script("distilled"), 4, 8))


@pytest.mark.long
@pytest.mark.parametrize("sharded", [False, True])
def test_such_a_teacher_is_as_stock_in_replicas_of_two_ranks(scenario, sharded):
    train = script("distilled", accumulation=4, sharded=sharded)
    outcomes, expected = list(map(result, scenario.kill_and_restart_ranks(train))), scenario.stock(train)
    for outcome in outcomes:
        assert_close(outcome, expected)


def test_a_teacher_that_moves_with_each_batch_is_named_though_each_member_has_one_pass(scenario):
    for replica in scenario.pair(script("distilled", each_batch=True), {"options": Options()}, []):
        assert replica.exit_code() == 1 and "a training pass changes registered module 0.0.weight" in replica.log()


@pytest.mark.parametrize("swaps", [False, True])
def test_the_next_writer_saves_a_missed_model_as_it_was(scenario, swaps):
    _, survivor = scenario.pair(script("exporting", swaps=swaps), {}, [("a", "step", "kill", 2)])
    assert survivor.exit_code() == 1 and "NotADirectoryError" in survivor.log()
    for step in (2, 3):
        expected = torch.load(scenario.output / f"at-{step}.pt")
        expected["0.weight"] *= 1 + swaps
        assert_close(safetensors.torch.load_file(scenario.output / f"step-{step}/model.safetensors"), expected)
    assert (expected["0.weight"] / (1 + swaps) - scenarios.tiny_network()[0].weight).abs().max() < 0.1


def test_an_attribute_is_healed_unless_passes_count_in_it(scenario):
    scenario.assert_as_stock(script("annealed"), *scenario.kill_and_restart(script("annealed"), 4, 8))
    scenario.env["LIGHTHOUSE_JOB"] = scenario.job = f"{scenario.job}-next"
    for replica in scenario.pair(script("annealed", each_batch=True), {}, []):
        assert replica.exit_code() == 1 and "each training pass changes model 0.heat " in replica.log()


def test_a_loop_that_cannot_work_is_told_so(scenario):
    scenario.call(script("refusals"), scenario.output)
