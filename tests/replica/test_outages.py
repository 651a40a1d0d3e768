"""Trainers go on while the lighthouse or Redis is away, and nobody is evicted when they are back."""

import contextlib

import pytest

from tests.harness.run import Run
from tests.support.servers import LighthouseServer, RedisServer
from tests.support.waiting import wait_until


@pytest.fixture
def stack(tmp_path, job):
    with contextlib.ExitStack() as stack:
        stack.redis = stack.enter_context(RedisServer(tmp_path))
        stack.instances = [
            stack.enter_context(LighthouseServer(tmp_path, redis_url=stack.redis.url, founding_delay_s=None))
            for _ in range(2)
        ]
        stack.run = stack.enter_context(Run(",".join(each.url for each in stack.instances), job, tmp_path))
        yield stack
        stack.run.check()


def outlast_a_heartbeat_timeout(run, trainers):
    """Each step sleeps for a hundredth of a second, and the timeout is five."""
    run.together(*trainers, steps=520)


@pytest.mark.long
def test_no_step_waits_for_the_lighthouse_and_changes_resume_when_it_is_back(stack):
    run = stack.run
    trainers = run.launch("ab")
    quorum = trainers[0].last()["quorum"]
    for server in (*stack.instances, stack.redis):
        server.kill()
    newcomer = run.start("0")
    outlast_a_heartbeat_timeout(run, trainers)
    assert trainers[0].last()["quorum"] == quorum

    for server in (stack.redis, *stack.instances):  # Redis comes back empty, and the newcomer may well call first.
        server.start()
    run.together(newcomer, *trainers)
    assert newcomer.records("begin")[0]["step"] > 520
    assert trainers[0].last()["quorum"] > quorum
    assert stack.instances[0].events(run.job, "failure") == []


def test_killing_and_rolling_instances_and_wiping_redis_evicts_nobody(stack):
    run, (first, second) = stack.run, stack.instances
    run.configure(replica={"min_replicas": 2})
    trainers = run.launch("ab")
    quorum = trainers[0].last()["quorum"]

    first.restart()
    run.together(*trainers)
    assert second.terminate() == 0
    second.start()
    stack.redis.wipe()
    outlast_a_heartbeat_timeout(run, trainers)
    assert trainers[0].last()["quorum"] == quorum
    assert second.events(run.job, "failure") == []
    assert second.status(run.job)["settings"]["min_replicas"] == 2


def test_a_death_during_an_outage_is_dealt_with_when_it_ends(stack):
    run = stack.run
    a, b, c = run.launch()
    stack.redis.kill()
    b.kill()
    wait_until(lambda: "broke at step" in a.log(), a.log)
    stack.redis.start()
    run.together(a, c)
