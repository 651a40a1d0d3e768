"""The frameworks take many seconds to import, so these tests have a fork server of their own that has them."""

from multiprocessing import forkserver

import pytest

from tests.integrations.scenarios import Scenario

PRELOADED = [
    "lighthouse_client.integrations.accelerate",
    "lighthouse_client.integrations.lightning",
    "lighthouse_client.integrations.transformers",
    "transformers.models.llama.modeling_llama",
    "httpcore",
    "peft",
    "s3fs",  # Lightning imports it, if it is there, for its first checkpoint.
    "trl.trainer.sft_trainer",
    "pytest",
    "psutil",
]


@pytest.fixture(scope="package")
def framework_server():
    server = forkserver.ForkServer()
    server.set_forkserver_preload(PRELOADED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        server.ensure_running()
    yield server
    server._stop()


@pytest.fixture
def scenario(framework_server, lighthouse, job, tmp_path, monkeypatch):
    monkeypatch.setattr(forkserver, "connect_to_new_process", framework_server.connect_to_new_process)
    with Scenario(lighthouse, job, tmp_path) as scenario:
        yield scenario
