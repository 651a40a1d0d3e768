import os
import uuid

import pytest

from tests.support.leftovers import no_process_is_left, pytest_runtest_setup  # noqa: F401
from tests.support.servers import LighthouseServer, RedisServer


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    """A developer's own LIGHTHOUSE_URL must never receive a test's traffic."""
    for name in [name for name in os.environ if name.startswith("LIGHTHOUSE_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def lighthouse(tmp_path_factory, shared_redis):
    """An instance on Redis, for tests that leave both running."""
    with LighthouseServer(tmp_path_factory.mktemp("lighthouse"), redis_url=shared_redis.url) as server:
        yield server


@pytest.fixture
def job():
    """A job name that no other test uses."""
    return f"job-{uuid.uuid4().hex[:8]}"
