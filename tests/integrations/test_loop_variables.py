import re

import pytest

from tests.integrations.scenarios import assert_close, result, scripts_of, steps
from tests.integrations.test_accelerate import assert_as_stock

script = scripts_of("loop_scripts")
long = pytest.mark.long
FORMS = ["in_one_function", "in_methods", "in_a_module"]


@pytest.mark.parametrize("form", [*FORMS[:2], pytest.param(FORMS[2], marks=long)])
def test_a_newcomer_gets_what_the_loop_has_kept_of_the_run_and_of_the_epoch(scenario, form):
    assert_as_stock(scenario, script(form), *scenario.kill_and_restart(script(form), 4, 7))


@long
@pytest.mark.parametrize("form", FORMS)
def test_the_rest_of_the_body_reads_the_last_batchs_values_though_it_ran_early(scenario, form):
    _, survivor = scenario.pair(script(form), {}, [("a", "pass", "kill", 4)])
    assert_as_stock(scenario, script(form), survivor)


@long
@pytest.mark.parametrize("at", [5, 6, 8])
@pytest.mark.parametrize("form", FORMS)
def test_a_resume_gets_them_too(scenario, form, at):
    assert_as_stock(scenario, script(form), scenario.preempt_and_resume(script(form), at=at))


@long
def test_so_do_replicas_of_two_ranks(scenario):
    outcomes = list(map(result, scenario.kill_and_restart_ranks(script("in_methods"))))
    assert_close(outcomes, [scenario.stock(script("in_methods"))] * 4)


@long
def test_a_replica_that_falls_behind_by_an_epoch_asks_to_be_started_again(scenario):
    a, b = scenario.freeze(train := script("in_one_function"), 4, 8)
    assert a.exit_code() == 1 and "this loop is in epoch 0, and the job has gone to 1" in a.log()
    scenario.assert_as_stock(train, b)


@pytest.mark.parametrize(
    "kind",
    [
        "total",
        "enumerate",
        *(pytest.param(each, marks=long) for each in ("list", "handler", "zip", "metric", "logits")),
    ],
)
def test_what_would_cover_only_this_replicas_batches_is_refused_at_once(scenario, kind):
    for replica in scenario.pair(script("refused", kind=kind), {}, []):
        assert replica.exit_code() == 0 and len(steps(replica)) <= 2, scenario.logs()


def test_looking_at_the_variables_keeps_no_tensor_alive(scenario):
    for replica in scenario.pair(script("frugal"), {}, []):
        assert replica.exit_code() == 0, replica.log()


def test_the_next_writer_has_what_only_the_last_had_kept(scenario):
    _, survivor = scenario.pair(script("keeping_the_best"), {}, [("a", "step", "kill", 8)])
    scenario.assert_as_stock(script("keeping_the_best"), survivor)
    assert "this replica is now the main process" in survivor.log()


@long
def test_it_has_a_long_history_but_for_the_step_in_which_the_last_was_lost(scenario):
    survivor, writer = scenario.kill_and_restart(script("keeping_a_history"), 7, 9)
    expected = scenario.stock(script("keeping_a_history"))
    del expected["kept"][6]
    assert_close(result(writer), expected)
    assert "may be missing" in survivor.log() and "on the main process alone" not in scenario.logs()


@long
def test_a_large_value_that_only_the_last_writer_had_is_not_saved_as_the_result(scenario):
    _, survivor = scenario.pair(script("keeping_the_best", kind="weights"), {}, [("a", "step", "kill", 8)])
    assert survivor.exit_code() == 1 and "will fail if it uses it" in survivor.log()
    assert "ConfigurationError: the script changes the variable weights on the main process alone" in survivor.log()


@long
def test_an_average_that_only_the_writer_moves_is_refused(scenario):
    _, other = scenario.pair(script("keeping_the_best", kind="average"), {}, [])
    assert other.exit_code() == 1 and "writes into the variable average" in other.log()
    assert len(steps(other)) < 12


@long
def test_what_a_function_says_of_the_process_stays_its_own(scenario):
    train = script("asking_through_functions")
    scenario.assert_as_stock(train, *scenario.kill_and_restart(train, 3, 4))


@pytest.mark.parametrize("every", [3, pytest.param(1, marks=long)])
def test_the_next_writer_has_not_gone_on_adding_to_what_the_last_had_reset(scenario, every):
    _, survivor = scenario.pair(train := script("resetting_on_main", every=every), {}, [("a", "step", "kill", 8)])
    outcome, expected = result(survivor), scenario.stock(train)
    if every == 1:  # The line of step 8 was lost with the writer, so the next has both steps' losses.
        (_, *lost), (step, *kept) = expected["kept"][7:9]
        expected["kept"][7:9] = [[step, lost[0] + kept[0], (lost[1] + kept[1]) / 2]]
        expected["count"] -= 1
    assert_close(outcome, expected)


@long
def test_a_change_on_the_writer_alone_that_the_loss_depends_on_stops_all_replicas(scenario):
    for replica in scenario.pair(script("resetting_on_main", every=3, heats=True), {}, []):
        assert replica.exit_code() == 1 and re.search("variable heat .*and the loss depends", replica.log())
