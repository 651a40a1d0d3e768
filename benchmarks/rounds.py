"""The time of a quorum round in which every replica asks, from the first request to the last reply.

One generator on raw sockets drives all three lighthouses in turns. Nobody sends heartbeats, so all three have a
heartbeat timeout of 600 s, and tuned torchft differs only in its quiet log. Our CPU and memory include Redis's.

Targets: 6 times as fast as torchft with 1,024 replicas, 1.5 times with 256, and at most 1.5 times its time with 4 to
64.
"""

import contextlib
from statistics import median
from typing import Any

from benchmarks import servers
from benchmarks.load import Crowd, GrpcCaller, RestCaller, raise_open_file_limit
from benchmarks.servers import DEFAULTS, OURS, TUNED, TorchftServer

SIZES = (4, 16, 64, 256, 1024)
TURNS = 5


def measure_size(size: int) -> dict[str, Any]:
    """The lighthouses take turns, so that noise falls on all alike."""
    rounds = max(3, min(200, 4000 // size))
    with servers.scratch() as directory, contextlib.ExitStack() as stack:
        server, redis = stack.enter_context(servers.ours(directory))
        # These callers send no heartbeats while it is another lighthouse's turn.
        server.http.put("/v1/jobs/bench", json={"min_replicas": size, "heartbeat_timeout_s": 600}).raise_for_status()
        flags = ["--heartbeat_timeout_ms=600000"]
        contenders = {
            OURS: (RestCaller, [server, redis]),
            DEFAULTS: (GrpcCaller, [stack.enter_context(TorchftServer(directory, size, *flags))]),
            TUNED: (GrpcCaller, [stack.enter_context(TorchftServer(directory, size, *flags, quiet=True))]),
        }
        crowds = {}
        for name, (kind, (front, *_)) in contenders.items():
            crowds[name] = Crowd(kind(front.port, "bench", f"replica-{number:05}") for number in range(size))
            stack.callback(crowds[name].close)
            crowds[name].round(1)
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        cpu_s = dict.fromkeys(contenders, 0.0)
        for turn in range(TURNS):
            for name, (_, processes) in contenders.items():
                before_s = servers.cpu_s(*processes)
                seconds[name] += [crowds[name].round(2 + turn * rounds + number) for number in range(rounds)]
                cpu_s[name] += servers.cpu_s(*processes) - before_s
        return {
            name: {
                "round_ms": 1000 * median(seconds[name]),
                "cpu_ms": 1000 * cpu_s[name] / len(seconds[name]),
                "memory_mb": servers.memory_mb(*processes),
            }
            for name, (_, processes) in contenders.items()
        }


def measure() -> dict[str, Any]:
    raise_open_file_limit()
    return {str(size): measure_size(size) for size in SIZES}


def report(results: dict[str, Any]) -> list[list[str]]:
    rows = [["Replicas", OURS, DEFAULTS, TUNED, "Speed-up over defaults", "Over tuned"]]
    for size, each in results.items():
        cells = ["{round_ms:.2f} ms ({cpu_ms:.1f} ms CPU, {memory_mb:.0f} MB)".format(**cell) for cell in each.values()]
        ratios = [f"{each[name]['round_ms'] / each[OURS]['round_ms']:.2f}x" for name in (DEFAULTS, TUNED)]
        rows.append([size, *cells, *ratios])
    return rows
