"""Records what a release stores and sends, for test_service.py. The recordings of a release are never made again.

From a checkout of the release: PYTHONPATH=.:client python PATH/record.py DIRECTORY
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from lighthouse_client import LighthouseClient, PreemptionSync
from tests.support.servers import LighthouseServer, RedisServer
from tests.support.waiting import wait_until


def log_calls(path):
    """From now on, this process appends a line when it sends a call, and another when the answer comes."""
    send = httpx.Client.send

    def write(**entry):
        with open(path, "a") as log:
            log.write(json.dumps(entry) + "\n")

    def logged(client, request, **options):
        call = uuid.uuid4().hex[:6]
        write(call=call, method=request.method, path=request.url.raw_path.decode(), body=request.content.decode())
        response = send(client, request, **options)
        write(call=call, status=response.status_code, answer=None if options.get("stream") else response.json())
        return response

    httpx.Client.send = logged


def record_calls(server, path):
    """Two real trainers from start to finish. Then, in another job, a preemption and the client's other calls."""
    env = {**os.environ, "LIGHTHOUSE_URL": server.url, "LIGHTHOUSE_JOB": "trainers"}
    command = [
        sys.executable,
        __file__,
        path,
        "examples/train.py",
        "--steps=8",
        "--min-replicas=2",
        "--step-delay-s=.2",
    ]
    trainers = [subprocess.Popen(command, env={**env, "LIGHTHOUSE_REPLICA_ID": name}) for name in "ab"]
    assert [each.wait() for each in trainers] == [0, 0]
    log_calls(path)
    with LighthouseClient(server.url, "others", "a") as client:
        with PreemptionSync(client, handle_sigterm=False):
            client.preempt("a", deadline_s=60)
        client.status(), client.events(), client.reset()
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    answered = {entry["call"] for entry in entries if entry.get("status") == 200}
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries if entry["call"] in answered))


def record_redis(server, redis, path):
    """A job in mid-training that has every kind of row: it was reset, and has lost, healed and queued replicas."""
    url = f"/v1/jobs/{(job := 'stored jöb')}"

    def post(route, **body):
        return server.http.post(f"{url}/{route}", json=body).raise_for_status().json()

    def gather(**states):
        for name, state in states.items():
            post("heartbeat", replica_id=name, incarnation=name, **state)
        fields = {"group_size": 2, "checkpoint_metadata": ["x", "y"], "store_address": "h:1", "target_step": 100}
        asks = [{"replica_id": name, "incarnation": name, **fields, **state} for name, state in states.items()]
        with ThreadPoolExecutor(len(asks)) as pool:
            return next(pool.map(lambda ask: post("quorum", **ask), asks))["quorum_id"]

    server.http.put(url, json={"min_replicas": 2, "max_replicas": 2, "heartbeat_timeout_s": 3600})
    post("reset")
    first = gather(a={"step": 0}, b={"step": 0})
    post("leave", replica_id="b", incarnation="b", step=20, committed_quorum_id=first, totals={"committed_s": 4})
    second = gather(c={"step": 0}, a={"step": 20, "committed_quorum_id": first})
    post("heartbeat", replica_id="spare", incarnation="old", step=0)
    post("quorum", replica_id="spare", incarnation="new", step=0, group_size=2, timeout_s=0)
    for name in "ac":
        post("heartbeat", replica_id=name, incarnation=name, step=42, committed_quorum_id=second, totals={"heals": 1})
    post("preempt", replica_id="c")
    wait_until(lambda: sum(each["max_step"] == 42 for each in server.http.get(f"{url}/steps").json()["steps"]) > 3)

    shown = {route: server.http.get(url + route).json() for route in ("", "/events", "/steps")}
    server.kill()
    with redis.client() as client:
        head, rows, log = (client.keys(f"lighthouse:v1:{{stored*}}:{part}")[0] for part in ("head", "rows", "log"))
        hashes = {key: {k.decode(): v.decode() for k, v in client.hgetall(key).items()} for key in (head, rows)}
        keys = {**hashes, log: [entry.decode() for entry in client.lrange(log, 0, -1)]}
    stored = {"job": job, "keys": {key.decode(): value for key, value in keys.items()}, "shown": shown}
    path.write_text(json.dumps(stored, indent=1) + "\n")


def main(directory):
    with tempfile.TemporaryDirectory() as scratch, RedisServer(scratch) as redis:
        env = {"PYTHONPATH": os.getcwd()}
        with LighthouseServer(scratch, redis_url=redis.url, env=env) as server:
            record_redis(server, redis, directory / "redis.json")
            record_calls(server.start(), directory / "calls.jsonl")


if __name__ == "__main__" and len(sys.argv) == 2:
    main(Path(sys.argv[1]))
elif __name__ == "__main__":  # One of the trainers: the log, the script, and its arguments.
    log_calls(sys.argv[1])
    sys.argv = sys.argv[2:]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
