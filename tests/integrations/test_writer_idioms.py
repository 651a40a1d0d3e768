import re

import pytest

from tests.integrations.scenarios import scripts_of

script = scripts_of("writer_scripts")
long = pytest.mark.long


def test_the_next_writer_has_a_deletion_and_a_best_score_from_one_line_and_stocks_order(scenario):
    _, survivor = scenario.pair(script("keeping_one"), {}, [("a", "step", "kill", 15)])
    scenario.assert_as_stock(script("keeping_one"), survivor)
    assert "on the main process alone" not in scenario.logs()


@long
def test_an_evaluation_under_the_epochs_flag_is_known_as_the_writers_alone(scenario):
    writer, other = scenario.pair(script("keeping_one", by_flag=True), {}, [])
    assert (writer.exit_code(), other.exit_code()) == (0, 0), scenario.logs()
    assert "reading a DataLoader on the main process alone" in writer.log()


@long
def test_a_count_that_only_the_writer_resets_is_named_and_its_clock_is_not(scenario):
    _, other = scenario.pair(script("measuring_speed"), {}, [])
    assert other.exit_code() == 0 and "batches differs from the main process's" in other.log(), other.log()
    assert "since differs" not in other.log()


WARNINGS = {"pass": "a training pass adds to", "held for writing": "open, and not for appending"}
WARNINGS |= dict.fromkeys(["flag", "held"], "and this is not the main process")


@pytest.mark.parametrize(
    "kind", [each if each == "flag" else pytest.param(each, marks=long) for each in [*WARNINGS, None]]
)
def test_a_file_that_will_not_be_one_processs_is_named(scenario, kind):
    assert [each.exit_code() for each in scenario.pair(script("appending", kind=kind), {}, [])] == [0, 0]
    said = [line for line in scenario.logs().splitlines() if any(map(line.count, WARNINGS.values()))]
    assert bool(said) == bool(kind) and all(str(scenario.output / "lines") in line for line in said), scenario.logs()
    assert kind is None or any(WARNINGS[kind] in line for line in said)


def test_the_next_writer_names_what_the_last_has_gathered_in_an_object_that_cannot_be_sent(scenario):
    writer, survivor = scenario.pair(script("gathering"), {}, [("a", "step", "kill", 3)])
    assert survivor.exit_code() == 0 and "may lack" not in writer.log()
    assert re.search(r"may lack what the script has written into [\w ]+\.norms so far", survivor.log()), survivor.log()


@pytest.mark.parametrize("mode", ["w", pytest.param("a", marks=long)])
@pytest.mark.parametrize("fault", ["preemption", pytest.param("kill", marks=long)])
def test_a_file_that_a_late_replica_empties_is_named(scenario, fault, mode):
    train = script("with_a_header", mode=mode)
    scenario.kill_and_restart(train, 3, 6) if fault == "kill" else scenario.preempt_and_resume(train, at=5)
    is_whole = (scenario.output / "steps.csv").read_text().split() == ["step", *map(str, range(12))]
    assert is_whole == (mode == "a") == ("steps.csv has lost lines" not in scenario.logs()), scenario.logs()
