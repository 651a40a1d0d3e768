"""A save resumes on any number of ranks and any sharding, as one plain process would have gone on."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lighthouse_client.training import StateError, export_weights
from tests.checkpoints.trainers import PATIENCE_S, Net, Trainer, assert_equal, on_ranks
from tests.released import checkpoint_scripts as scripts


def laid_out(layout, model, size):
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if layout == "fsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    if layout == "hsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("copies", "shards")))
    mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"]) if layout == "fsdp+tp" else model


def with_two_optimizers(directory, model, ranks=None):
    """The second is in `state`, where its moments must follow their parameters too."""
    parameters = list(model.parameters())
    first, second = torch.optim.AdamW(parameters[:2], lr=0.1), torch.optim.SGD(parameters[2:], lr=0.01, momentum=0.9)
    return Trainer(directory, model, optimizer=first, extra={"second": second}, ranks=ranks)


def go_on(ranks, directory, layouts):
    """In each layout in turn: resume, train one step, and save."""
    seen = []
    for layout in layouts:
        trainer = with_two_optimizers(directory, laid_out(layout, Net(seed=9), ranks.size), ranks)
        trainer.resume().train().save()
        seen.append(trainer.whole())
    return seen


def test_a_save_goes_from_layout_to_layout(tmp_path):
    directory = tmp_path / "saves"
    plain = with_two_optimizers(directory, Net())
    plain.train().save()
    for count, layouts in ((2, ["fsdp", "fsdp", "tp", "ddp", "fsdp"]), (3, ["fsdp"]), (4, ["hsdp", "fsdp+tp"])):
        results = on_ranks(tmp_path, count, go_on, directory, layouts)
        for seen in zip(*results, strict=True):
            torch.testing.assert_close(list(seen), [plain.train().whole()] * count, rtol=1e-6, atol=1e-7)

    last = results[0][-1]
    resumed = with_two_optimizers(directory, Net(seed=9)).resume()
    assert_equal(resumed.whole(), last)
    export_weights(directory, tmp_path / "out")
    assert_equal(load_file(tmp_path / "out"), dict(resumed.model.state_dict()))
    by_torch = {"model": Net(seed=9).state_dict()}
    dcp.load(by_torch, checkpoint_id=directory / resumed.checkpoints.newest().name, no_dist=True)
    assert_equal(by_torch["model"], resumed.model.state_dict())


def test_diloco_resumes_in_mid_cycle_on_another_number_of_ranks(lighthouse, tmp_path):
    """Its global weights and outer momentum are plain tensors, which are cut as the parameters are."""
    scripts.run(lighthouse.url, "diloco", tmp_path, seed=0, ranks=2)
    shutil.rmtree(max(tmp_path.glob("step-*")))
    result = scripts.run(lighthouse.url, "diloco", tmp_path, seed=1, ranks=3)

    on_one_rank = Path(scripts.__file__).with_name("checkpoints") / "format-1/diloco/result.json"
    assert result["steps"][0] == scripts.SAVED_STEP
    torch.testing.assert_close(result["weights"], json.loads(on_one_rank.read_text())["weights"], rtol=0, atol=1e-5)


def save_own_values(ranks, directory):
    outcomes = {}
    for name in ("state", "parameter"):
        for seed in (ranks.rank, 5):  # The first saves, and the second resumes.
            model = Net(seed if name == "parameter" else 0)
            trainer = Trainer(directory / name, model, extra={"own": [seed, torch.tensor(seed)]}, ranks=ranks)
            trainer.resume() if seed == 5 else trainer.train().save()
        outcomes[name] = trainer.extra["own"], model.base.weight.detach()
    return outcomes


def test_values_that_differ_by_rank_return_to_their_ranks_and_are_never_merged_silently(tmp_path, caplog):
    for rank, outcomes in enumerate(on_ranks(tmp_path, 2, save_own_values, tmp_path)):
        assert outcomes["state"][0] == [rank, rank]
        assert_equal(outcomes["parameter"][1], Net(rank).base.weight)

    assert Trainer(tmp_path / "state", Net(), extra={"own": []}).resume().extra["own"] == [0, 0]
    assert "state['state']['own'] differed between the 2 ranks" in caplog.text
    with pytest.raises(StateError, match=r"embedding\.weight.*differs between the 2 ranks"):
        Trainer(tmp_path / "parameter", Net(), extra={"own": []}).resume()


def fail_on_one_rank(ranks, directory):
    trainer = Trainer(directory, laid_out("fsdp", Net(), 2), ranks=ranks)
    checkpoints, outcomes = trainer.checkpoints, {}
    trainer.train().save()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for failing in (0, 1):
        with pytest.MonkeyPatch.context() as patch:
            if ranks.rank == failing:
                patch.setattr(os, "fsync", full)
            outcomes[failing] = checkpoints.save_now(trainer.train().position, PATIENCE_S), checkpoints.take_failure()
    outcomes["newest"] = checkpoints.newest().step

    folder = trainer.save()
    with pytest.MonkeyPatch.context() as patch:
        if ranks.rank == 1:
            patch.setattr(checkpoints.directory, "read", full)
        with pytest.raises(OSError):
            trainer.resume()
    outcomes["after an error"] = trainer.resume().step
    if ranks.rank == 1:
        os.truncate(f"{folder}/rank-1.distcp", 100)
    outcomes["after damage"] = trainer.resume().step
    return outcomes


def test_one_ranks_trouble_gives_all_the_same_answer(tmp_path):
    for rank, outcomes in enumerate(on_ranks(tmp_path, 2, fail_on_one_rank, tmp_path / "saves")):
        assert [outcomes[failing][0] for failing in (0, 1)] == [False, False]
        assert "No space left" in outcomes[rank][1]
        assert (outcomes["newest"], outcomes["after an error"], outcomes["after damage"]) == (1, 3, 1)
