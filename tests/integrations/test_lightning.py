import csv

from tests.integrations.scenarios import assert_close, files, result, scripts_of, steps

script = scripts_of("lightning_scripts")


def logged_rows(directory):
    with (directory / "lightning_logs/version_0/metrics.csv").open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def assert_as_stock(scenario, name, *replicas):
    outcome = scenario.assert_as_stock(script(name), *replicas)
    assert_close(logged_rows(scenario.output), logged_rows(scenario.stock_output))
    return outcome


def test_a_killed_writer_changes_neither_weights_nor_logs_nor_checkpoints(scenario):
    survivor, newcomer = scenario.kill_and_restart(script("by_token"), killed_at=4, back_at=7)

    assert assert_as_stock(scenario, "by_token", survivor, newcomer)["counts"] == (24, 4, 23)
    assert any(name.endswith("/step=4.ckpt") for name in files(scenario.output)), "nobody took over the save"
    assert steps(newcomer)[0] > 8, "the survivor did not train during the heal"
    assert steps(survivor, "epoch_end") == [6, 12, 18, 24]


def test_dropout_bfloat16_and_an_average_of_the_weights_leave_replicas_alike(scenario):
    survivor, newcomer = scenario.kill_and_restart(script("noisy"), killed_at=2, back_at=5)
    first, second = result(survivor), result(newcomer)
    assert all(first["weights"][name].equal(weight) for name, weight in second["weights"].items())
    assert first["metrics"] == second["metrics"] and first["best"] == second["best"]
    assert first["tested"] == second["tested"]
    assert first["weights"]["network.0.weight"].equal(first["average"]["module.network.0.weight"])
    masks = [{record["step"]: record["mask"] for record in each.records("mask")} for each in (survivor, newcomer)]
    assert len({masks[0][22], masks[0][23], masks[1][22], masks[1][23]}) == 4


def test_checkpoints_go_from_stock_lightning_to_a_job_and_back(scenario):
    expected = scenario.stock(script("by_token"))["weights"]
    saves = "lightning_logs/version_0/checkpoints"
    for replica in scenario.pair(script("by_token", resume=scenario.stock_output / saves / "step=8.ckpt"), {}, []):
        assert_close(result(replica)["weights"], expected)
        assert steps(replica) == list(range(9, 25)) and steps(replica, "epoch_end") == [12, 18, 24]
    (from_job,) = scenario.output.rglob("step=12.ckpt")
    (from_stock,) = scenario.stock_output.rglob("step=12.ckpt")
    first, second = (scenario.stock(script("by_token", resume=path)) for path in (from_job, from_stock))
    assert first["counts"] == second["counts"]
    assert_close(first["weights"], second["weights"])


def test_a_stream_stops_early_where_it_would_have_without_a_stall(scenario):
    replicas = scenario.freeze_and_thaw(script("streamed"), frozen_at=4, back_at=10)
    outcome = assert_as_stock(scenario, "streamed", *replicas)
    assert outcome["counts"] == (15, 5, 29) and outcome["metrics"]["rate"] < 1e-3


def test_preemption_loses_no_step_and_no_books(scenario):
    assert_as_stock(scenario, "streamed", scenario.preempt_and_resume(script("streamed"), at=7))


def test_an_endless_stream_has_epochs_by_its_limit_and_a_replica_may_have_no_sample(scenario):
    writer, idle = map(result, scenario.pair(script("endless"), {}, []))
    expected = scenario.stock(script("endless"))
    assert_close(writer, expected)
    assert all(idle["weights"][name].equal(weight) for name, weight in writer["weights"].items())
    assert_close(logged_rows(scenario.output), logged_rows(scenario.stock_output))


def test_what_cannot_work_is_refused_at_the_start(scenario):
    scenario.call(script("refusals"), scenario.output)
