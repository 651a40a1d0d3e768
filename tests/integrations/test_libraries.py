import pytest

from tests.integrations.scenarios import scripts_of, steps

script = scripts_of("library_scripts")


@pytest.mark.parametrize("name", ["borrowing", "installed"])
def test_what_hooks_change_inside_an_installed_package_is_healed(scenario, name):
    scenario.assert_as_stock(script(name), *scenario.kill_and_restart(script(name), 3, 5))


@pytest.mark.parametrize("kind", ["meter", "centre", pytest.param("queue", marks=pytest.mark.long)])
def test_what_passes_build_up_there_is_refused(scenario, kind):
    for replica in scenario.pair(script("refused", kind=kind), {}, []):
        assert replica.exit_code() == 0 and steps(replica) == [1], scenario.logs()
