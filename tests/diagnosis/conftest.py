import pytest

from tests.diagnosis import loop
from tests.harness.run import Run


@pytest.fixture
def run(lighthouse, job, tmp_path):
    with Run(lighthouse.url, job, tmp_path) as run:
        run.function, run.script = loop.train, 0.05
        yield run
