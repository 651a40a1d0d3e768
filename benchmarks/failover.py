"""One of two instances is killed under 3,000 replicas, while the other has only a part of a core."""

import asyncio
import contextlib
import random
import threading
import time
from collections import Counter
from typing import Any

import uvloop

from benchmarks import servers
from benchmarks.load import raise_open_file_limit, rest_request
from lighthouse_client.connection import pause_s
from tests.support.servers import LighthouseServer
from tests.support.waiting import wait_until

REPLICAS = 3000
CORES = (0.5, 0.15)
THROTTLED_S, RECOVERY_S = 18, 10
_PERIOD_S = 0.1  # Of the throttle, as of a container's CPU limit.
_PATIENCE_S, _INTERVAL_S = 1.5, 5 / 3  # The client's, in a job of this size with the default heartbeat timeout.


class Line(asyncio.Protocol):
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.answer: asyncio.Future[bytes] = loop.create_future()
        self.closed = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if not self.answer.done():
            self.answer.set_result(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"")
        self.closed.set()


class Replica:
    """Calls, gives up and fails over as `Heartbeats` does, at a small part of its cost."""

    def __init__(self, name: str, ports: list[int]) -> None:
        self.name, self.ports = name, ports
        self.sequence, self.heard_at, self.streaming = 0, 0.0, False

    async def call(self, route: str, line: Line | None, patience_s: float) -> Line | None:
        """The open line if the instance in use has answered. Otherwise the next instance is put first."""
        loop, port = asyncio.get_running_loop(), self.ports[0]
        self.sequence += 1
        with contextlib.suppress(OSError):
            async with asyncio.timeout(patience_s):
                if line is None or line.closed.is_set():
                    _, line = await loop.create_connection(Line, "127.0.0.1", port)
                line.answer = loop.create_future()
                line.transport.write(rest_request("bench", self.name, route, step=0, sequence=self.sequence))
                if (await line.answer).startswith(b"HTTP/1.1 200"):
                    return line
        if line is not None:
            line.transport.close()
        if self.ports[0] == port:
            self.ports.reverse()
        return None

    async def beat(self) -> None:
        line, failures = None, 0
        while True:
            started = time.monotonic()
            line = await self.call("heartbeat", line, _PATIENCE_S) or await self.call("heartbeat", None, _PATIENCE_S)
            if line:
                self.heard_at = time.monotonic()
            await asyncio.sleep(started + _INTERVAL_S - time.monotonic() if line else pause_s(failures))
            failures = 0 if line else failures + 1

    async def listen(self) -> None:
        failures = 0
        while True:
            if line := await self.call("stream", None, 2 * _PATIENCE_S):
                self.streaming, failures = True, 0
                try:
                    await line.closed.wait()
                finally:
                    self.streaming = False
                    line.transport.close()
            if failures >= len(self.ports):
                await asyncio.sleep(pause_s(failures - len(self.ports)))
            failures += 1

    async def run(self) -> None:
        await asyncio.sleep(random.uniform(0, 3 * _INTERVAL_S))
        await asyncio.gather(self.beat(), self.listen())


def throttle(server: LighthouseServer, cores: float, stop: threading.Event) -> None:
    while not stop.is_set():
        server.freeze()
        time.sleep(_PERIOD_S * (1 - cores))
        server.thaw()
        time.sleep(_PERIOD_S * cores)


async def settle(replicas: list[Replica], limit_s: float) -> float | None:
    """The seconds until each has a stream and has had a heartbeat answered, or None if that took longer."""
    started = time.monotonic()
    while not all(each.streaming and each.heard_at > started for each in replicas):
        if time.monotonic() > started + limit_s:
            return None
        await asyncio.sleep(0.1)
    return time.monotonic() - started


async def fail_over(doomed: LighthouseServer, survivor: LighthouseServer, cores: float) -> dict[str, Any]:
    ports = [doomed.port, survivor.port]
    replicas = [Replica(f"replica-{number:05}", ports[:: (-1) ** number]) for number in range(REPLICAS)]
    tasks = [asyncio.create_task(each.run()) for each in replicas]
    if await settle(replicas, 30) is None:
        raise RuntimeError("the replicas did not all get through, though both instances are up")
    before, stop = await asyncio.to_thread(evictions, survivor), threading.Event()
    throttling = asyncio.create_task(asyncio.to_thread(throttle, survivor, cores, stop))
    try:
        doomed.kill()
        settled_s, _ = await asyncio.gather(settle(replicas, THROTTLED_S), asyncio.sleep(THROTTLED_S))
    finally:
        stop.set()
        await throttling
    recovered_s = await settle(replicas, RECOVERY_S)
    evicted = await asyncio.to_thread(evictions, survivor) - before
    for task in tasks:
        task.cancel()
    return {"settled_s": settled_s, "recovered_s": recovered_s, "evictions": evicted}


def evictions(server: LighthouseServer) -> Counter[str]:
    wait_until(lambda: server.http.get("/readyz").is_success, "the instance to be ready")
    totals = server.status("bench")["totals"].items()
    return Counter({name.removeprefix("failures:"): int(n) for name, n in totals if name.startswith("failures:")})


def run(cores: float) -> dict[str, Any]:
    with (
        servers.scratch() as directory,
        servers.ours(directory) as (survivor, redis),
        LighthouseServer(directory, redis_url=redis.url) as doomed,
    ):
        return uvloop.run(fail_over(doomed, survivor, cores))


def measure() -> dict[str, Any]:
    raise_open_file_limit()
    return {str(cores): run(cores) for cores in CORES}


def report(results: dict[str, Any]) -> list[list[str]]:
    rows = [["The other's cores", "False evictions", "All are served after", "Back on a whole core, after"]]
    for cores, each in results.items():
        evicted = ", ".join(f"{count} {cause}" for cause, count in each["evictions"].items()) or "0"
        waits = [(each["settled_s"], THROTTLED_S), (each["recovered_s"], RECOVERY_S)]
        rows.append([cores, evicted, *(f"{wait_s:.1f} s" if wait_s else f"Over {limit} s" for wait_s, limit in waits)])
    return rows
