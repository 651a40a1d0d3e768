"""Records what a release stores and sends. From this repository's root, with a checkout of the release in RELEASE:

    PYTHONPATH=$RELEASE:$RELEASE/client .venv/bin/python -m tests.released.record DIRECTORY [PART ...]

A PART is "redis", "calls" or a case of data_scripts.py, and the default is all. DIRECTORY gets redis.json, calls.jsonl,
and for each case a save (CASE.tar.xz) and its run (CASE.jsonl). Add them beside those of earlier releases, which are
never made again. Only the calls replace the earlier ones.
"""

import json
import os
import runpy
import subprocess
import sys
import tarfile
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import httpx

import lighthouse_client
from lighthouse_client import LighthouseClient, PreemptionSync
from tests.released import data_scripts
from tests.support.servers import LighthouseServer, RedisServer
from tests.support.waiting import wait_until

RELEASE = Path(lighthouse_client.__file__).parents[2]


def log_calls(path):
    """In this context, the process appends a line when it sends a call, and another when the answer comes."""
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

    return mock.patch.object(httpx.Client, "send", logged)


def record_calls(server, path):
    """Two real trainers from start to finish. Then, in another job, a preemption and the client's other calls."""
    env = {**os.environ, "LIGHTHOUSE_URL": server.url, "LIGHTHOUSE_JOB": "trainers"}
    env["LIGHTHOUSE_ADVERTISE_ADDRESS"] = "127.0.0.1"
    script = [RELEASE / "examples/train.py", "--steps=8", "--min-replicas=2", "--step-delay-s=.2"]
    command = [sys.executable, "-m", __spec__.name, "--trainer", path, *script]
    path.write_text("")
    trainers = [subprocess.Popen(command, env={**env, "LIGHTHOUSE_REPLICA_ID": name}) for name in "ab"]
    assert [each.wait() for each in trainers] == [0, 0]
    with log_calls(path), LighthouseClient(server.url, "others", "a") as client:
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
        response = server.http.post(f"{url}/{route}", json=body, headers={"Idempotency-Key": f"the {route}"})
        return response.raise_for_status().json()

    def call(route, name, **body):
        return post(route, replica_id=name, incarnation=name, **body)

    def gather(**states):
        for name, state in states.items():
            call("heartbeat", name, **state)
        fields = {"checkpoint_metadata": ["x", "y"], "store_address": "h:1", "target_step": 100, "one_source": True}
        with ThreadPoolExecutor(len(states)) as pool:
            answers = pool.map(lambda name: call("quorum", name, **kind, **fields, **states[name]), states)
            return next(answers)["quorum_id"]

    kind = {"group_size": 2, "protocol": 2}
    # Below max_replicas no straggler is replaced, so the job stays as it is however old the recording gets.
    settings = {"min_replicas": 2, "max_replicas": 3, "replica_unit": 2, "heartbeat_timeout_s": 3600}
    server.http.put(url, json={**settings, "replace_straggler_after_s": 86_400, "rejoin_backoff_s": 30})
    post("reset")
    first = gather(a={"step": 0}, b={"step": 0})
    state = {"step": 20, "committed_quorum_id": first}
    call("heartbeat", "b", **state, totals={"committed_s": 4}, saved={"step": 60, "age_s": 0})
    post("heartbeat", replica_id="b", incarnation="restarted", step=0)
    post("leave", replica_id="b", incarnation="restarted")
    state = {"step": 42, "script_step": 127, "committed_quorum_id": gather(c={"step": 0}, a=state)}
    post("heartbeat", replica_id="spare", incarnation="old", step=0)
    post("quorum", replica_id="spare", incarnation="new", step=0, **kind, timeout_s=0)
    state |= {"totals": {"heals": 1, "waiting_s": 2, "salvaged_steps": 1}, "watched": True, "loss": 2.5}
    pace = {"computing_s": 1, "waiting_s": 2, "longest_s": 4}
    incident = {"number": 1, "kind": "bad_batch", "step": 100, "detail": "its gradient is not finite"}
    call("heartbeat", "a", **state, pace=pace, incidents=[incident], saved={"step": 120, "age_s": 0}, idle_s=0.5)
    trouble = {"signalled": True, "lost_rank": {"rank": 1, "silent_s": 0.5}}
    call("heartbeat", "c", **state, pace={**pace, "computing_s": 3}, **trouble)
    call("pulse", "a", stacks=[{"rank": 1, "text": "train.py:7 in main"}], waiting=True, unreachable=["c"])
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


def record_save(server, case, target):
    """A save of the case's job, the samples that it has behind it, and what one replica of the release does from it."""
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        victim = 1 if case.salvaged else None
        whole = data_scripts.run(server.url, case, Path(first), seed=0, members=case.members, victim=victim)
        (save,) = Path(first, "saves").glob(f"step-{case.saved_step:09d}.*")
        with tarfile.open(target.with_suffix(".tar.xz"), "w:xz") as archive:
            archive.add(save, save.name)
        data_scripts.unpack(target, Path(second))
        resumed = data_scripts.run(server.url, case, Path(second), seed=1)
    # Under DiLoCo a stream's position is that of the last sync.
    counted = case.saved_step - (case.saved_step % data_scripts.SYNC_EVERY) * (case.diloco and case.script == "stream")
    assert resumed[0]["weights"] == whole[case.saved_step]["weights"]
    lines = [{"trained": [sample for entry in whole[:counted] for sample in entry["samples"]]}, *resumed]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    target.with_suffix(".jsonl").write_text(text)


def main(directory, parts):
    assert Path.cwd() != RELEASE, "put the release on PYTHONPATH"
    directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, RedisServer(scratch) as redis:
        for part in parts or ("redis", "calls", *data_scripts.CASES):
            with LighthouseServer(scratch, redis_url=redis.url) as server:
                if part == "redis":
                    record_redis(server, redis, directory / "redis.json")
                elif part == "calls":
                    record_calls(server, directory / "calls.jsonl")
                else:
                    record_save(server, data_scripts.CASES[part], directory / part)


if __name__ == "__main__" and sys.argv[1] != "--trainer":
    main(Path(sys.argv[1]), sys.argv[2:])
elif __name__ == "__main__":  # One of the trainers: the log, the script, and its arguments.
    log_calls(sys.argv[2]).start()
    sys.argv = sys.argv[3:]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
