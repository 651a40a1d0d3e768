"""An exception does not cost the job's work, and data that cannot be loaded stops the job once."""

import gzip
import json
import os

import pytest
import torch
from torch.utils.data import DataLoader

from lighthouse_client import ConfigurationError, LighthouseClient
from lighthouse_client.training import DiLoCo, ElasticLoader, ElasticStream, Options, Replica
from tests.harness import journal
from tests.loader.datasets import Numbers
from tests.loader.loop import Loop, Training

BAD = 130


class Damaged(Numbers):
    def __getitem__(self, index):
        if index == BAD and os.environ.get("DAMAGED"):
            raise ValueError("this image is cut short")
        return super().__getitem__(index)


def train(directory, kind, members):
    training = Training(Loop(), "ddp" if "RANK" in os.environ else None)
    update = None if kind == "no update" else lambda: training.update({})
    arguments = {
        "update": update,
        "sync": DiLoCo(4) if kind == "diloco" else None,
        "checkpoint_dir": directory / "saves",
    }
    arguments |= {"min_replicas": members} if kind == "diloco" else {}
    options = Options(max_discards=10**9)
    with journal.JournaledReplica(training.model, training.optimizer, options=options, **arguments) as replica:
        if kind == "stream":
            batches = ElasticStream(replica, directory / "data", 2, epochs=1, shuffle=False)
        else:
            loader = DataLoader(Damaged(200), 2, num_workers=int(kind == "workers"))
            batches = ElasticLoader(replica, loader, batches_per_step=None if kind == "one each" else 6, epochs=1)
        for step in replica.steps():
            if replica._driver.deal.size < members and not step and kind != "diloco":
                continue  # Until all have come.
            training.optimizer.zero_grad()
            for batch, share in batches:
                (training.loss_of(batch) * share).backward()
                assert (step, "in the step") != (7, os.environ.get("BUG")), "a bug in the script"
            if replica.commit() and update is None:
                training.update({})
            assert (step, "after the commit") != (6, os.environ.get("BUG")), "a bug in the script"


@pytest.fixture
def start(run, tmp_path):
    def start(names, kind, ranks=1, **env):
        run.env |= {"DAMAGED": "", "BUG": "", **env}
        call = (train, tmp_path, kind, len(names))
        processes = [run.start_ranks(name, ranks, *call) if ranks > 1 else [run.start(name, *call)] for name in names]
        for process in (each for ranks in processes for each in ranks):
            process.harmed = bool(env)
        return [each for ranks in processes for each in ranks]

    return start


def saved_steps(tmp_path):
    return {int(path.name.split(".")[0].removeprefix("step-")) for path in (tmp_path / "saves").glob("step-*")}


def last_step(processes):
    return max(each.last().get("step", 0) for each in processes)


@pytest.mark.parametrize(
    ("kind", "bug", "ranks"),
    [
        ("plain", "in the step", 1),
        ("plain", "in the step", 2),
        ("plain", "after the commit", 1),
        ("no update", "in the step", 1),
        ("diloco", "in the step", 1),
    ],
)
def test_members_that_all_raise_save_first(start, tmp_path, kind, bug, ranks):
    failed = start("ab", kind, ranks, BUG=bug)
    assert {each.exit_code() for each in failed} == {1}
    assert all(each.log().strip().splitlines()[-1].startswith("AssertionError: a bug") for each in failed)
    assert saved_steps(tmp_path) == {7}

    (resumed, *_) = start("c", kind, ranks)
    assert resumed.exit_code() == 0 and resumed.records("begin")[0]["step"] == 7, resumed.log()


def test_a_state_whose_update_may_be_half_done_is_not_saved(start, tmp_path):
    assert [each.exit_code() for each in start("ab", "no update", BUG="after the commit")] == [1, 1]
    assert saved_steps(tmp_path) == set()


@pytest.mark.parametrize(("kind", "ranks"), [("plain", 1), ("workers", 1), ("one each", 1), ("plain", 2)])
def test_a_sample_that_raises_stops_the_job_once_with_everything_saved(start, tmp_path, kind, ranks):
    failed = start("abcd"[: 4 // ranks], kind, ranks, DAMAGED="1")
    assert {each.exit_code() for each in failed} == {1}
    assert all(f"the indices [{BAD}, {BAD + 1}]" in each.log() and "cut short" in each.log() for each in failed)
    assert sum("the job stops, since two replicas" in each.log() for each in failed) == (2 if ranks == 1 else 0)
    assert max(saved_steps(tmp_path)) == last_step(failed) > 9

    (resumed, *_) = start("e", kind, ranks)
    assert resumed.exit_code() == 0 and resumed.records("begin")[0]["step"] == last_step(failed)


def test_a_damaged_line_stops_the_job_once_with_everything_saved(start, tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(4):
        lines = [json.dumps(each) for each in range(100 * number, 100 * number + (60 if number else 20))]
        text = "\n".join([*lines[:15], "{broken", *lines[15:]] if number == 0 else lines)
        (tmp_path / f"data/{number}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    failed = start("abcd", "stream", DAMAGED="1")
    assert {each.exit_code() for each in failed} == {1}
    assert all("0.jsonl.gz: line 16 is not JSON" in each.log() for each in failed)
    assert max(saved_steps(tmp_path)) == last_step(failed) >= 7


def test_a_step_is_refused_unless_the_script_has_taken_all_its_batches(lighthouse, job):
    model = torch.nn.Linear(1, 1)
    with LighthouseClient(lighthouse.url, job) as client:
        with Replica(model, torch.optim.SGD(model.parameters()), client=client) as replica:
            batches = ElasticLoader(replica, DataLoader(range(9)), batches_per_step=2)
            for _ in replica.steps(2):
                next(pairs := iter(batches))
                with pytest.raises(ConfigurationError, match="take all of the step's batches"):
                    replica.commit()
                next(pairs)
                assert replica.commit()
