"""Stand-ins for the replica, which drive a sampler or a stream as training/data/source.py describes."""

import contextlib
import itertools
import json
from collections import defaultdict

import pytest

from lighthouse_client.training import ElasticStream
from lighthouse_client.training.state.tree import rebuild_state, split_state


class FakeReplica:
    def __init__(self, rank=0, world_size=1):
        self.seat(rank, world_size)
        self.accumulating, self.progress_reports = False, 0
        self.step, self.seed, self.local_steps, self.split = 0, 0, False, (0, 1)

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

    def loading(self):
        return contextlib.nullcontext()

    def report_progress(self):
        self.progress_reports += 1

    def _attach(self, source):
        self.source = source
        return self


class FakeJob:
    """Members that each have a stream from `make(replica)`, and the samples of the steps that they committed."""

    def __init__(self, make, members=1):
        self.make = make
        self.members = [make(FakeReplica()) for _ in range(members)]
        self.trained = defaultdict(list)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for member in self.members:
            member._close()

    def copy_state(self, source, target):
        """Through the encoding that heals and saves use."""
        skeleton, tensors = split_state(source.state_dict())
        target.load_state_dict(rebuild_state(json.loads(json.dumps(skeleton)), tensors))
        return target

    def join(self, place):
        self.members.insert(place, self.copy_state(self.members[0], self.make(FakeReplica())))

    def remove(self, place):
        self.members.pop(place)._close()

    def read(self):
        """Each member's samples for a step, which is not committed."""
        hands = []
        for rank, member in enumerate(self.members):
            member._replica.seat(rank, len(self.members))
            count, batches = member._count()[0], list(member)
            hands.append([sample for batch, _ in batches for sample in batch])
            assert count == len(hands[-1])
            assert [share for _, share in batches] == pytest.approx([len(batch) / count for batch, _ in batches])
        return hands

    def step(self, lost=()):
        """A committed step, in which the members at the places in `lost` die."""
        hands, epoch = self.read(), self.members[0].epoch
        reports = [None if rank in lost else member._report() for rank, member in enumerate(self.members)]
        for rank in sorted(lost, reverse=True):
            self.remove(rank)
            del hands[rank]
        for member, hand in zip(self.members, hands, strict=True):
            member._advance(reports)
            self.trained[epoch] += hand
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
        newcomer = job.copy_state(job.members[0], job.make(FakeReplica()))
        newcomer._replica.unseat()
        job.read()
        newcomer._advance([member._report() for member in job.members])
        job.step()
        assert newcomer.state_dict() == job.members[0].state_dict()
        return
    job.step(chance.sample(range(size), chance.randrange(size)) if event == "salvage" else ())
