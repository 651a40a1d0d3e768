from lighthouse_client.training import Options
from tests.integrations.scenarios import assert_close, files, result, scripts_of, sequences, steps

script = scripts_of("trainer_scripts")


def collated(process):
    return [row for record in process.records("batch") for row in record["samples"]]


def test_a_killed_writer_changes_neither_weights_nor_logs_nor_checkpoints(scenario):
    survivor, newcomer = scenario.kill_and_restart(script("indexed"), killed_at=8, back_at=11)

    outcome = scenario.assert_as_stock(script("indexed"), survivor, newcomer)
    assert outcome["steps"] == 24 and outcome["best"] == "checkpoint-24"
    assert "checkpoint-8/optimizer.pt" in files(scenario.output), "nobody took over the dead writer's save"
    assert steps(newcomer)[0] > 12, "the survivor did not train during the heal"
    assert steps(survivor, "step_begin") == list(range(24))
    assert steps(survivor, "epoch_end") == [6, 12, 18, 24]
    assert [each.last("ended")["writer"] for each in (survivor, newcomer)] == [False, True]
    logged = [steps(each, "logged") for each in scenario.processes[:3]]
    assert all(logged) and sorted(step for each in logged for step in each) == [
        step for step in range(2, 25, 2) if step != 8
    ]


def test_a_job_goes_on_from_a_stock_checkpoint(scenario):
    expected = scenario.stock(script("indexed"))
    resumed = script("indexed", resume=str(scenario.stock_output / "checkpoint-16"))
    for replica in scenario.pair(resumed, {}, []):
        assert_close(result(replica)["weights"], expected["weights"])
        assert steps(replica) == list(range(17, 25))


def test_lora_on_a_stream_stops_early_where_it_would_have_without_a_stall(scenario):
    replicas = scenario.freeze_and_thaw(script("streamed_lora"), frozen_at=4, back_at=11)
    outcome = scenario.assert_as_stock(script("streamed_lora"), *replicas)
    assert outcome["steps"] == 15
    assert len({entry["learning_rate"] for entry in outcome["logs"] if "learning_rate" in entry}) == 2


def test_preemption_loses_no_step_and_no_books(scenario):
    resumed = scenario.preempt_and_resume(script("streamed_lora"), at=7)
    scenario.assert_as_stock(script("streamed_lora"), resumed)


def test_the_mixin_makes_a_replica_of_trls_trainer(scenario):
    replicas = scenario.kill_and_restart(script("supervised"), killed_at=3, back_at=5)
    assert scenario.assert_as_stock(script("supervised"), *replicas)["steps"] == 14


def test_a_larger_global_batch_of_shuffled_data_has_each_sample_once(scenario):
    a, b = scenario.pair(script("shuffled_bfloat16"), {"global_batch_size": 24, "options": Options()}, [])
    first, second = result(a), result(b)
    assert first["steps"] == 3 and first["logs"] == second["logs"]
    assert all(first["weights"][name].equal(weight) for name, weight in second["weights"].items())
    own, other = collated(a), collated(b)
    assert (len(own), len(other)) == (25, 24), "the last step has one sample"
    assert sorted(own + other) == sorted(sequences(49)) and own[:12] != sequences(49)[:12]


def test_a_salvaged_step_gives_the_dead_replicas_samples_to_the_next(scenario):
    arguments = {"global_batch_size": 24, "options": Options(salvage=True)}
    a, b = scenario.pair(script("shuffled_bfloat16"), arguments, [("a", "step", "kill", 1)])
    assert result(b)["logs"][-1]["epoch"] == 1
    assert sorted(collated(a) + collated(b)) == sorted(sequences(49))


def test_what_cannot_work_is_refused_at_the_start(scenario):
    scenario.call(script("refusals"), scenario.output)
