"""What a sync of DiLoCo sends at 32, 8 and 4 bits a value, and the loss with which examples/diloco.py ends."""

import os
import runpy
import socket
import statistics
import struct
import sys
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from benchmarks import servers
from lighthouse_client import training
from lighthouse_client.protocol.actions import Merge
from tests.harness.run import EXAMPLES
from tests.support import fork

BITS = (32, 8, 4)
REPLICAS, STEPS, SEEDS = 3, 300, 3
_BYTES_RECEIVED = struct.Struct("128xQ")  # In Linux's struct tcp_info.


def received_bytes(other_than_port: int) -> int:
    """Over this process's open TCP connections, as the kernel counts them."""
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and connection.raddr.port != other_than_port:
            with socket.fromfd(connection.fd, connection.family, connection.type) as copy:
                total += _BYTES_RECEIVED.unpack(copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136))[0]
    return total


def run_example(bits: int, seed: int, steps: int, port: int, pipe: Connection) -> None:
    counts: list[int] = []

    class Watched(training.Replica):
        def __exit__(self, *exception: Any) -> None:
            super().__exit__(*exception)
            model, text = self._context.state.model, sys.modules["char_model"].Text(None)
            with torch.no_grad():
                loss = model(text[list(range(0, len(text), 4))]).item()
            values = sum(each.numel() for each in model.parameters())
            # From the end of one round of the example's three fragments to the end of the next.
            rounds = [after - before for before, after in zip(counts, counts[3:], strict=False)]
            pipe.send({"loss": loss, "bytes": statistics.median(rounds), "values": values})

        def __enter__(self) -> Any:
            merge = self._driver._calls[Merge]

            def counting(action: Merge) -> Any:
                counts.append(received_bytes(port))
                return merge(action)

            self._driver._calls[Merge] = counting
            return super().__enter__()

    training.Replica = Watched  # type: ignore[misc]
    torch.manual_seed(seed)
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = ["diloco.py", f"--bits={bits}", f"--steps={steps}", f"--min-replicas={os.environ['REPLICAS']}"]
    runpy.run_path(str(EXAMPLES / "diloco.py"), run_name="__main__")


def train(server: Any, bits: int, seed: int, replicas: int, steps: int) -> dict[str, float]:
    job = {"LIGHTHOUSE_URL": server.url, "LIGHTHOUSE_JOB": f"diloco-{bits}-{seed}-{replicas}"}
    processes, pipes = [], []
    try:
        for number in range(replicas):
            ours, theirs = fork.context.Pipe()
            env = {**job, "LIGHTHOUSE_REPLICA_ID": f"r{number}", "REPLICAS": str(replicas), "GLOO_SOCKET_IFNAME": "lo"}
            processes.append(fork.start(run_example, bits, seed, steps, server.port, theirs, env=env, log=os.devnull))
            theirs.close()
            pipes.append(ours)
        results = [pipe.recv() for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    if len({each["loss"] for each in results}) > 1:
        raise RuntimeError(f"at {bits} bits, the replicas ended with different weights")
    return {**results[0], "bytes": statistics.mean(each["bytes"] for each in results)}


def measure() -> dict[str, Any]:
    results = {}
    with servers.scratch() as directory, servers.ours(directory) as (server, _):
        for bits in BITS:
            runs = [train(server, bits, seed, REPLICAS, STEPS) for seed in range(SEEDS)]
            results[str(bits)] = {
                "losses": [each["loss"] for each in runs],
                "bytes": runs[0]["bytes"],
                "bytes_of_six": train(server, bits, 0, 6, 30)["bytes"],
                "values": runs[0]["values"],
            }
    return results


def report(results: dict[str, Any]) -> list[list[str]]:
    rows, exact = [], results["32"]["losses"]
    for bits, each in results.items():
        sizes = [f"{each[name] / 1e3:.0f} kB" for name in ("bytes", "bytes_of_six")]
        worst = max((loss / base - 1 for loss, base in zip(each["losses"], exact, strict=True)), key=abs)
        rows.append([bits, *sizes, f"{statistics.mean(each['losses']):.4f}", f"{worst:+.2%}"])
    members = [f"Bytes a member, of {count}" for count in (REPLICAS, 6)]
    return [["Bits", *members, f"Final loss, mean of {SEEDS} seeds", "Furthest from 32 bits"], *rows]
