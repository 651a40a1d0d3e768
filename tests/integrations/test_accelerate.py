import json

import pytest

from tests.integrations.scenarios import assert_close, scripts_of, steps

script = scripts_of("accelerate_scripts")


def assert_as_stock(scenario, train, *replicas):
    outcome = scenario.assert_as_stock(train, *replicas)
    logs = ((directory / "log").read_text().splitlines() for directory in (scenario.output, scenario.stock_output))
    assert_close(*(list(map(json.loads, lines)) for lines in logs))
    return outcome


@pytest.mark.parametrize("rolling", [False, True])
def test_a_killed_writer_changes_neither_weights_nor_logs_nor_checkpoints(scenario, rolling):
    train = script("train", rolling=rolling)
    survivor, newcomer = scenario.kill_and_restart(train, killed_at=4, back_at=8)
    assert assert_as_stock(scenario, train, survivor, newcomer)["steps"] == 24
    assert (steps(newcomer)[0] > 9) == rolling


def test_preemption_loses_no_step_and_a_break_ends_the_job(scenario):
    train = script("train", stop_at=15)
    assert assert_as_stock(scenario, train, scenario.preempt_and_resume(train, at=7))["steps"] == 15
    late = scenario.replica("late", train)
    assert late.exit_code() == 0 and not steps(late), scenario.logs()


def test_a_loop_that_cannot_work_is_told_so(scenario):
    scenario.call(script("refusals"), scenario.output)
