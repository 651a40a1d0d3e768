"""The gradient that is applied is the mean of those that the scripts made, and a wrong one is caught."""

import pytest
import torch
from torch import nn

from lighthouse_client.training import ReplicaError
from tests.loops.texts import assert_near, gradients, make_model, mean_loss, plain_gradients


def clamp_through_data(gradient):
    gradient.data.clamp_(-1e-3, 1e-3)


def negate_through_numpy(gradient):
    gradient.numpy()[...] *= -1  # Its norm stays.


@pytest.mark.parametrize("edit", [clamp_through_data, negate_through_numpy])
def test_an_edit_that_begins_late_takes_effect_in_its_step(members, edit):
    def edited(of_text):
        made = plain_gradients([of_text])
        return [edit(each) or each for each in made]

    def script(name, replica_of):
        model = make_model()
        with replica_of(model, torch.optim.SGD(model.parameters())) as replica:
            for step in replica.steps(12):
                model.zero_grad()
                mean_loss(model, [3 + replica.rank]).backward()
                if step >= 10:
                    [edit(each.grad) for each in model.parameters()]
                assert replica.commit()
                if step == 10:
                    assert_near(gradients(model), [(a + b) / 2 for a, b in zip(edited(3), edited(4), strict=True)])

    members("ab", script)


def test_gradients_that_are_written_to_fixed_tensors_count(members):
    """As a CUDA graph does: it is captured once, and then no hook runs and nothing reads `grad`."""

    def script(name, replica_of):
        model = make_model()
        mean_loss(model, [0]).backward()
        fixed, votes = [each.grad for each in model.parameters()], [True] * 4 + [False] + [True] * 4
        with replica_of(model, torch.optim.SGD(model.parameters())) as replica:
            for step in replica.steps(8):
                for tensor, made in zip(fixed, plain_gradients([3 + (step + replica.rank) % 4]), strict=True):
                    tensor.data.copy_(made)
                if replica.commit(ok=votes.pop(0)):
                    assert_near(gradients(model), plain_gradients([3 + step % 4], [3 + (step + 1) % 4]))

    members("ab", script)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_member_that_runs_out_of_memory_and_drops_its_gradients_does_not_count(members, set_to_none):
    def run_out(gradient):
        raise torch.OutOfMemoryError

    def script(name, replica_of):
        model = make_model()
        with replica_of(model, torch.optim.SGD(model.parameters())) as replica:
            for step in replica.steps(7):
                model.zero_grad()
                hook = (name, step) == ("b", 5) and model[1].weight.register_hook(run_out)
                try:
                    mean_loss(model, [3 + replica.rank]).backward()
                except torch.OutOfMemoryError:
                    model.zero_grad(set_to_none=set_to_none)
                    hook.remove()
                assert replica.commit()
                assert_near(gradients(model), plain_gradients([3], [5], *[[4]] * (step != 5)))

    members("abc", script)


def test_buffers_come_from_a_member_that_has_run_a_pass(members):
    def script(name, replica_of):
        model = nn.BatchNorm1d(2)
        with replica_of(model, torch.optim.SGD(model.parameters())) as replica:
            for step in replica.steps(4):
                model.zero_grad()
                if name == "b" or step < 2:
                    model(torch.eye(2) * step).square().sum().backward()
                replica.commit()
        return model.state_dict()

    plain = nn.BatchNorm1d(2)
    [plain(torch.eye(2) * step) for step in range(4)]
    assert_near(members("ab", script), [plain.state_dict()] * 2)


def test_a_member_whose_update_misses_what_a_pass_sets_up_is_healed_at_once(members):
    def script(name, replica_of):
        model, seen = make_model(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with replica_of(model, optimizer, update=lambda: seen and optimizer.step()) as replica:
            for step in replica.steps(5):
                model.zero_grad()
                seen.clear()
                if (name, step) != ("a", 2):
                    seen.append(mean_loss(model, [3]).backward())
                replica.commit()
        return list(model.parameters())

    plain = make_model()
    for _ in range(5):
        plain.zero_grad()
        mean_loss(plain, [3]).backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
    assert_near(members("ab", script), [list(plain.parameters())] * 2)


def test_two_members_with_opposite_gradients_both_stop(members):
    def script(name, replica_of):
        model = make_model()
        with pytest.raises(ReplicaError, match="audit at step 3"):
            with replica_of(model, torch.optim.SGD(model.parameters()), options={"audit_every": 3}) as replica:
                for _ in replica.steps(9):
                    model.zero_grad()
                    (mean_loss(model, [3 + replica.rank]) * (-1 if name == "a" else 1)).backward()
                    replica.commit()
        return replica.step

    assert members("ab", script) == [3, 3]
