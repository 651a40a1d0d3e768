"""Stand-ins for the replica, which drive a sampler or a stream as training/data/source.py describes."""

import contextlib
import itertools
import json
from collections import defaultdict
from operator import attrgetter

import pytest

from lighthouse_client.training import ElasticLoader, ElasticSampler, ElasticStream
from lighthouse_client.training.data.numbered import NumberedSource
from lighthouse_client.training.state.tree import rebuild_state, split_state


class FakeReplica:
    def __init__(self, rank=0, world_size=1, *, local_steps=False):
        self.seat(rank, world_size)
        self.accumulating, self.is_audit, self.progress_reports = False, False, 0
        self.step, self.seed, self.local_steps, self.split = 0, 0, local_steps, (0, 1)

    def seat(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def unseat(self):
        """A newcomer that is catching up has no place, and a source that asks for one fails."""
        del self.rank, self.world_size

    @contextlib.contextmanager
    def one_pass(self, *, last, counts=True):
        self.accumulating = not last
        try:
            yield
        finally:
            self.accumulating = False

    def weigh(self, count, unit, extra):
        pass

    def sum_gradients(self):
        return False

    def loading(self):
        return contextlib.nullcontext()

    def report_progress(self):
        self.progress_reports += 1

    def _attach(self, source):
        self.source = source
        return self


def source_of(make, replica=None):
    """What `make(replica)` attaches to the replica."""
    make(replica := replica or FakeReplica())
    return replica.source


def pairs_of(source):
    return source.micro_batches() if isinstance(source, ElasticSampler) else list(source)


def through_json(value):
    return json.loads(json.dumps(value))


class FakeJob:
    """Members that each have a source from `make(replica)`, and the samples of the steps that they committed."""

    def __init__(self, make, members=1, *, local_steps=False):
        self.make, self.local_steps = make, local_steps
        self.members = [self.new_member() for _ in range(members)]
        self.trained, self.batches = defaultdict(list), []
        self._seated = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for member in self.members:
            member._close()

    def new_member(self):
        return source_of(self.make, FakeReplica(local_steps=self.local_steps))

    def copy_state(self, source, target):
        """Through the encoding that heals and saves use."""
        skeleton, tensors = split_state(source.state_dict())
        target.load_state_dict(rebuild_state(through_json(skeleton), tensors))
        target._replica.step = source._replica.step
        return target

    def join(self, place):
        self.members.insert(place, self.copy_state(self.members[0], self.new_member()))
        self.members[place]._disown()

    def remove(self, place):
        self.members.pop(place)._close()

    def notes(self):
        return through_json([member._note() for member in self.members])

    def regroup(self, *followers):
        """As a new quorum does."""
        notes, self._seated = self.notes(), list(self.members)
        for member in (*self.members, *followers):
            member._regroup(notes)

    def read(self):
        """Each member's samples for a step, which is not committed."""
        for member in self.members:
            member._forget_step()
        if self.members != self._seated:
            self.regroup()
        hands, self.batches = [], []
        for rank, member in enumerate(self.members):
            member._replica.seat(rank, len(self.members))
            count, pairs = member._count()[0], pairs_of(member)
            hands.append([sample for batch, _ in pairs for sample in batch])
            self.batches.append([batch for batch, _ in pairs])
            shares = [1 / len(pairs) if isinstance(member, ElasticLoader) else len(batch) / count for batch, _ in pairs]
            assert [share for _, share in pairs] == pytest.approx(shares)
        return hands

    def step(self, lost=(), follower=None):
        """A committed step, in which the members at the places in `lost` die."""
        hands, epoch, followers = self.read(), self.members[0].epoch, [follower] * (follower is not None)
        reports = [None if rank in lost else member._report() for rank, member in enumerate(self.members)]
        for rank in sorted(lost, reverse=True):
            self.remove(rank)
            del hands[rank]
        if lost:
            self.regroup(*followers)
        notes = (lost or any(member._has_news() for member in self.members)) and self.notes()
        for member in (*self.members, *followers):
            if notes:
                member._hear(notes)
            member._replica.step += 1
            member._advance(reports)
        self.trained[epoch] += itertools.chain(*hands)
        assert all(member.state_dict() == self.members[0].state_dict() for member in self.members)
        return hands

    def finish(self):
        steps = []
        while not self.members[0]._exhausted():
            steps.append(self.step())
        return steps


def numbered(*sizes):
    """Shards of these sizes, which hold the numbers from 0 on."""
    ends = list(itertools.accumulate(sizes))
    return [range(end - size, end) for size, end in zip(sizes, ends, strict=True)]


def streams(shards, batch_size, **arguments):
    return lambda replica: ElasticStream(replica, shards, batch_size, **{"collate_fn": list, **arguments})


def suffer(job, chance):
    """One random event, and a committed step."""
    size, event = len(job.members), chance.choice(["join", "leave", "redo", "salvage", "resume", "catch up", *[""] * 6])
    if event in ("leave", "redo"):
        job.read()
    if event == "join" and size < 5:
        job.join(chance.randint(0, size))
    elif event == "leave" and size > 1:
        job.remove(chance.randrange(size))
    elif event == "resume":
        for _ in range(chance.randint(1, 3)):
            job.join(len(job.members))
        for _ in range(size):
            job.remove(0)
    elif event == "catch up":
        for member in job.members:
            member._forget_step()
        newcomer = job.copy_state(job.members[0], job.new_member())
        newcomer._replica.unseat()
        job.regroup(newcomer)
        job.step(follower=newcomer)
        assert (newcomer.epoch, newcomer._exhausted()) == (job.members[0].epoch, job.members[0]._exhausted())
        position = attrgetter("_ledger" if isinstance(newcomer, NumberedSource) else "_position")
        assert position(newcomer) == position(job.members[0])
        return
    job.step(chance.sample(range(size), chance.randrange(size)) if event == "salvage" else ())


def run_diloco(job, chance, delay):
    """Returns the samples of each epoch that went into a sync, and those that were read while one travelled."""
    unsynced, overlapped = defaultdict(list), defaultdict(set)

    def local_steps(count):
        for _ in range(count):
            if job.members[0]._exhausted():
                return
            epoch = job.members[0].epoch
            for member, hand in zip(job.members, job.read(), strict=True):
                if chance.random() < 0.2:  # It discards the step, and does it again.
                    member._forget_step()
                    member._count()
                    hand = [sample for batch, _ in pairs_of(member) for sample in batch]
                unsynced[member] += [(epoch, int(sample)) for sample in hand]
                member._replica.step += 1
                member._advance(None)

    def count_as_trained(member):
        for epoch, sample in unsynced.pop(member, ()):
            job.trained[epoch].append(sample)

    while not job.members[0]._exhausted() or any(map(unsynced.get, job.members)):
        local_steps(chance.randint(1, 20))
        if len(job.members) > 1 and chance.random() < 0.3:
            job.remove(chance.randrange(len(job.members)))
        if chance.random() < 0.3:  # It heals, and takes part in the sync with no step of its own.
            job.join(chance.randint(0, len(job.members)))
        if job.members != job._seated:
            job.regroup()
        reports, notes = [member._report() for member in job.members], job.notes()
        for member in job.members:
            count_as_trained(member)
        local_steps(delay)
        for epoch, sample in itertools.chain(*(unsynced[member] for member in job.members)):
            overlapped[epoch].add(sample)
        for member in job.members:
            member._hear(notes)
            member._share(reports)
    return job.trained, overlapped
