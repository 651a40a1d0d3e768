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


def test_the_next_writer_names_what_the_last_has_gathered_in_an_object_that_cannot_be_sent(scenario):
    writer, survivor = scenario.pair(script("gathering"), {}, [("a", "step", "kill", 3)])
    assert survivor.exit_code() == 0 and "may lack" not in writer.log()
    assert re.search(r"may lack what the script has written into [\w ]+\.norms so far", survivor.log()), survivor.log()
