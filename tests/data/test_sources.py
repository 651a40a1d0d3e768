"""Streams of real files, WebDataset tars and Hugging Face datasets, and the loaders that a stream replaces."""

import gzip
import json
import random

import pytest
import torch
import webdataset
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training import ElasticStream
from lighthouse_client.training.data.refusals import check_state
from tests.data.consumers import FakeJob, FakeReplica, numbered, streams, suffer

SHARDS = numbered(17, 3, 40, 9)


def write_tar(path, shard):
    with webdataset.TarWriter(str(path)) as writer:
        for number in shard:
            writer.write({"__key__": f"{'long' * 30}/{number}", "cls": number, "left.txt": "x" * number})


def write_json_lines(path, shard):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8") as file:
        file.writelines(json.dumps({"cls": number, "text": "é"}, ensure_ascii=False) + "\n" for number in shard)


def write_shards(directory, suffix):
    for number, shard in enumerate(SHARDS):
        (write_tar if "tar" in suffix else write_json_lines)(directory / f"part-{number:02}{suffix}", shard)
    return sorted(map(str, directory.glob("part-*")))


def classes(samples):
    return [int(sample["cls"]) for sample in samples]


def check_each_sample_once(shards, **arguments):
    chance = random.Random(4)
    with FakeJob(streams(shards, 3, epochs=2, collate_fn=classes, **arguments), 3) as job:
        while not job.members[0]._exhausted():
            suffer(job, chance)
    assert [sorted(samples) for samples in job.trained.values()] == [list(range(69))] * 2


def read_all(shards, **arguments):
    job = FakeJob(streams(shards, 4, epochs=1, shuffle=False, **arguments))
    job.finish()
    return job.trained[0]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".jsonl", ".jsonl.gz"])
def test_each_sample_of_files_comes_once(tmp_path, suffix):
    write_shards(tmp_path, suffix)
    check_each_sample_once(f"{tmp_path}/part-{{00..03}}{suffix}", shuffle_block=4)


def test_tars_give_the_samples_that_webdataset_gives_which_can_also_be_the_reader(tmp_path):
    paths = write_shards(tmp_path, ".tar")
    theirs = webdataset.WebDataset(paths, shardshuffle=False)
    fields = ("__key__", "cls", "left.txt")
    assert read_all(tmp_path) == [{field: sample[field] for field in fields} for sample in theirs]
    check_each_sample_once(paths, read=lambda path: webdataset.WebDataset(path, shardshuffle=False).decode())


@pytest.mark.parametrize("suffix", [".tar", ".jsonl"])
def test_a_resume_reads_nothing_before_its_position(tmp_path, suffix):
    path = write_shards(tmp_path, suffix)[2]
    job = FakeJob(streams(path, 10, collate_fn=classes))
    job.step()
    with open(path, "r+b") as file:
        file.write(b"\xff" * 100)
    job.join(0)
    job.remove(1)
    assert job.step() == [list(range(30, 40))]


def test_a_hugging_face_dataset_is_dealt_by_its_own_shards(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    paths = write_shards(tmp_path, ".jsonl")
    dataset = datasets.load_dataset("json", data_files=paths, split="train", streaming=True)
    mapped = dataset.map(lambda rows: {"double": [2 * each for each in rows["cls"]]}, batched=True)
    assert read_all(mapped) == list(mapped)
    assert FakeJob(streams(mapped, 2, shuffle=False, collate_fn=classes), 3).step() == [[0, 1], [17, 18], [20, 21]]
    check_each_sample_once(mapped, num_workers=2)
    check_each_sample_once(mapped.shuffle(seed=1, buffer_size=8))


def test_text_is_read_as_people_save_it(tmp_path):
    (path := tmp_path / "a [1].TXT").write_bytes("\ufeffone\r\n\r\n  two\r\nthré".encode())
    assert read_all(path) == ["one", "  two", "thré"]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".tar", lambda data: data[: 512 * 9], "cut short|end of data"),
        (".tar", lambda data: data[: 512 * 7] + b"?" * 512 + data[512 * 8 :], "damaged"),
        (".tar.gz", lambda data: data[: len(data) // 2], "ended before"),
        (".jsonl", lambda data: data[:-5], r"the line at byte \d+ is not JSON"),
        (".json", lambda data: b"[1, 2]", "JSON array"),
        (".jsonl", lambda data: data.decode().encode("utf-16"), "UTF-8"),
    ],
)
def test_a_damaged_file_is_named_and_never_taken_for_a_short_one(tmp_path, suffix, damage, message):
    write_shards(tmp_path, suffix)
    (path := tmp_path / f"part-00{suffix}").write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigurationError, match=f"cannot read .*part-00.*({message})"):
        read_all(tmp_path)


def test_tensors_are_collated_by_default():
    stream = ElasticStream(FakeReplica(), [[{"x": torch.ones(3)}] * 2], 2, num_workers=1)
    ((batch, share),) = stream
    stream._close()
    assert (batch["x"].shape, share) == ((2, 3), 1)


class OwnPart(torch.utils.data.IterableDataset):
    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        return iter(range(self.rank, 10, self.world_size))


def test_a_stateful_loader_that_is_split_among_replicas_is_refused():
    data = range(10)
    by_sampler = StatefulDataLoader(data, batch_size=2, sampler=DistributedSampler(data, num_replicas=3, rank=0))
    for loader in (by_sampler, StatefulDataLoader(OwnPart(0, 3))):
        with pytest.raises(ConfigurationError, match=r"state\['data'\]\[0\] is a Stateful.* 3 parts.*ElasticStream"):
            check_state({"data": [loader]})
    check_state({"among the ranks of one replica": by_sampler}, ranks=3)
    check_state({"the same on all replicas": StatefulDataLoader(data, batch_size=2, shuffle=True)})
