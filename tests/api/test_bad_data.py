"""Damaged rows in Redis, and bodies and files that are too large or oddly encoded."""

import json

import pytest
from click.testing import CliRunner

from lighthouse.cli import main
from lighthouse_client import LighthouseClient
from tests.support.replicas import Member
from tests.support.servers import RedisServer
from tests.support.waiting import wait_until

BEAT = {"replica_id": "a", "step": 0}
DAMAGE = {
    "foreign head": ("SET", "head", "another program's"),
    "foreign rows": ("SET", "rows", "another program's"),
    "foreign log": ("SET", "log", "another program's"),
    "corrupt head": ("HSET", "head", "promised", "soon"),
    "cut row": ("HSET", "rows", "replica:a", '{"since_ms'),
    "mistyped row": ("HSET", "rows", "meta:", '{"created_ms": "today"}'),
    "binary row": ("HSET", "rows", b"beat:\xff", b"\xff"),
    "missing row": ("HDEL", "rows", "beat:a"),
}


def test_damage_harms_only_its_job_which_is_named_and_can_be_deleted(tmp_path, serve):
    with RedisServer(tmp_path) as redis, redis.client() as client:
        server = serve(redis_url=redis.url)
        for job in ("sound", *DAMAGE):
            server.http.put(f"/v1/jobs/{job}", json={"heartbeat_timeout_s": 600}).raise_for_status()
            server.http.post(f"/v1/jobs/{job}/heartbeat", json=BEAT).raise_for_status()
        server.kill()
        for job, (command, key, *arguments) in DAMAGE.items():
            client.execute_command(command, f"lighthouse:v1:{{{job.replace(' ', '%20')}}}:{key}", *arguments)
        client.execute_command("DEL", born := "lighthouse:v1:{/}:born")
        client.execute_command("RPUSH", born, "another program's")
        http = server.start().http

        listing = http.get("/v1/jobs").raise_for_status().json()
        assert [each["job"] for each in listing["jobs"]] == ["sound"]
        named = {each["job"]: each["detail"] for each in listing["damaged"]}
        assert named.keys() == DAMAGE.keys() and "'replica:a'" in named["cut row"]
        metrics, table = http.get("/metrics").text, CliRunner().invoke(main, ["status", "--url", server.url]).output
        assert 'lighthouse_job_max_step{training_job="sound"}' in metrics and http.get("/readyz").is_success
        for job in DAMAGE:
            assert f'lighthouse_job_damaged{{training_job="{job}"}} 1' in metrics and f"job {job} is damaged" in table
            assert server.log().count(f"job {job} is damaged") == 1
            assert http.get(f"/v1/jobs/{job}").json()["code"] == "damaged_job"
            for _ in range(2):
                http.delete(f"/v1/jobs/{job}", headers={"Idempotency-Key": "once"}).raise_for_status()
                http.post(f"/v1/jobs/{job}/heartbeat", json=BEAT).raise_for_status()
            assert len(server.events(job, "joined")) == 1
        assert http.get("/v1/jobs").json()["damaged"] == [] and "job_damaged" not in http.get("/metrics").text


def test_a_running_job_comes_back_after_its_damaged_keys_are_deleted(lighthouse, shared_redis, job):
    lighthouse.http.put(f"/v1/jobs/{job}", json={"join_timeout_s": 7, "heartbeat_timeout_s": 20}).raise_for_status()
    with Member(lighthouse.url, job, "a") as member, shared_redis.client() as client:
        quorum_id = member.ask().quorum_id
        member.commit(44)
        member.heartbeats.beat_now()
        client.set(f"lighthouse:v1:{{{job}}}:head", "another program's")
        assert lighthouse.http.get(f"/v1/jobs/{job}").json()["code"] == "damaged_job"
        lighthouse.http.delete(f"/v1/jobs/{job}").raise_for_status()
        member.heartbeats.beat_now()
        wait_until(lambda: lighthouse.status(job)["quorum_id"] == quorum_id)
        status = lighthouse.status(job)
        assert (status["max_step"], status["settings"]["join_timeout_s"]) == (44, 7)


@pytest.mark.parametrize("route", ["quorum", "heartbeat", "kill"])
@pytest.mark.parametrize(
    "extra",
    [
        {str(number): 0 for number in range(70_000)},
        {"totals": {str(number): 0 for number in range(2000)}},
        {"checkpoint_metadata": [0] * 200_000},
    ],
    ids=["fields", "nested fields", "values"],
)
def test_a_body_of_very_many_parts_is_refused_before_it_is_validated(lighthouse, job, route, extra):
    response = lighthouse.http.post(f"/v1/jobs/{job}/{route}", json={**BEAT, **extra})
    assert response.status_code == 413 and "fields" in response.json()["detail"]


def test_the_largest_real_request_is_not_refused(lighthouse, job):
    metadata = [json.dumps({"host": "a", "ports": [1, 2], "path": "c:\\"})] * 4096
    body = {**BEAT, "group_size": 4096, "checkpoint_metadata": metadata}
    assert len(lighthouse.http.post(f"/v1/jobs/{job}/quorum", json=body).json()["ranks"]) == 4096


def test_a_jobs_metadata_is_limited_and_newcomers_do_not_use_up_a_members_share(serve):
    http = serve("--max-metadata-per-job=1000").http

    def ask(name, size, job="j"):
        body = {"replica_id": name, "step": 0, "checkpoint_metadata": ["x" * size], "timeout_s": 0}
        return http.post(f"/v1/jobs/{job}/quorum", json=body).status_code

    http.put("/v1/jobs/j", json={"heartbeat_timeout_s": 600})
    assert [ask("member", 400), ask("b", 900), ask("b", 900), ask("c", 900), ask("c", 900, "k")] == [
        200,
        202,
        202,
        413,
        200,
    ]
    assert [ask("member", 401), ask("member", 400), ask("c", 900)] == [413, 200, 202]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_every_route_reads_a_body_with_a_bom_or_in_utf_16(lighthouse, job, encoding):
    def call(method, route, body):
        content = json.dumps(body, ensure_ascii=False).encode(encoding)
        return lighthouse.http.request(method, f"/v1/jobs/{job}{route}", content=content).raise_for_status().json()

    assert call("PUT", "", {"min_replicas": 2})["min_replicas"] == 2
    call("POST", "/heartbeat", {"replica_id": "é", "step": 0})
    assert call("POST", "/drain", {"replica_id": "é"})["detail"].startswith("é was told")


def test_the_service_the_client_and_the_command_read_a_token_file_alike(serve, tmp_path, monkeypatch):
    forms = [("{}\r\n", "utf-16"), ('"{}" \r\n', "utf-8-sig"), ("# ours\n\n '{}' 'j'\n", "utf-8"), ('"{}"', "utf-16")]
    path = tmp_path / "token"
    path.write_text("the-first-token-of-all")
    server = serve("--token-file", str(path))
    monkeypatch.setenv("LIGHTHOUSE_TOKEN_FILE", str(path))
    for number, (form, encoding) in enumerate(forms):
        token = f"a-long-enough-token-{number}"
        path.write_bytes(form.format(token).encode(encoding))
        headers = {"Authorization": f"Bearer {token}"}
        wait_until(lambda headers=headers: server.http.put("/v1/jobs/j", headers=headers).is_success, server.log)
        with LighthouseClient(server.url, "j") as client:
            assert client.status()["job"] == "j"
        assert CliRunner().invoke(main, ["status", "j", "--url", server.url]).exit_code == 0
