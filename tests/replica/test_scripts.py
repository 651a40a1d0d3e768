"""Training loops as people really write them."""

import copy
import itertools
import os
import signal

import pytest
import torch

from lighthouse_client.training import DiLoCo, ElasticSampler, Options
from lighthouse_client.training.checkpoints import catalog
from lighthouse_client.training.checkpoints.storage import open_directory
from tests.harness import trainer
from tests.harness.journal import JournaledReplica
from tests.replica.test_arithmetic import loss_for, make
from tests.support.waiting import wait_until


def finish(run, names, *call):
    processes = [run.start(name, *call) for name in names]
    assert [each.exit_code() for each in processes] == [0] * len(names), run.logs()
    return processes


def edit_through_data(model, step):
    loss_for(model, step, 0).backward()
    for parameter in model.parameters():
        parameter.grad.data.mul_(0.25)


def start_over(model, step):
    loss_for(model, step, 1).backward()
    model.zero_grad()
    loss_for(model, step, 0).backward()


def compare_gradients(backward, first_step):
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with JournaledReplica(model, optimizer, options=Options(bucket_mb=0.001)) as replica:
        for step in replica.steps(8):
            optimizer.zero_grad()
            twin = copy.deepcopy(model)
            for each in (model, twin):
                backward(each, step) if step >= first_step else loss_for(each, step, 0).backward()
            assert replica.commit()
            torch.testing.assert_close(*([each.grad for each in one.parameters()] for one in (model, twin)))
            optimizer.step()


@pytest.mark.parametrize(("backward", "first_step"), [(edit_through_data, 0), (edit_through_data, 5), (start_over, 5)])
def test_gradients_that_change_after_their_bucket_has_gone_are_sent_again(run, backward, first_step):
    finish(run, "a", compare_gradients, backward, first_step)


def train_two_models():
    models = [make(), make()]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    with JournaledReplica(models[0], optimizers[0], {"other": [models[1], optimizers[1]]}, min_replicas=2) as replica:
        for step in replica.steps(5):
            for model in models:
                model.zero_grad()
                loss_for(model, step, replica.rank).backward()
            if replica.commit():
                for optimizer in optimizers:
                    optimizer.step()


def test_a_second_model_in_the_state_is_averaged_too(run):
    a, b = finish(run, "ab", train_two_models)
    assert a.last("end")["digest"] == b.last("end")["digest"]


def train_by_epochs(sync):
    model = make()
    optimizer = torch.optim.Adam(model.parameters())
    with JournaledReplica(model, optimizer, sync=sync) as replica:
        for epoch in range(1, 4):
            for step in replica.steps(7 * epoch):
                optimizer.zero_grad()
                loss_for(model, step, replica.rank).backward()
                if replica.commit():
                    optimizer.step()
            trainer.trap("evaluation")


@pytest.mark.parametrize("sync", [None, DiLoCo(10, fragments=3, delay=1)])
def test_with_one_loop_an_epoch_the_members_wait_for_an_evaluation(run, settings, lighthouse, sync):
    settings(min_replicas=2)
    a, b = run.start("a", train_by_epochs, sync, traps=[("evaluation", "hang")]), run.start("b", train_by_epochs, sync)
    a.await_trap()
    settings(min_replicas=1)
    wait_until(lambda: lighthouse.status(run.job)["reason"]["code"] == "waiting_for_replicas", run.logs)
    a.clear_trap("evaluation")

    assert (a.exit_code(), b.exit_code()) == (0, 0)
    for each in (a, b):
        assert [(commit["step"], commit["size"]) for commit in each.records("commit")] == [(n, 2) for n in range(1, 22)]
    assert a.last("end")["model"] == b.last("end")["model"]
    assert lighthouse.status(run.job)["reason"]["code"] == "finished"


def leave_the_loop(directory, preempted):
    model, stop = make(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    with JournaledReplica(model, optimizer, checkpoint_dir=directory) as replica:
        for step in replica.steps():
            if step == 3:
                os.kill(os.getpid(), signal.SIGTERM) if preempted else stop.append(True)
                wait_until(lambda: replica._context.link.stop or not preempted)
            loss_for(model, step, 0).backward()
            if replica.commit():
                optimizer.step()
            if stop:
                break
    assert replica.stop_reason == ("preempted" if preempted else None)


@pytest.mark.parametrize("preempted", [True, False])
def test_the_last_replica_saves_when_the_script_leaves_its_loop(run, tmp_path, preempted):
    finish(run, "a", leave_the_loop, tmp_path / "saves", preempted)
    assert [each.step for each in catalog.find(open_directory(tmp_path / "saves"))] == [4]


def warm_up_first():
    model = make()
    with JournaledReplica(model, torch.optim.SGD(model.parameters(), 0.1)) as replica:
        sampler, taken = ElasticSampler(replica, 12, 2, shuffle=False), []
        warm_up = replica.steps(6)
        for _ in itertools.chain(itertools.islice(warm_up, 2), replica.steps(6)):
            taken += sampler.indices()
            replica.commit()
    assert taken == list(range(12))


def test_a_loop_that_is_left_but_kept_repeats_no_sample(run):
    finish(run, "a", warm_up_first)


def unfreeze_gradually():
    model = make()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2:].parameters())
    with JournaledReplica(model, optimizer) as replica:
        for step in replica.steps():
            optimizer.zero_grad()
            loss_for(model, step, replica.rank).backward()
            if replica.commit():
                optimizer.step()
                if step == 2:
                    optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 1e-4})


def test_a_parameter_group_that_was_added_later_heals(run):
    a = run.start("a", unfreeze_gradually)
    run.together(a)
    run.together(a, run.start("b", unfreeze_gradually))
