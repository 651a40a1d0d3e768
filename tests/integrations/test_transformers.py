import json

import pytest

from lighthouse_client.training import Options
from tests.integrations.scenarios import assert_close, files, result, scripts_of, sequences, steps

script = scripts_of("trainer_scripts")


def test_a_killed_writer_changes_neither_weights_nor_logs_nor_checkpoints(scenario):
    survivor, newcomer = scenario.kill_and_restart(script("indexed"), killed_at=8, back_at=11)

    outcome = scenario.assert_as_stock(script("indexed"), survivor, newcomer)
    assert outcome["steps"] == 24 and outcome["best"] == "checkpoint-24"
    assert "checkpoint-8/optimizer.pt" in files(scenario.output), "nobody took over the dead writer's save"
    for path in scenario.stock_output.glob("*/trainer_state.json"):
        ours, stocks = (json.loads(each.read_text()) for each in (scenario.output / path.parent.name / path.name, path))
        for name in stocks.keys() - {"log_history", "best_metric", "best_model_checkpoint"}:
            assert ours[name] == stocks[name], (path, name)
    assert steps(newcomer)[0] > 12, "the survivor did not train during the heal"
    assert steps(survivor, "step_begin") == list(range(24))
    assert steps(survivor, "epoch_end") == [6, 12, 18, 24]
    speeds = [each.last("speed") for each in (survivor, newcomer)]
    assert speeds[1]["runtime"] == pytest.approx(speeds[0]["runtime"], rel=0.2), "the newcomer's speed is its own"
    assert [each.last("ended")["writer"] for each in (survivor, newcomer)] == [False, True]
    logged = [steps(each, "logged") for each in scenario.processes[:3]]
    assert all(logged) and sorted(step for each in logged for step in each) == list(range(2, 25, 2))


def test_a_named_checkpoint_comes_before_the_jobs_save_once_in_a_launch(scenario):
    expected = result(scenario.replica("first", script("indexed")))
    resumed = script("indexed", resume=str(scenario.output / "checkpoint-16"))
    scenario.env["LIGHTHOUSE_LAUNCH"] = "second"
    again = scenario.preempt_and_resume(resumed, at=18)
    assert steps(scenario.processes[1])[0] == 17 and steps(again)[-1] == 24
    assert_close(result(again)["weights"], expected["weights"])


@pytest.mark.parametrize("at", [pytest.param(1, marks=pytest.mark.long), 3])
def test_a_restart_passes_over_a_checkpoint_that_was_left_half_written(scenario, at):
    first, _ = scenario.pair(script("resuming"), {}, [(name, "step", "terminate", at) for name in "ab"])
    assert [each.exit_code() for each in scenario.processes] == [75, 75]
    (scenario.output / "checkpoint-6").mkdir()
    again = scenario.replica("c", script("resuming"))
    scenario.assert_as_stock(script("resuming"), again)
    assert steps(again)[0] > steps(first)[-1]


def test_a_finished_run_is_loaded_and_exported_but_not_under_other_arguments(scenario):
    expected = result(scenario.replica("first", script("short_epochs")))
    (scenario.output / "model.safetensors").unlink()
    late = scenario.replica("late", script("short_epochs", logging_steps=5))
    assert_close(result(late), expected)
    assert not steps(late) and "model.safetensors" in files(scenario.output)
    edited = scenario.replica("edited", script("short_epochs", max_grad_norm=2))
    assert edited.exit_code() == 1 and "config.max_grad_norm was 0.5 and is 2" in edited.log()


def test_a_callbacks_attributes_are_saved(scenario):
    resumed = scenario.preempt_and_resume(script("with_own_state"), at=3)
    assert_close(result(resumed), scenario.stock(script("with_own_state")))
    assert resumed.last("speed")["steps_per_second"] == pytest.approx(6 / resumed.last("speed")["runtime"], rel=0.01)
    other = scenario.replica("other", script("with_own_state", base="tuned"))
    assert other.exit_code() == 1 and "config.base_model was 'small' and is 'tuned'" in other.log()


def test_a_batch_that_is_run_for_a_dead_replica_sees_the_attributes_of_its_turn(scenario):
    _, survivor = scenario.pair(script("with_own_state"), {}, [("a", "substep", "kill", 3)])
    scenario.assert_as_stock(script("with_own_state"), survivor)


def test_an_evaluation_that_gathers_values_in_the_trainer_is_run_whole(scenario):
    scenario.assert_as_stock(script("predicting"), *scenario.pair(script("predicting"), {}, []))


def test_a_trainer_that_counts_its_passes_is_refused(scenario):
    for replica in scenario.pair(script("with_own_state", counts=True), {}, []):
        assert replica.exit_code() == 1 and "each training pass changes trainer.criterion.passes " in replica.log()


def test_each_fold_is_stocks_through_a_preemption_in_the_second(scenario):
    def start_second_fold_with(count):
        scenario.lighthouse.http.put(f"/v1/jobs/{scenario.job}.run-2", json={"min_replicas": count}).raise_for_status()

    start_second_fold_with(2)  # Or one could get to the trap alone, and the other would finish the fold.
    pair = scenario.pair(script("folds"), {}, [(name, "step", "terminate", 8) for name in "ab"])
    assert [each.exit_code() for each in pair] == [75, 75], scenario.logs()
    start_second_fold_with(1)
    scenario.assert_as_stock(script("folds"), again := scenario.replica("c", script("folds")))
    assert steps(again)[0] == max(step for each in pair for step in steps(each)) + 1


def test_lora_on_a_stream_stops_early_where_it_would_have_without_a_stall(scenario):
    replicas = scenario.freeze_and_thaw(script("streamed_lora"), frozen_at=4, back_at=11)
    outcome = scenario.assert_as_stock(script("streamed_lora"), *replicas)
    assert outcome["steps"] == 15
    assert len({entry["learning_rate"] for entry in outcome["logs"] if "learning_rate" in entry}) == 2


@pytest.mark.long
def test_a_restart_from_the_last_checkpoint_ends_with_the_best_adapter_which_another_alpha_cannot_replace(scenario):
    replicas = scenario.kill_and_restart(script("best_adapter"), killed_at=4, back_at=7)
    assert scenario.assert_as_stock(script("best_adapter"), *replicas)["steps"] == 12
    before = {name: (scenario.output / name).read_bytes() for name in files(scenario.output)}
    edited = scenario.replica("edited", script("best_adapter", alpha=32))
    assert edited.exit_code() == 1 and "lora_alpha was 8 and is 32" in edited.log()
    assert before == {name: (scenario.output / name).read_bytes() for name in files(scenario.output)}


@pytest.mark.long
def test_a_scaler_skips_the_steps_that_stock_does_through_a_kill(scenario):
    replicas = scenario.kill_and_restart(script("scaled"), killed_at=4, back_at=6)
    assert scenario.assert_as_stock(script("scaled"), *replicas)["updates"] == 10


def test_preemption_loses_no_step_and_no_books(scenario):
    resumed = scenario.preempt_and_resume(script("streamed_lora"), at=7)
    scenario.assert_as_stock(script("streamed_lora"), resumed)


def test_the_mixin_makes_a_replica_of_trls_trainer(scenario):
    replicas = scenario.kill_and_restart(script("supervised"), killed_at=3, back_at=5)
    assert scenario.assert_as_stock(script("supervised"), *replicas)["steps"] == 14


def test_members_share_the_batches_and_the_evaluation(scenario):
    pair = scenario.pair(script("indexed"), {"options": Options()}, [])
    scenario.assert_as_stock(script("indexed"), *pair)
    assert [len(each.records("predicted")) for each in scenario.processes] == [7 * 2, 7 * 2, 7 * 4]


def test_an_evaluation_is_whole_when_a_member_dies_in_it(scenario):
    a, b = scenario.pair(script("indexed"), {}, [("b", "step", "hang", 4)])
    b.await_trap()
    b.set_trap("predict", "kill")
    b.clear_trap("step")
    assert b.exit_code() < 0
    scenario.assert_as_stock(script("indexed"), a)


def test_a_death_within_a_step_costs_only_the_lost_batches_and_any_loss_is_stocks(scenario):
    a, b = scenario.pair(script("penalized"), {"options": Options()}, [("b", "substep", "kill", 4)])
    scenario.assert_as_stock(script("penalized"), a)
    assert [steps(a, "pass").count(step) for step in range(9)] == [2, 2, 2, 2, 4, 3, 4, 4, 3]
    assert steps(a, "substep") == steps(scenario.processes[-1], "substep")
    # Each member loads all of an epoch's first step, to count its tokens, and otherwise only its own batches.
    assert len(b.records("batch")) == (4 + 2 + 1) + (4 + 2)


@pytest.mark.parametrize("streams", [pytest.param(False, marks=pytest.mark.long), True])
def test_the_order_is_stocks_with_another_sampler_and_with_workers(scenario, streams):
    trains = script("grouped_with_workers", streams=streams)
    a, _ = scenario.pair(trains, {}, [("b", "step", "kill", 4)])
    scenario.assert_as_stock(trains, a)


@pytest.mark.long
def test_evaluations_that_generate_are_stocks_also_if_one_replica_has_one_more(scenario):
    a, b = scenario.pair(script("generating"), {}, [])
    scenario.assert_as_stock(script("generating"), a, b)
    assert a.last("alone")["test_hits"] == scenario.processes[-1].last("alone")["test_hits"] and not b.last("alone")


@pytest.mark.parametrize("size", [3, 6])
def test_an_edited_rate_and_batch_size_take_effect_with_each_sample_once(scenario, size):
    plain = {"options": Options()}
    pair = scenario.pair(script("editable"), plain, [(name, "step", "terminate", 2) for name in "ab"])
    assert [each.exit_code() for each in pair] == [75, 75]
    edited = script("editable", learning_rate=5e-4, per_device_train_batch_size=size)
    again = scenario.replica("c", edited, {**plain, "resume": "edited"})
    assert again.exit_code() == 0, again.log()
    rows = [row for each in scenario.processes for record in each.records("pass") for row in record["rows"]]
    assert sorted(rows[:43]) == sorted(rows[43:]) == sorted(sequences(43))
    assert {record["rate"] for record in again.records("pass")} == {5e-4}


def test_a_callback_may_end_an_epoch(scenario):
    pair = scenario.pair(script("short_epochs"), {}, [])
    assert scenario.assert_as_stock(script("short_epochs"), *pair)["steps"] == 2 + 3 + 6


def test_training_goes_on_when_a_checkpoint_cannot_be_written(scenario):
    for replica in scenario.pair(script("on_a_full_disk"), {}, []):
        assert result(replica)["steps"] == 6
    assert [each.name for each in scenario.output.glob("checkpoint-*")] == ["checkpoint-6"]
    events = scenario.lighthouse.http.get(f"/v1/jobs/{scenario.job}/events").text
    assert events.count("could not write its files") == 2


@pytest.mark.parametrize("ranks", [pytest.param("ddp", marks=pytest.mark.long), "fsdp"])
def test_replicas_of_two_ranks_train_as_one_process_through_a_kill(scenario, ranks):
    trains = script("penalized", ranks=ranks)
    processes = scenario.kill_and_restart_ranks(trains)
    outcomes, expected = list(map(result, processes)), scenario.stock(trains)
    for outcome in outcomes:
        assert_close(outcome, expected)
    assert steps(processes[-1]) and not any("replicas differ" in each.log() for each in scenario.processes)
    assert "a training pass" not in scenario.logs()
    assert [steps(each, "pass").count(1) for each in scenario.processes[:4]] == [1] * 4, "a step is not divided"
    assert {"checkpoint-4/model.safetensors", "checkpoint-8/rng_state_1.pth"} <= set(files(scenario.output))


def test_what_cannot_work_is_refused_at_the_start(scenario):
    log = scenario.call(script("refusals"), scenario.output).log()
    assert "tested with transformers 5.17 to 5.27, and tries 5.28" in log
