import contextlib

import pytest

from tests.support.servers import LighthouseServer


@pytest.fixture
def serve(tmp_path):
    """Starts instances of a test's own."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(LighthouseServer(tmp_path, *flags, **options))
