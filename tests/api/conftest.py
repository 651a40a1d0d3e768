import contextlib
import sys

import httpx
import pytest

from tests.support.servers import LighthouseServer


@pytest.fixture
def serve(tmp_path):
    """Starts instances of a test's own."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(LighthouseServer(tmp_path, *flags, **options))


class Hypercorn(LighthouseServer):
    """`lighthouse.asgi:app` on another ASGI server, in one process."""

    # It closes a connection without notice if a call is refused before its body is in, so none is used twice.
    limits = httpx.Limits(max_keepalive_connections=0)

    def command(self):
        return [
            sys.executable,
            "-m",
            "hypercorn",
            "--workers=0",
            f"--bind=127.0.0.1:{self.port}",
            "lighthouse.asgi:app",
        ]


@pytest.fixture(scope="session")
def plain_lighthouse(tmp_path_factory, shared_redis):
    settings = {"REDIS_URL": shared_redis.url, "FOUNDING_DELAY_S": "0", "ALLOW_NO_TOKEN": "1"}
    env = {f"LIGHTHOUSE_{name}": value for name, value in settings.items()}
    with Hypercorn(tmp_path_factory.mktemp("hypercorn"), env=env) as server:
        yield server
        assert "Traceback" not in server.log()
