import pytest

from tests.integrations.scenarios import OPTIONS, scripts_of

script = scripts_of("subclass_scripts")


@pytest.mark.long
@pytest.mark.parametrize("compiled", [False, True])
def test_a_pass_may_move_a_weight_and_put_it_back(scenario, compiled):
    train = script("adversarial", compiled=compiled)
    scenario.assert_as_stock(train, *scenario.kill_and_restart(train, 3, 4))


@pytest.mark.long
def test_an_evaluation_that_adds_to_an_array_and_a_metric_is_stocks(scenario):
    scenario.assert_as_stock(script("scoring"), *scenario.pair(script("scoring"), {}, []))


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--per-replica-state"]])
def test_under_auto_a_flag_accepts_what_passes_build_up(scenario, flags):
    for replica in scenario.pair(script("counting", flags=flags), {}, []):
        assert replica.exit_code() == (0 if flags else 1), replica.log()
        assert ("--auto --per-replica-state" in replica.log()) == (not flags)


def test_a_loss_that_depends_on_the_gradients_so_far_is_refused(scenario):
    for replica in scenario.pair(script("attacking"), {}, []):
        assert replica.exit_code() == 1 and "computes a loss from the gradients so far" in replica.log()


@pytest.mark.long
def test_clipping_that_begins_after_the_last_power_of_two_is_refused_before_the_end(scenario):
    for replica in scenario.pair(script("clipping_late"), {}, []):
        assert replica.exit_code() == 1 and "clips, scales or drops the gradients" in replica.log()


@pytest.mark.long
@pytest.mark.parametrize("where", ["pass", "hook", "flag", "writer"])
def test_a_subclasss_log_has_one_processs_lines_or_is_named(scenario, where):
    for replica in scenario.pair(train := script("appending", where=where), {}, []):
        assert replica.exit_code() == 0, replica.log()
        assert replica.log().count("batch adds to") == (where == "pass")
    scenario.stock(train)
    own, stock = ((each / "lines").read_text().count("\n") for each in (scenario.output, scenario.stock_output))
    assert own >= stock if where == "pass" else own == stock


@pytest.mark.long
def test_a_replica_that_only_loads_the_result_has_what_passes_set_in_the_configuration(scenario):
    assert scenario.replica("a", script("classifying")).exit_code() == 0, scenario.logs()
    late = scenario.replica("b", script("classifying"))
    assert late.exit_code() == 0 and "has trained nothing" in late.log(), late.log()


@pytest.mark.long
def test_a_static_graph_with_accumulation_is_refused_by_name(scenario):
    for rank in scenario.start_ranks("a", 2, script("with_a_static_graph"), scenario.output, OPTIONS):
        assert rank.exit_code() == 1 and "cannot accumulate gradients with static_graph=True" in rank.log(), rank.log()
