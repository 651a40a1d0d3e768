"""Rules that need the driver and real processes as well as the machine."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from lighthouse_client import client
from lighthouse_client.training import DiLoCo
from lighthouse_client.training.collectives import gloo
from lighthouse_client.training.collectives.ranks import Ranks
from tests.harness import journal
from tests.harness.run import Run
from tests.support.waiting import wait_until

BACKSTOP_S = 5


@pytest.fixture
def run(lighthouse, job, tmp_path):
    with Run(lighthouse.url, job, tmp_path) as run:
        yield run
        run.check()


def train_with_a_short_backstop():
    """Only the group of the replica's own ranks gets the short timeout. Rank 0 polls the lighthouse more often too."""
    connect, usual = Ranks.connect, gloo.BACKSTOP

    def connect_impatiently(*arguments):
        gloo.BACKSTOP = timedelta(seconds=BACKSTOP_S)
        connect(*arguments)
        gloo.BACKSTOP = usual
        journal.write("connected")

    Ranks.connect, client._POLL_S = connect_impatiently, 0.25
    dist.init_process_group("gloo")
    model = torch.nn.Linear(2, 1)
    with journal.JournaledReplica(model, torch.optim.SGD(model.parameters(), 0.1), min_replicas=2) as replica:
        for _ in replica.steps(2):
            model(torch.ones(2) * int(os.environ["RANK"])).backward()
            replica.commit()


def test_the_other_ranks_of_a_waiting_replica_outlast_the_timeout_of_their_collectives(run):
    a = run.start_ranks("a", 2, train_with_a_short_backstop)
    wait_until(lambda: a[1].last("connected"), run.logs)
    outlasted_at = a[1].last("connected")["at"] + BACKSTOP_S + 2
    wait_until(lambda: time.monotonic() > outlasted_at or not a[1].process.is_alive(), run.logs)
    assert a[1].process.is_alive(), a[1].log()

    b = run.start_ranks("b", 2, train_with_a_short_backstop)
    assert [(each.exit_code(), each.last("end").get("step")) for each in (*a, *b)] == [(0, 2)] * 4, run.logs()


def test_diloco_survivors_keep_their_work_when_the_first_replica_restarts_before_the_first_sync(run):
    run.configure(steps=20, replica={"sync": DiLoCo(10), "min_replicas": 3})
    run.allow(6)
    a, b, c = (run.start(name) for name in "abc")
    run.reach(6, a, b, c)
    a.kill()
    a = run.start("a")
    run.allow(10**6)

    assert [each.exit_code() for each in (a, b, c)] == [0, 0, 0], run.logs()
    for survivor in (b, c):
        assert [commit["step"] for commit in survivor.records("commit")] == list(range(1, 21))
    assert a.records("begin")[0]["step"] == 10
    assert a.last("end")["model"] == b.last("end")["model"] == c.last("end")["model"]
