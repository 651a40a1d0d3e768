"""An instance's memory levels off, however long replicas, jobs and connections come and go."""

import asyncio
import contextlib
import gc
import socket
import types

import uvloop

from lighthouse.api.app import App
from lighthouse.api.serving.connection import Connection
from lighthouse.api.serving.server import HttpServer, listen
from lighthouse.core.model import job as job_module
from lighthouse.core.model.calls import Leave, Preempt, Pulse
from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.job import Policy
from lighthouse.core.model.records import Record
from lighthouse.core.rules import control, history, liveness
from lighthouse.core.rules.diagnosis import pulses
from lighthouse.core.views import status
from lighthouse.service.service import Service
from lighthouse.store import memory as memory_module
from lighthouse.store.memory import Memory, MemoryStore
from tests.service.callers import Link, beat, request, until
from tests.simulation.clock import VirtualLoop

# What is kept up to a fixed number. A smaller number is reached sooner.
CAPS = {
    job_module: "EVENTS_KEPT",
    liveness: "SAMPLES_KEPT",
    control: "RECEIPTS_KEPT",
    history: "FORKS_KEPT",
    pulses: "STACKS_KEPT",
    memory_module: "LOG_ENTRIES",
}
ROUNDS = 40


def references_from(*roots):
    """How many references all that the roots can reach holds, so that each entry of each container counts."""
    seen, todo, references = {}, list(roots), 0
    while todo:
        each = todo.pop()
        if id(each) not in seen and not isinstance(each, type | types.ModuleType | types.FunctionType | VirtualLoop):
            seen[id(each)] = each
            if isinstance(each, Record):
                held = [getattr(each, name) for name in each.__struct_fields__]
            else:
                held = [*each, *each.values()] if isinstance(each, dict) else gc.get_referents(each)
            references += len(held)
            todo += held
    return references


async def churn(number, one, other, memory):
    """In one lasting job and two brief ones, with nothing named twice but the replica that restarts."""
    new, life = f"new {number}", {"incarnation": str(number)}
    async with other.stream("lasting", beat(new)):
        await one.heartbeat("lasting", beat("restarting", **life))
        await asyncio.gather(
            one.quorum("lasting", request("restarting", **life)), other.quorum("lasting", request(new))
        )
        await one.pulse("lasting", Pulse(replica_id=new, stacks=[{"rank": 0, "text": new}]))
        await one.preempt("lasting", Preempt(replica_id=new), key=new)
        hanging_up = asyncio.create_task(one.quorum("lasting", request(f"spare {number}")))
        await asyncio.sleep(0.1)
        hanging_up.cancel()
    await other.leave("lasting", Leave(replica_id="restarting", **life))
    await one.reset("lasting", key=new)

    await one.heartbeat(f"expiring {number}", beat("a"))
    await other.heartbeat(f"deleted {number}", beat("a"))
    await one.delete(f"deleted {number}", key=new)
    with contextlib.suppress(Refusal):
        await other.read(f"unknown {number}", status.summary)
    await other.read_all(status.summary)

    if number % 5 == 0:  # The store restarts empty.
        one.store.down = other.store.down = True
        await asyncio.sleep(1.5)
        memory.jobs.clear()
        memory.born_ms = None
        one.store.down = other.store.down = False
    await asyncio.sleep(3)


def test_all_that_two_instances_and_their_store_hold_levels_off(monkeypatch):
    for module, name in CAPS.items():
        monkeypatch.setattr(module, name, 8)
    policy = Policy(founding_delay_s=0, replica_ttl_s=10, job_ttl_s=10)

    async def run():
        memory, sizes = Memory(loop.now_ms), []
        async with contextlib.AsyncExitStack() as stack:
            services = [await stack.enter_async_context(Service(Link(MemoryStore(memory)), policy)) for _ in "ab"]
            for number in range(2 * ROUNDS):
                await churn(number, *services, memory)
                if number >= ROUNDS / 2 and number % 5 == 4:
                    sizes.append(references_from(*services))
            assert services[0].runners["lasting"].job.meta.counters["resets"] == 2 * ROUNDS
        return sizes

    loop = VirtualLoop()
    sizes = loop.run_until_complete(run())
    assert min(sizes[-4:]) - min(sizes[:4]) < ROUNDS * 3 / 4, "one entry left behind in each round would add ROUNDS"


def test_a_closed_connection_is_freed_without_a_garbage_collection():
    def connections():
        return sum(type(each) is Connection for each in gc.get_objects())

    async def run():
        [listener], loop = listen("127.0.0.1", 0), asyncio.get_running_loop()
        async with Service(MemoryStore()) as service:
            server = HttpServer(App(service), None, 10, Connection)
            serving, before = asyncio.create_task(server.serve([listener])), connections()
            for route in ("heartbeat", "stream", "leave", "quorum", "unknown"):
                body = '{"replica_id": "a", "step": 0}'
                head = f"POST /v1/jobs/j/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
                with socket.create_connection(listener.getsockname()) as caller:
                    caller.sendall(f"{head}\r\n\r\n{body}".encode())
                    caller.setblocking(False)
                    await (until(lambda: service.held_calls) if route == "quorum" else loop.sock_recv(caller, 9999))
                await until(lambda: not (server.server_state.connections or server.server_state.tasks))
            left, server.should_exit = connections() - before, True
            await serving
        assert left <= 0

    gc.disable()
    try:
        uvloop.run(run())
    finally:
        gc.enable()
