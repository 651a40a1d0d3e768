"""`set_weight()`, and members whose gradient must not count."""

import contextlib

import pytest
import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.training import DiLoCo
from tests.loops.texts import assert_near, gradients, make_model, mean_loss, plain_gradients, tokens_in

FIVE, NONE, MANY, THREE = [0], [1, 2], [3, 4, 5, 6], [7]


def weighted(*batches):
    def step(replica, model):
        for number, batch in enumerate(batches, start=1):
            with replica.no_sync() if number < len(batches) else contextlib.nullcontext():
                replica.set_weight(tokens_in(batch))
                mean_loss(model, batch).backward()

    return step


def unweighted(batch):
    return lambda replica, model: mean_loss(model, batch).backward()


def skips(replica, model):
    pass


def states_and_skips(replica, model):
    replica.set_weight(1000)


def withdraws(replica, model):
    weighted(MANY)(replica, model)
    replica.set_weight(0)


def starts_over(replica, model):
    weighted(MANY)(replica, model)
    model.zero_grad()
    weighted(THREE)(replica, model)


def divides_by_itself(replica, model):
    replica.set_weight(tokens_in(MANY + THREE).item())
    for batch in (MANY, THREE):
        (mean_loss(model, batch) * tokens_in(batch) / tokens_in(MANY + THREE)).backward()


def skips_an_empty_last_pass(replica, model):
    with replica.no_sync():
        weighted(THREE)(replica, model)
    replica.set_weight(0)


def sets_gradients_by_hand(replica, model):
    replica.set_weight(tokens_in(MANY))
    for parameter, gradient in zip(model.parameters(), plain_gradients(MANY), strict=True):
        parameter.grad = gradient


def is_poisoned(replica, model):
    replica.set_weight(7)
    (mean_loss(model, THREE) * torch.inf).backward()


# What the three members do, and the batches whose mean loss gives the right gradient.
CASES = [
    ((weighted(FIVE), weighted(MANY), weighted(THREE)), [FIVE + MANY + THREE]),
    ((weighted(NONE), weighted(MANY), weighted(FIVE)), [MANY + FIVE]),
    ((weighted(NONE, FIVE, MANY), weighted(THREE, NONE), skips), [FIVE + MANY + THREE]),
    ((states_and_skips, weighted(FIVE), withdraws), [FIVE]),
    ((starts_over, weighted(FIVE), skips), [THREE + FIVE]),
    ((divides_by_itself, weighted(FIVE), skips), [MANY + THREE + FIVE]),
    ((skips_an_empty_last_pass, weighted(FIVE), sets_gradients_by_hand), [THREE + FIVE + MANY]),
    ((skips, unweighted(FIVE), unweighted(MANY)), [FIVE, MANY]),
    ((weighted(NONE), unweighted(FIVE), unweighted(MANY)), [FIVE, MANY]),
    ((unweighted(NONE), unweighted(FIVE), unweighted(MANY)), [FIVE, MANY]),
    ((weighted(FIVE), is_poisoned, weighted(MANY)), [FIVE + MANY]),
    ((weighted(NONE), is_poisoned, skips), []),
]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_gradient_is_one_processs_mean_over_all_tokens(members, incidents, set_to_none):
    def script(name, replica_of):
        model, results = make_model(), []
        with replica_of(model, torch.optim.SGD(model.parameters())) as replica:
            for step in replica.steps(len(CASES)):
                model.zero_grad(set_to_none)
                CASES[step][0]["abc".index(name)](replica, model)
                assert replica.commit()
                results.append(gradients(model))
        return results

    first, *others = members("abc", script)
    assert_near(first, [plain_gradients(*batches) if batches else [None] * 7 for _, batches in CASES])
    assert_near(others, [first] * 2, atol=0)
    assert sorted(event["replica_id"] for event in incidents("bad_batch")) == ["a", "b", "b"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_gradients_near_their_limit_do_not_overflow(members, dtype):
    passes = {"a": [(1, 30_000), (100_000, 20_000), (100_000, 20_000)], "b": [(600_000, 28_000)]}

    def script(name, replica_of):
        model = torch.nn.ParameterList(torch.ones(size, dtype=dtype) for size in (4, 600))
        with replica_of(model, torch.optim.SGD(model.parameters())) as replica:
            for _ in replica.steps(2):
                model.zero_grad()
                for count, gradient in passes[name]:
                    replica.set_weight(count)
                    sum(each.float().sum() * gradient for each in model).backward()
                if replica.commit():
                    for each in model:
                        assert each.grad.float().tolist() == pytest.approx([26_000] * len(each), rel=0.01)
        return replica.step

    assert members("ab", script) == [2, 2]


def test_a_member_that_gives_no_weight_beside_those_that_do_is_refused(members):
    def script(name, replica_of):
        model = make_model()
        with (
            pytest.raises(ConfigurationError, match="did not") if name == "b" else contextlib.nullcontext(),
            replica_of(model, torch.optim.SGD(model.parameters())) as replica,
        ):
            next(replica.steps())
            (weighted(FIVE) if name == "a" else unweighted(MANY))(replica, model)
            assert not replica.commit()
        return replica.step

    assert members("ab", script) == [0, 0]


def test_under_diloco_a_local_step_is_the_mean_over_the_replicas_tokens(members, incidents):
    steps = [(weighted(NONE, FIVE, MANY), 97), (weighted(NONE), 0), (is_poisoned, 0), (unweighted(FIVE), 1)]

    def script(name, replica_of):
        model, results = make_model(), []
        with replica_of(model, torch.optim.SGD(model.parameters()), sync=DiLoCo(10)) as replica:
            for step in replica.steps(len(steps)):
                model.zero_grad()
                steps[step][0](replica, model)
                assert replica.commit(sums={"own": step})
                assert (replica._context.sync.weighing.share.samples, replica.reduced["own"]) == (steps[step][1], step)
                results.append(gradients(model))
        return results

    assert_near(members("a", script), [[plain_gradients(FIVE + MANY), [None] * 7, [None] * 7, plain_gradients(FIVE)]])
    assert len(incidents("bad_batch")) == 1


def test_a_count_that_cannot_work_is_refused(members):
    def script(name, replica_of):
        model = make_model()
        with replica_of(model, torch.optim.SGD(model.parameters())) as replica:
            with pytest.raises(ConfigurationError, match="in a step"):
                replica.set_weight(1)
            for _ in replica.steps(1):
                for count in (-1, float("nan"), float("inf"), "3", None, torch.ones(2), 10**400):
                    with pytest.raises(ConfigurationError, match="takes one number"):
                        replica.set_weight(count)
                mean_loss(model, FIVE).backward()
                with pytest.raises(ConfigurationError, match="before the backward pass"):
                    replica.set_weight(5)
                assert replica.commit()

    members("a", script)
