"""Damage to one member's state reaches neither the job's result nor a save."""

import pytest
import torch
from safetensors.torch import load_file

from lighthouse_client.training import ReplicaError
from lighthouse_client.training.checkpoints.export import export_weights
from lighthouse_client.training.driver.drift import Drift
from lighthouse_client.training.errors import PeerError
from tests.loops.texts import assert_near, make_model, mean_loss
from tests.support.waiting import wait_until

TEXTS = [3, 4, 5, 6, 3, 4]  # All of one length, so that any split has the same mean.


class Training:
    def __init__(self):
        self.model = make_model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        self.state = {"average": self.model[3].bias.detach().clone(), "counts": {"updates": 0}, "_own": []}

    def learn(self, rank=0, size=1):
        self.optimizer.zero_grad()
        mean_loss(self.model, TEXTS[rank::size]).backward()

    def update(self):
        self.optimizer.step()
        self.state["average"].lerp_(self.model[3].bias.detach(), 0.1)
        self.state["counts"]["updates"] += 1

    def result(self):
        return [*self.model.parameters(), self.state["average"], self.state["counts"]["updates"]]


def plain(steps):
    training = Training()
    for _ in range(steps):
        training.learn()
        training.update()
    return training


def job_with(damage, *, at, steps=12, options=None, **arguments):
    """`damage` befalls the first member once, after the update of step `at`."""

    def script(name, replica_of):
        own, pending = Training(), [damage]
        with replica_of(
            own.model, own.optimizer, own.state, update=own.update, options=options, **arguments
        ) as replica:
            for step in replica.steps(steps):
                own.learn(replica.rank, replica.world_size)
                own.state["_own"].append(name)
                if replica.commit() and (name, step) == ("a", at) and pending:
                    if at >= arguments.get("checkpoint_every", at + 1):
                        wait_until(lambda: replica._context.checkpoints.last_saved)
                    pending.pop()(own)
        return own.result()

    return script


def flip(tensor, bit):
    tensor.detach().view(-1)[:1].view(torch.int32).bitwise_xor_(1 << bit)


def spoil_a_weight(own):
    own.model[3].bias.data[0] += 1


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda own: flip(own.state["average"], 0), "state['average']"),
        (lambda own: own.state["counts"].update(updates=99), "state['counts']"),
        (lambda own: flip(own.optimizer.state[own.model[3].bias]["momentum_buffer"], 22), "momentum_buffer"),
        (lambda own: own.optimizer.param_groups[0].update(dampening=0.5), "the dampening of parameter group 0"),
    ],
)
def test_any_part_of_the_state_is_named_and_healed(members, incidents, damage, named):
    a, b, c = members("abc", job_with(damage, at=4, options={"digest_every": 1}))
    assert_near([b, c], [a, a], atol=0)
    assert_near(a, plain(12).result(), atol=1e-5)
    [event] = incidents("drift")
    assert event["replica_id"] == "a" and named in event["detail"]


def test_of_two_members_neither_is_trusted_and_the_job_goes_back_to_its_last_save(members, incidents, tmp_path):
    script = job_with(spoil_a_weight, at=5, checkpoint_dir=tmp_path, checkpoint_every=4)
    assert_near(members("ab", script), [plain(12).result()] * 2, atol=1e-5)
    assert all("3.bias" in each["detail"] and "no majority" in each["detail"] for each in incidents("drift"))
    assert sorted(each["replica_id"] for each in incidents("drift")) == ["a", "b"]


@pytest.mark.parametrize("at", [2, 11])
def test_without_a_save_both_stop_even_if_the_damage_comes_in_the_last_step(members, at):
    def script(name, replica_of):
        with pytest.raises(ReplicaError, match=r"more than rounding.*3\.bias"):
            job_with(spoil_a_weight, at=at, options={"digest_every": 5})(name, replica_of)

    members("ab", script)


@pytest.mark.parametrize("at", [2, 11])
def test_a_damaged_member_stops_too_if_the_other_breaks_the_group_by_stopping_first(members, monkeypatch, at):
    measure = Drift._beyond_rounding

    def lose_the_last_answer(drift, channel, rows):
        is_far = measure(drift, channel, rows)
        if channel.group.rank == 0:
            wait_until(lambda: channel.group.failure)
            raise PeerError(channel.group.failure)
        return is_far

    def script(name, replica_of):
        with pytest.raises(ReplicaError, match=r"more than rounding.*3\.bias"):
            job_with(spoil_a_weight, at=at, options={"digest_every": 5})(name, replica_of)

    monkeypatch.setattr(Drift, "_beyond_rounding", lose_the_last_answer)
    members("ab", script)


def test_a_difference_of_the_size_of_rounding_goes_to_the_first_member(members):
    a, b = members("ab", job_with(lambda own: flip(own.model[3].bias, 1), at=4, options={"digest_every": 5}))
    assert_near(b, a, atol=0)
    assert_near(a, plain(12).result(), atol=1e-5)


def test_a_saver_that_is_damaged_between_two_digests_saves_none_of_it(members, tmp_path):
    arguments = {"checkpoint_dir": tmp_path / "saves", "checkpoint_every": 4, "options": {"keep_checkpoints": 9}}
    members("abc", job_with(spoil_a_weight, at=3, **arguments))
    for step in (4, 12):
        export_weights(tmp_path / "saves", tmp_path / "weights", step=step)
        assert_near(load_file(tmp_path / "weights"), dict(plain(step).model.state_dict()), atol=1e-5)
