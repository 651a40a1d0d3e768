"""The files to which a script appends are those of the stock framework in one process."""

import re

import pytest

from tests.integrations.scenarios import OPTIONS, scripts_of

script = scripts_of("log_scripts")
long = pytest.mark.long


def logs_in(directory):
    return {each.name: each.read_bytes() for each in directory.glob("*.txt")}


def run_through(scenario, train, fault):
    """Returns the replicas that finish."""
    match fault:
        case "kill":
            return scenario.kill_and_restart(train, 3, 7)
        case "freeze":
            return scenario.freeze_and_thaw(train, 2, 4)
        case "preemption":
            return [scenario.preempt_and_resume(train, at=4)]
        case "all-killed":
            return [scenario.kill_all_and_resume(train, 2, 7)]
    return list(scenario.pair(train, {}, []))


QUICK = [("lightning", "preemption"), ("trainer", "kill"), ("accelerate", "all-killed")]
CASES = [
    pytest.param(framework, fault, marks=() if (framework, fault) in QUICK else long)
    for framework in ("lightning", "trainer", "accelerate")
    for fault in (None, "kill", "freeze", "preemption", "all-killed")
]


@pytest.mark.parametrize(("framework", "fault"), CASES)
def test_each_line_comes_once_and_in_order(scenario, framework, fault):
    train = script(f"under_{framework}")
    scenario.assert_as_stock(train, *run_through(scenario, train, fault))
    assert logs_in(scenario.output) == logs_in(scenario.stock_output) != {}, scenario.logs()
    assert not re.search("adds to|added to|before training|its own messages", scenario.logs()), scenario.logs()
    assert fault or "has been emptied" not in scenario.logs(), scenario.logs()


@pytest.mark.parametrize("in_turn", [True, pytest.param(False, marks=long)])
def test_a_file_that_every_replica_writes_anew_in_parts_is_whole(scenario, in_turn):
    train = script("rewriting", in_turn=in_turn)
    scenario.assert_as_stock(train, *scenario.pair(train, {}, []))
    assert logs_in(scenario.output) == logs_in(scenario.stock_output) != {}
    assert "anew, so one that reads or moves it" in scenario.logs()


@long
def test_a_log_that_another_program_takes_away_stays_away_and_a_binary_one_is_named(scenario):
    train = script("sending")
    scenario.assert_as_stock(train, *scenario.pair(train, {}, []))
    assert logs_in(scenario.output) == logs_in(scenario.stock_output) != {}
    assert f"appends to {scenario.output / 'records'} in binary mode" in scenario.logs()


@long
def test_a_replicas_ranks_append_as_under_ddp(scenario):
    train = script("under_trainer")
    assert [each.exit_code() for each in scenario.kill_and_restart_ranks(train)] == [0] * 4, scenario.logs()
    scenario.stock(train)
    own, stock = ((each / "steps.txt").read_text().splitlines() for each in (scenario.output, scenario.stock_output))
    assert sorted(own) == sorted([*stock, "the end"])


@long
def test_a_new_run_does_not_get_the_lines_of_the_last(scenario):
    train = script("under_trainer")
    for name, arguments in {"a": {}, "b": {"resume": "never"}}.items():
        assert scenario.replica(name, train, arguments).exit_code() == 0, scenario.logs()
    scenario.stock(train)
    assert logs_in(scenario.output) == logs_in(scenario.stock_output)


@long
def test_what_passes_append_is_kept_and_named(scenario):
    train = script("under_accelerate", in_pass=True)
    assert [each.exit_code() for each in scenario.pair(train, {}, [])] == [0, 0]
    scenario.stock(train)
    own, stock = ((each / "held.txt").read_text() for each in (scenario.output, scenario.stock_output))
    assert own.count("a batch") >= stock.count("a batch")
    assert own.replace("a batch\n", "") == stock.replace("a batch\n", "")
    assert f"batch adds to {scenario.output / 'held.txt'}" in scenario.logs()


def test_lines_that_only_one_process_has_are_kept(scenario):
    scenario.kill_and_restart(script("with_lines_of_its_own"), 3, 6)
    lines = {each.name: each.read_text().splitlines() for each in scenario.output.iterdir() if each.is_file()}
    assert sorted(lines["events"]) == ["a slow disk", "all is well", "all is well"]
    assert set(lines["samples"]) == set(map(str, range(96)))
    assert set(lines["messages"]) == {f"step {each}" for each in range(12)}
    for name in ("messages", "samples"):
        assert f"its own messages or data to {scenario.output / name}" in scenario.logs()
    of_processes = [each for name, each in lines.items() if name.startswith("process")]
    assert len(of_processes) == 3 and list(map(str, range(12))) in of_processes


@long
def test_what_is_written_before_training_or_printed_is_kept_and_named(scenario):
    scenario.kill_and_restart(script("with_early_files"), 3, 6)
    assert (scenario.output / "started").read_text() == "the script starts\n" * 3
    assert f"has appended to {scenario.output / 'started'} before training" in scenario.logs()
    assert set(re.findall(r"step (\d+)", (scenario.output / "printed").read_text())) == set(map(str, range(12)))
    assert f"its own messages or data to {scenario.output / 'printed'}" in scenario.logs()


@long
def test_what_the_script_appends_after_training_is_whole_after_a_death_in_the_middle(scenario):
    scenario.env["LIGHTHOUSE_LAUNCH"] = "a launcher's"
    train = script("predicting")
    assert scenario.start("a", train, scenario.output, OPTIONS, traps=[("halfway", "kill")]).exit_code() == -9
    assert [scenario.replica(name, train).exit_code() for name in "ab"] == [0, 0], scenario.logs()
    scenario.stock(train)
    assert logs_in(scenario.output) == logs_in(scenario.stock_output) != {}


def test_the_next_writer_adds_the_lines_that_the_last_has_died_between(scenario):
    train = script("in_two_parts")
    _, survivor = scenario.pair(train, {}, [("a", "between", "kill", 4)])
    scenario.assert_as_stock(train, survivor)
    assert logs_in(scenario.output) == logs_in(scenario.stock_output) != {}


@long
def test_after_the_last_step_it_says_that_they_are_missing(scenario):
    _, survivor = scenario.pair(script("in_two_parts"), {}, [("a", "between", "kill", 7)])
    assert survivor.exit_code() == 0 and f"{scenario.output / 'kept.txt'} lacks lines" in survivor.log()


@long
def test_steps_that_are_done_again_with_other_lines_or_into_a_moved_file_are_named(scenario):
    again = scenario.kill_all_and_resume(script("with_changing_lines"), 2, 7)
    lines = [each.split()[0] for each in (scenario.output / "timed").read_text().splitlines()]
    assert lines.count("5") == 2 and lines.count("1") == lines.count("11") == 1
    assert f"{scenario.output / 'timed'} has other lines of these steps" in again.log()
    assert f"{scenario.output / 'moved'} is as later steps have left it" in again.log()


def test_the_main_processs_further_lines_keep_their_place_or_the_file_is_named(scenario):
    train = script("overtaking")
    scenario.assert_as_stock(train, *scenario.pair(train, {}, []))
    assert logs_in(scenario.output) == logs_in(scenario.stock_output) != {}
    named = re.findall(r"has added to \S+/(\S+) before the main process", scenario.logs())
    assert sorted(named) == ["after", "new"], scenario.logs()


@long
def test_files_of_threads_and_collators_are_named_and_so_is_one_that_compiled_code_reads(scenario):
    assert [each.exit_code() for each in scenario.pair(script("from_elsewhere"), {}, [])] == [0, 0], scenario.logs()
    for name in ("by a thread", "kept by a thread", "kept by a collator"):
        assert f"its own messages or data to {scenario.output / name}" in scenario.logs()
    assert len((scenario.output / "kept by a collator").read_text().split()) >= 16
    assert f"{scenario.output / 'arrow'}, and compiled code" in scenario.logs()


@long
@pytest.mark.parametrize(("name", "file"), [("from_workers", "samples"), ("with_early_files", "started")])
def test_a_lone_replica_names_what_a_restart_would_add_again(scenario, name, file):
    replica = scenario.replica("a", script(name))
    assert replica.exit_code() == 0 and f"to {scenario.output / file}" in replica.log(), replica.log()
