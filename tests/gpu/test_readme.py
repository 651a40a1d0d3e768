"""The README's stock script, as somebody would run it on this machine. tests/manual has it for the CPU."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.gpu.jobs import ON_GPU
from tests.launch.launcher import Launcher, environment

pytestmark = [pytest.mark.gpu, pytest.mark.long_gpu_check, pytest.mark.timeout(400)]


@pytest.mark.skipif(not ON_GPU, reason="the script chooses its device")
def test_two_replicas_end_with_the_plain_weights_through_a_kill(lighthouse_in_memory, job, tmp_path):
    pytest.importorskip("transformers")
    load_file = pytest.importorskip("safetensors.torch").load_file
    script = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)[1]
    script += "assert model.device.type == 'cuda'\n"
    env = {"LIGHTHOUSE_URL": lighthouse_in_memory.url, "LIGHTHOUSE_JOB": job}
    launcher = Launcher(tmp_path / "launcher", "--auto", "--replicas=2", "script.py", script=script, env=env)
    plain = subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment(CUDA_VISIBLE_DEVICES="0"))
    try:
        launcher.await_lines(r"'loss': ", 2)
        os.kill(launcher.pid(1), signal.SIGKILL)
        assert (launcher.status(), plain.wait(150)) == (0, 0), launcher.log()
    finally:
        for process in (launcher.process, plain):
            process.kill()
            process.wait()
        print(launcher.log())
    weights, expected = (load_file(folder / "output/model.safetensors") for folder in (launcher.directory, tmp_path))
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)
