"""What each release saved resumes whole: the run goes on as the one that made the save did."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lighthouse_client.training import export_weights
from tests.released import checkpoint_scripts as scripts

FIXTURES = Path(__file__).parent / "checkpoints"


@pytest.mark.parametrize(("kind", "ranks"), [*scripts.RANKS.items(), ("fsdp2", 3)])
def test_a_save_of_format_1_resumes_whole(lighthouse, tmp_path, kind, ranks):
    directory = shutil.copytree(FIXTURES / "format-1" / kind, tmp_path / "saves")
    expected = json.loads((directory / "result.json").read_text())
    (directory / "result.json").unlink()

    result = scripts.run(lighthouse.url, kind, directory, seed=1, ranks=ranks)

    assert result["steps"] == list(range(scripts.SAVED_STEP, scripts.STEPS))
    assert result["seen"] == expected["seen"]
    weights = {key: torch.tensor(values) for key, values in expected["weights"].items()}
    torch.testing.assert_close({key: torch.tensor(values) for key, values in result["weights"].items()}, weights)
    # The directory now holds both formats.
    assert export_weights(directory, tmp_path / "last.safetensors") == scripts.STEPS
    torch.testing.assert_close(load_file(tmp_path / "last.safetensors"), weights)


def test_saves_of_format_1_export_alike_from_one_rank_and_from_two(tmp_path):
    """Both scripts trained on the same batches."""
    for kind in ("plain", "fsdp2"):
        assert export_weights(FIXTURES / "format-1" / kind, tmp_path / kind) == scripts.SAVED_STEP
        scripts.make_model().load_state_dict(load_file(tmp_path / kind), strict=True)
    torch.testing.assert_close(load_file(tmp_path / "fsdp2"), load_file(tmp_path / "plain"))
