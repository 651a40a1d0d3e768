"""Real network cuts between namespaces. They need root: `make test-partitions`."""

import pytest

from tests.harness import history
from tests.harness.network import Network
from tests.harness.trainer import SAMPLES
from tests.support.waiting import wait_until

pytestmark = pytest.mark.netns


@pytest.fixture
def network(tmp_path, job):
    with Network(tmp_path, job) as network:
        network.run.configure(sampler={})
        yield network
        network.run.check()
        history.check_each_sample_once(network.run.records(), SAMPLES)


def test_a_replica_that_is_cut_off_in_a_collective_is_left_behind_and_heals(network):
    a, b, c = network.launch("abc")
    network.cut("b", "a", "c", "lighthouse")
    network.run.together(a, c)
    step = b.last()["step"]

    network.mend()
    network.run.together(a, b, c)
    assert b.last("healed")["step"] > step


def test_a_replica_that_loses_only_the_lighthouse_is_left_behind_and_comes_back(network):
    a, b, c = network.launch("abc")
    network.cut("b", "lighthouse")
    network.run.together(a, c)
    network.mend()
    network.run.together(a, b, c)


def test_a_history_that_trained_on_while_cut_off_is_healed_and_its_steps_are_counted(network):
    run, lighthouse = network.run, network.lighthouse
    run.configure(replica={"checkpoint_dir": run.directory / "saves", "checkpoint_every": 5, "progress_grace_s": 0})
    (a,) = network.launch("a")
    wait_until(lambda: "saved" in a.log())
    network.cut("a", "lighthouse")
    wait_until(lambda: lighthouse.status(run.job)["roles"]["dead"])
    (b,) = network.launch("b")
    run.together(a)
    lost = lighthouse.status(run.job)["totals"].get("lost_steps", 0)

    network.mend()
    run.together(a, b)
    assert a.last("healed")
    assert lighthouse.status(run.job)["totals"]["lost_steps"] > lost


def test_peers_that_cannot_reach_each_other_commit_nothing_and_go_on_once_they_can(network):
    run, lighthouse = network.run, network.lighthouse
    run.configure(replica={"join_timeout_s": 2, "min_replicas": 3})
    a, b, c = network.launch("abc")
    network.cut("b", "a", "c")
    wait_until(lambda: lighthouse.status(run.job)["totals"].get("failures:stalled"))
    network.mend()
    run.together(a, b, c)


@pytest.mark.parametrize(("cut", "aside"), [("ab", "b"), ("abc", "a")])
def test_of_peers_that_cannot_reach_each_other_the_fewest_are_set_aside_until_the_job_needs_them(network, cut, aside):
    run, lighthouse = network.run, network.lighthouse
    run.configure(replica={"min_replicas": 2})
    trainers = dict(zip("abc", network.launch("abc"), strict=True))
    network.cut(*cut)
    run.together(*(each for name, each in trainers.items() if name != aside))
    (event,) = lighthouse.events(run.job, "set_aside")
    assert event["replica_id"] == aside and "cannot reach each other" in event["detail"]

    network.mend()
    trainers.pop("c").kill()
    run.together(*trainers.values())
