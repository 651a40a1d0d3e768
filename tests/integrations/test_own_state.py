"""What a script keeps in attributes, and what its hooks see of batches that other replicas run."""

import re

import pytest

from tests.integrations.scenarios import assert_close, result, scripts_of, steps

script = scripts_of("own_state_scripts")
long = pytest.mark.long


@pytest.mark.parametrize("fault", ["kill", "preemption"])
def test_tensors_and_objects_in_attributes_are_healed_and_saved(scenario, fault):
    train = script("hoarding")
    replicas = scenario.kill_and_restart(train, 3, 5) if fault == "kill" else [scenario.preempt_and_resume(train, at=5)]
    scenario.assert_as_stock(train, *replicas)


def test_a_caches_length_is_not_restored_without_the_cache(scenario):
    resumed = scenario.preempt_and_resume(script("caching"), at=3)
    assert_close(result(resumed), scenario.stock(script("caching")))


@pytest.mark.parametrize(
    "kind",
    ["calls", "centre", "scale", *(pytest.param(each, marks=long) for each in ("mean", "queue", "shift", "backward"))],
)
def test_state_that_passes_build_up_is_refused_among_several_replicas(scenario, kind):
    for replica in scenario.pair(script("accumulating", kind=kind), {}, []):
        assert replica.exit_code() == 1 and re.search(
            rf"Error: .* (training pass \w+|reads) \S*criterion.{kind}", replica.log()
        )
        assert steps(replica) == [1]


def test_such_state_is_stocks_in_one_replica_and_may_be_accepted_in_several(scenario):
    train = script("accumulating", kind="calls")
    (first := scenario.replica("a", train)).set_trap("step", "terminate", 2)
    assert first.exit_code() == 75
    scenario.assert_as_stock(train, scenario.replica("b", train))
    scenario.env["LIGHTHOUSE_JOB"] = scenario.job = f"{scenario.job}-next"
    assert [each.exit_code() for each in scenario.pair(train, {"per_replica_state": True}, [])] == [0, 0]


@pytest.mark.parametrize("source", ["list", "stream", pytest.param("workers", marks=long)])
def test_hooks_get_each_batch_and_its_outputs_once_through_a_death_within_a_step(scenario, source):
    train = script("mixing", source=source)
    _, survivor = scenario.pair(train, {}, [("a", "pass", "kill", 4)])
    scenario.assert_as_stock(train, survivor)


@long
def test_hooks_get_them_in_replicas_of_two_ranks_too(scenario):
    outcomes = list(map(result, scenario.kill_and_restart_ranks(script("mixing"))))
    assert_close(outcomes, [scenario.stock(script("mixing"))] * 4)


def test_an_output_that_is_too_large_to_send_is_refused_once_a_hook_reads_it(scenario):
    for replica in scenario.pair(script("withholding"), {}, []):
        assert replica.exit_code() == 1 and "uses outputs['logits']" in replica.log()
        assert steps(replica)[:2] == [1, 2]
