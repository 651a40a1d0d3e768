"""Which batches the members get, on stand-ins for the replica, against the plain loader's."""

import itertools
import random
import time
import tracemalloc

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training import ElasticLoader, ElasticSampler, StateError
from lighthouse_client.training.data.loader import marks
from lighthouse_client.training.data.loader.readers import Readers
from tests.data.consumers import FakeJob, FakeReplica, run_diloco, suffer
from tests.loader.datasets import LOADERS, SIZE, Numbers, Shards, plain_epochs, seed_all
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
EXACT = sorted(LOADERS.keys() - {"augmented"})


def loaders(make, **arguments):
    def attach(replica):
        seed_all(1)
        ElasticLoader(replica, make(), **arguments)

    return attach


def plain(make, epochs):
    seed_all(1)
    return [[batch.tolist() for batch in batches] for batches in plain_epochs(make(), epochs)]


def flat(batches):
    return [int(sample) for batch in batches for sample in batch]


@pytest.mark.parametrize("name", EXACT)
def test_one_member_gets_the_plain_loaders_batches_in_their_order(name):
    with FakeJob(loaders(LOADERS[name], epochs=3)) as job:
        job.finish()
    assert [flat([samples]) for samples in job.trained.values()] == list(map(flat, plain(LOADERS[name], 3)))


@pytest.mark.parametrize("name", [name for name in EXACT if name != "iterable, even"])
def test_each_batch_comes_once_whatever_happens_to_the_members(name):
    chance = random.Random(name)
    with FakeJob(loaders(LOADERS[name], epochs=2), 3) as job:
        while not job.members[0]._exhausted():
            suffer(job, chance)
    expected = [sorted(flat(batches)) for batches in plain(LOADERS[name], 2)]
    assert [sorted(flat([samples])) for samples in job.trained.values()] == expected


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("name", ["shuffled", "own state", "iterable", "iterable, drop_last"])
def test_under_diloco_each_batch_goes_into_one_sync(name, delay):
    expected = [sorted(flat(batches)) for batches in plain(LOADERS[name], 3)]
    for seed in range(2 if "drop_last" in name else 12):
        make = loaders(LOADERS[name], epochs=3, batches_per_step=[None, 3][seed % 2])
        with FakeJob(make, 3, local_steps=True) as job:
            trained, _ = run_diloco(job, random.Random(seed), delay)
        assert [sorted(samples) for samples in trained.values()] == expected, f"seed {seed}"


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("name", EXACT)
def test_after_a_run_the_generators_and_a_second_run_go_on_as_in_the_plain_script(name, steps):
    seed_all(1)
    loader = LOADERS[name]()
    list(plain_epochs(loader, 2) if steps is None else itertools.islice(loader, steps))
    expected = (torch.rand(()).item(), random.random()), flat(next(plain_epochs(loader, 1)))
    del loader  # It may have workers.
    with FakeJob(loaders(LOADERS[name], epochs=2, batches_per_step=1)) as job:
        for _ in range(steps or 0):
            job.step()
        if steps is None:
            job.finish()
        (first,) = job.members
        first._leave_generators()
    drawn = torch.rand(()).item(), random.random()
    with FakeJob(lambda replica: ElasticLoader(replica, first._loader, epochs=1)) as job:
        job.finish()
    assert (drawn, flat(job.trained.values())) == expected


def test_a_run_that_ends_within_an_epoch_runs_only_that_epochs_sampler_again():
    class Sampler:
        def __iter__(self):
            calls.append(None)
            return iter(range(8))

    calls = []
    with FakeJob(loaders(lambda: DataLoader(Numbers(8), 2, sampler=Sampler()), batches_per_step=1)) as job:
        for _ in range(4 * 5 + 1):
            job.step()
        job.members[0]._leave_generators()
    assert len(calls) == 6 + 1


@pytest.mark.parametrize("persistent", [False, True])
def test_a_dataset_that_changes_between_epochs_is_seen_as_by_the_plain_loader(persistent):
    def make():
        return DataLoader(Numbers(12), 4, num_workers=1, persistent_workers=persistent)

    def change(dataset, epoch):
        dataset.shift, dataset.size = 100 * epoch, 12 + 5 * epoch

    loader, expected = make(), []
    for epoch in range(3):
        change(loader.dataset, epoch)
        expected.append(flat(loader))
    with FakeJob(loaders(make, epochs=3), 2) as job:
        while not job.members[0]._exhausted():
            for member in job.members:
                change(member._loader.dataset, member.epoch)
            job.step()
    assert [sorted(flat([samples])) for samples in job.trained.values()] == expected


@pytest.mark.parametrize("name", ["own generator", "own state", "in place", "iterable"])
def test_a_heal_to_an_earlier_place_goes_on_from_there(name):
    job = FakeJob(loaders(LOADERS[name], epochs=2))
    steps = [job.step() for _ in range(3)]
    earlier = job.copy_state(job.members[0], job.new_member())
    later = job.finish()
    job.copy_state(earlier, job.members[0])
    job.regroup()
    assert flat(each for step in job.finish() for each in step) == flat(each for step in later for each in step)
    assert steps[0] != later[0]


@pytest.mark.parametrize("name", ["shuffled", "iterable", "iterable, drop_last"])
def test_a_step_that_comes_again_gets_batches_that_the_script_has_not_changed(name):
    with FakeJob(loaders(LOADERS[name], batches_per_step=3)) as job:
        before = flat(job.read())
        for batch in job.batches[0]:
            batch.zero_()
        assert flat(job.read()) == before


@pytest.mark.parametrize(("sequences", "members"), list(itertools.product([1, 2, 4, 6, 8], [1, 2, 3, 4, 8])))
def test_members_are_equally_busy_and_share_no_sequence_without_need(sequences, members):
    readers = Readers(sequences, [()] * members)
    hands = [readers.deal(range(sequences * members), rank) for rank in range(members)]
    assert sorted(itertools.chain(*hands)) == list(range(sequences * members))
    assert set(map(len, hands)) == {sequences}
    if not (sequences % members and members % sequences):
        assert {len(readers.kept_open_by(rank)) for rank in range(members)} == {max(sequences // members, 1)}


def test_survivors_keep_their_sequences_and_a_newcomer_gets_its_own_once_it_has_reached_them():
    assert [Readers(4, [{1, 3}, {0, 2}]).dealt_from(rank) for rank in range(2)] == [{1, 3}, {0, 2}]
    waiting = Readers(4, [(), {0, 1, 2, 3}])
    assert (waiting.dealt_from(0), waiting.kept_open_by(0)) == (set(), {1, 3})
    assert [Readers(4, [{1, 3}, {0, 1, 2, 3}]).dealt_from(rank) for rank in range(2)] == [{1, 3}, {0, 2}]


class Counted(IterableDataset):
    """Each worker has every n-th number. A file notes where each reading began."""

    def __init__(self, log, loses_place=False):
        self.log, self.loses_place, self.start, self.at = log, loses_place, 0, 0

    def __iter__(self):
        info, start, self.start = get_worker_info(), self.start, 0
        with open(self.log, "a") as file:
            print(start, file=file)
        for self.at in range(start, 10**6):
            yield self.at * info.num_workers + info.id if info else self.at

    def state_dict(self):
        return {"next": torch.tensor(self.at + 1)}

    def load_state_dict(self, state):
        self.start = int(state["next"]) + 3 * self.loses_place


@pytest.mark.parametrize("loses_place", [False, True])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_resume_starts_from_the_datasets_state_if_that_leads_to_the_same_batches(
    tmp_path, monkeypatch, num_workers, loses_place
):
    monkeypatch.setattr(marks, "TELL_EVERY_S", 0)
    make = loaders(
        lambda: DataLoader(Counted(tmp_path / "log", loses_place), num_workers=num_workers), batches_per_step=50
    )
    with FakeJob(make, 2) as job:
        for _ in range(10):
            job.step()
        (tmp_path / "log").unlink()
        job.join(2)
        job.remove(0)
        job.remove(0)
        assert flat(job.step()) == list(range(500, 550))
    starts = list(map(int, (tmp_path / "log").read_text().split()))
    assert max(starts) >= 128 and (0 in starts) == loses_place


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_newcomer_gets_no_batch_until_it_has_read_up_to_the_job(tmp_path, num_workers):
    class Gated(IterableDataset):
        def __init__(self, gate):
            self.gate = gate

        def __iter__(self):
            for number in itertools.count():
                if num_workers and number == 1:
                    wait_until(self.gate.exists)
                yield number

    gate = tmp_path
    with FakeJob(loaders(lambda: DataLoader(Gated(gate), 2000, num_workers=num_workers), batches_per_step=4)) as job:
        for _ in range(100 if num_workers == 0 else 3):
            job.step()
        gate = tmp_path / "open"
        job.join(0)
        assert [bool(hand) for _ in range(2) for hand in job.step()] == [False, True] * 2
        gate.touch()
        wait_until(lambda: list(map(len, job.step())) == [4000, 4000])


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_newcomer_gets_batches_at_once_only_if_the_sampler_is_quick_beside_a_step(monkeypatch, is_slow):
    class Sampler:
        def __iter__(self):
            for number in range(1000):
                clock[0] += is_slow
                yield number

    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    with FakeJob(loaders(lambda: DataLoader(Numbers(1000), 2, sampler=Sampler()), batches_per_step=4)) as job:
        for _ in range(5):
            clock[0] += 1
            job.step()
        job.join(0)
        assert sorted(map(len, job.step())) == ([0, 8] if is_slow else [4, 4])


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.Random().sample(range(1000), 1000))


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: DataLoader(Unseeded(), 4),
        lambda rank: DataLoader(Unseeded(), 4, num_workers=2),
        lambda rank: DataLoader(Numbers(), 4, sampler=range(rank, SIZE, 2)),
    ],
    ids=["unseeded shuffle", "unseeded shuffle in workers", "sliced by rank"],
)
@pytest.mark.parametrize("together", [True, False])
def test_members_whose_data_differ_are_refused(make, together):
    ranks = itertools.count()
    with FakeJob(loaders(lambda: make(next(ranks)), batches_per_step=2), 1 + together) as job:
        if not together:
            job.step()
            job.join(1)
            job.remove(0)
        with pytest.raises(ConfigurationError, match="the replicas' data differ"):
            for _ in range(2 - together):
                job.step()


def test_members_whose_data_differ_in_length_are_refused():
    sizes = iter([8, 9])
    with pytest.raises(ConfigurationError, match="one has 2 batches or samples where another has 3"):
        FakeJob(loaders(lambda: DataLoader(Numbers(next(sizes)), 4), batches_per_step=3), 2).step()


def hugging_face_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    import datasets

    def rows(start, stop, shards):
        return datasets.Dataset.from_dict({"n": range(start, stop)}).to_iterable_dataset(shards)

    return {
        "skip": rows(0, 400, 4).skip(100),
        "shuffle and skip": rows(0, 400, 4).shuffle(seed=1, buffer_size=30).skip(100),
        "interleave": datasets.interleave_datasets([rows(0, 200, 4), rows(200, 390, 3)]),
    }


@pytest.mark.parametrize("name", ["skip", "shuffle and skip", "interleave"])
def test_a_hugging_face_dataset_gives_the_rows_of_the_plain_loop(tmp_path, monkeypatch, name):
    monkeypatch.setattr(marks, "TELL_EVERY_S", 0)
    dataset, chance = hugging_face_rows(tmp_path, monkeypatch)[name], random.Random(2)
    expected = sorted(row["n"] for row in dataset)
    with FakeJob(loaders(lambda: DataLoader(dataset, collate_fn=lambda rows: [rows[0]["n"]]), epochs=2), 3) as job:
        while not job.members[0]._exhausted():
            job.step() if chance.random() < 0.7 else suffer(job, chance)
    assert sorted(job.trained[0]) == expected
    assert name == "interleave" or sorted(job.trained[1]) == expected


def test_the_position_in_a_billion_samples_takes_no_memory():
    job = FakeJob(loaders(lambda: DataLoader(range(10**9), 64), batches_per_step=8))
    job.step()
    tracemalloc.start()
    for _ in range(100):
        job.step()
        job.trained.clear()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 2**20 and len(repr(job.members[0].state_dict())) < 20_000


def test_torchdatas_loader_is_taken_too():
    def make():
        return StatefulDataLoader(Numbers(), 4, shuffle=True)

    job = FakeJob(loaders(make, epochs=2))
    job.finish()
    assert [sorted(flat([samples])) for samples in job.trained.values()] == [list(range(SIZE))] * 2


class Wrapping(DataLoader):
    def __iter__(self):
        return map(torch.neg, super().__iter__())


@pytest.mark.parametrize(
    ("loader", "arguments", "message"),
    [
        (Numbers(), {}, "takes a torch DataLoader, not a Numbers"),
        (Wrapping(Numbers()), {}, "__iter__ of its own"),
        (DataLoader(Numbers(), sampler=DistributedSampler(Numbers(), 2, 0)), {}, "one of 2 parts"),
        (DataLoader(Numbers(3), 4, drop_last=True), {}, "no sample in epoch 0"),
        (DataLoader(Numbers()), {"batches_per_step": 0}, "batches_per_step must be a whole number"),
        (DataLoader(Numbers()), {"split": (2, 2)}, "split must be"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(loader, arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        FakeJob(loaders(lambda: loader, **arguments)).step()


def test_a_position_in_other_batches_is_refused():
    def loader(*arguments, **keywords):
        return ElasticLoader(FakeReplica(), DataLoader(*arguments, **keywords))

    state = loader(Shards(), 4, num_workers=2).state_dict()
    for other in (loader(Shards(), 5, num_workers=2), loader(Shards(), 4), loader(Numbers(), 4)):
        with pytest.raises(StateError, match="counts the batches of"):
            other.load_state_dict(state)
    with pytest.raises(StateError, match="divided by an ElasticLoader, and this script's by an ElasticSampler"):
        ElasticSampler(FakeReplica(), 5, 1).load_state_dict(state)
    loader(Numbers(), 4, num_workers=2).load_state_dict(loader(Numbers(), 4).state_dict())
