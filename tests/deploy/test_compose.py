"""The compose file as Compose itself reads it."""

import json

import pytest

from tests.deploy.shipped import ROOT, run

pytestmark = pytest.mark.deploy


def services(tmp_path, *arguments, **variables):
    (tmp_path / "empty").touch()
    command = ["--env-file", tmp_path / "empty", *arguments, "config", "--format", "json"]
    done = run("docker-compose", *command, cwd=ROOT, env={"HOME": str(tmp_path), **variables})
    assert done.stderr == ""
    return json.loads(done.stdout)["services"]


def published(services):
    return {name: port["host_ip"] for name, service in services.items() for port in service.get("ports", [])}


def test_trainers_start_only_under_their_profile(tmp_path):
    assert services(tmp_path, "--profile", "demo").keys() - services(tmp_path).keys() == {"trainer"}


def test_only_the_proxy_can_be_opened_beyond_loopback(tmp_path):
    local = {"proxy": "127.0.0.1", "prometheus": "127.0.0.1", "grafana": "127.0.0.1"}
    assert published(services(tmp_path, "--profile", "demo")) == local
    assert published(services(tmp_path, PROXY_ADDRESS="0.0.0.0")) == {**local, "proxy": "0.0.0.0"}
