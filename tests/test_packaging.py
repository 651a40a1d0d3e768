"""Both distributions, installed outside the checkout, run the main job."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
import yaml

from lighthouse import __version__
from tests.deploy.shipped import ROOT
from tests.harness.run import EXAMPLES
from tests.support.servers import LighthouseServer
from tests.support.waiting import wait_until


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def from_wheels(source):
    for project in (source, source / "client"):
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", source / "dist", project)
    return list((source / "dist").glob("*.whl"))


def from_git(source):
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
        run("git", *words.split(), cwd=source)
    readme = (ROOT / "README.md").read_text().replace("$REPO_URL", f"file://{source}")
    return [word for words in re.findall(r'pip install (".*git\+.+")', readme) for word in shlex.split(words)]


@pytest.mark.parametrize("requirements", [from_wheels, pytest.param(from_git, marks=pytest.mark.long)])
def test_an_install_runs_the_main_job(tmp_path, shared_redis, job, requirements):
    source, python = tmp_path / "source", tmp_path / "venv/bin/python"
    for name in ("lighthouse", "client"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    # The dependencies are borrowed, to spare a download of torch. A path in a .pth file brings no editable install.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *flags, *requirements(source), cwd=tmp_path)
    shutil.rmtree(source)
    where = "import lighthouse as a, lighthouse_client as b; print(a.__file__, b.__file__)"
    assert all(path.startswith(str(site)) for path in run(python, "-c", where, cwd=tmp_path).split())

    class Installed(LighthouseServer):
        def command(self):
            return [python.with_name("lighthouse"), *super().command()[3:]]

    with Installed(tmp_path, redis_url=shared_redis.url) as server:
        assert "Steps over time" in server.http.get("/").text
        env = {**os.environ, "LIGHTHOUSE_URL": server.url, "LIGHTHOUSE_JOB": job, "OMP_NUM_THREADS": "1"}
        command = [python, EXAMPLES / "train.py", "--steps=60", "--min-replicas=3", "--step-delay-s=0.03"]
        trainers = []

        def start():
            trainers.append(subprocess.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, text=True))

        try:
            for _ in range(3):
                start()
            wait_until(lambda: "step 0: loss" in trainers[0].stdout.readline() or trainers[0].poll())
            trainers[0].kill()
            start()
            outputs = [each.communicate(timeout=120)[0] for each in trainers[1:]]
        finally:
            for each in trainers:
                each.kill()
                each.wait()
    (ending,) = {output.splitlines()[-1] for output in outputs}
    assert ending.startswith("finished at step 60, digest") and "healed to step" in outputs[-1]


def test_the_packages_and_the_chart_have_the_changelogs_version():
    client = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]
    chart = yaml.safe_load((ROOT / "deploy/helm/lighthouse/Chart.yaml").read_text())
    newest = re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert {__version__, client["version"], chart["version"], chart["appVersion"]} == {newest}
