import contextlib
import functools

import pytest

from lighthouse.core.model.job import Policy
from lighthouse.service.service import Service
from lighthouse.store.memory import Memory, MemoryStore
from lighthouse.store.redis import RedisStore
from tests.support.servers import LighthouseServer, RedisServer


@pytest.fixture(scope="session")
def reused_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def empty_redis(reused_redis):
    """For tests that leave it running."""
    reused_redis.wipe()
    return reused_redis


@pytest.fixture
def own_redis(tmp_path):
    """For tests that harm it."""
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(params=["memory", "redis"])
def connect(request):
    """Makes stores that share their data, as instances do."""
    if request.param == "memory":
        return functools.partial(MemoryStore, Memory())
    return functools.partial(RedisStore, request.getfixturevalue("empty_redis").url, timeout_s=30)


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack):
    """Starts an instance in this process, on a store or a Redis URL. Other arguments go to its policy."""

    async def start(store, limits=None, **policy):
        store = RedisStore(store) if isinstance(store, str) else store
        return await stack.enter_async_context(Service(store, Policy(**{"founding_delay_s": 0, **policy}), limits))

    return start


@pytest.fixture(scope="session")
def memory_lighthouse(tmp_path_factory):
    with LighthouseServer(tmp_path_factory.mktemp("lighthouse")) as server:
        yield server


@pytest.fixture(params=["memory_lighthouse", "lighthouse"], ids=["memory", "redis"])
def server(request):
    return request.getfixturevalue(request.param)
