"""Splitting and rebuilding states, where their tensors land, and their bytes and checksums."""

import collections
import enum
import json
import zlib
from typing import Any

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from lighthouse_client.training.errors import StateError
from lighthouse_client.training.state.landing import prepare_landing
from lighthouse_client.training.state.tensor_bytes import fold_on_device, read_bytes, write_bytes
from lighthouse_client.training.state.tensors import CPU, checksum, checksum_all, local
from lighthouse_client.training.state.tree import check_state, rebuild_state, split_state
from tests.training.members import running_cluster
from tests.training.states import assert_same, oddities, raw_bytes, training_state


def copy_state(state: Any, into: Any = None, *, in_place: bool = True) -> Any:
    skeleton, tensors = split_state(state)
    landing = prepare_landing(json.loads(json.dumps(skeleton, allow_nan=False)), into, in_place=in_place, device=CPU)
    for source, destination in zip(tensors, landing.tensors, strict=True):
        destination.copy_(source)
    return landing.state


@pytest.mark.parametrize("state", [oddities(1), training_state(1, steps=2)], ids=["oddities", "training"])
def test_a_state_comes_back_exactly(state):
    assert_same(copy_state(state, state, in_place=False), state)
    assert_same(rebuild_state(*split_state(state)), state)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=5)
keys = st.integers() | st.text(max_size=5) | st.tuples(st.integers(), st.booleans())


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner)))
def test_any_plain_tree_comes_back_exactly(tree):
    assert_same(copy_state(tree), tree)


def test_tied_tensors_travel_once_and_other_views_do_not_count_as_tied():
    weight = torch.nn.Parameter(torch.randn(3, 3))
    state = {"a": weight, "b": weight.detach(), "transposed": weight.T, "row": weight[1]}
    assert len(split_state(state)[1]) == 3
    copied = copy_state(state)
    assert copied["a"] is copied["b"]


def test_memory_that_cannot_hold_the_value_is_not_written_to():
    shared = torch.zeros(3)
    into = {"a": shared, "b": shared, "expanded": torch.zeros(1).expand(3), "longer": torch.zeros(4)}
    state = {name: torch.randn(3) for name in into}
    copied = copy_state(state, into)
    assert_same(copied, state)
    assert copied["a"] is shared
    assert not into["expanded"].any()


def containing_itself() -> list[Any]:
    loop: list[Any] = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (object(), "is a builtins.object"),
        (print, "builtin_function"),
        (enum.IntEnum("Color", "RED").RED, "Color"),
        (collections.namedtuple("Point", "x")(1), "Point"),
        (collections.defaultdict(lambda: 1), "factory"),
        ({object(): 1}, "has a key"),
        ({torch.ones(1): 1}, "tensor as a key"),
        (np.array([None]), "dtype object"),
        (np.zeros(1, dtype=[("a", "O")]), "numpy value"),
        (torch.ones(2).to_sparse(), "sparse"),
        (torch.ones(2, device="meta"), "meta"),
        (torch.nn.UninitializedParameter(), "without plain memory"),
        (containing_itself(), "contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_sent_is_named_by_its_path(value, complaint):
    with pytest.raises(StateError, match=rf"state\['user'\]\[1\].*{complaint}"):
        check_state({"user": [0, value]})


def test_another_format_or_other_tensors_are_refused():
    skeleton, tensors = split_state({"a": torch.ones(2)})
    with pytest.raises(StateError, match="format 2"):
        rebuild_state({**skeleton, "format": 2}, tensors)
    with pytest.raises(StateError, match="not those"):
        rebuild_state(skeleton, [torch.ones(3)])


def heal_shards(own: Any, store_file: str, rank: int) -> None:
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", store=dist.FileStore(store_file, 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("shard",))

    def trainer(seed: int) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(seed)
        # Three rows and one row: an uneven shard and an empty one.
        model = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 1)), mesh=mesh)
        return model, torch.optim.Adam(model.parameters())

    def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
        optimizer.zero_grad()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        return checksum_all(model.parameters())

    def state_of(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    source, healer = trainer(1), trainer(2)
    train(*source)
    assert split_state(state_of(*source))[1][0].shape == local(source[0][0].weight).shape == (2 - rank, 4)
    healed = copy_state(state_of(*source), state_of(*healer))
    assert checksum_all(healer[0].parameters()) == checksum_all(source[0].parameters())
    healer[1].load_state_dict(healed["optimizer"])
    assert train(*healer) == train(*source)

    staged = copy_state(state_of(*source), state_of(*(healer := trainer(3))), in_place=False)
    healer[0].load_state_dict(staged["model"])
    assert checksum_all(healer[0].parameters()) == checksum_all(source[0].parameters())

    rows, copies = (distribute_tensor(torch.ones(4, 4), mesh, [place]) for place in (Shard(0), Replicate()))
    with pytest.raises(StateError, match=r"state\['moment'\] is a DTensor on a mesh"):
        copy_state({"moment": rows}, {})
    with pytest.raises(StateError, match="a shard of"):
        copy_state({"model": {"weight": rows}}, {"model": {"weight": copies}})


def test_a_sharded_model_heals_shard_by_shard_and_a_fresh_adam_gets_its_mesh(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with running_cluster() as cluster:
        ranks = [cluster.member(), cluster.member()]
        for rank, member in enumerate(ranks):
            member.begin(heal_shards, str(tmp_path / "store"), rank)
        for member in ranks:
            member.result()


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.permutations(range(3)), st.integers(0, 60), st.integers(0, 60))
def test_any_range_of_a_strided_tensor_can_be_read_and_written(order, first, last):
    tensor = torch.arange(120.0).view(3, 4, 10)[:, :, ::2].permute(order)
    start, stop = sorted((4 * first, 4 * last))
    data = read_bytes(tensor, start, stop)
    assert data.numpy().tobytes() == raw_bytes(tensor)[start:stop]
    blank = torch.zeros_like(tensor)
    write_bytes(blank, start, torch.cat([torch.zeros(1, dtype=torch.uint8), data])[1:])
    assert raw_bytes(blank) == bytes(start) + raw_bytes(tensor)[start:stop] + bytes(240 - stop)


def test_a_checksum_depends_on_values_alone():
    large = torch.randn(1301, 1024).T
    unaligned = torch.cat([torch.zeros(1), large.flatten()])[1:]
    assert checksum(large) == checksum(large.contiguous()) == checksum(unaligned)
    odd = oddities(1)
    for tensor in (*odd["dtypes"], *odd["shapes"], *odd["lazy"], torch.nn.Parameter(large)):
        same = torch.tensor(np.frombuffer(raw_bytes(tensor.detach()), np.uint8))
        assert checksum(tensor) == checksum(same)


def test_a_checksum_notices_flips_swaps_and_order():
    weight = torch.randn(600, 1024, dtype=torch.float64)
    variants = [weight, -weight, weight.flip(0), weight.flip(1), weight.roll(1), weight[[1, 0, *range(2, 600)]]]
    for place in (0, 1_037_335, 1_037_336, 4_500_007, weight.nbytes - 1):
        variants.append(weight.clone())
        variants[-1].view(-1).view(torch.uint8)[place] ^= 0x80
    assert len({checksum(variant) for variant in variants}) == len(variants)
    a, b = torch.ones(3), torch.zeros(3)
    digests = [checksum_all(tensors) for tensors in ([a, b], [b, a], [torch.cat([a, b])], [a], [])]
    assert len(set(digests)) == len(digests)
    assert all(0 <= value < 2**63 for value in digests)


@pytest.mark.parametrize("size", [5, 8168, 50_001, 3_000_003])
def test_the_kernels_that_a_gpu_uses_give_the_same_checksum(size):
    data = torch.randint(256, (size + 1,), dtype=torch.uint8)[1:]
    folded = zlib.crc32(torch.cat(fold_on_device(data)).numpy().tobytes())
    assert zlib.crc32(size.to_bytes(8, "little"), folded) == checksum(data)
