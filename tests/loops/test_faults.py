"""Mistakes and accidents in a training loop are mended, or named at the step where they happen."""

import contextlib
import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from lighthouse_client.training import DiLoCo, ReplicaError, StateError
from lighthouse_client.training.checkpoints.export import export_weights
from tests.loops.texts import assert_near, make_model, mean_loss
from tests.support.waiting import wait_until


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def learn(model, replica):
    model.zero_grad()
    mean_loss(model, [3 + replica.rank]).backward()


def details(incidents, kind):
    return sorted((event["replica_id"], event["step"], event["detail"]) for event in incidents(kind))


def test_a_bad_batch_leaves_no_nan_in_the_buffers_of_any_model(members):
    def script(name, replica_of):
        first, second = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1)
        with replica_of(first, optimizer, {"models": [second]}, update=optimizer.step) as replica:
            votes = [True, False, True, True]
            for step in replica.steps(3):
                optimizer.zero_grad()
                inputs = torch.eye(2) * (torch.nan if (step, replica.rank) == (1, 0) else 1 + replica.rank)
                (first(inputs) + second(inputs)).square().sum().backward()
                replica.commit(ok=votes.pop(0))
        return first.state_dict(), second.state_dict()

    a, b = members("ab", script)
    assert_near([a[1], *b], [a[0]] * 3, atol=0)
    assert a[0]["num_batches_tracked"] == 3, "the discarded step does not count, and the sound batch of step 1 does"


def test_weights_that_are_not_finite_end_the_replica_and_replace_no_save(members, incidents, tmp_path):
    def script(name, replica_of):
        model = make_model()
        optimizer, arguments = sgd(model), {"checkpoint_dir": tmp_path / "saves", "checkpoint_every": 1}
        with pytest.raises(ReplicaError, match=r"not finite at step 4: 3\.bias"):
            with replica_of(model, optimizer, update=optimizer.step, **arguments) as replica:
                for step in replica.steps(100):
                    learn(model, replica)
                    replica.commit()
                    if step == 2:
                        wait_until(lambda: replica._context.checkpoints.last_saved)
                        model[3].bias.data[0] = torch.nan

    members("a", script)
    assert [step for _, step, _ in details(incidents, "bad_weights")] == [4]
    export_weights(tmp_path / "saves", tmp_path / "weights")
    assert all(each.isfinite().all() for each in load_file(tmp_path / "weights").values())


def test_weights_that_go_bad_in_the_last_step_are_no_result_but_designed_infinities_are(members):
    def script(name, replica_of):
        model = make_model()
        model.forbidden = nn.Parameter(torch.tensor([0, -torch.inf]))
        with replica_of(model, sgd(model)) as replica:
            assert [step for step in replica.steps(2) if replica.commit()] == [0, 1]
            with pytest.raises(ReplicaError, match=r"0\.weight"):
                for _ in replica.steps(3):
                    replica.commit()
                    model[0].weight.data[0] = torch.inf

    members("a", script)


def test_a_learning_rate_that_differs_is_named_in_the_very_next_step(members, incidents, caplog):
    def script(name, replica_of):
        model = make_model()
        optimizer = sgd(model)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        with replica_of(model, optimizer, {"plateau": plateau}, options={"digest_every": 0}) as replica:
            for step in replica.steps(5):
                replica.commit()
                plateau.step(10 if (name, step) == ("b", 2) else -step)

    members("ab", script)
    (_, step_of_a, of_a), (_, step_of_b, of_b) = details(incidents, "drift")
    assert step_of_a == step_of_b == 3 and "learning rate" in of_a and "is 0.1." in of_a and "is 0.05." in of_b
    assert caplog.text.count("the learning rate differs") == 2


def test_a_backward_pass_after_the_commit_is_named_only_if_it_is_applied(members, incidents):
    def script(name, replica_of):
        model = make_model()
        optimizer = sgd(model)
        with replica_of(model, optimizer, options={"digest_every": 0}) as replica:
            for step in replica.steps(4):
                learn(model, replica)
                replica.commit()
                optimizer.step((lambda: learn(model, replica)) if step >= 2 else None)
                learn(model, replica)  # As for a plot of the gradients.

    members("ab", script)
    found = details(incidents, "drift")
    assert [each[:2] for each in found] == [("a", 3), ("b", 3)] and "after commit()" in found[0][2]


def add_a_group(model, optimizer):
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(5))]})


def replace_the_head(model, optimizer):
    model[4] = copy.deepcopy(model[4])


def unfreeze(model, optimizer):
    model[0].requires_grad_()
    model[1].requires_grad_(False)


@pytest.mark.parametrize(
    ("edit", "sync", "message"),
    [
        (add_a_group, None, r"step 2 trains a parameter of shape \[5\]"),
        (replace_the_head, None, "did not exist"),
        (unfreeze, DiLoCo(20), "unfrozen"),
        (unfreeze, None, None),
    ],
)
def test_a_change_of_parameters_works_or_is_refused_in_its_step(members, edit, sync, message):
    def script(name, replica_of):
        model = make_model()
        model[0].requires_grad_(False)
        optimizer = sgd(model)
        with pytest.raises(StateError, match=message) if message else contextlib.nullcontext():
            with replica_of(model, optimizer, sync=sync, update=optimizer.step) as replica:
                for step in replica.steps(4):
                    if step == 2:
                        edit(model, optimizer)
                    learn(model, replica)
                    replica.commit()
        return replica.step, list(model.parameters())

    (step, weights), *others = members("a" if message else "ab", script)
    assert step == (2 if message else 4)
    if not message:
        model = make_model()
        model[0].requires_grad_(False)
        for step in range(4):
            if step == 2:
                edit(model, None)
            model.zero_grad()
            mean_loss(model, [3, 4]).backward()
            sgd(model).step()
        assert_near([weights, others[0][1]], [list(model.parameters())] * 2)


def test_the_error_after_many_discards_points_to_the_way_out(members):
    def script(name, replica_of):
        model = make_model()
        with pytest.raises(ReplicaError, match=r"step 0 3 times.*set_weight\(0\)"):
            with replica_of(model, sgd(model), options={"max_discards": 3}) as replica:
                for _ in replica.steps():
                    replica.commit(ok=False)

    members("a", script)
