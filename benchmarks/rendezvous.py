"""The time from a torchrun node's death until the other two train again, with our backend and with torch's c10d.

The dead node does not host c10d's store, whose loss ends the job. c10d runs with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1,
without which its restarted workers fail.

Target: a third of c10d's time.
"""

import contextlib
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import servers
from tests.harness.run import EXAMPLES
from tests.support.servers import clean_environment, free_port, kill_tree
from tests.support.waiting import wait_until

TURNS = 3


def kill_node(agent: "subprocess.Popen[bytes]") -> None:
    if agent.poll() is None:
        kill_tree(agent.pid)
        agent.wait()


def recovery_s(backend: str, directory: Path) -> float:
    """Both backends have their default settings, and the node that dies is not the one that hosts c10d's store."""
    with servers.ours(directory) as (server, _), contextlib.ExitStack() as stack:
        port = server.port if backend == "lighthouse" else free_port()
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=3", "--rdzv-id=bench"]
        command += [f"--rdzv-backend={backend}", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
        env = clean_environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        if backend == "c10d":  # Its shared store keeps the last round's keys, on which restarted workers fail.
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        log, agents = directory / "log", []
        file = stack.enter_context(log.open("ab"))
        for node in range(3):
            host = [f"--rdzv-conf=is_host={node == 0}"] if backend == "c10d" else []
            script = [str(EXAMPLES / "torchrun_elastic.py"), "--steps=100000", "--step-s=0.05"]
            agents.append(
                subprocess.Popen([*command, *host, *script], cwd=directory, env=env, stdout=file, stderr=file)
            )
            stack.callback(kill_node, agents[-1])
        wait_until(lambda: "saved step" in log.read_text().partition("of 3 starts")[2], log.read_text, 120)

        kill_node(agents[-1])
        died = time.monotonic()
        wait_until(lambda: log.read_text().count("of 2 starts") >= 2, log.read_text, 300)
        return time.monotonic() - died


def measure() -> dict[str, Any]:
    seconds: dict[str, list[float]] = {"lighthouse": [], "c10d": []}
    for _ in range(TURNS):
        for backend, found in seconds.items():
            with servers.scratch() as directory:
                found.append(recovery_s(backend, directory))
    return {backend: median(found) for backend, found in seconds.items()}


def report(results: dict[str, Any]) -> list[list[str]]:
    rows = [[name, f"{seconds:.1f} s", f"{seconds / results['c10d']:.2f}"] for name, seconds in results.items()]
    return [["Backend", "Until training again", "Share of c10d's"], *rows]
