"""Shards on disk, and jobs that stream them."""

import gzip
import json
import random

import pytest
import webdataset

from lighthouse_client.errors import ConfigurationError
from tests.data.consumers import FakeJob, numbered, streams, suffer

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


def refusal(shards, state=None, **arguments):
    """The text of the error that ends the epoch, and the samples that were trained on before it."""
    with FakeJob(streams(shards, 4, epochs=1, shuffle=False, **arguments)) as job:
        if state:
            job.members[0].load_state_dict(state)
        with pytest.raises(ConfigurationError) as caught:
            job.finish()
    return str(caught.value), job.trained[0]


def state_after(shards, steps, **arguments):
    job = FakeJob(streams(shards, 4, epochs=1, shuffle=False, **arguments))
    for _ in range(steps):
        job.step()
    return job.members[0].state_dict()


def finish_from(state, shards, **arguments):
    job = FakeJob(streams(shards, 4, epochs=1, shuffle=False, **arguments))
    job.members[0].load_state_dict(state)
    job.finish()
    return job.trained[0]
