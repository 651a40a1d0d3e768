import subprocess

from prometheus_client.parser import text_string_to_metric_families

from lighthouse.api import job_metrics
from tests.deploy.shipped import ROOT
from tests.support.servers import RedisServer

JOB = 'a "quoted" \\ {job}'


def job_samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if "training_job" in sample.labels)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def test_series_do_not_grow_agree_between_instances_and_go_with_their_job(tmp_path, serve):
    with RedisServer(tmp_path) as redis:
        one, other = serve(redis_url=redis.url), serve(redis_url=redis.url)
        one.http.put(f"/v1/jobs/{JOB}", json={"heartbeat_timeout_s": 600}).raise_for_status()
        series = job_samples(one).keys()
        for number in range(30):
            beat = {"replica_id": f"r{number % 10}", "incarnation": str(number), "step": number, "totals": {"heals": 1}}
            one.http.post(f"/v1/jobs/{JOB}/heartbeat", json=beat).raise_for_status()

        for samples in map(job_samples, (one, other)):
            assert samples.keys() == series
            assert samples["lighthouse_job_live_replicas", JOB] == 10
            assert samples["lighthouse_job_heals_total", JOB] == 30
            assert samples["lighthouse_job_max_step", JOB] == 29

        for number in range(30):
            incidents = [{"number": 1, "kind": "drift", "step": 3}]
            beat = {"replica_id": f"{JOB}{number}", "step": 3, "incidents": incidents, "saved": {"step": 2, "age_s": 9}}
            for server in (one, other):
                server.http.post(f"/v1/jobs/{JOB}/heartbeat", json=beat).raise_for_status()
        samples = job_samples(other)
        assert samples.keys() - series == {("lighthouse_job_last_incident_age_seconds", JOB, "drift", f"{JOB}29")}
        assert samples["lighthouse_job_incidents_total", JOB, "drift"] == 30
        assert samples["lighthouse_job_saved_step", JOB] == 2 and samples["lighthouse_job_save_age_seconds", JOB] >= 9
        subprocess.run(["promtool", "check", "metrics"], input=one.http.get("/metrics").content, check=True)

        one.http.delete(f"/v1/jobs/{JOB}").raise_for_status()
        assert job_samples(one) == job_samples(other) == {}


def test_every_job_metric_is_documented():
    page = (ROOT / "docs/monitoring.md").read_text()
    assert [family.name for family in job_metrics.FAMILIES if f"`{family.name}" not in page] == []
