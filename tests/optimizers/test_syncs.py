"""LocalSGD and DiLoCo over an optimizer that writes the parameters from a copy of its own."""

import pytest
import torch

from lighthouse_client.training import DiLoCo, LocalSGD, StateError
from tests.optimizers import kinds
from tests.optimizers.loop import Loop, Training, plain_states, train
from tests.recovery.test_recovery import OTHER_WEIGHTS, assert_rolled

EVERY, STEPS = 4, 12


def in_one_process(loop, *, outer, mixing):
    """Two members with batches of their own. It knows what each optimizer keeps."""
    pair = [Training(loop), Training(loop)]
    shared = [each.detach().float().clone() for each in pair[0].model.parameters()]
    nesterov = torch.optim.SGD(shared, lr=0.7, momentum=0.9, nesterov=True)
    for step in range(STEPS):
        for member, training in enumerate(pair):
            training.step(step, member)
        if (step + 1) % EVERY:
            continue
        held = [[(p.data, each.optimizer.state[p]) for p in each.model.parameters()] for each in pair]
        for weight, *both in zip(shared, *held, strict=True):
            one, other = (state.get("master", parameter).float() for parameter, state in both)
            weight.grad = (weight - one) / 2 + (weight - other) / 2
            if not outer:
                weight.copy_(one / 2 + other / 2)
        if outer:
            nesterov.step()
        for weight, *both in zip(shared, *held, strict=True):
            for parameter, state in both:
                target = weight.lerp(state.get("master", parameter).float(), mixing)
                if "z" in state:
                    state["z"] += target - parameter
                parameter.copy_(state.get("master", parameter).copy_(target))
    return [each.to(loop.dtype) for each in shared]


@pytest.mark.parametrize(
    ("loop", "outer", "mixing"),
    [
        (Loop(kinds.Master), False, 0),
        (Loop(kinds.Master, torch.float32), True, 0),
        (Loop(kinds.Wrapper), True, 0.5),
        (Loop(kinds.Kahan), True, 0),
        (Loop(kinds.ScheduleFree, torch.float32), False, 0),
        (Loop(kinds.ScheduleFree, torch.float32), True, 0.5),
        (Loop(kinds.adafactor), True, 0),
    ],
)
def test_the_step_after_a_sync_starts_from_the_synced_weights(members, loop, outer, mixing):
    expected = in_one_process(loop, outer=outer, mixing=mixing)

    def script(name, replica_of):
        training, sync = Training(loop), (DiLoCo if outer else LocalSGD)(EVERY, mixing=mixing)
        with replica_of(training.model, training.optimizer, update=training.optimizer.step, sync=sync) as replica:
            for step in replica.steps(STEPS):
                training.backward(step, "ab".index(name))
                replica.commit()
        return [each.detach() for each in training.model.parameters()]

    torch.testing.assert_close(members("ab", script), [expected] * 2, rtol=0, atol=1e-6)


def with_stand_ins(training):
    """A stock optimizer steps 32-bit copies, and the script carries gradients and weights across."""
    pairs = [(each, each.detach().float()) for each in training.model.parameters()]
    optimizer = torch.optim.SGD([master for _, master in pairs], lr=0.02)

    def update():
        for parameter, master in pairs:
            master.grad = parameter.grad.float()
        optimizer.step()
        for parameter, master in pairs:
            parameter.data.copy_(master)

    return optimizer, update


@pytest.mark.parametrize(
    ("kind", "cause", "last_step"),
    [
        (kinds.MastersInAList, r"MastersInAList.masters holds a copy of the parameter 0.weight", 1),
        (None, r"a tensor in the optimizer's groups holds a copy of the parameter 0.weight", 1),
        (kinds.FlatMasters, r"FlatMasters.flat holds a copy of the parameter 2.weight", 1),
        (kinds.HiddenMasters, r"the step after a sync took the parameter 2.weight back", 17),
    ],
)
def test_a_copy_that_a_sync_cannot_move_is_refused(members, kind, cause, last_step):
    def script(name, replica_of):
        training = Training(Loop(kind or kinds.Master))
        optimizer, update = (training.optimizer, training.optimizer.step) if kind else with_stand_ins(training)
        with pytest.raises(StateError, match=cause):
            with replica_of(training.model, optimizer, update=update, sync=LocalSGD(16)) as replica:
                for step in replica.steps(20):
                    training.backward(step, "ab".index(name))
                    replica.commit()
        return step

    assert members("ab", script) == [last_step] * 2


def test_a_newcomers_master_weights_are_the_global_ones(run):
    run.function, run.script = train, Loop(kinds.Master, sync="local")
    (a,) = run.launch("a")
    b = run.start("b", env=OTHER_WEIGHTS)
    run.together(a, b, steps=8)
    assert_rolled(b)
    states = b.records("state")
    plain = plain_states(run.script, states[-1]["step"] + 1)
    assert [each["bits"] for each in states] == [plain[each["step"]]["bits"] for each in states]


def test_a_newcomers_schedule_free_copy_leads_its_weights_as_its_sources_did(run):
    run.function, run.script = train, Loop(kinds.ScheduleFree, torch.float32, sync="local")
    (a,) = run.launch("a")
    b = run.start("b", env=OTHER_WEIGHTS)
    run.together(a, b)
    assert_rolled(b)
    for number, lead in enumerate(b.records("state")[0]["lead"]):
        assert lead in [pytest.approx(each["lead"][number], rel=1e-4) for each in a.records("state")[1:]]
