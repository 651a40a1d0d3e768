"""The stream's deal, on stand-ins for the replica."""

import dataclasses
import io
import itertools
import os
import random
from collections import Counter

import psutil
import pytest
import torch

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training import ElasticSampler, ElasticStream, StateError
from lighthouse_client.training.data.shuffle import shuffled
from lighthouse_client.training.data.stream import readers
from tests.data.consumers import FakeJob, FakeReplica, numbered, run_diloco, streams, suffer
from tests.support.waiting import wait_until


def as_seekable_file(shard):
    return io.BytesIO(b"".join(b"%d\n" % sample for sample in shard))


def random_streams(chance, in_workers=False, **arguments):
    """Returns the maker of a stream, and its number of samples."""
    sizes = [chance.choice([0, 1, 2, 7, 30]) for _ in range(chance.choice([0, 1, 3, 12, 40]))] + [chance.randint(1, 50)]
    arguments = {
        "seed": chance.randrange(99),
        "epochs": 2,
        "shuffle_block": chance.choice([1, 1, 5]),
        "num_workers": chance.randint(1, 3) * (in_workers or not arguments),
        "read": chance.choice([None, as_seekable_file]),
        "collate_fn": lambda samples: list(map(int, samples)),
        **(arguments or {"accumulation_steps": chance.randint(1, 3)}),
    }
    make = streams(numbered(*sizes), chance.randint(1, 4), **arguments)

    def make_without_processes(replica):
        stream = make(replica)
        stream._source._recipe = dataclasses.replace(stream._source._recipe, in_worker=False)

    return make if in_workers else make_without_processes, sum(sizes)


@pytest.mark.parametrize(("seeds", "in_workers"), [(range(40), False), (range(100, 102), True)])
def test_each_sample_comes_once_an_epoch_whatever_happens_to_the_members(seeds, in_workers):
    for seed in seeds:
        chance = random.Random(seed)
        fixed = {"global_batch_size": chance.randint(1, 12)} if seed % 3 == 2 else {}
        make, size = random_streams(chance, in_workers, **fixed)
        with FakeJob(make, chance.randint(1, 4)) as job:
            while not job.members[0]._exhausted():
                suffer(job, chance)
        assert [sorted(samples) for samples in job.trained.values()] == [list(range(size))] * 2, f"seed {seed}"


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_fixed_global_batch_holds_what_one_plain_process_reads_whoever_is_alive(num_workers):
    make = streams(numbered(9, 0, 31, 1, 20), 2, global_batch_size=7, shuffle=False, epochs=1, num_workers=num_workers)
    with FakeJob(make, 3) as job:
        steps = [job.step(), job.step()]
        job.read()
        job.remove(0)
        steps += [job.step(), job.step()]
        job.join(1)
        steps += job.finish()
        assert not job.members[0]._allows_salvage
    assert [list(itertools.chain(*step)) for step in steps] == [list(range(61))[at : at + 7] for at in range(0, 61, 7)]
    assert [list(map(len, steps[at])) for at in (0, 2, 8)] == [[3, 2, 2], [4, 3], [2, 2, 1]]


@pytest.mark.parametrize("delay", [0, 2])
def test_under_diloco_each_sample_goes_into_a_sync_and_only_those_read_during_one_may_come_again(delay):
    for seed in range(25):
        make, size = random_streams(chance := random.Random(seed))
        trained, overlapped = run_diloco(FakeJob(make, chance.randint(1, 4), local_steps=True), chance, delay)
        assert [sorted(set(samples)) for samples in trained.values()] == [list(range(size))] * 2, f"seed {seed}"
        for epoch, samples in trained.items():
            assert {sample for sample, times in Counter(samples).items() if times > 1} <= overlapped[epoch]


@pytest.mark.parametrize("delay", [0, 2])
def test_under_diloco_each_sample_of_a_fixed_global_batch_goes_into_one_sync(delay):
    for seed in range(25):
        make, size = random_streams(chance := random.Random(seed), global_batch_size=1 + seed % 9)
        trained, _ = run_diloco(FakeJob(make, chance.randint(1, 4), local_steps=True), chance, delay)
        assert [sorted(samples) for samples in trained.values()] == [list(range(size))] * 2, f"seed {seed}"


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1}, {"global_batch_size": 4}])
def test_each_batch_is_augmented_with_numbers_of_its_own_also_after_a_resume(arguments):
    def draws(resumes, seed=0):
        def make(replica):
            torch.manual_seed(0)
            replica.seed = seed
            ElasticStream(
                replica, numbered(30, 30), 4, collate_fn=lambda rows: torch.rand(len(rows)).tolist(), **arguments
            )

        with FakeJob(make) as job:
            for step in range(14):
                if step == 7 and resumes:
                    job.join(0)
                    job.remove(1)
                job.step()
        return job.trained[0]

    assert draws(resumes=True) == draws(resumes=False) != draws(resumes=False, seed=1)
    assert len(set(draws(resumes=True))) == 56


def test_under_diloco_a_member_goes_on_from_what_it_read_during_a_sync():
    (stream,) = (job := FakeJob(streams(numbered(3, 9), 2, shuffle=False), local_steps=True)).members
    assert job.read() == [[0, 1]]
    stream._advance(None)
    report = stream._report()
    assert job.read() == [[2, 3]]
    assert stream._report() == report, "a step that is not committed has no part in a sync"
    stream._advance(None)
    stream._share([report])
    assert job.read() == [[4, 5]]


def test_a_save_between_two_syncs_gives_back_all_but_the_savers_own_samples_and_a_heal_all():
    job = FakeJob(streams(numbered(6, 6), 2, shuffle=False), 2, local_steps=True)
    assert job.read() == [[0, 1], [6, 7]]
    for member in job.members:
        member._advance(None)
    healer, resumed = (job.copy_state(job.members[0], job.new_member()) for _ in range(2))
    healer._disown()
    job.members = [resumed, job.copy_state(resumed, job.new_member())]
    assert job.read() == [[2, 3], [6, 7]]
    job.members = [healer]
    assert job.read() == [[0, 1]]


def test_a_replica_opens_only_its_own_shards_and_survivors_of_a_loss_read_on():
    opened = []

    def make(replica):
        def read(shard):
            opened.append((replica.source, shard))
            return shard

        ElasticStream(replica, numbered(*[20] * 9), 2, read=read, collate_fn=list, shuffle=False)

    job = FakeJob(make, 3)
    a, b, c = job.members
    assert job.step() == [[0, 1], [20, 21], [40, 41]]
    assert job.step(lost=[0]) == [[22, 23], [42, 43]]
    assert job.step() == [[24, 25], [44, 45]]
    job.join(2)
    assert job.step() == [[26, 27], [46, 47], [2, 3]]
    assert opened == [(a, range(20)), (b, range(20, 40)), (c, range(40, 60)), (job.members[2], range(20))]


def test_members_share_one_shard_and_a_change_does_not_make_them_read_it_again():
    class Counted(torch.utils.data.IterableDataset):
        opened = 0

        def __iter__(self):
            self.opened += 1
            return iter(range(1000))

    job = FakeJob(streams(dataset := Counted(), 2), 2)
    assert [job.step() for _ in range(20)][:2] == [[[0, 2], [1, 3]], [[4, 6], [5, 7]]]
    job.read()
    job.join(0)
    assert list(map(len, job.step())) == [2, 2, 2]
    assert dataset.opened == 3


@pytest.mark.parametrize("sizes", [(200, 3, 40), [1] * 243])
def test_uneven_or_tiny_shards_keep_all_members_busy_until_the_last_steps(sizes):
    steps = FakeJob(streams(numbered(*sizes), 3, epochs=1), 3).finish()
    assert len(steps) <= 243 / 9 + 2
    assert all(any(step) for step in steps)


def test_the_ranks_of_a_replica_divide_each_pass_and_all_but_the_last_accumulate():
    passes = []
    for place in range(2):
        replica = FakeReplica()
        stream = ElasticStream(replica, [range(7)], 3, accumulation_steps=3, split=(place, 2))
        passes.append([(batch.tolist(), round(share * 7), replica.accumulating) for batch, share in stream])
        assert replica.source._count() == (7, 9)
    assert passes == [
        [([0, 1], 4, True), ([3, 4], 4, True), ([6], 2, False)],
        [([2], 2, True), ([5], 2, True), ([6], 0, False)],
    ]


def test_a_step_that_is_redone_gets_batches_that_the_script_has_not_changed():
    def collate(samples):
        return [sample.pop("text") for sample in samples]

    stream = ElasticStream(FakeReplica(), [[{"text": "a"}, {"text": "b"}]], 2, collate_fn=collate)
    for batch, _ in stream:
        batch.clear()
    assert list(stream) == [(["a", "b"], 1.0)]


def test_each_epoch_has_its_own_order_and_tells_the_dataset():
    class Epochs(list):
        def set_epoch(self, epoch):
            told.append(epoch)

    told = []
    job = FakeJob(streams([Epochs(shard) for shard in numbered(*[8] * 6)], 4, epochs=2, shuffle_block=4))
    job.finish()
    first, second = job.trained.values()
    assert [sample // 8 for sample in first] != [sample // 8 for sample in second]
    assert any(sorted(first[at : at + 4]) != first[at : at + 4] for at in range(0, 48, 4))
    assert told == [0] * 6 + [1] * 6


def test_workers_load_ahead_and_end_with_the_replica(tmp_path):
    def collate(samples):
        (tmp_path / str(samples[0])).touch()
        return [(os.getpid(), torch.utils.data.get_worker_info(), torch.rand(1).item())] * len(samples)

    with FakeJob(streams(numbered(50, 50), 5, collate_fn=collate, num_workers=2, shuffle=False)) as job:
        pids, infos, draws = zip(*(job.step()[0][0] for _ in range(2)), strict=True)
        wait_until(lambda: (tmp_path / "10").exists() and (tmp_path / "60").exists())
    assert len({*pids, os.getpid()}) == 3 and infos == (None, None) and draws[0] != draws[1]
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("size", [1, 3])
def test_a_worker_is_told_of_further_shards_while_it_reads_ahead(size):
    with FakeJob(streams(numbered(*[size] * 90), 4, epochs=1, shuffle=False, num_workers=1)) as job:
        steps = job.finish()
    assert steps == [[list(range(90 * size))[at : at + 4]] for at in range(0, 90 * size, 4)]


def test_the_order_of_many_shards_is_that_of_the_permutation():
    job = FakeJob(streams(numbered(*[1] * 5000), 500, seed=3, epochs=1))
    job.finish()
    assert job.trained[0] == shuffled(0, 5000, 5000, 3, 0)


def test_a_long_skip_to_a_saved_position_is_reported_as_progress(monkeypatch):
    job = FakeJob(streams([range(1000)], 10))
    for _ in range(20):
        job.step()
    monkeypatch.setattr(readers, "PROGRESS_EVERY_S", -1)
    job.join(0)
    job.remove(1)
    assert job.step() == [list(range(200, 210))]
    assert job.members[0]._replica.progress_reports >= 200


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_error_in_a_shard_reaches_the_script_each_time_and_is_never_taken_for_its_end(num_workers):
    def read(shard):
        yield from range(3)
        raise OSError("the disk is gone")

    with FakeJob(streams(["shard"], 4, read=read, num_workers=num_workers)) as job:
        for _ in range(2):
            with pytest.raises(OSError, match="the disk is gone\nElasticStream was reading shard"):
                job.step()


def test_a_job_can_resume_with_other_workers_and_another_batch_size():
    shards = numbered(30, 5, 44, 21)
    with FakeJob(streams(shards, 2, epochs=1, num_workers=2), 2) as job:
        for _ in range(7):
            job.step()
        job.make = streams(shards, 3, epochs=1, global_batch_size=5)
        job.join(2)
        job.remove(0)
        job.remove(0)
        for _ in range(3):
            job.step()
        job.make = streams(shards, 4, epochs=1)
        job.join(1)
        job.remove(0)
        job.finish()
    assert Counter(job.trained[0]) == Counter(range(100))


def test_a_position_in_format_1_keeps_its_meaning():
    stream = ElasticStream(FakeReplica(), numbered(*[10] * 4), 8, seed=3, collate_fn=list, shuffle_block=4)
    hands, waiting = [[[1, 5, 2, 0, 0]]], [[1, 8, 2, 0, 0]]
    position = {"hand_size": 2, "epoch": 1, "commits": 4, "has_samples": True, "dealt": 2, "trained": ()}
    stream.load_state_dict(
        {
            "stream_format": 1,
            "data": {"shards": 4, "names": "e3b0c44298fc1c14", "seed": 3, "shuffle_block": 4},
            "position": {**position, "hands": hands, "waiting": waiting},
        }
    )
    assert list(stream) == [([26, 24, 29, 28, 2, 0, 3, 1], 1.0)]


def test_a_position_in_other_data_is_refused():
    def stream(*names, **arguments):
        return ElasticStream(FakeReplica(), names, 2, **arguments)

    state = stream("/old/a/0.txt", "/old/b/0.txt").state_dict()
    stream("a/0.txt", "b/0.txt").load_state_dict(state)
    for other in (stream("/old/b/0.txt", "/old/a/0.txt"), stream("a/0.txt"), stream("a/0.txt", "b/0.txt", seed=1)):
        with pytest.raises(StateError, match="same shards"):
            other.load_state_dict(state)
    sampler = ElasticSampler(FakeReplica(), 5, 1)
    with pytest.raises(StateError, match="divided by an ElasticStream"):
        sampler.load_state_dict(state)
    with pytest.raises(StateError, match="divided by an ElasticSampler"):
        stream("a.txt").load_state_dict(sampler.state_dict())


@pytest.mark.parametrize(
    ("shards", "arguments", "message"),
    [
        ([], {}, "no shards"),
        ([[], []], {}, "gave no sample in epoch 0"),
        (iter([1]), {}, "iterated over again"),
        ({"a.txt"}, {}, "sorted list"),
        ({"train": []}, {}, r"pick one of its splits, \['train'\]"),
        ([{"text": "a sample"}], {}, "pass read="),
        ("s3://bucket/{0..3}.tar", {}, "pass read="),
        (["a.parquet"], {}, "a.parquet', pass read="),
        ("nowhere/*.tar", {}, "no file matches"),
        ([[1]], {"global_batch_size": 4, "accumulation_steps": 2}, "drop accumulation_steps"),
        ([[1]], {"num_workers": -1}, "num_workers must be a whole number"),
        ([[1]], {"split": (2, 2)}, "split must be"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(shards, arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        FakeJob(streams(shards, 2, **arguments)).step()
