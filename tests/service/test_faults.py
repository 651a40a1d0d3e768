"""Real instances, a real Redis and real clients. After every fault the job must be as it was."""

import contextlib
import time
from types import SimpleNamespace

import pytest

from tests.support.replicas import Member, together
from tests.support.servers import LighthouseServer, RedisServer
from tests.support.waiting import wait_until

HEARTBEAT_TIMEOUT_S = 4
STEP = 7


def ready(instance):
    return instance.http.get("/readyz").status_code == 200


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(RedisServer(directory))
        instances = [LighthouseServer(directory, redis_url=redis.url) for _ in range(2)]
        for instance in instances:
            stack.push(instance)
        together(*(instance.start for instance in instances))
        yield SimpleNamespace(redis=redis, instances=instances)


class Run:
    """Three members that are training at STEP, spread over both instances."""

    def __init__(self, cluster, job, stack):
        self.redis, self.instances, self.job, self.stack = cluster.redis, cluster.instances, job, stack
        self.urls = [instance.url for instance in self.instances]
        wait_until(lambda: all(map(ready, self.instances)), "the instances to be ready")
        settings = {"min_replicas": 3, "join_timeout_s": 77, "heartbeat_timeout_s": HEARTBEAT_TIMEOUT_S}
        self.settings = self.instances[0].http.put(f"/v1/jobs/{job}", json=settings).raise_for_status().json()
        self.members = [self.join(name, self.urls[:: (-1) ** n]) for n, name in enumerate("abc")]
        self.ids = []
        self.new_quorum(STEP)

    def join(self, name, urls):
        return self.stack.enter_context(Member(urls, self.job, name))

    def new_quorum(self, step):
        results = together(*(lambda member=member: member.ask(commit_failures=1) for member in self.members))
        [quorum_id] = {result.quorum_id for result in results}
        assert all(quorum_id > earlier for earlier in self.ids)
        self.ids.append(quorum_id)
        for member in self.members:
            member.commit(step)
        self.all_hear_of_their_quorum()
        return results

    def all_hear_of_their_quorum(self):
        def current(signal):
            return signal.quorum_id == self.ids[-1] and signal.min_replicas == 3

        wait_until(lambda: all(current(member.heartbeats.beat_now()) for member in self.members), "the quorum")

    def outlast_the_heartbeat_timeout(self):
        """The length of the fault, not a wait for anything."""
        time.sleep(HEARTBEAT_TIMEOUT_S)

    def check(self):
        instances = [instance for instance in self.instances if instance.process.poll() is None]
        wait_until(lambda: all(map(ready, instances)), "the instances to be ready")
        self.all_hear_of_their_quorum()
        for instance in instances:
            status = instance.status(self.job)
            failures = [event["detail"] for event in instance.events(self.job, "failure")]
            assert all("collective" in detail for detail in failures), "only `new_quorum` may report a failure"
            assert (status["quorum_id"], status["broken"], status["settings"]) == (self.ids[-1], False, self.settings)
            assert (status["roles"]["training"], status["max_step"]) == (3, self.members[0].state["step"])
        assert not any(result.heal for result in self.new_quorum(STEP + 100))


@pytest.fixture
def run(cluster, job):
    with contextlib.ExitStack() as stack:
        yield Run(cluster, job, stack)
    cluster.redis.thaw()
    for server in (cluster.redis, *cluster.instances):
        if server.process.poll() is not None:
            server.start()


def refuses_calls(instance, job):
    wait_until(lambda: not ready(instance), "/readyz to fail")
    for method, route in [("POST", "/heartbeat"), ("POST", "/quorum"), ("POST", "/stream"), ("GET", "")]:
        response = instance.http.request(method, f"/v1/jobs/{job}{route}", json={"replica_id": "x", "step": 0})
        assert (response.status_code, response.json()["code"]) == (503, "unavailable")
    assert "Redis" in instance.http.get("/readyz").json()["detail"]
    assert instance.http.get("/healthz").status_code == 200


def test_one_request_id_gets_one_result_at_every_instance(run):
    results = together(*(lambda member=member: member.ask(request_id="once") for member in run.members))
    for instance in run.instances:
        body = {"replica_id": "b", "step": STEP, "request_id": "once", "timeout_s": 0}
        again = instance.http.post(f"/v1/jobs/{run.job}/quorum", json=body).json()
        assert type(results[1]).from_json(again) == results[1]


def test_an_instance_is_killed(run):
    run.instances[0].kill()
    run.check()


def test_redis_is_frozen(run):
    run.redis.freeze()
    run.outlast_the_heartbeat_timeout()
    refuses_calls(run.instances[0], run.job)
    run.redis.thaw()
    run.check()


def test_redis_restarts_empty(run):
    run.redis.kill()
    refuses_calls(run.instances[1], run.job)
    run.redis.start()
    run.check()


def test_redis_is_wiped(run):
    run.redis.wipe()
    run.check()


@pytest.mark.parametrize("key", ["head", "rows", "log"])
def test_redis_evicts_one_key(run, key):
    with run.redis.client() as client:
        assert client.delete(f"lighthouse:v1:{{{run.job}}}:{key}")
    run.check()
    with run.redis.client() as client:
        assert client.hexists(f"lighthouse:v1:{{{run.job}}}:rows", "replica:a")


def test_redis_loses_its_last_writes(run):
    with run.redis.client() as client:
        client.save()
    run.new_quorum(STEP + 1)
    run.redis.restart()
    (run.redis.directory / f"{run.redis.port}.rdb").unlink()
    run.check()


def test_only_heartbeats_are_left(run):
    for instance in run.instances:
        instance.kill()
    run.redis.wipe()
    together(*(instance.start for instance in run.instances))
    run.check()
    assert run.instances[0].events(run.job, "recovered")


def test_everything_restarts_and_redis_has_kept_its_data(cluster, job):
    cluster.redis.persistent = True
    cluster.redis.restart()
    try:
        with contextlib.ExitStack() as stack:
            run = Run(cluster, job, stack)
            for server in (cluster.redis, *cluster.instances):
                server.kill()
            together(run.outlast_the_heartbeat_timeout, *(instance.start for instance in cluster.instances))
            refuses_calls(cluster.instances[0], job)  # It started while Redis was down.
            cluster.redis.start()
            run.check()
            assert cluster.instances[0].events(job, "configured") and not cluster.instances[0].events(job, "recovered")
    finally:
        cluster.redis.persistent = False
        cluster.redis.restart()
