"""The sampler's deal, on stand-ins for the replica."""

import random
from collections import defaultdict

import pytest
import torch

from lighthouse_client.training import ElasticSampler
from lighthouse_client.training.data.shuffle import shuffled
from tests.data.consumers import FakeReplica


def deal(sampler, world_size):
    hands = []
    for rank in range(world_size):
        sampler._replica.seat(rank, world_size)
        hands.append(sampler.indices())
        assert sampler._count()[0] == len(hands[-1])
    assert sampler._count()[1] == sum(map(len, hands))
    return hands


@pytest.mark.parametrize("seed", range(5))
def test_each_sample_comes_once_an_epoch_whichever_members_are_lost(seed):
    chance = random.Random(seed)
    for _ in range(20):
        arguments = {"size": chance.randint(1, 40), "batch_size": chance.randint(1, 5), "epochs": 2}
        arguments["global_batch_size"] = chance.choice([None, None, 7])
        sampler, trained = ElasticSampler(FakeReplica(), **arguments), defaultdict(list)
        while not sampler._exhausted():
            hands = deal(sampler, chance.randint(1, 5))
            reports = [None if chance.random() < 0.4 else [] for _ in hands]
            for hand, report in zip(hands, reports, strict=True):
                trained[sampler.epoch] += [] if report is None else hand
            sampler._replica.unseat()
            sampler._advance(reports)
            state, sampler = sampler.state_dict(), ElasticSampler(FakeReplica(), **arguments)
            sampler.load_state_dict(state)
        assert [sorted(samples) for samples in trained.values()] == [list(range(arguments["size"]))] * 2


def test_samples_lost_in_an_epochs_last_step_come_before_the_next_epoch():
    sampler = ElasticSampler(FakeReplica(), 6, 2, epochs=1, shuffle=False)
    sampler._advance([[], None, []])
    assert (sampler._exhausted(), deal(sampler, 2)) == (False, [[2], [3]])
    sampler._advance([None, []])
    assert deal(sampler, 1) == [[2]]
    sampler._advance([[]])
    assert sampler._exhausted()


def test_a_position_saved_by_the_first_release_goes_on_with_the_same_deal():
    sampler = ElasticSampler(FakeReplica(), 23, 4, seed=5)
    sampler.load_state_dict({"size": 23, "seed": 5, "epoch": 2, "offset": 8})
    order = shuffled(0, 23, 23, 5, 2)
    assert deal(sampler, 2) == [order[8:12], order[12:16]]
    sampler._advance([[], []])
    assert sampler.state_dict() == {"size": 23, "seed": 5, "epoch": 2, "offset": 16}
    assert deal(sampler, 3) == [order[16:19], order[19:21], order[21:]]


def test_a_fixed_global_batch_turns_salvage_off():
    assert ElasticSampler(FakeReplica(), 9, 2)._allows_salvage
    assert not ElasticSampler(FakeReplica(), 9, 2, global_batch_size=4)._allows_salvage


def test_the_loader_drops_what_it_loaded_ahead_when_samples_are_given_back():
    sampler = ElasticSampler(FakeReplica(0, 2), 20, 2, shuffle=False)
    loader = sampler.loader(torch.arange(20))
    assert [batch.tolist() for batch, _ in loader] == [[0, 1]]
    sampler._advance([[], None])
    assert [batch.tolist() for batch, _ in loader] == [[2, 3]]
