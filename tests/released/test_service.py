"""Today's service with what each release stored in Redis, and with the calls that the last one's client sent."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lighthouse.api.torchft.members import Extras, extras_of
from lighthouse.core.model.records import INITIAL, Ask
from lighthouse.store import rows
from lighthouse_client import LighthouseClient, RefusedError
from lighthouse_client.protocol.trainer import VERSION
from tests.support import fork
from tests.support.replicas import together
from tests.support.servers import LighthouseServer, RedisServer

RECORDINGS = Path(__file__).with_name("service")
STORED = {name: json.loads((RECORDINGS / f"redis-{name}.json").read_text()) for name in ("92f46cb", "f2a00fd")}
FIRST_KINDS = {"meta", "replica", "beat", "ask", "quorum", "event", "sample"}
CALLS = [json.loads(line) for line in (RECORDINGS / "calls.jsonl").read_text().splitlines()]
FIRST_REQUEST = next(entry for entry in CALLS if entry.get("path", "").endswith("/quorum"))
NEXT_PROTOCOL = json.loads(FIRST_REQUEST["body"])["protocol"] + 1
MIXED = "trainers of different releases cannot share a job"


def missing(old, new, path=""):
    """The fields of a recorded answer that today's lacks, or gives as another type."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [gap for name in old for gap in missing(old[name], new.get(name, ...), f"{path}.{name}")]
    if isinstance(old, list) and isinstance(new, list):
        return missing(old[0], new[0], path) if old and new else []
    alike = type(old) is type(new) or {type(old), type(new)} == {int, float} or None in (old, new)
    return [] if alike and new is not ... else [path]


@pytest.mark.parametrize(
    ("release", "kinds"), [("92f46cb", FIRST_KINDS), ("f2a00fd", FIRST_KINDS | {"stacks", "mark", "receipt"})]
)
def test_every_stored_row_is_read_and_written_back_with_all_its_fields(release, kinds):
    (stored,) = (value for key, value in STORED[release]["keys"].items() if key.endswith(":rows"))
    records = rows.decode("".join(f"{key}\t{value}\n" for key, value in stored.items()).encode())
    assert {kind for kind, _ in records} == kinds
    written = {key.decode(): json.loads(value) for key, value in rows.split(rows.encode(records))}
    assert written == {key: json.loads(value) for key, value in stored.items()}


def test_a_torchft_member_that_was_stored_without_further_fields_is_read():
    assert extras_of(Ask("a", INITIAL, data='["http://a:1",8]\n{}')) == Extras("http://a:1", 8, "{}")


@contextlib.contextmanager
def serving(stored, directory):
    with RedisServer(directory) as redis, redis.client() as keys:
        for key, value in stored["keys"].items():
            keys.hset(key, mapping=value) if isinstance(value, dict) else keys.rpush(key, *value)
        with LighthouseServer(directory, redis_url=redis.url) as server:
            yield server


@pytest.mark.parametrize(("release", "protocol"), [("92f46cb", 1), ("f2a00fd", 2)])
def test_a_stored_job_is_shown_as_it_was_and_trains_on(tmp_path, release, protocol):
    job, then = STORED[release]["job"], STORED[release]["shown"]
    with serving(STORED[release], tmp_path) as server:
        status, url = server.status(job), f"/v1/jobs/{job}"
        for name in ("quorum_id", "quorum_size", "broken", "max_step", "totals"):
            assert status[name] == then[""][name]
        assert status["settings"].items() >= then[""]["settings"].items()
        assert server.events(job) == then["/events"]["events"]
        points = server.http.get(f"{url}/steps").json()["steps"]
        old_points = [{"loss": None, **point} for point in then["/steps"]["steps"]]
        assert any(point in points for point in old_points)  # A new one may have taken a slot.
        orders = {each["replica_id"]: each["order"] for each in status["replicas"] if each["role"] != "left"}
        assert orders == {"a": None, "c": "preempt", "spare": None}

        def post(route, name, incarnation, **body):
            return server.http.post(f"{url}/{route}", json={"replica_id": name, "incarnation": incarnation, **body})

        assert post("heartbeat", "spare", "old", step=0).json()["code"] == "superseded"
        assert MIXED in post("quorum", "d", "d", step=0, group_size=2, protocol=protocol + 1).json()["detail"]
        state = {"step": 43, "committed_quorum_id": status["quorum_id"], "group_size": 2, "protocol": protocol}
        for name in "ac":  # No rank is missing any more.
            post("heartbeat", name, name, step=43, committed_quorum_id=status["quorum_id"]).raise_for_status()
        answers = together(*(lambda name=name: post("quorum", name, name, **state).json() for name in "ac"))
    assert {(each["quorum_id"], each["max_step"], each["heal"]) for each in answers} == {
        (status["quorum_id"], 43, False)
    }


def test_a_stored_job_keeps_its_replicas_reports_and_its_orders_keys(tmp_path):
    stored = STORED["f2a00fd"]
    with serving(stored, tmp_path) as server:
        again = server.http.post(f"/v1/jobs/{stored['job']}/reset", headers={"Idempotency-Key": "the reset"})
        status = server.status(stored["job"])
    assert (again.status_code, status["max_step"], status["script_step"]) == (200, 42, 127)
    assert (status["saved"]["step"], status["last_incidents"]["bad_batch"]["replica_id"]) == (120, "a")
    assert status["straggler"] == stored["shown"][""]["straggler"] == {"replica_id": "c", "ratio": 3}
    assert [group["text"] for group in status["stacks"]] == ["train.py:7 in main"]


class Replay(contextlib.ExitStack):
    """Sends the recorded calls in their order, with today's quorum ids in place of the recorded ones."""

    def __init__(self, server, suffix):
        super().__init__()
        self.server, self.suffix = server, suffix
        self.pool = self.enter_context(ThreadPoolExecutor(8))
        self.open, self.ids = {}, {}

    def translate(self, text):
        return re.sub(r"\d{13}", lambda found: self.ids.get(found[0], found[0]), text)

    def send(self, entry):
        path = re.sub(r"^/v1/jobs/\w+", rf"\g<0>{self.suffix}", entry["path"])
        body = json.loads(self.translate(entry["body"]) or "{}")
        if entry["method"] == "PUT":
            body["heartbeat_timeout_s"] = 600  # A replay on a busy machine is slower than the recording.
        if path.endswith("/quorum"):
            body["timeout_s"] = 50
        request = self.server.http.build_request(entry["method"], path, json=body)
        response = self.server.http.send(request, stream=path.endswith("/stream"))
        self.callback(response.close)
        return response

    def play(self, entries):
        for entry in entries:
            if "path" in entry:
                self.open[entry["call"]] = self.pool.submit(self.send, entry)
                continue
            response, then = self.open.pop(entry["call"]).result(), entry["answer"]
            assert response.status_code == entry["status"], response.read()
            if then is not None:
                now = response.json()
                assert missing(then, now) == []
                if "ranks" in then:
                    self.ids[str(then["quorum_id"])] = str(now["quorum_id"])
                    now["ranks"] = [{name: rank[name] for name in then["ranks"][0]} for rank in now["ranks"]]
                    assert json.loads(self.translate(json.dumps(then))).items() <= now.items()


def test_the_released_clients_calls_are_understood_and_get_the_same_quorums(lighthouse, job):
    with Replay(lighthouse, job) as replay:
        replay.play(CALLS)
    status = lighthouse.status(f"trainers{job}")
    assert (status["finished_step"], status["totals"].get("lost_steps", 0)) == (8, 0)
    assert status["totals"]["committed_s"] > 0 and lighthouse.events(f"trainers{job}", "failure") == []
    assert {"preemption", "left", "reset"} <= {event["kind"] for event in lighthouse.events(f"others{job}")}


def test_a_later_trainer_that_joins_released_ones_is_told_so(lighthouse, job):
    seated = [index for index, entry in enumerate(CALLS) if "ranks" in (entry.get("answer") or ())][1] + 1
    with Replay(lighthouse, job) as replay:
        replay.play(CALLS[:seated])
        with LighthouseClient(lighthouse.url, f"trainers{job}", "new") as client:
            with pytest.raises(RefusedError, match=MIXED):
                client.quorum(0, protocol=NEXT_PROTOCOL)
        replay.play(CALLS[seated:])
    assert lighthouse.status(f"trainers{job}")["finished_step"] == 8


def test_a_released_trainer_that_joins_later_ones_is_told_so(lighthouse, job):
    with Replay(lighthouse, job) as replay, LighthouseClient(lighthouse.url, f"trainers{job}", "new") as client:
        client.configure(heartbeat_timeout_s=600)
        client.quorum(0, protocol=NEXT_PROTOCOL)
        response = replay.send(FIRST_REQUEST)
    # The released client raises RefusedError with the detail on a 409. It would retry a 5xx for ever.
    assert response.status_code == 409 and MIXED in response.json()["detail"]


def train(url, job):
    import torch

    from lighthouse_client.training import Replica

    model = torch.nn.Linear(1, 1)
    with Replica(model, torch.optim.SGD(model.parameters()), client=LighthouseClient(url, job, "new")) as replica:
        next(replica.steps())


def test_a_replica_that_meets_another_protocol_ends_with_the_refusal(lighthouse, job, tmp_path):
    with LighthouseClient(lighthouse.url, job, "other") as client:
        client.configure(heartbeat_timeout_s=600)
        client.quorum(0, protocol=VERSION + 1)
        trainer = fork.start(train, lighthouse.url, job, log=(log := tmp_path / "log"))
        trainer.join(120)
        trainer.kill()
    assert trainer.exitcode == 1 and MIXED in log.read_text(), log.read_text()
