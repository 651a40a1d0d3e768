import uuid
from pathlib import Path

import pytest

from tests.deploy.cluster import ApiServer, Controllers, Etcd, Namespace


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    with Etcd(directory, "etcd") as etcd, ApiServer(directory, etcd) as api, Controllers(directory, api):
        default = Namespace(api, "default")
        default.kubectl("create", "--filename", Path(__file__).with_name("monitoring-resources.yml"))
        default.kubectl("wait", "--for=condition=Established", "customresourcedefinitions", "--all")
        yield api


@pytest.fixture
def namespace(api):
    """An empty one, at the restricted pod security level."""
    return Namespace(api, f"test-{uuid.uuid4().hex[:8]}").create()
