import pytest

from tests.integrations.scenarios import files


@pytest.mark.parametrize(
    ("framework", "saved"),
    [
        ("transformers", "checkpoint-4/optimizer.pt"),
        ("lightning", "lightning_logs/version_0/checkpoints/epoch=0-step=4.ckpt"),
        ("accelerate", "model.safetensors"),
    ],
)
def test_replicas_that_begin_with_other_weights_end_alike(scenario, framework, saved):
    scenario.configure_job(min_replicas=2)
    flags = ["--steps=4", f"--output-dir={scenario.output}"]
    replicas = [scenario.start_example(name, f"with_{framework}.py", *flags) for name in "ab"]
    assert [each.exit_code() for each in replicas] == [0, 0], scenario.logs()
    (ending,) = {each.log().rpartition("finished at step ")[2].splitlines()[0] for each in replicas}
    assert ending.startswith("4, digest") and saved in files(scenario.output)
    folders_with_saves = {path.relative_to(scenario.output).parts[0] for path in scenario.output.rglob("*.distcp")}
    assert folders_with_saves == {"_lighthouse"}, "push_to_hub() leaves out only names that begin with an underscore"
