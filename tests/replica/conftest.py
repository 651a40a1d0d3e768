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


@pytest.fixture
def saves(run, tmp_path, settings):
    settings(progress_grace_s=0)
    directory = tmp_path / "saves"
    run.configure(sampler={}, replica={"checkpoint_dir": directory, "checkpoint_every": 10})
    return directory
