"""`commit(means=, sums=)` and `reduced`."""

import contextlib
import math

import numpy as np
import pytest
import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.training.collectives.group import Group
from tests.loops.texts import make_model, mean_loss

EXPERTS = torch.arange(600).view(2, 300)

# Each step: for each member its count, means and sums; and then the result.
STEPS = [
    (
        [
            (5, {"loss": 2.0}, {"n": 2**53 - 3}),
            (95, {"loss": torch.tensor(4.0)}, {"n": 1}),
            (0, {"loss": math.nan}, {}),
        ],
        {"loss": pytest.approx(3.9), "n": 2**53 - 2},
    ),
    (
        [(1, {}, {"n": torch.tensor(2.0**24)}), (1, {}, {"n": True}), (1, {}, {"n": np.float32(-0.5)})],
        {"n": 2**24 + 0.5},
    ),
    ([(1, None, None)] * 3, {}),
    (
        [(3, {}, {"experts": EXPERTS}), (3, {"ü b": [1, 3]}, {"experts": -3 * EXPERTS}), (3, {}, {"c": math.inf})],
        {"experts": (-2 * EXPERTS).tolist(), "ü b": [1, 3], "c": math.inf},
    ),
    ([(1, {"n": 1}, {}), (1, {"n": 2}, {}), (2, {"n": 0}, {"experts": [0.25]})], {"n": 0.75, "experts": [0.25]}),
    # Nobody runs a backward pass.
    ([(None, {"loss": 1}, {}), (None, {"loss": 2}, {}), (None, {}, {})], {"loss": 1.5}),
]


def plain(reduced):
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in reduced.items()}


def test_every_member_reads_the_same_results_in_its_update(members):
    def script(name, replica_of):
        model, results = make_model(), []
        optimizer = torch.optim.SGD(model.parameters())
        with replica_of(model, optimizer, update=lambda: results.append(plain(replica.reduced))) as replica:
            assert replica.reduced == {}
            for step in replica.steps(len(STEPS)):
                model.zero_grad()
                count, means, sums = STEPS[step][0]["abc".index(name)]
                if count is not None:
                    replica.set_weight(count)
                    mean_loss(model, [0]).backward()
                assert replica.commit(means=means, sums=sums)
            next(replica.steps(100))
            assert not replica.commit(ok=False, means={"loss": 1}) and replica.reduced == {}
        return results

    a, b, c = members("abc", script)
    assert a == b == c == [result for _, result in STEPS]
    assert type(a[0]["n"]) is int


def test_weights_and_known_names_cost_no_collective_and_keep_the_overlap(members, monkeypatch):
    launches, all_reduce = [], Group.all_reduce
    monkeypatch.setattr(Group, "all_reduce", lambda *args, **more: launches.append(1) or all_reduce(*args, **more))

    def script(name, replica_of):
        model, counts = make_model(), []
        with replica_of(model, torch.optim.SGD(model.parameters())) as replica:
            for step in replica.steps(6):
                launches.clear()
                model.zero_grad()
                values = {"means": {"loss": 1.0}, "sums": {f"n{step % 2}": 1}} if step > 1 else {}
                if values:
                    replica.set_weight(step)
                mean_loss(model, [0]).backward()
                in_backward = len(launches)
                replica.commit(**values)
                counts.append((in_backward, len(launches)))
        return counts

    [counts] = members("a", script)
    assert counts[1] == counts[4] == counts[5] and 0 < counts[1][0] == counts[1][1] - 1


def test_one_name_with_two_shapes_is_refused(members):
    def script(name, replica_of):
        model = make_model()
        with (
            pytest.raises(ConfigurationError, match="'n' with another shape")
            if name == "b"
            else contextlib.nullcontext(),
            replica_of(model, torch.optim.SGD(model.parameters())) as replica,
        ):
            next(replica.steps())
            assert not replica.commit(sums={"n": 1 if name == "a" else [1, 2]})
        return replica.step

    assert members("ab", script) == [0, 0]


def test_values_that_cannot_travel_are_refused_and_the_step_goes_on(members):
    bad = [None, "1", 1j, 2**60, 10**30, [[1], [1, 2]], {"a": 1}, torch.ones(2**18 + 1), torch.ones(1).to_sparse()]
    refusals = [
        *(({"sums": {"x": value}}, r"sums\['x'\] must be") for value in bad),
        ({"means": [1]}, "must be a dict"),
        ({"means": {1: 1}}, "takes names"),
        ({"means": {"x": 1}, "sums": {"x": 1}}, "in both"),
        ({"sums": {str(number): 1 for number in range(1001)}}, "at most 1000 names"),
    ]

    def script(name, replica_of):
        model = make_model()
        with replica_of(model, torch.optim.SGD(model.parameters())) as replica:
            for _ in replica.steps(1):
                for arguments, message in refusals:
                    with pytest.raises(ConfigurationError, match=message):
                        replica.commit(**arguments)
                assert replica.commit(means={"x": torch.ones(1, dtype=torch.bfloat16, requires_grad=True)})
        return plain(replica.reduced)

    assert members("a", script) == [{"x": [1]}]
