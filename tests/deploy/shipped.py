"""The deployment files, and the programs that read them."""

import os
import shutil
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/lighthouse"
COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())


def program(name):
    path = shutil.which(name, path=os.pathsep.join([str(ROOT / ".tools/deploy/bin"), os.environ["PATH"], "/usr/sbin"]))
    assert path, f"{name} is not installed; `make test-deploy` installs it"
    return path


def run(name, *arguments, check=True, **options):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0 or not check, f"{name} {arguments} failed:\n{done.stdout}{done.stderr}"
    return done


def make_secrets(directory):
    """Does what compose's `secrets` service does, with directories for its volumes."""
    for mount in COMPOSE["services"]["secrets"]["volumes"]:
        if (target := mount.split(":")[1]).startswith("/secrets/"):
            (directory / target.removeprefix("/secrets/")).mkdir(parents=True, exist_ok=True)
    run("sh", ROOT / "deploy/compose/make-secrets.sh", directory)
    return {str(path.relative_to(directory)): path.read_text().strip() for path in directory.glob("*/*")}
