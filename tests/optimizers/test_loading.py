"""A resume or a heal leaves every bit and dtype as it was in the job."""

import copy

import pytest
import torch
from torch import nn

from lighthouse_client.training import StateError
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.state.tree import tensors_by_path
from tests.checkpoints.test_sharding import laid_out
from tests.checkpoints.trainers import Net, Trainer, assert_equal, on_ranks
from tests.optimizers import kinds
from tests.optimizers.loop import Loop, plain_states, train
from tests.recovery.test_recovery import OTHER_WEIGHTS, assert_rolled, received

OVERRIDING = [kinds.Copying, kinds.Casting, kinds.Rounding, kinds.Wrapper]


def with_two(directory, kind, model, ranks=None):
    parameters = list(model.parameters())
    extra = {"others": [kind(parameters[2:])]}
    return Trainer(directory, model, optimizer=kind(parameters[:2]), extra=extra, ranks=ranks)


@pytest.mark.parametrize("kind", [kinds.adafactor, kinds.nadam, kinds.Mixed, *OVERRIDING])
def test_a_resume_goes_on_as_the_plain_script(tmp_path, kind):
    plain = with_two(tmp_path, kind, Net().bfloat16())
    plain.train(2).save()
    resumed = with_two(tmp_path, kind, Net(1).bfloat16()).resume()
    assert_equal(resumed.whole(), plain.whole())
    words = [[each.get("kind") for each in trainer.optimizer.state.values()] for trainer in (resumed, plain)]
    assert words[0] == words[1]
    assert_equal(resumed.train(2).whole(), plain.train(2).whole())


def resume_sharded(ranks, directory):
    """From one process's save, and then from its own."""
    results = []
    for kind in (kinds.Mixed, kinds.Casting):
        trainer = with_two(directory / kind.__name__, kind, laid_out("fsdp", Net(1).bfloat16(), 2), ranks)
        trainer.resume().train().save()
        trainer = with_two(directory / kind.__name__, kind, laid_out("fsdp", Net(2).bfloat16(), 2), ranks)
        results.append(trainer.resume().train().whole())
    return results


def test_a_sharded_resume_does_too(tmp_path):
    plain = [with_two(tmp_path / kind.__name__, kind, Net().bfloat16()) for kind in (kinds.Mixed, kinds.Casting)]
    for each in plain:
        each.train().save()
    assert_equal(on_ranks(tmp_path, 2, resume_sharded, tmp_path)[0], [each.train(2).whole() for each in plain])


def test_loading_keeps_the_memory_that_the_state_is_in(tmp_path):
    def places(tree):
        return {path: each.data_ptr() for path, each in tensors_by_path(tree) if "others" in path or "master" in path}

    tree = copy.deepcopy(with_two(tmp_path, kinds.Mixed, Net().bfloat16()).train(2).state.capture())
    behind, fresh = (with_two(tmp_path, kinds.Mixed, Net(1).bfloat16()) for _ in range(2))
    own = behind.train().state.capture()
    for trainer, expected in ((behind, places(own)), (fresh, places(tree))):
        trainer.state.load(tree)
        assert places(trainer.state.capture()) == expected != {}


def test_an_optimizer_that_cannot_be_given_its_bits_is_refused(tmp_path):
    class Closed(kinds.Casting):
        def state_dict(self):
            return copy.deepcopy(super().state_dict())

    with_two(tmp_path, Closed, Net().bfloat16()).train().save()
    with pytest.raises(StateError, match=r"Closed.load_state_dict.* state.0.master comes back with torch.bfloat16"):
        with_two(tmp_path, Closed, Net().bfloat16()).resume()


def test_a_script_that_has_changed_the_models_dtype_resumes_in_it(tmp_path, caplog):
    first = Trainer(tmp_path, Net())
    first.train().save()
    second = Trainer(tmp_path, Net(1).double()).resume()
    assert "is torch.float64 in this script, but torch.float32 in the job" in caplog.text
    torch.testing.assert_close(second.train().whole(), first.train().whole(), check_dtype=False, rtol=0, atol=1e-5)


class Script:
    """It holds on to things that loading could replace, and changes dtypes and ties as it goes."""

    def __init__(self):
        torch.manual_seed(0)
        self.model, self.rate, self.average = nn.Linear(3, 3), torch.tensor(0.1), nn.Linear(3, 3).bfloat16()
        self.model.register_buffer("seen", torch.zeros(3, dtype=torch.bfloat16))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=self.rate)
        (self.group,) = self.optimizer.param_groups
        self.extra = {"average": self.average, "last": self.model.bias.detach()}
        self.state = TrainingState(self.model, self.optimizer, self.extra)

    def train(self):
        self.extra["last"] = self.model.bias.detach().clone()
        for parameter in self.model.parameters():
            parameter.grad = parameter.detach().square() + 1
        self.optimizer.step()
        self.rate *= 0.7
        self.group["eps"] *= 1000
        self.model.seen = self.model.seen + self.model.bias.detach()
        self.average.float().weight.data.lerp_(self.model.weight, 0.01)
        return dict(tensors_by_path(self.state.capture()))


def test_what_the_script_holds_stays_in_use_and_takes_the_jobs_dtypes():
    plain, healed = Script(), Script()
    plain.train()
    healed.state.load(copy.deepcopy(plain.state.capture()))
    assert_equal(*(dict(tensors_by_path(each.state.capture())) for each in (healed, plain)))
    for _ in range(2):
        assert_equal(healed.train(), plain.train())


@pytest.mark.parametrize("loop", [Loop(kinds.Mixed), Loop(kinds.Mixed, rolls=False), Loop(kinds.adafactor)])
def test_one_heal_gives_the_plain_scripts_bits(run, loop):
    run.function, run.script = train, loop
    (a,) = run.launch("a")
    b = run.start("b", env=OTHER_WEIGHTS)
    run.together(a, b)
    states = b.records("state")
    if loop.rolls:
        assert_rolled(b)
    assert received(b).count("outline" if loop.rolls else "whole") == 1 + loop.rolls
    plain = plain_states(loop, states[-1]["step"] + 1)
    assert [each["bits"] for each in states] == [plain[each["step"]]["bits"] for each in states]


def test_one_heal_levels_a_sharded_replica(run):
    a = run.start_ranks("a", 2, train, Loop(kinds.Mixed, fsdp=True))
    run.together(*a)
    run.env |= OTHER_WEIGHTS
    b = run.start_ranks("b", 2, train, Loop(kinds.Mixed, fsdp=True))
    run.together(*a, *b)
    for source, healer in zip(a, b, strict=True):
        assert_rolled(healer)
        commit = healer.records("commit")[0]
        assert commit["digest"] in [each["digest"] for each in source.records("commit")]


def test_one_heal_levels_the_outer_optimizer(run):
    run.function, run.script = train, Loop(kinds.nadam, torch.float64, sync="diloco")
    (a,) = run.launch("a")
    b = run.start("b", env=OTHER_WEIGHTS)
    run.together(a, b, steps=10)
    shared = [{tuple(each["state"]): each["digest"] for each in member.records("commit")} for member in (a, b)]
    both = shared[0].keys() & shared[1].keys()
    assert len(both) > 1 and all(shared[0][state] == shared[1][state] for state in both)
