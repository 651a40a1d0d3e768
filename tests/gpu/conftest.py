import contextlib

import pytest

from tests.gpu.jobs import Job
from tests.support.servers import LighthouseServer


@pytest.fixture(scope="session")
def lighthouse_in_memory(tmp_path_factory):
    with LighthouseServer(tmp_path_factory.mktemp("lighthouse")) as server:
        yield server


@pytest.fixture(params=["nccl", "gloo"])
def run(request, lighthouse_in_memory, tmp_path):
    with contextlib.closing(Job(lighthouse_in_memory.url, tmp_path, request.param)) as job:
        yield job
