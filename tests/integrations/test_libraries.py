import pytest

from tests.integrations.scenarios import scripts_of, steps

script = scripts_of("library_scripts")
long = pytest.mark.long


@pytest.mark.parametrize(
    "name", ["borrowing", *(pytest.param(each, marks=long) for each in ("installed", "installed_for_trainer"))]
)
def test_what_hooks_change_inside_an_installed_package_is_healed(scenario, name):
    scenario.assert_as_stock(script(name), *scenario.kill_and_restart(script(name), 3, 5))
    assert ("seem to write into self.tokenizer" in scenario.logs()) == (name == "borrowing")


@pytest.mark.parametrize(
    "kind", ["meter", "frame", *(pytest.param(each, marks=long) for each in ("centre", "queue", "client", "array"))]
)
def test_what_passes_build_up_there_is_refused(scenario, kind):
    for replica in scenario.pair(script("refused", kind=kind), {}, []):
        assert replica.exit_code() == 0 and steps(replica) == [1], scenario.logs()


@pytest.mark.parametrize("kind", ["weights", *(pytest.param(each, marks=long) for each in ("history", "tree", None))])
def test_a_resume_is_refused_if_a_hook_has_changed_an_object_that_cannot_be_sent(scenario, kind):
    (first := scenario.replica("a", train := script("tabulating", kind=kind))).set_trap("step", "terminate", 3)
    assert first.exit_code() == 75
    resumed = scenario.replica("b", train)
    assert resumed.exit_code() == (1 if kind else 0), resumed.log()
    assert (f"self.{kind} has changed during training" in resumed.log()) == bool(kind)
