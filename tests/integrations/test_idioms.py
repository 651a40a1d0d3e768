import pytest

from tests.integrations.scenarios import assert_close, result, scripts_of, steps

script = scripts_of("idiom_scripts")
long = pytest.mark.long


@pytest.mark.parametrize("fault", ["kill", "death in a pass", pytest.param("preemption", marks=long)])
def test_what_hooks_keep_in_variables_and_objects_is_as_stock(scenario, fault):
    train = script("kept_by_hooks")
    if fault == "kill":
        replicas = scenario.kill_and_restart(train, 3, 5)
    elif fault == "preemption":
        replicas = [scenario.preempt_and_resume(train, at=5)]
    else:
        _, *replicas = scenario.pair(train, {}, [("a", "pass", "kill", 4)])
    scenario.assert_as_stock(train, *replicas)


@pytest.mark.parametrize("traps", [[], pytest.param([("a", "pass", "kill", 3)], marks=long)])
def test_hooks_read_what_other_replicas_passes_have_set(scenario, traps):
    train = script("left_by_passes")
    scenario.assert_as_stock(train, *list(scenario.pair(train, {}, traps))[len(traps) :])


@long
@pytest.mark.parametrize("name", ["kept_by_hooks", "left_by_passes"])
def test_both_hold_in_replicas_of_two_ranks(scenario, name):
    outcomes = list(map(result, scenario.kill_and_restart_ranks(script(name))))
    assert_close(outcomes, [scenario.stock(script(name))] * 4)


def test_ddp_does_not_wait_for_a_parameter_that_only_a_discarded_pass_has_used(scenario):
    ranks = scenario.start_ranks("a", 2, script("with_experts"), scenario.output, {})
    assert_close(list(map(result, ranks)), [scenario.stock(script("with_experts"))] * 2)


@pytest.mark.parametrize("fault", ["kill", pytest.param("preemption", marks=long)])
def test_what_does_no_harm_is_not_refused(scenario, fault):
    train = script("harmless")
    replicas = scenario.kill_and_restart(train, 4, 6) if fault == "kill" else [scenario.preempt_and_resume(train, at=5)]
    scenario.assert_as_stock(train, *replicas)
    assert "a training pass names `grad`" in scenario.logs()


@pytest.mark.parametrize("from_epoch", [pytest.param(0, marks=long), 2])
def test_a_validation_that_fills_a_variable_is_run_whole(scenario, from_epoch):
    train = script("validating", from_epoch=from_epoch)
    scenario.assert_as_stock(train, *scenario.pair(train, {}, []))


@pytest.mark.parametrize("kind", ["squash", pytest.param("network[...]", marks=long)])
def test_a_replica_does_not_train_on_without_a_change_that_cannot_be_sent(scenario, kind):
    (first := scenario.replica("a", train := script("unsendable", kind=kind))).set_trap("step", "terminate", 3)
    assert first.exit_code() == 75
    refused = scenario.replica("b", train)
    assert refused.exit_code() == 1 and f"self.{kind} has changed during training" in refused.log()
    assert not steps(refused)
    accepted = scenario.replica("c", train, {"per_replica_state": True})
    assert accepted.exit_code() == 0 and steps(accepted)[-1] == 6


QUICK = ["rare count", "previous", "global", "teacher", "flag", "rare sparse"]
OTHERS = ["count", "maximum", "meter", "entry", "bank", "queue", "teacher in the last batch", "large", "late heat"]
OTHERS += ["iterator", "first batch", "table", "late teacher", "rare entry", "sparse", "sparse by a method"]


@pytest.mark.parametrize("kind", [*QUICK, *(pytest.param(each, marks=long) for each in OTHERS)])
def test_state_that_begins_to_build_up_late_is_refused_within_two_steps(scenario, kind):
    replicas = list(scenario.pair(script("refused", kind=kind), {}, []))
    assert any(each.exit_code() == 0 and steps(each)[-1] in (5, 6, 7) for each in replicas), scenario.logs()


@pytest.mark.parametrize("where", ["by another name", pytest.param("in a pass", marks=long)])
def test_a_single_write_by_a_pass_near_the_end_of_a_long_array_is_refused(scenario, where):
    failed = [each for each in scenario.pair(script("writing_once", where=where), {}, []) if each.exit_code()]
    assert failed and (where == "in a pass" or steps(failed[0])[-1] == 5), "that step has been committed"
    assert "ConfigurationError: a training pass writes into self.weights" in scenario.logs(), scenario.logs()


@long
def test_an_array_in_which_such_a_write_cannot_be_refused_is_named(scenario):
    train = script("writing_once", where="nowhere", size=200_000)
    assert [each.exit_code() for each in scenario.pair(train, {}, [])] == [0, 0]
    assert "use self.weights, which is too large to be checked" in scenario.logs(), scenario.logs()


@pytest.mark.parametrize(
    ("how", "warning"),
    [
        ({"at": 21}, "seem to write into self.table"),
        pytest.param({"at": 0}, "seem to write into self.table", marks=long),
        pytest.param({"at": 21, "with_hook": True}, "self.table has changed, and cannot be sent", marks=long),
        pytest.param({"at": 21, "rows": 200_000}, "use self.table, which is too large to be checked", marks=long),
    ],
)
def test_one_in_a_table_is_named_though_its_process_dies_after_that_step(scenario, how, warning):
    traps = [(name, "step", "kill", how["at"] // 4 + 1) for name in "ab"]
    assert [each.exit_code() for each in scenario.pair(script("writing_into_a_table", **how), {}, traps)] == [-9, -9]
    assert warning in scenario.logs(), scenario.logs()


@long
def test_a_table_that_is_only_read_is_not_named(scenario):
    train = script("writing_into_a_table", at=None, with_hook=True)
    scenario.assert_as_stock(train, *scenario.kill_and_restart(train, 2, 3))
    assert "self.table" not in scenario.logs(), scenario.logs()


@long
def test_one_by_a_hook_is_healed(scenario):
    scenario.assert_as_stock(
        train := script("writing_once", where="in a hook"), *scenario.kill_and_restart(train, 2, 3)
    )
    assert "seem to write" not in scenario.logs() and "too large" not in scenario.logs()


@long
def test_a_clamp_of_the_gradients_after_each_batch_is_refused_before_the_first_step(scenario):
    for replica in scenario.pair(script("clamping"), {}, []):
        assert replica.exit_code() == 1 and "clips, scales or drops" in replica.log() and not steps(replica)


@long
def test_the_next_writer_has_what_a_hook_for_rank_zero_has_kept(scenario):
    _, survivor = scenario.pair(script("kept_by_rank_zero"), {}, [("a", "step", "kill", 6)])
    scenario.assert_as_stock(script("kept_by_rank_zero"), survivor)
