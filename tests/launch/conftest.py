import pytest

from tests.launch.launcher import Launcher


@pytest.fixture
def launch(tmp_path, lighthouse, job):
    """Starts a launcher for a job on the shared lighthouse. Keyword arguments other than `script` are variables."""
    launchers = []

    def start(*arguments, script=None, **variables):
        env = {"LIGHTHOUSE_URL": lighthouse.url, "LIGHTHOUSE_JOB": job, "GLOO_SOCKET_IFNAME": "lo", **variables}
        launchers.append(Launcher(tmp_path / f"launcher-{len(launchers)}", *arguments, script=script, env=env))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.process.kill()
        launcher.process.wait()
