"""One instance holds 1,000 and then 10,000 live replicas, with heartbeats, streams and default timeouts.

A limit of 20,000 open files leaves 100 of the 10,000 without a stream.

Targets for 10,000: no eviction, under 1 GB, and within 12 times the figures for 1,000.
"""

import json
import time
from statistics import median
from typing import Any

from benchmarks import servers
from benchmarks.load import Crowd, RestCaller, raise_open_file_limit

HOLDS_S = {1000: 30.0, 10_000: 300.0}
ROUNDS = 10
_SLICES = 100  # Heartbeats are spread over their interval, as those of separate processes are.


def hold(size: int, hold_s: float) -> dict[str, float]:
    stream_count = min(size, raise_open_file_limit() - size - 100)
    with servers.scratch() as directory, servers.ours(directory) as (server, redis):
        server.http.put("/v1/jobs/bench", json={"min_replicas": size}).raise_for_status()
        crowd = Crowd(RestCaller(server.port, "bench", f"replica-{number:05}") for number in range(size))
        streams = [RestCaller(server.port, "bench", caller.name) for caller in crowd.callers[:stream_count]]
        for stream in streams:  # They are never read. The few signals fit in the sockets' buffers.
            stream.socket.sendall(stream.request("stream", step=1))
        crowd.round(1)
        rounds_s, cpu_s, beating_s = [], 0.0, 0.0
        for step in range(2, 2 + ROUNDS):
            before_s, started = servers.cpu_s(server, redis), time.monotonic()
            beat(crowd, step, hold_s / ROUNDS)
            cpu_s, beating_s = cpu_s + servers.cpu_s(server, redis) - before_s, beating_s + time.monotonic() - started
            rounds_s.append(crowd.round(step))
        totals = server.status("bench")["totals"]
        result = {
            "held_s": hold_s,
            "streams": stream_count,
            "evictions": sum(count for name, count in totals.items() if name.startswith("failures:")),
            "round_ms": 1000 * median(rounds_s),
            "cores": cpu_s / beating_s,
            "memory_mb": servers.memory_mb(server, redis),
        }
        crowd.close()
        for stream in streams:
            stream.socket.close()
    return result


def beat(crowd: Crowd, step: int, duration_s: float) -> None:
    """Every replica sends heartbeats at the pace that the lighthouse asks for."""
    requests = [(caller, caller.request("heartbeat", step=step)) for caller in crowd.callers]
    waiting: set[RestCaller] = set()
    first, request = requests[0]
    first.socket.sendall(request)
    while first not in list(crowd.answered(1)):
        pass
    interval_s = json.loads(first.reply.partition(b"\r\n\r\n")[2])["job"]["heartbeat_interval_s"]
    due = time.monotonic()
    end = due + duration_s
    while due < end:
        for part in range(_SLICES):
            for caller, request in requests[part::_SLICES]:
                if caller not in waiting:
                    waiting.add(caller)
                    caller.socket.sendall(request)
            due += interval_s / _SLICES
            time.sleep(max(due - time.monotonic(), 0))
            waiting.difference_update(crowd.answered(0))
    while waiting:
        waiting.difference_update(crowd.answered(1))


def measure() -> dict[str, Any]:
    return {str(size): hold(size, hold_s) for size, hold_s in HOLDS_S.items()}


def report(results: dict[str, Any]) -> list[list[str]]:
    rows = [["Replicas", "Streams", "Held for", "Evictions", "Round", "Memory", "Cores between rounds"]]
    cells = "{streams}|{held_s:.0f} s|{evictions:.0f}|{round_ms:.0f} ms|{memory_mb:.0f} MB|{cores:.2f}"
    rows += [[size, *cells.format(**each).split("|")] for size, each in results.items()]
    small, large = results.values()
    return [
        *rows,
        ["Ratio", "", "", "", *(f"{large[key] / small[key]:.1f}x" for key in ("round_ms", "memory_mb", "cores"))],
    ]
