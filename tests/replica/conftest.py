import pytest

from tests.harness.run import Run


@pytest.fixture
def run(lighthouse, job, tmp_path):
    """A job on the shared lighthouse, judged when the test ends."""
    with Run(lighthouse.url, job, tmp_path) as run:
        yield run
        run.check()


@pytest.fixture
def settings(lighthouse, job):
    def put(**values):
        lighthouse.http.put(f"/v1/jobs/{job}", json=values).raise_for_status()

    return put
