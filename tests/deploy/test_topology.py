"""Two instances behind a real HAProxy or nginx, with the shipped configuration."""

import json
import re
import socket
import time

import httpx
import pytest

from tests.deploy.stack import Nginx, Prometheus, Proxy, Stack, answers
from tests.support.replicas import Member, together
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]

HEARTBEAT = {"replica_id": "a", "step": 0}


@pytest.fixture(params=[Proxy, Nginx], ids=["haproxy", "nginx"])
def stack(tmp_path, request):
    with Stack(tmp_path) as stack:
        stack.redis = stack.enter_context(RedisServer(tmp_path, persistent=True))
        stack.start_service(stack.redis.url, request.param)
        yield stack


def role(stack, job):
    return next((replica["role"] for replica in stack.status(job).get("replicas", [])), None)


def in_use(stack):
    """nginx has no checks of its own, and tries any instance."""
    if isinstance(stack.proxy, Nginx):
        return [answers(f"{instance.url}/readyz") for instance in stack.instances]
    return map(stack.proxy.routes_to, "ab")


def seat(stack, job, size):
    stack.http.put(f"/v1/jobs/{job}", json={"min_replicas": size}).raise_for_status()
    token = stack.secrets["client/token"]
    members = [stack.enter_context(Member(stack.proxy.url, job, str(number), token=token)) for number in range(size)]
    together(*(member.ask for member in members))
    return members


def failures(stack, job):
    return [event["detail"] for event in stack.events(job) if event["kind"] == "failure"]


def test_a_job_of_one_replica_outlasts_a_restart_of_the_proxy(stack, job):
    [member] = seat(stack, job, 1)
    stack.proxy.kill()
    time.sleep(0.5)  # The length of the fault.
    stack.proxy.start()
    time.sleep(6)  # Past the stream's grace and the heartbeat timeout, so that any eviction has come.
    assert failures(stack, job) == [] and role(stack, job) == "training"

    member.heartbeats.stop()  # Only a stream that was reopened can close.
    assert "lost its connection" in wait_until(lambda: failures(stack, job), "the death to be seen")[0]


def test_a_frozen_instance_gets_nobody_evicted(stack, job):
    seat(stack, job, 16)
    stack.instances[0].freeze()
    time.sleep(25)  # The length of the fault.
    stack.instances[0].thaw()
    time.sleep(6)  # Past the heartbeat timeout, so that any eviction has come.
    assert failures(stack, job) == [] and stack.status(job)["roles"]["training"] == 16


def test_an_order_without_a_key_gets_one(stack, job):
    stack.http.put(f"/v1/jobs/{job}").raise_for_status()
    for headers in ({}, {}, {"Idempotency-Key": "mine"}, {"Idempotency-Key": "mine"}):
        stack.http.post(f"/v1/jobs/{job}/reset", headers=headers).raise_for_status()
    with stack.redis.client() as client:
        receipts = [name for name in client.hkeys(f"lighthouse:v1:{{{job}}}:rows") if name.startswith(b"receipt:")]
    assert len(receipts) == stack.status(job)["totals"]["resets"] == 3


def test_a_stream_is_not_buffered_and_its_closing_is_passed_on(stack, job):
    stack.http.put(f"/v1/jobs/{job}", json={"heartbeat_timeout_s": 600}).raise_for_status()
    with stack.http.stream("POST", f"/v1/jobs/{job}/stream", json=HEARTBEAT, timeout=8) as stream:
        lines = stream.iter_lines()
        assert next(lines) == "event: signal"
        assert role(stack, job) == "starting"
    # Sooner than the next keep-alive, with which even an inattentive proxy would find the client gone.
    wait_until(lambda: role(stack, job) == "dead", "the replica to count as dead", timeout_s=8)
    assert stack.status(job)["replicas"][0]["cause"] == "disconnected"


def test_hanging_up_withdraws_a_quorum_request(stack, job):
    stack.http.put(f"/v1/jobs/{job}", json={"min_replicas": 2, "heartbeat_timeout_s": 600}).raise_for_status()
    body = json.dumps({**HEARTBEAT, "timeout_s": 300})
    head = f"Host: localhost\r\nAuthorization: Bearer {stack.secrets['client/token']}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", stack.proxy.port)) as caller:
        caller.sendall(f"POST /v1/jobs/{job}/quorum HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_until(lambda: role(stack, job) == "waiting", "the request to arrive")
    wait_until(lambda: role(stack, job) != "waiting", "the request to be withdrawn")


def test_with_redis_down_streams_stay_open_and_callers_hear_why(stack, job):
    stack.http.put(f"/v1/jobs/{job}", json={"heartbeat_timeout_s": 600}).raise_for_status()
    with stack.http.stream("POST", f"/v1/jobs/{job}/stream", json=HEARTBEAT) as stream:
        stack.redis.terminate()
        wait_until(lambda: not any(in_use(stack)), "both instances to turn unready")
        refusal = stack.http.get(f"/v1/jobs/{job}")
        assert (refusal.status_code, refusal.json()["code"]) == (503, "unavailable")
        assert "Redis" in refusal.json()["detail"]

        stack.redis.start()
        wait_until(lambda: all(in_use(stack)), "both instances to turn ready")
        stack.http.post(f"/v1/jobs/{job}/drain", json={"replica_id": "a"}).raise_for_status()
        assert any('"drain"' in line for line in stream.iter_lines())


def test_tokens_guard_the_api_and_prometheus_has_one(stack, job):
    as_trainer = {"Authorization": f"Bearer {stack.secrets['client/token']}"}
    assert httpx.get(f"{stack.proxy.url}/metrics", trust_env=False).status_code == 401
    assert stack.http.put(f"/v1/jobs/{job}", headers=as_trainer).is_success
    assert stack.http.delete(f"/v1/jobs/{job}", headers=as_trainer).status_code == 403
    with Prometheus(stack.directory, stack.instances) as prometheus:
        wait_until(lambda: prometheus.get("query", query='sum(up{job="lighthouse"}) == 2')["result"], "two scrapes")
        assert prometheus.get("rules")["groups"]


def test_training_goes_on_through_restarts_a_crash_and_a_failover(tmp_path, job):
    with Stack(tmp_path) as stack:
        stack.start_service(stack.start_sentinels())
        trainers = [stack.start_trainer(job, "--min-replicas=3") for _ in range(3)]

        def logs():
            return "more steps:\n" + "\n".join(trainer.log() for trainer in trainers)

        def train_on():
            """For longer than a heartbeat timeout, at the demo's pace, so that any eviction has come."""
            step = wait_until(lambda: stack.status(job).get("max_step"), logs, timeout_s=180)
            wait_until(lambda: stack.status(job).get("max_step", 0) > step + 30, logs)
            status = wait_until(lambda: stack.status(job))
            assert [event for event in stack.events(job) if event["kind"] == "failure"] == []
            return status["quorum_id"], status["quorum_size"], status["broken"]

        quorum = train_on()
        assert quorum[1:] == (3, False)

        for name, instance in zip("ab", stack.instances, strict=True):
            assert instance.terminate() == 0
            instance.start()
            wait_until(lambda name=name: stack.proxy.routes_to(name), "the new instance to be used")
        assert train_on() == quorum, "after a rolling restart"

        stack.instances[0].kill()  # After the restart, it holds every stream.
        assert train_on() == quorum, "after an instance crashed"
        stack.instances[0].start()

        stack.proxy.restart()
        assert train_on() == quorum, "after the proxy restarted"

        stack.master.kill()
        wait_until(lambda: {view["port"] for view in stack.sentinel_views()} == {stack.standby.port}, "a failover")
        wait_until(lambda: all(answers(f"{instance.url}/readyz") for instance in stack.instances), "the new master")
        assert train_on() == quorum, "after a failover"

        stack.http.post(f"/v1/jobs/{job}/preempt").raise_for_status()
        assert [trainer.process.wait(60) for trainer in trainers] == [75] * 3, logs()
        endings = [re.findall(r"at step \d+, digest \w+", trainer.log()) for trainer in trainers]
        assert endings[0] and endings == [endings[0]] * 3, logs()
