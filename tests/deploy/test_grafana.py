"""Every query of the Grafana dashboard, against a real Prometheus that has scraped two instances through faults."""

import contextlib
import json
import math
import re

from lighthouse_client import LighthouseClient
from tests.deploy.shipped import CHART, make_secrets
from tests.deploy.stack import Prometheus
from tests.harness import scenarios
from tests.harness.run import Run
from tests.support.servers import LighthouseServer, RedisServer
from tests.support.waiting import wait_until

PANELS = json.loads((CHART / "files/grafana-dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def test_every_query_returns_data_and_counts_a_failure_once(tmp_path, job):
    token = {"LIGHTHOUSE_TOKEN": make_secrets(tmp_path / "secrets")["client/token"]}
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(RedisServer(tmp_path))
        instances = [stack.enter_context(LighthouseServer(tmp_path, redis_url=redis.url, env=token)) for _ in "ab"]
        prometheus = stack.enter_context(Prometheus(tmp_path, instances, interval="500ms"))
        run = stack.enter_context(Run(",".join(each.url for each in instances), job, tmp_path))
        run.env.update(token)

        def values(query):
            query = re.sub(r"\$__(rate_interval|range)", "5m", query).replace("$training_job", ".+")
            return [float(each["value"][1]) for each in prometheus.get("query", query=query)["result"]]

        trainers = run.launch()
        wait_until(lambda: values("count(lighthouse_job_quorum_size == 3)") == [2], "both instances to be scraped")
        a, c = scenarios.kill_in_backward(run, *trainers)
        run.together(a, c, run.start("b"))

        incident = {"number": 1, "kind": "save_failed", "step": 9}
        with LighthouseClient(instances[0].url, "saving", token=token["LIGHTHOUSE_TOKEN"]) as client:
            client.heartbeat(9, saved={"step": 5, "age_s": 1}, incidents=[incident])

        def without_data():
            return [query for query in QUERIES if not any(map(math.isfinite, values(query)))]

        wait_until(lambda: not without_data(), without_data)
        deaths = 'max by (training_job) (lighthouse_job_failures_total{cause=~"disconnected|restarted"}) > 0'
        wait_until(lambda: values(deaths) == [1])
        assert {rule["health"] for rule in prometheus.get("rules")["groups"][0]["rules"]} == {"ok"}

        with redis.client() as store:
            store.set("lighthouse:v1:{saving}:head", "another program's")
        headers = {"Authorization": f"Bearer {token['LIGHTHOUSE_TOKEN']}"}
        assert instances[0].http.get("/v1/jobs/saving", headers=headers).json()["code"] == "damaged_job"
        wait_until(lambda: values("lighthouse_job_damaged"))
        exported = set(prometheus.get("label/__name__/values"))
        assert set(re.findall(r"lighthouse_\w+", (CHART / "files/alerts.yml").read_text())) <= exported
