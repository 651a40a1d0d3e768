"""Scripts as tutorials and libraries have them. Each gives stock's result, or says that it does not."""

import pytest

from tests.integrations.scenarios import assert_close, scripts_of, steps
from tests.integrations.test_lightning import logged_rows

under_lightning, under_trainer = scripts_of("lightning_recipes"), scripts_of("trainer_recipes")
long = pytest.mark.long
with_faults = pytest.mark.parametrize("fault", ["kill", pytest.param("preemption", marks=long)])


def run_through(scenario, train, fault):
    replicas = scenario.kill_and_restart(train, 4, 7) if fault == "kill" else [scenario.preempt_and_resume(train, at=7)]
    scenario.assert_as_stock(train, *replicas)


@with_faults
@pytest.mark.parametrize(
    "name",
    [
        *("own_scheduler_and_optimizer", "shuffled_stream", "curriculum", "validating_on_a_subset"),
        *("with_one_generator", "with_a_shuffled_validation", "tracking"),
    ],
)
def test_lightnings_are_as_stock(scenario, name, fault):
    run_through(scenario, under_lightning(name), fault)
    assert_close(logged_rows(scenario.output), logged_rows(scenario.stock_output))
    assert "within an epoch" not in scenario.logs()


@pytest.mark.parametrize("traps", [[], pytest.param([("a", "step", "kill", 4)], marks=long)])
def test_rows_that_steps_give_to_the_logger_are_all_there(scenario, traps):
    train = under_lightning("logging_by_itself")
    scenario.assert_as_stock(train, *list(scenario.pair(train, {}, traps))[len(traps) :])
    assert_close(logged_rows(scenario.output), logged_rows(scenario.stock_output))


@with_faults
@pytest.mark.parametrize(
    "name",
    [
        *("with_experts", "grouped", "with_bema", "with_adalora", "with_a_collator_that_grows"),
        *(pytest.param(each, marks=long) for each in ("with_orpo", "with_splade")),
    ],
)
def test_trainers_are_as_stock(scenario, name, fault):
    run_through(scenario, under_trainer(name), fault)
    assert "the trainer's" not in scenario.logs() and "within an epoch" not in scenario.logs()


@pytest.mark.parametrize(
    ("train", "warnings"),
    [
        (under_lightning("reading_in_a_pass"), ["calls compute() on mean", "pass asks for the main process"]),
        (under_lightning("curriculum", in_each_step=True), ["loader.dataset.dataset.length within an epoch"]),
        (under_trainer("with_a_librarys_tally"), ["passes change the trainer's lengths"]),
    ],
)
def test_what_will_differ_is_named(scenario, train, warnings):
    assert [each.exit_code() for each in scenario.pair(train, {}, [])] == [0, 0], scenario.logs()
    assert all(each in scenario.logs() for each in warnings), scenario.logs()


def test_a_replica_does_not_train_on_without_a_hook_that_the_job_has_added(scenario):
    (first := scenario.replica("a", train := under_lightning("adding_a_hook"))).set_trap("step", "terminate", 7)
    assert first.exit_code() == 75
    refused = scenario.replica("b", train)
    assert refused.exit_code() == 1 and "self.network.1.hooks has changed" in refused.log() and not steps(refused)
