"""Syncs at 8 and 4 bits, between real processes and with no lighthouse."""

import pytest
import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.protocol.ballot import Ballot
from lighthouse_client.training import DiLoCo
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.sync import compression
from lighthouse_client.training.sync.channel import Channel
from lighthouse_client.training.sync.outer_loop import OuterLoop
from lighthouse_client.training.sync.synchronizer import Votes
from tests.training.members import running_cluster

SIZES = (0, 1, 65, 20_000)


def values_of(rank, size):
    return torch.randn(size, generator=torch.Generator().manual_seed(rank))


def sum_each_size(own):
    group, send, results = own.group, own.group.send, {}
    for bits in (8, 4):
        for size in SIZES:
            sent, values = [], values_of(group.rank, size)
            group.send = lambda tensor, *route, sent=sent: sent.append(tensor.nbytes) or send(tensor, *route)
            error = compression.sum_compressed(group, values, bits)
            results[bits, size] = (values.tolist(), error.tolist(), sum(sent))
    return results


@pytest.mark.parametrize(("kind", "members"), [("cpu", 2), ("cpu", 5), ("nccl-model", 3)])
def test_all_get_the_same_sum_and_keep_all_that_it_lacks_for_under_twice_the_packed_bytes(kind, members):
    with running_cluster(kind=kind) as cluster:
        cluster.form(*(cluster.member() for _ in range(members - 1)))
        results = cluster.everyone(sum_each_size)
    for bits, size in results[0]:
        sums, errors, sent = zip(*(each[bits, size] for each in results), strict=True)
        exact, rounded = sum(values_of(rank, size) for rank in range(members)), torch.tensor(sums[0])
        assert all(each == sums[0] for each in sums)
        torch.testing.assert_close(rounded + torch.tensor(errors).sum(0), exact)
        if size == SIZES[-1]:
            assert 0 < (rounded - exact).norm() / exact.norm() < 1.5 / (2 ** (bits - 1) - 1)
            assert size * bits / 8 < max(sent) < 2 * size * (bits + 0.25) / 8


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_stay_zeros_and_an_overflow_is_not_hidden(bits):
    values = torch.zeros(4, compression.BLOCK)
    values[1, 3], values[2, 5], values[3, 7] = torch.inf, torch.nan, 1e-42
    blocks = compression.unpack(compression.pack(values, bits), bits).view_as(values)
    assert [bool(each.isfinite().all()) for each in blocks] == [True, False, False, True]
    assert not blocks[0].any()


def outer_loop():
    model = torch.nn.ParameterList([torch.zeros(1000), torch.zeros(700)])
    method = DiLoCo(1, bits=4, offload=True, outer_optimizer=lambda weights: torch.optim.SGD(weights, lr=1))
    loop = OuterLoop(TrainingState(model, torch.optim.SGD(model.parameters()), None), 0.002, method)
    loop.load_state_dict(loop.state_dict())
    return loop


@torch.no_grad()
def sync(loop, channel, attempts=1):
    """Move the weights by the same amount as ever, and return the global ones after a sync."""
    for parameter in loop.state.parameters:
        parameter += values_of(channel.group.rank, len(parameter))
    for _ in range(attempts):
        loop.send(channel, 0, Votes(Ballot(present=1), []), 0, gives_buffers=channel.group.rank == 0)
        loop.collect()
    loop.merge()
    return torch.cat(loop.shared_weights()).tolist()


def sync_in_three_ways(own):
    channel, once, twice, healed = Channel(own.group), outer_loop(), outer_loop(), outer_loop()
    histories = [[sync(loop, channel, attempts) for _ in range(20)] for loop, attempts in ((once, 1), (twice, 2))]
    for loop in (healed, twice):
        loop.load_state_dict(once.state_dict())
        loop.keep_result()
    return histories, [sync(loop, channel) for loop in (once, twice, healed)]


def test_rounding_errors_are_made_up_for_once_and_do_not_outlive_a_heal():
    with running_cluster() as cluster:
        cluster.form(cluster.member())
        ours, theirs = cluster.everyone(sync_in_three_ways)
    assert ours == theirs
    (once, twice), (source, old_member, newcomer) = ours
    assert once == twice, "an attempt that was not merged has left a trace"
    move = torch.cat([(values_of(0, size) + values_of(1, size)) / 2 for size in (1000, 700)])
    first, last = ((torch.tensor(once[count - 1]) - count * move).norm() for count in (1, 20))
    assert 0 < last < 1.5 * first, "the same error in each of 20 syncs has added up"
    assert old_member == newcomer != source


def test_other_widths_are_refused():
    with pytest.raises(ConfigurationError, match="bits must be 32, 8 or 4, not 16"):
        DiLoCo(10, bits=16)
