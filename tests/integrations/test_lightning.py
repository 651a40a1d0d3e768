import csv
import shutil

import pytest
import torch

from tests.integrations.scenarios import assert_close, files, result, scripts_of, steps

script = scripts_of("lightning_scripts")
SAVES = "lightning_logs/version_0/checkpoints"


def logged_rows(directory):
    with (directory / "lightning_logs/version_0/metrics.csv").open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def assert_as_stock(scenario, train, *replicas):
    outcome = scenario.assert_as_stock(train, *replicas)
    assert_close(logged_rows(scenario.output), logged_rows(scenario.stock_output))
    return outcome


def batches(process, kind, step):
    return [record["batch"] for record in process.records(kind) if record["step"] == step]


def test_a_killed_writer_changes_neither_weights_nor_logs_nor_checkpoints(scenario):
    survivor, newcomer = scenario.kill_and_restart(script("measured"), killed_at=4, back_at=7)

    assert assert_as_stock(scenario, script("measured"), survivor, newcomer)["counts"] == (24, 4, 87)
    assert f"{SAVES}/step=4.ckpt" in files(scenario.output), "nobody took over the save"
    assert steps(newcomer)[0] > 8, "the survivor did not train during the heal"
    assert "rolling heal does not work" not in newcomer.log()
    assert steps(survivor, "epoch_end") == [6, 12, 18, 24]
    assert sorted(batches(each, "pass", 22) for each in (survivor, newcomer)) == [[16, 18], [17, 19]]
    assert sorted(batches(each, "validation", 24) for each in (survivor, newcomer)) == [[0, 2, 4], [1, 3]]


def test_preemption_within_an_epoch_loses_no_step_and_no_books(scenario):
    assert_as_stock(scenario, script("measured"), scenario.preempt_and_resume(script("measured"), at=8))


@pytest.mark.long
@pytest.mark.parametrize("fault", ["kill", "terminate", "raise"])
def test_a_writer_that_goes_in_a_pass_has_none_of_its_rows_written_twice(scenario, fault):
    _, survivor = scenario.pair(script("measured"), {}, [("a", "pass", fault, 7)])
    assert_as_stock(scenario, script("measured"), survivor)


@pytest.mark.long
@pytest.mark.parametrize(
    "train", [script("measured", max_epochs=2), script("distilled", moved_in="on_train_batch_end")]
)
def test_a_spare_takes_over_in_the_middle_of_a_step(scenario, train):
    """Too few would train meanwhile, so its heal blocks, and carries a loop that is at the step's last batch."""
    a, b = scenario.pair(train, {}, [(name, "pass", "hang", 7) for name in "ab"])
    a.await_trap()
    b.await_trap()
    scenario.configure_job(min_replicas=2)
    scenario.await_asking(spare := scenario.replica("c", train))
    a.kill()
    b.clear_trap("pass")
    assert result(spare)["counts"] == result(b)["counts"] == (12, 2, 43)
    assert not any("states differ" in each.log() for each in (b, spare))
    if "moved_in" not in train.keywords:
        assert_as_stock(scenario, train, b, spare)


@pytest.mark.long
def test_a_stop_within_a_step_leaves_stocks_metrics_and_another_trainer_writes_once(scenario):
    train = script("stopping_within_a_step")
    assert scenario.assert_as_stock(train, *scenario.pair(train, {}, []))["counts"][0] == 5


@pytest.mark.parametrize("how", ["stop", pytest.param("skip", marks=pytest.mark.long)])
def test_hooks_and_attributes_have_the_batches_of_a_step_that_is_never_finished(scenario, how):
    train = scripts_of("stop_scripts")("ending", how=how)
    scenario.assert_as_stock(train, *scenario.pair(train, {}, []))
    assert "would have dropped" not in scenario.logs()


@pytest.mark.long
def test_a_stop_that_is_known_only_after_the_commit_is_reported(scenario):
    for replica in scenario.pair(scripts_of("stop_scripts")("ending", how="outputs"), {}, []):
        assert result(replica)["counts"][0] == 3
        assert replica.log().count("after batch 9, from results") == 1 and "takes step 3" in replica.log()


def test_a_validation_is_whole_though_a_replica_dies_in_it(scenario):
    _, survivor = scenario.pair(script("measured", max_epochs=2), {}, [("a", "validation", "kill", 6)])
    assert_as_stock(scenario, script("measured", max_epochs=2), survivor)
    assert batches(survivor, "validation", 6) == [1, 3, 0, 2, 4]


@pytest.mark.parametrize(("kept_in", "shared"), [("list", True), ("object", False), ("first two", False)])
def test_a_validation_is_shared_only_where_that_loses_nothing(scenario, kept_in, shared):
    train = script("collecting", kept_in=kept_in)
    first, second = scenario.pair(train, {}, [])
    assert_as_stock(scenario, train, first, second)
    assert batches(second, "validation", 6) == ([1, 3, 1] if shared else [0, 1, 2, 3, 4, 0, 1])


@pytest.mark.long
def test_validations_of_different_data_are_not_mixed(scenario):
    trains = [script("validated_on", seed=seed) for seed in (0, 1)]
    replicas = [scenario.replica(name, train, {"min_replicas": 2}) for name, train in zip("ab", trains, strict=True)]
    for replica, train in zip(replicas, trains, strict=True):
        assert_close(result(replica)["metrics"], scenario.stock(train)["metrics"])


def test_dropout_bfloat16_and_an_average_of_the_weights_leave_replicas_alike(scenario):
    survivor, newcomer = scenario.kill_and_restart(script("noisy"), killed_at=2, back_at=5)
    first, second = result(survivor), result(newcomer)
    assert all(first["weights"][name].equal(weight) for name, weight in second["weights"].items())
    assert first["metrics"] == second["metrics"] and first["best"] == second["best"]
    assert first["tested"] == second["tested"]
    assert first["weights"]["network.0.weight"].equal(first["average"]["module.network.0.weight"])
    assert "rolling heal does not work" not in newcomer.log()


def test_checkpoints_go_from_stock_lightning_to_a_job_and_back(scenario):
    expected = scenario.stock(script("plain"))["weights"]
    for replica in scenario.pair(script("plain", resume=scenario.stock_output / SAVES / "step=8.ckpt"), {}, []):
        assert_close(result(replica)["weights"], expected)
        assert steps(replica) == list(range(9, 19)) and steps(replica, "epoch_end") == [12, 18]
    from_job, from_stock = (each / SAVES / "step=12.ckpt" for each in (scenario.output, scenario.stock_output))
    first, second = (scenario.stock(script("plain", resume=path)) for path in (from_job, from_stock))
    assert first["counts"] == second["counts"]
    assert_close(first["weights"], second["weights"])


@pytest.mark.long
def test_a_named_checkpoint_comes_before_the_jobs_save_and_last_does_not(scenario):
    whole = result(scenario.replica("a", script("plain")))
    saves = scenario.output / SAVES
    shutil.copy(saves / "step=8.ckpt", saves / "last.ckpt")
    latest = scenario.replica("b", script("plain", resume=saves / "last.ckpt"))
    assert_close(result(latest)["weights"], whole["weights"])
    named = scenario.replica("c", script("plain", resume=saves / "step=8.ckpt"))
    assert_close(result(named)["weights"], whole["weights"])
    assert steps(latest) == [] and steps(named) == list(range(9, 19))


def test_an_edited_hyperparameter_is_refused(scenario):
    result(scenario.replica("a", script("until", max_steps=2)))
    edited = scenario.replica("b", script("until", max_steps=4, smoothing=0.1))
    assert edited.exit_code() == 1 and "module.smoothing" in edited.log()


def test_a_finished_fit_gives_its_result_again_and_can_be_given_more_steps(scenario):
    def run(steps):
        return scenario.replica("a", script("until", max_steps=steps))

    first = result(run(4))
    again = run(4)
    assert_close(result(again), first)
    assert not steps(again)
    longer = run(8)
    assert_close(result(longer)["weights"], scenario.stock(script("until", max_steps=8))["weights"])
    assert steps(longer) == [5, 6, 7, 8]


def test_a_stream_stops_early_where_it_would_have_without_a_stall(scenario):
    replicas = scenario.freeze_and_thaw(script("streamed"), frozen_at=4, back_at=10)
    outcome = assert_as_stock(scenario, script("streamed"), *replicas)
    assert outcome["counts"] == (15, 5, 24) and outcome["metrics"]["rate"] < 1e-3


@pytest.mark.parametrize("name", ["endless", "combined", "skipping"])
def test_an_idle_replica_several_loaders_and_skipped_batches_are_as_stock(scenario, name):
    assert_as_stock(scenario, script(name), *scenario.pair(script(name), {}, []))
    assert ("a step has 1 batches for 2 devices" in scenario.logs()) == (name == "endless")


@pytest.mark.parametrize("length", [{"max_epochs": 2}, {"max_steps": 10}])
def test_a_second_fit_is_as_stock_with_no_new_seed_also_in_a_replica_that_only_loads_the_results(scenario, length):
    train = script("twice", **length)
    expected = scenario.stock(train)
    for replica in scenario.pair(train, {}, []):
        assert_close(result(replica), expected)
    assert_close(result(scenario.replica("late", train)), expected)


def test_batches_weighted_by_their_tokens_make_one_large_batch(scenario):
    replica, _ = scenario.pair(script("by_token"), {}, [])
    assert_close(result(replica)["weights"], scenario.stock(script("by_token"))["weights"])


@pytest.mark.parametrize("hook", ["on_train_batch_end", pytest.param("on_before_zero_grad", marks=pytest.mark.long)])
def test_a_teacher_that_a_hook_moves_is_as_stock(scenario, hook):
    train = script("distilled", moved_in=hook)
    assert_as_stock(scenario, train, *scenario.pair(train, {}, []))


def test_a_teacher_is_named_where_it_cannot_be_as_stock(scenario):
    _, survivor = scenario.pair(script("distilled", moved_in="on_train_batch_end"), {}, [("a", "pass", "kill", 4)])
    assert survivor.exit_code() == 0 and "teacher.0.weight changes between the batches" in survivor.log()
    scenario.env["LIGHTHOUSE_JOB"] += "-next"
    refused = scenario.replica("c", script("distilled", moved_in="training_step"))
    assert refused.exit_code() == 1 and "a training pass changes self.teacher.0.weight" in refused.log()


@pytest.mark.parametrize("sharded", [pytest.param(False, marks=pytest.mark.long), True])
def test_replicas_of_two_ranks_train_as_one_process_through_a_kill(scenario, sharded):
    train = script("measured", sharded=sharded, max_epochs=2)
    assert_as_stock(scenario, train, *(ranks := scenario.kill_and_restart_ranks(train)))
    assert sorted(batches(each, "validation", 12) for each in ranks) == [[0, 4], [1, 4], [2], [3]]
    assert sorted(batches(each, "pass", 10) for each in ranks) == [[16], [17], [18], [19]]


@pytest.mark.long
def test_a_sharded_replica_starts_from_a_checkpoint_of_one_process_and_writes_such(scenario):
    expected = scenario.stock(script("plain"))["weights"]
    train = script("plain", sharded=True, resume=scenario.stock_output / SAVES / "step=8.ckpt")
    for rank in scenario.start_ranks("a", 2, train, scenario.output, {}):
        assert_close(result(rank)["weights"], expected)
    ours, stocks = (torch.load(each / SAVES / "step=16.ckpt") for each in (scenario.output, scenario.stock_output))
    for part in ("state_dict", "optimizer_states", "global_step"):
        assert_close(ours[part], stocks[part])


def test_a_full_disk_ends_no_replica_and_costs_no_earlier_checkpoint(scenario):
    for replica in scenario.pair(script("on_a_full_disk"), {}, []):
        assert result(replica)["counts"][0] == 12
    assert f"{SAVES}/epoch=0-step=4.ckpt" in files(scenario.output)
    assert "No space left" in scenario.lighthouse.http.get(f"/v1/jobs/{scenario.job}/events").text


@pytest.mark.parametrize("auto", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_lightning_cli_script_under_slurm_is_as_stock_through_a_kill_with_one_folder(scenario, auto):
    train = script("command_line", auto=auto)
    expected = scenario.stock(train)
    scenario.env |= {"SLURM_NTASKS": "4", "SLURM_PROCID": "2", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "train"}
    for replica in scenario.kill_and_restart(train, killed_at=3, back_at=6):
        assert_close(result(replica), expected)
    assert files(scenario.output) == files(scenario.stock_output)
    assert [each.name for each in (scenario.output / "lightning_logs").iterdir()] == ["version_0"]
    assert "lightning_logs/version_0/config.yaml" in files(scenario.output)
    assert_close(logged_rows(scenario.output), logged_rows(scenario.stock_output))


def test_what_cannot_work_is_refused(scenario):
    scenario.call(script("refusals"), scenario.output)
