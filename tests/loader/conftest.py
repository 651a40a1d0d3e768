import pytest

from tests.loader.jobs import Job
from tests.loops.conftest import incidents
from tests.replica.conftest import run, settings

__all__ = ["incidents", "run", "settings"]


@pytest.fixture
def elastic(run, lighthouse, tmp_path):
    return Job(run, lighthouse, tmp_path / "saves")
