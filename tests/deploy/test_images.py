"""The Dockerfile's steps, replayed in a scratch directory with this Python in place of the base image's."""

import json
import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import httpx
import pytest

from tests.deploy.shipped import COMPOSE, ROOT, run
from tests.support.servers import LighthouseServer, clean_environment

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]


def read_stages():
    stages = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "FROM":
            parent, _, name = rest.split()
            steps = stages[name] = list(stages.get(parent, []))
        elif instruction.isupper():
            steps.append((instruction, rest))
    return stages


def copy_context(directory):
    """.dockerignore is a list of exceptions to `*`."""
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        for path in ROOT.glob(line[1:]) if line.startswith("!") else ():
            copy(path, directory / path.relative_to(ROOT))


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)


class Image:
    def __init__(self, directory, target):
        self.root, self.context, self.workdir = directory / "root", directory / "context", directory
        self.env = clean_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        self.settings = {}
        copy_context(self.context)
        self._replay(target)
        shutil.rmtree(self.workdir)  # The last stage gets only what it copies.
        self.command = [*json.loads(self.settings["ENTRYPOINT"]), *json.loads(self.settings.get("CMD", "[]"))]

    def _replay(self, stage):
        for instruction, rest in read_stages()[stage]:
            rest = rest.replace("/opt/", f"{self.root}/opt/")
            match instruction, shlex.split(rest):
                case "COPY", [origin, source, target] if origin.startswith("--from="):
                    self._replay(origin.removeprefix("--from="))
                    assert source == target and Path(source).exists()
                case "COPY", [*sources, target]:
                    for source in sources:
                        copy(self.context / source, self.workdir / target / (source if target.endswith("/") else ""))
                case "WORKDIR", [path]:
                    self.workdir = self.root / path.lstrip("/")
                    self.workdir.mkdir(parents=True)
                case "ENV", pairs:
                    self.env.update(pair.replace("$PATH", self.env["PATH"]).split("=", 1) for pair in pairs)
                case "RUN", ["useradd", *_]:
                    continue
                case "RUN", words if "--torch-backend" in words:
                    self._lend_torch()
                case "RUN", _:
                    run("sh", "-c", rest, cwd=self.workdir, env=self.env)
                case _:
                    self.settings[instruction] = rest

    def _lend_torch(self):
        """In place of its download. Only torch is lent, so that pip must find whatever else is needed."""
        (packages,) = self.root.glob("opt/venv/lib/*/site-packages")
        for pattern in ("torch", "torchgen", "functorch", "torch-*.dist-info"):
            for path in Path(sysconfig.get_path("purelib")).glob(pattern):
                (packages / path.name).symlink_to(path)


class Container(LighthouseServer):
    def __init__(self, directory, image, **env):
        super().__init__(directory)
        self.image = image
        self.env = {**image.env, "LIGHTHOUSE_HOST": "127.0.0.1", "LIGHTHOUSE_PORT": str(self.port), **env}

    def command(self):
        return self.image.command


def test_the_default_image_is_the_service():
    assert list(read_stages())[-1] == COMPOSE["services"]["lighthouse-a"]["build"]["target"]


def test_the_service_image_serves(tmp_path, shared_redis, job):
    image = Image(tmp_path, "lighthouse")
    assert image.settings["USER"] == "10001:10001"
    run("sh", "-c", "python -c 'import grpc, lighthouse.api.torchft'", cwd=tmp_path, env=image.env)
    with Container(tmp_path, image, LIGHTHOUSE_REDIS_URL=shared_redis.url, LIGHTHOUSE_TOKEN="x" * 32) as container:
        container.http.headers["Authorization"] = f"Bearer {'x' * 32}"
        assert container.http.post(f"/v1/jobs/{job}/heartbeat", json={"replica_id": "a", "step": 0}).is_success
        assert "<html" in container.http.get("/").raise_for_status().text
        assert httpx.get(f"{container.url}/v1/jobs", trust_env=False).status_code == 401
        code = COMPOSE["services"]["lighthouse-a"]["healthcheck"]["test"][-1].replace("29510", str(container.port))
        run("sh", "-c", f"python -c {shlex.quote(code)}", env=image.env)
        assert container.terminate() == 0


def test_the_trainer_image_trains(tmp_path, lighthouse, job):
    image = Image(tmp_path, "trainer")
    assert image.settings["USER"] == "10001:10001"
    env = {**image.env, "LIGHTHOUSE_URL": lighthouse.url, "LIGHTHOUSE_JOB": job}
    done = run("env", *image.command, "--steps=3", "--min-replicas=1", cwd=tmp_path, env=env)
    assert "finished at step 3" in done.stdout
    assert run("sh", "-c", "python -c 'import fastapi'", cwd=tmp_path, env=env, check=False).returncode
