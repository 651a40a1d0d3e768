"""The REST routes on our own server and on Hypercorn: what they answer, and what they refuse."""

import json
import os
import socket
import subprocess
import sys

import pytest
import uvloop

from lighthouse.api.serving.connection import Connection
from lighthouse.api.serving.server import fast_connection
from tests.api.conftest import Hypercorn
from tests.support.replicas import Member, together
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

RESULT_FIELDS = {"quorum_id", "replica_rank", "replica_world_size", "max_step", "max_replica_rank", "max_world_size"}


@pytest.fixture(params=["fast", "plain"])
def path_taken(request):
    """A fixture of its own: a parameter of `lighthouse` would restart the shared instance at each change."""
    return request.param


@pytest.fixture
def lighthouse(request, lighthouse, path_taken):
    return lighthouse if path_taken == "fast" else request.getfixturevalue("plain_lighthouse")


@pytest.fixture
def post(lighthouse, job):
    return lambda route, **body: lighthouse.http.post(f"/v1/jobs/{job}/{route}", json=body)


def test_a_quorum_with_a_healer_and_ids_of_any_spelling(lighthouse, job, post):
    assert lighthouse.http.put(f"/v1/jobs/{job}", json={"min_replicas": 2}).json()["join_timeout_s"] == 60
    waiting = post("quorum", replica_id="pod/ü:0", step=0, timeout_s=0)
    assert (waiting.status_code, waiting.json()["code"]) == (202, "below_min_replicas")

    store = {"store_address": "b:1", "store_secret": "s"}
    holder = post("quorum", replica_id=" 节点:1\n", step=7, checkpoint_metadata=["m"], **store).json()
    healer = post("quorum", replica_id="pod/ü:0", step=0).json()
    assert healer.keys() >= RESULT_FIELDS and healer["quorum_id"] == holder["quorum_id"]
    assert (healer["heal"], healer["max_step"], holder["ranks"][0]["recover_dst_ranks"]) == (True, 7, [0])
    assert healer["ranks"] == [{**store, "recover_src_rank": 1, "recover_src_metadata": "m", "recover_dst_ranks": []}]
    replicas = lighthouse.status(job)["replicas"]
    assert [(each["replica_id"], each["healing_from"]) for each in replicas] == [
        ("pod/ü:0", "节点:1"),
        ("节点:1", None),
    ]
    assert job in [each["job"] for each in lighthouse.http.get("/v1/jobs/").json()["jobs"]]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"step": "7"}, "step"),
        ({"step": -1}, "step"),
        ({"step": 2**63}, "step"),
        ({"step": 1.5}, "step"),
        ({"step": None}, "step"),
        ({"replica_id": 7}, "replica_id"),
        ({"replica_id": " "}, "replica_id"),
        ({"replica_id": "a\tb"}, "replica_id"),
        ({"group_size": 0}, "group_size"),
        ({"checkpoint_metadata": ["x", "y"]}, "checkpoint_metadata"),
        ({"last_quorum_id": 2**53 - 1}, "last_quorum_id"),
        ({"memo": "{"}, "memo"),
        ({"setp": 1}, "setp"),
        ({"data": "x" * 2**20}, "body"),
    ],
)
def test_bad_input_names_the_field_and_changes_nothing(lighthouse, job, post, body, field):
    response = post("quorum", **{"replica_id": "a", "step": 0, **body})
    assert response.status_code == (413 if field == "body" else 422)
    assert response.json()["detail"].startswith(f"{field}: ")
    assert lighthouse.http.get(f"/v1/jobs/{job}").json()["code"] == "unknown_job"


def test_group_sizes_that_differ_and_settings_that_cannot_work_are_refused(lighthouse, job, post):
    assert post("quorum", replica_id="a", step=0, group_size=2).status_code == 200
    assert post("quorum", replica_id="b", step=0).json()["detail"].startswith("group_size: is 1, but")
    refusal = lighthouse.http.put(f"/v1/jobs/{job}", json={"min_replicas": 3, "max_replicas": 2})
    assert refusal.json()["detail"] == "max_replicas: 2 is below min_replicas, which is 3"
    status = lighthouse.status(job)
    assert (len(status["replicas"]), status["settings"]["min_replicas"]) == (1, 1)


def test_a_plain_curl_works_or_is_told_what_to_send(lighthouse, job):
    def curl(route, data, *flags):
        command = ["curl", "-s", "--noproxy", "*", *flags, "-d", data, f"{lighthouse.url}/v1/jobs/{job}{route}"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    assert curl("", '{"max_replicas": 4}', "-X", "PUT")["max_replicas"] == 4
    assert curl("/quorum", '{"replica_id": "a", "step": 0}')["replica_world_size"] == 1
    assert "must be a JSON object, as in curl" in curl("/heartbeat", "replica_id=a&step=0")["detail"]
    assert "takes" in curl("", "{}")["detail"]


def test_a_restarted_process_takes_over_its_id_and_the_older_one_gets_409(post):
    def beat(incarnation):
        return post("heartbeat", replica_id="a", step=0, incarnation=incarnation)

    assert (beat("old").status_code, beat("new").json()["contested"]) == (200, False)
    assert (beat("old").status_code, beat("old").json()["code"]) == (409, "superseded")
    assert beat("new").json()["contested"]


def test_a_reply_does_not_grow_with_the_job(lighthouse, job):
    def reply_bytes(size):
        lighthouse.http.put(path := f"/v1/jobs/{job}-{size}", json={"min_replicas": size}).raise_for_status()
        bodies = [{"replica_id": str(number), "step": 5} for number in range(size)]
        replies = together(*(lambda body=body: lighthouse.http.post(f"{path}/quorum", json=body) for body in bodies))
        assert {reply.json()["replica_world_size"] for reply in replies} == {size}
        return max(len(reply.content) for reply in replies)

    assert reply_bytes(12) == reply_bytes(60)


def role(server, job):
    return next((replica["role"] for replica in server.status(job)["replicas"]), None)


def test_hanging_up_withdraws_a_request_for_a_quorum(lighthouse, job):
    lighthouse.http.put(f"/v1/jobs/{job}", json={"min_replicas": 2, "heartbeat_timeout_s": 600}).raise_for_status()
    body = json.dumps({"replica_id": "a", "step": 0, "timeout_s": 300})
    with socket.create_connection(("127.0.0.1", lighthouse.port)) as caller:
        head = f"POST /v1/jobs/{job}/quorum HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        caller.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: role(lighthouse, job) == "waiting", "the request to arrive")
    wait_until(lambda: role(lighthouse, job) == "starting", "the request to be withdrawn")


def test_a_stream_brings_orders_and_its_closing_is_a_death(lighthouse, job, post):
    lighthouse.http.put(f"/v1/jobs/{job}", json={"heartbeat_timeout_s": 600}).raise_for_status()
    with lighthouse.http.stream("POST", f"/v1/jobs/{job}/stream", json={"replica_id": "a", "step": 0}) as stream:
        lines = stream.iter_lines()
        assert (stream.headers["content-type"], next(lines)) == ("text/event-stream", "event: signal")
        post("drain", replica_id="a").raise_for_status()
        assert any('"drain"' in line for line in lines)
    wait_until(lambda: role(lighthouse, job) == "dead", "the replica to count as dead")


def test_the_client_joins_reports_and_leaves(lighthouse, job):
    with Member(lighthouse.url, job, "a") as member:
        member.ask()
        member.client.heartbeat(3, totals={"heals": 2}, saved={"step": 2, "age_s": 1})
        member.heartbeats.silence()
        member.client.leave(step=4)
    status = lighthouse.status(job)
    assert (status["max_step"], status["totals"]["heals"], status["saved"]["step"]) == (4, 2, 2)
    assert role(lighthouse, job) == "left"


def test_the_installed_uvicorn_allows_the_fast_path():
    assert uvloop.run(fast_connection()) is Connection


def test_on_another_server_the_app_does_not_start_without_a_token(tmp_path):
    with pytest.raises(AssertionError, match="LIGHTHOUSE_ALLOW_NO_TOKEN"), Hypercorn(tmp_path):
        pass


def test_with_a_uvicorn_that_is_not_as_expected_calls_take_the_plain_path(serve, tmp_path):
    """This one's connections lack an attribute that only the fast path reads."""
    (tmp_path / "sitecustomize.py").write_text(
        "from uvicorn.protocols.http import flow_control, httptools_impl\n"
        "for module in (flow_control, httptools_impl):\n"
        "    source = open(module.__file__).read().replace('write_paused', 'writing_is_paused')\n"
        "    exec(source, vars(module))\n"
    )
    server = serve(env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])})
    with Member(server.url, "j", "a") as member:
        assert member.ask().replica_world_size == 1
    assert "calls take the plain path" in server.log()


def test_while_redis_is_down_calls_get_503_and_it_recovers_by_itself(tmp_path, serve):
    with RedisServer(tmp_path) as redis:
        http = serve(redis_url=redis.url).http
        redis.kill()
        refusal = http.post("/v1/jobs/j/heartbeat", json={"replica_id": "a", "step": 0})
        assert (refusal.status_code, refusal.json()["code"]) == (503, "unavailable")
        assert "Redis" in http.get("/readyz").json()["detail"]
        assert http.get("/healthz").status_code == 200
        assert "lighthouse_store_up 0" in http.get("/metrics").text
        redis.start()
        wait_until(lambda: http.get("/readyz").status_code == 200)


def test_on_sigterm_an_instance_turns_unready_and_sends_its_waiting_callers_elsewhere(serve):
    server = serve("--drain-delay-s", "60")
    server.http.put("/v1/jobs/j", json={"min_replicas": 2})

    def stop():
        wait_until(lambda: server.status("j")["roles"]["waiting"])
        server.process.terminate()

    held, _ = together(lambda: server.http.post("/v1/jobs/j/quorum", json={"replica_id": "a", "step": 0}), stop)
    assert (held.status_code, held.json()["code"]) == (503, "draining")
    assert server.http.get("/readyz").status_code == 503
    assert server.events("j", "failure") == []
    assert server.terminate() == 0


def test_limits_refuse_and_a_caller_that_never_ends_its_request_is_dropped(serve):
    server = serve("--max-jobs=1", "--max-replicas-per-job=1", "--request-timeout-s=0.4")

    def beat(job, name):
        response = server.http.post(f"/v1/jobs/{job}/heartbeat", json={"replica_id": name, "step": 0})
        return response.status_code, response.json().get("code")

    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as slow:
        slow.sendall(b"POST /v1/jobs/j/heartbeat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        assert [beat("j", "a"), beat("j", "b"), beat("k", "a")] == [
            (200, None),
            (429, "too_many_replicas"),
            (429, "too_many_jobs"),
        ]
        assert slow.recv(1) == b""
