import os

import pytest


@pytest.fixture(autouse=True)
def torchft_stays_local(monkeypatch):
    """A developer's own settings must not send a test's calls, or torchft's telemetry, anywhere else."""
    for name in [name for name in os.environ if name.startswith("TORCHFT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TORCHFT_USE_OTEL", "false")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
