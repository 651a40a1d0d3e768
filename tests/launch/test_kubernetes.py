"""The plain manifest, against a real API server and real controllers."""

import pytest

from tests.deploy.conftest import api, namespace  # noqa: F401  Fixtures.
from tests.deploy.shipped import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deploy


def test_the_manifest_makes_restricted_pods_whose_replica_ids_follow_their_index(namespace, launch):  # noqa: F811
    manifest = ROOT / "deploy/kubernetes/training.yaml"
    namespace.kubectl("apply", "--validate=strict", "--warnings-as-errors", "--filename", manifest)
    wait_until(lambda: len(namespace.get("pods")) == 4)
    (service,) = namespace.get("services")
    assert len(namespace.get("pods", "--selector", f"app={service['spec']['selector']['app']}")) == 1

    pods = [pod["spec"] for pod in namespace.get("pods", "--selector", "job-name=my-run")]
    assert sorted(pod["hostname"] for pod in pods) == ["my-run-0", "my-run-1", "my-run-2"]
    (container,) = pods[0]["containers"]
    assert "JOB_COMPLETION_INDEX" in {variable["name"] for variable in container["env"]}

    arguments = [word.replace("/opt", str(ROOT)).replace("=1000", "=5") for word in container["args"]]
    launchers = [launch(*arguments, JOB_COMPLETION_INDEX=index) for index in "01"]
    assert [launcher.status() for launcher in launchers] == [0, 0]
    assert all("finished at step 5" in launcher.log() for launcher in launchers)
