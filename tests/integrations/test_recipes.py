"""Scripts as tutorials and libraries have them. Each gives stock's result, or says that it does not."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.integrations.scenarios import assert_close, scripts_of, steps
from tests.integrations.test_lightning import logged_rows

under_lightning, under_trainer = scripts_of("lightning_recipes"), scripts_of("trainer_recipes")
changing, under_accelerate = scripts_of("change_scripts"), scripts_of("loop_scripts")
long = pytest.mark.long
with_faults = pytest.mark.parametrize("fault", ["kill", pytest.param("preemption", marks=long)])


def long_ones(*cases):
    return [pytest.param(each, marks=long) for each in cases]


def run_through(scenario, train, fault, killed_at=4):
    if fault == "kill":
        scenario.assert_as_stock(train, *scenario.kill_and_restart(train, killed_at, 7))
    else:
        scenario.assert_as_stock(train, scenario.preempt_and_resume(train, at=7))


@with_faults
@pytest.mark.parametrize(
    "name",
    [
        "curriculum",
        *long_ones("own_scheduler_and_optimizer", "shuffled_stream", "validating_on_a_subset"),
        *long_ones("with_one_generator", "with_a_shuffled_validation", "tracking", "logging_after_the_step"),
    ],
)
def test_lightnings_are_as_stock(scenario, name, fault):
    run_through(scenario, under_lightning(name), fault)
    assert_close(logged_rows(scenario.output), logged_rows(scenario.stock_output))
    assert "within an epoch" not in scenario.logs()


@with_faults
@pytest.mark.parametrize(
    "train",
    [
        *map(changing, ("swapping_the_classes_weights", "copying_a_teacher")),
        under_accelerate("reweighing_at_the_top"),
        *long_ones(
            *map(changing, ("swapping_the_loss", "swapping_the_transform", "lengthening_the_validation", "reweighing")),
            *map(changing, ("shuffling_by_hand", "resampling", "counting_in_transfer", "swapping_the_evaluation")),
            *map(changing, ("averaging_in_a_callback", "holding_a_clock", "counting_epochs_in_the_sampler")),
            *(changing("telling_the_epoch", offset=each) for each in (0, 1)),
            *map(under_accelerate, ("saving_on_the_main_process", "sampling_the_held_out")),
            under_accelerate("sampling_the_held_out", at_the_top=True),
        ),
    ],
    ids=lambda train: train.args[1],
)
def test_what_changes_between_epochs_is_healed(scenario, train, fault):
    run_through(scenario, train, fault)


@long
def test_a_hook_that_only_moves_the_batch_leaves_validation_divided(scenario):
    replicas = scenario.pair(train := changing("moving_its_own_batch"), {}, [])
    scenario.assert_as_stock(train, *replicas)
    assert all(steps(each, "validation").count(12) < 5 for each in replicas)


@with_faults
def test_a_late_replicas_sanity_check_removes_no_weights_and_loses_no_lines(scenario, fault):
    run_through(scenario, under_lightning("rotating_the_best"), fault)
    assert_close(*(torch.load(each / "best-3.pt") for each in (scenario.output, scenario.stock_output)))
    assert (scenario.output / "scores.txt").read_text().split() == ["step", "3", "6", "9", "12"]


@with_faults
@pytest.mark.parametrize(
    "train",
    [under_accelerate(name := "saving_before_training"), *long_ones(under_lightning(name), under_trainer(name))],
    ids=["Accelerate", "Lightning", "Trainer"],
)
def test_what_a_late_replica_saves_before_training_leaves_the_best_weights_alone(scenario, train, fault):
    run_through(scenario, train, fault, killed_at=5)


@long
def test_a_process_that_does_not_train_saves_into_the_jobs_directory(scenario):
    assert scenario.replica("a", under_accelerate("saving_before_training")).exit_code() == 0
    script = "import sys, torch\nfrom lighthouse_client.integrations.accelerate import LighthouseAccelerator\n"
    script += "LighthouseAccelerator(project_dir='.')\ntorch.save(sys.argv[1], 'best.pt')\nint(sys.argv[1])"
    environment = os.environ | {"LIGHTHOUSE_JOB": scenario.job}
    for value, code in (("7", 0), ("fails", 1)):
        done = subprocess.run([sys.executable, "-c", script, value], cwd=scenario.output, env=environment, check=False)
        assert (done.returncode, torch.load(scenario.output / "best.pt")) == (code, "7")


@long
def test_a_row_that_stock_logs_twice_comes_twice_around_a_preemption(scenario):
    train = under_lightning("monitoring_the_rate")
    scenario.assert_as_stock(train, scenario.preempt_and_resume(train, at=6))
    assert_close(logged_rows(scenario.output), logged_rows(scenario.stock_output))


@long
@with_faults
def test_a_late_replicas_sanity_check_leaves_the_best_weights_alone(scenario, fault):
    run_through(scenario, under_lightning("keeping_the_best"), fault)
    assert_close(*(torch.load(each / "best.pt") for each in (scenario.output, scenario.stock_output)))
    assert (scenario.output / "best.txt").read_text() == "0 after step 3"


@long
@with_faults
def test_an_evaluators_rows_and_a_model_cards_table_are_whole(scenario, fault):
    def steps_in(directory):
        rows = next(directory.glob("eval/*.csv")).read_text().splitlines()
        table = re.findall(r"^\| [\d.]+ +\| (\d+)", (directory / "README.md").read_text(), re.MULTILINE)
        return [each.split(",")[1] for each in rows[1:]], list(map(int, table))

    run_through(scenario, under_trainer("with_an_evaluator"), fault, killed_at=5)
    assert steps_in(scenario.output) == steps_in(scenario.stock_output) == (["4", "8", "12"], [2, 4, 6, 8, 10, 12])


@long
def test_the_next_writer_names_the_row_that_an_evaluator_has_not_got_to(scenario):
    _, survivor = scenario.pair(under_trainer("with_an_evaluator"), {}, [("a", "step", "kill", 4)])
    assert survivor.exit_code() == 0 and "evaluator's files may lack the last step's row" in survivor.log()


@pytest.mark.parametrize("traps", [[], pytest.param([("a", "step", "kill", 4)], marks=long)])
def test_rows_that_steps_give_to_the_logger_are_all_there(scenario, traps):
    train = under_lightning("logging_by_itself")
    scenario.assert_as_stock(train, *list(scenario.pair(train, {}, traps))[len(traps) :])
    assert_close(logged_rows(scenario.output), logged_rows(scenario.stock_output))


@with_faults
@pytest.mark.parametrize(
    "name",
    [
        "with_experts",
        *long_ones("grouped", "with_bema", "with_adalora", "with_a_collator_that_grows", "with_orpo", "with_splade"),
        *long_ones("reading_the_evaluations_loader", "with_longrope", "with_a_largest_metric"),
        *long_ones("grouped_with_persistent_workers"),
    ],
)
def test_trainers_are_as_stock(scenario, name, fault):
    run_through(scenario, under_trainer(name), fault)
    assert "the trainer's" not in scenario.logs() and "within an epoch" not in scenario.logs()


@long
@pytest.mark.parametrize(
    ("train", "warnings"),
    [
        (under_lightning("reading_in_a_pass"), ["calls compute() on mean", "pass asks for the main process"]),
        (under_lightning("curriculum", in_each_step=True), ["loader.dataset.dataset.length within an epoch"]),
        (under_lightning("keeping_a_binary_file_open"), ["its own messages or data to", "rows.bin"]),
        (under_trainer("with_a_librarys_tally"), ["passes change the trainer's lengths"]),
    ],
)
def test_what_will_differ_is_named(scenario, train, warnings):
    assert [each.exit_code() for each in scenario.pair(train, {}, [])] == [0, 0], scenario.logs()
    assert all(each in scenario.logs() for each in warnings), scenario.logs()


@long
@pytest.mark.parametrize(
    ("train", "place"),
    [
        (under_lightning("adding_a_hook"), "self.network.1.hooks"),
        (changing("swapping_the_transform", with_a_lambda=True), "dataset.transform"),
    ],
)
def test_a_replica_does_not_train_on_without_a_function_that_the_job_has_added(scenario, train, place):
    (first := scenario.replica("a", train)).set_trap("step", "terminate", 7)
    assert first.exit_code() == 75
    refused = scenario.replica("b", train)
    assert refused.exit_code() == 1 and f"{place} has changed" in refused.log() and not steps(refused)
