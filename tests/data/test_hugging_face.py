"""Streams of Hugging Face datasets, against a plain loop over the same dataset."""

import random
import re

import pytest

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training import ElasticStream, StateError
from tests.data.consumers import FakeJob, FakeReplica, streams, suffer
from tests.data.shards import SHARDS, check_each_sample_once, classes, finish_from, read_all, state_after, write_shards


@pytest.fixture
def streamed(tmp_path, datasets):
    paths = write_shards(tmp_path, ".jsonl")
    return lambda count=4: datasets.load_dataset("json", data_files=paths[:count], split="train", streaming=True)


def packed(rows):
    return {"cls": [sum(rows["cls"][at : at + 2]) for at in range(0, len(rows["cls"]), 2)]}


def generated(shards):
    yield from ({"cls": number} for shard in shards for number in shard)


PIPELINES = {
    "plain": (4, lambda hf, data: data()),
    "map and filter": (4, lambda hf, data: data().map(lambda row: {"a": 1}).filter(lambda row: row["cls"] > 20)),
    "columns": (4, lambda hf, data: data().rename_column("text", "a").select_columns("cls").with_format("numpy")),
    "shuffle": (4, lambda hf, data: data().shuffle(seed=1, buffer_size=8)),
    "concatenate": (7, lambda hf, data: hf.concatenate_datasets([data(), data(3)])),
    "generator": (4, lambda hf, data: hf.IterableDataset.from_generator(generated, gen_kwargs={"shards": SHARDS})),
    "skip": (1, lambda hf, data: data().skip(25)),
    "take": (1, lambda hf, data: data().take(25).map(lambda row: {"a": 1})),
    "shuffle and skip": (1, lambda hf, data: data().shuffle(seed=1, buffer_size=8).skip(25)),
    "concatenate a skip": (1, lambda hf, data: hf.concatenate_datasets([data(), data(3).skip(25)])),
    "interleave": (1, lambda hf, data: hf.interleave_datasets([data(), data(3)])),
    "mix": (1, lambda hf, data: hf.interleave_datasets([data(), data(3)], [0.3, 0.7], seed=0)),
    "pack": (1, lambda hf, data: data().map(packed, batched=True, remove_columns="text")),
    "drop a batch": (1, lambda hf, data: data().map(dict, batched=True, batch_size=8, drop_last_batch=True)),
    "batched filter": (1, lambda hf, data: data().filter(lambda rows: [n % 5 for n in rows["cls"]], batched=True)),
    "indices": (1, lambda hf, data: data().filter(lambda row, index: index % 2 == 0, with_indices=True)),
    "batch": (1, lambda hf, data: data().batch(5)),
    "repeat": (1, lambda hf, data: data().repeat(2)),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_hugging_face_dataset_gives_the_rows_of_a_plain_loop(datasets, streamed, name):
    shards, make = PIPELINES[name]
    dataset = make(datasets, streamed)
    rows = list(map(repr, dataset))
    assert ElasticStream(FakeReplica(), dataset, 1).state_dict()["data"]["shards"] == shards
    if shards == 1:
        assert list(map(repr, read_all(dataset))) == rows
    chance, workers = random.Random(1), 2 * (name in ("shuffle", "skip"))
    with FakeJob(streams(dataset, 5, epochs=1, num_workers=workers), 2) as job:
        while not job.members[0]._exhausted():
            suffer(job, chance)
    assert sorted(map(repr, job.trained[0])) == sorted(rows)


def test_a_hugging_face_dataset_is_dealt_by_its_own_shards(streamed):
    assert FakeJob(streams(streamed(), 2, shuffle=False, collate_fn=classes), 3).step() == [[0, 1], [17, 18], [20, 21]]
    check_each_sample_once(streamed().shuffle(seed=1, buffer_size=8))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_each_epoch_shuffles_a_hugging_face_dataset_anew_but_lets_in_no_held_out_row(streamed, num_workers):
    def epochs(dataset):
        with FakeJob(streams(dataset, 8, epochs=2, collate_fn=classes, num_workers=num_workers)) as job:
            job.finish()
        assert dataset.epoch == 0, "the script's dataset, whose epoch all workers share, is left alone"
        return list(job.trained.values())

    dataset = streamed().shuffle(seed=1, buffer_size=30).skip(25)
    assert epochs(dataset) == [classes(dataset)] * 2
    dataset = streamed().skip(25).shuffle(seed=1, buffer_size=30)
    trained = epochs(dataset)
    dataset.set_epoch(1)
    assert trained[0] != trained[1] == classes(dataset)


def test_an_evaluation_on_the_same_hugging_face_dataset_does_not_move_the_stream(streamed):
    whole = streamed()
    job = FakeJob(streams(whole.skip(5), 4, epochs=1, collate_fn=classes))
    while not job.members[0]._exhausted():
        job.step()
        assert classes(whole.take(5)) == list(range(5))
    assert job.trained[0] == list(range(5, 69))


def test_a_job_that_dealt_a_skip_by_shards_is_told_how_to_go_on(streamed):
    dataset = streamed().skip(8)
    shards = [dataset.shard(4, n) for n in range(4)]
    state = state_after(shards, 3)
    assert state["data"] == {"shards": 4, "names": "e3b0c44298fc1c14", "seed": None, "shuffle_block": 1}
    with pytest.raises(StateError, match=re.escape("pass [dataset.shard(4, n) for n in range(4)] as the shards")):
        finish_from(state, dataset)
    assert finish_from(state, shards) == [row for shard in shards for row in shard][12:]


def test_one_nodes_part_of_a_hugging_face_dataset_is_refused(streamed):
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(ConfigurationError, match="drop split_dataset_by_node"):
        read_all(split_dataset_by_node(streamed(), rank=0, world_size=2))
