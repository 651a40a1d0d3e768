"""An instance that is short of CPU, as when another's callers come over, evicts nobody whom it could not hear."""

import asyncio
import socket

import psutil
import pytest
import uvloop

from lighthouse.api.serving.server import HttpServer, fast_connection, listen
from lighthouse.service.runner import BATCH_SIZE
from lighthouse.service.service import Service
from lighthouse.store.memory import Memory, MemoryStore
from tests.service.callers import Link, beat, roles
from tests.simulation.clock import VirtualLoop
from tests.support.servers import LighthouseServer
from tests.support.waiting import wait_until


def on_one_instance(story):
    async def run():
        async with Service(Link(MemoryStore(Memory(loop.now_ms)))) as service:
            await story(service)

    loop = VirtualLoop()
    loop.run_until_complete(run())


async def hear_only_a(service, seconds, busy_s=0):
    """Other work takes `busy_s` at a time. The job's own calls stay few, and the store hears from us in time."""
    loop = asyncio.get_running_loop()
    until = loop.time() + seconds
    while loop.time() < until:
        loop._now += busy_s
        await service.heartbeat("j", beat("a"))
        await asyncio.sleep(0.01 if busy_s else 0.1)
    return await roles(service, "j")


@pytest.mark.parametrize("behind_s", [20, 55])
def test_neither_silence_nor_a_closed_stream_counts_while_the_instance_is_behind(behind_s):
    async def story(service):
        for name in ("silent", "a", "gave up"):
            await service.heartbeat("j", beat(name))
        await hear_only_a(service, 2, busy_s=0.5)
        async with service.stream("j", beat("gave up")):
            pass
        await hear_only_a(service, behind_s - 2, busy_s=0.5)
        assert service.backlog_s == pytest.approx(behind_s, abs=1)
        await service.heartbeat("j", beat("gave up"))
        await hear_only_a(service, 4)
        assert not service.runners["j"].job.meta.counters
        assert (await hear_only_a(service, 2))["silent"] == "dead"

    on_one_instance(story)


def test_an_instance_that_never_catches_up_finds_the_dead_a_minute_late():
    async def story(service):
        await service.heartbeat("j", beat("silent"))
        assert (await hear_only_a(service, 63, busy_s=0.5))["silent"] != "dead"
        assert (await hear_only_a(service, 4, busy_s=0.5))["silent"] == "dead"

    on_one_instance(story)


def test_a_heartbeat_that_waits_in_a_long_queue_for_a_slow_store_is_in_time():
    async def story(service):
        await service.heartbeat("j", beat("a"))
        service.store.delay_s = 1
        ahead = [service.runners["j"].submit(lambda job, now_ms: None) for _ in range(8 * BATCH_SIZE)]
        await asyncio.gather(*ahead, service.heartbeat("j", beat("a")))
        assert not service.runners["j"].job.meta.counters

    on_one_instance(story)


def test_all_waiting_connections_are_accepted_within_a_few_turns_of_the_loop():
    async def run():
        [listener] = listen("127.0.0.1", 0)
        callers = [socket.create_connection(listener.getsockname()) for _ in range(100)]
        server = HttpServer(lambda scope, receive, send: None, None, 10, await fast_connection())
        serving = asyncio.create_task(server.serve([listener]))
        for _ in range(20):
            await asyncio.sleep(0)
        accepted, server.should_exit = len(server.server_state.connections), True
        for caller in callers:
            caller.close()
        await serving
        assert accepted == len(callers)

    uvloop.run(run())


def test_an_instance_that_runs_out_of_descriptors_says_so_and_recovers(tmp_path):
    with LighthouseServer(tmp_path) as server:
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + 5,) * 2)
        *callers, last = [socket.create_connection(("127.0.0.1", server.port), timeout=60) for _ in range(12)]
        wait_until(lambda: "cannot accept connections for now: [Errno 24]" in server.log(), server.log)
        for caller in callers:
            caller.close()
        with last:
            last.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert last.recv(12) == b"HTTP/1.1 200"
