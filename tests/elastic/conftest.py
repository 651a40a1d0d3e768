import pytest

from tests.elastic.agents import Run


@pytest.fixture
def run(lighthouse, job, tmp_path):
    run = Run(lighthouse, job, tmp_path)
    yield run
    run.close()
