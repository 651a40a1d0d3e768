"""Orders act once, and progress outlasts late heartbeats and a store that goes back in time."""

import asyncio
import contextlib
import json
import socket

import httpx
import pytest

from lighthouse.api.app import App
from lighthouse.api.job_routes import TorchftJob
from lighthouse.core.model.calls import Leave, Preempt, Pulse
from lighthouse.core.model.errors import Refusal
from lighthouse.core.rules import control, history, reports, schedule
from lighthouse.core.views import status
from lighthouse.store.base import LOG_ENTRIES
from lighthouse.store.redis import RedisStore
from lighthouse_client import LighthouseClient
from tests.service.callers import Link, beat, configure, refusal, request, until
from tests.support.servers import LighthouseServer
from tests.support.waiting import wait_until

ORDERS = {
    "reset": lambda service, job, key: service.reset(job, key),
    "kill": lambda service, job, key: service.order(job, "a", "kill", key),
    "drain": lambda service, job, key: service.order(job, "a", "drain", key),
    "preempt": lambda service, job, key: service.preempt(job, Preempt(), key),
    "delete": lambda service, job, key: service.delete(job, key),
}


async def high_water(service, job):
    return await service.read(job, lambda job, now_ms: history.high_water(job).step)


async def event_kinds(service, job):
    return [event.kind for event in await service.read(job, lambda job, now_ms: status.events(job, 0, 500))]


async def test_an_order_with_no_key_acts_once_though_its_write_is_resent(start, connect, job):
    service = await start(link := Link(connect()))
    await configure(service, job)
    link.resends = True
    await service.reset(job)
    assert (await event_kinds(service, job)).count("reset") == 1
    assert await refusal(service.delete(job)) is None


async def test_a_kill_reaches_a_torchft_trainer_once_for_each_key(start, connect, job):
    service, outcomes, sent = await start(connect()), [None, Refusal("unavailable", "it cannot be reached")], []

    async def kill(replica_id):
        if failure := outcomes.pop():
            raise failure
        sent.append(replica_id)

    await configure(service, job)
    await service.heartbeat(job, beat("a"))
    # Building it on the loop would pass for a freeze on a busy machine, after which orders are refused.
    app = await asyncio.to_thread(App, service, torchft=TorchftJob(job, kill))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as http:
        order = {"url": f"/v1/jobs/{job}/kill", "json": {"replica_id": "a"}, "headers": {"Idempotency-Key": "one"}}
        answers = [await http.post(**order) for _ in range(3)]
    assert [each.status_code for each in answers] == [503, 200, 200], [each.text for each in answers]
    assert sent == ["a"]


@pytest.mark.parametrize("name", ORDERS)
async def test_an_order_acts_once_at_any_instance(start, connect, job, name):
    order = ORDERS[name]
    lossy, stuck, other = (
        await start(lost := Link(connect())),
        await start(held := Link(connect())),
        await start(connect()),
    )
    await configure(lossy, job)
    await stuck.heartbeat(job, beat("a", incarnation="first"))
    held.open.clear()
    late = asyncio.create_task(order(stuck, job, "one"))
    lost.answers_to_lose = 1
    assert await refusal(order(lossy, job, "one")) == "unavailable"
    await order(other, job, "one")

    await configure(other, job)
    await other.quorum(job, request("a", incarnation="second"))
    before = await event_kinds(other, job)
    held.open.set()
    await late
    await order(other, job, "one")
    assert await event_kinds(other, job) == before

    await order(other, job, "two")
    assert await refusal(event_kinds(other, job)) == "unknown_job" or await event_kinds(other, job) != before


async def test_receipts_are_bounded_and_one_key_may_serve_different_orders(start, connect, job, monkeypatch):
    monkeypatch.setattr(control, "RECEIPTS_KEPT", 3)
    service = await start(connect())
    await configure(service, job)
    for name in "abcde":
        await service.heartbeat(job, beat(name))
        await service.order(job, name, "drain", "the same")
    assert (await event_kinds(service, job)).count("drain") == 5
    assert await service.read(job, lambda job, now_ms: len(job.receipts)) == 3


def test_the_client_sends_one_key_with_every_try_of_an_order(lighthouse, job):
    class LosesAnAnswer(httpx.HTTPTransport):
        lost = False

        def handle_request(self, request):
            response = super().handle_request(request)
            if not self.lost:
                self.lost = True
                response.close()
                raise httpx.ReadTimeout("lost")
            return response

    lighthouse.http.put(f"/v1/jobs/{job}").raise_for_status()
    with LighthouseClient(lighthouse.url, job, transport=LosesAnAnswer()) as client:
        for count in (1, 2):
            client.reset()
            assert len(lighthouse.events(job, "reset")) == count


def test_an_instance_that_thaws_carries_out_no_order_that_lay_in_its_sockets(tmp_path, lighthouse, shared_redis, job):
    """These orders have no key, as those of curl."""
    with contextlib.ExitStack() as stack:
        frozen = stack.enter_context(LighthouseServer(tmp_path, redis_url=shared_redis.url))
        frozen.http.put(f"/v1/jobs/{job}", json={"heartbeat_timeout_s": 600}).raise_for_status()
        frozen.freeze()
        callers = []
        for line in ("POST {}/reset", "POST {}/kill", "POST {}/drain", "POST {}/preempt", "DELETE {}"):
            callers.append(stack.enter_context(socket.create_connection(("127.0.0.1", frozen.port), timeout=60)))
            target = json.dumps({} if "reset" in line else {"replica_id": "a"})
            head = f"{line.format(f'/v1/jobs/{job}')} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(target)}"
            callers[-1].sendall(f"{head}\r\n\r\n{target}".encode())
        with LighthouseClient([frozen.url, lighthouse.url], job, "a") as client:
            client.reset()
            client.heartbeat(9, committed_quorum_id=client.quorum(0).quorum_id)
        before = lighthouse.events(job)

        frozen.thaw()
        assert [caller.recv(12) for caller in callers] == [b"HTTP/1.1 503"] * 5
        assert frozen.events(job) == before and frozen.status(job)["max_step"] == 9
        wait_until(lambda: frozen.http.post(f"/v1/jobs/{job}/reset").is_success, "new orders to be taken")
        assert len(lighthouse.events(job, "reset")) == 2


async def test_a_late_heartbeat_does_not_lower_the_high_water_mark_though_its_instance_dies(start, connect, job):
    first, second = await start(connect()), await start(slow := Link(connect(), deaf=True))
    await configure(first, job)
    fields = {"incarnation": "one", "committed_quorum_id": (await first.quorum(job, request("b"))).quorum.quorum_id}
    await second.heartbeat(job, beat("a", 1, sequence=1, **fields))
    await first.heartbeat(job, beat("a", 1, sequence=2, **fields))
    await second.heartbeat(job, beat("a", 1, sequence=3, **fields))

    slow.open.clear()
    syncs = slow.syncs
    late = asyncio.create_task(refusal(second.heartbeat(job, beat("a", 2, sequence=4, **fields))))
    await until(lambda: slow.syncs > syncs)
    await first.heartbeat(job, beat("a", 7, sequence=5, **fields))
    slow.last_sync = slow.syncs
    slow.open.set()
    await late

    third = await start(connect())
    assert await high_water(third, job) == 7
    await third.heartbeat(job, beat("a", 8, sequence=6, **fields))
    assert await third.read(job, lambda job, now_ms: len(job.marks)) == 1


async def train_past_a_snapshot(service, redis):
    """The snapshot has the job at step 8, and its replica leaves at step 106. Returns their quorum's id."""
    await configure(service, "job")
    quorum_id = (await service.quorum("job", request("a"))).quorum.quorum_id
    await service.heartbeat("job", beat("a", 8, committed_quorum_id=quorum_id))
    with redis.client() as client:
        client.save()
    await configure(service, "job", join_timeout_s=7)
    await configure(service, "younger than the snapshot")
    await service.leave("job", Leave(replica_id="a", step=106, committed_quorum_id=quorum_id))
    return quorum_id


async def test_a_copy_that_is_newer_than_a_restored_snapshot_is_written_back(start, own_redis, caplog, monkeypatch):
    monkeypatch.setattr(schedule, "_RARE_POLL_MS", 600_000)  # The restart itself must prompt it.
    service = await start(own_redis.url)
    quorum_id = await train_past_a_snapshot(service, own_redis)
    events = await event_kinds(service, "job")
    own_redis.restart()
    await until(lambda: "had lost the last writes to this job" in caplog.text and "had lost this job" in caplog.text)

    fresh = await start(own_redis.url)
    assert await event_kinds(fresh, "job") == events
    assert await high_water(fresh, "younger than the snapshot") == 0
    await fresh.quorum("job", request("b", 8, committed_quorum_id=quorum_id))
    assert await fresh.read("job", lambda job, now_ms: reports.totals(job)["lost_steps"]) == 98


async def test_a_copys_progress_is_kept_though_another_instance_has_written_to_the_snapshot(start, own_redis):
    service = await start(link := Link(RedisStore(own_redis.url)))
    await train_past_a_snapshot(service, own_redis)
    link.open.clear()
    own_redis.restart()
    fresh = await start(own_redis.url)
    await fresh.heartbeat("job", beat("b"))
    assert await high_water(fresh, "job") == 8
    link.open.set()
    await until(lambda: not service.outage)
    assert "restored" in await event_kinds(service, "job")
    assert await high_water(fresh, "job") == 106
    assert await fresh.read("job", lambda job, now_ms: (job.settings.join_timeout_s, "b" in job.live)) == (7, True)


async def test_a_copys_progress_is_kept_though_another_instance_has_made_the_wiped_job_anew(start, own_redis):
    service = await start(link := Link(RedisStore(own_redis.url)))
    await train_past_a_snapshot(service, own_redis)
    link.open.clear()
    own_redis.wipe()
    fresh = await start(own_redis.url)
    await fresh.heartbeat("job", beat("b"))
    link.open.set()
    await until(lambda: not service.outage)
    assert "restored" in await event_kinds(service, "job")
    assert await high_water(fresh, "job") == 106


async def test_a_copy_that_is_merely_behind_does_not_bring_back_progress_that_was_given_up(start, connect, job):
    away, present = await start(link := Link(connect())), await start(connect())
    await configure(away, job)
    quorum_id = (await away.quorum(job, request("a"))).quorum.quorum_id
    await away.leave(job, Leave(replica_id="a", step=106, committed_quorum_id=quorum_id))
    link.open.clear()
    await present.quorum(job, request("b", 8, committed_quorum_id=quorum_id))
    for _ in range(LOG_ENTRIES):
        await present.apply(job, lambda job, now_ms: job.count("writes"))
    link.open.set()
    assert await high_water(away, job) == 8 and "restored" not in await event_kinds(away, job)


async def test_heartbeats_at_one_instance_do_not_keep_undoing_what_another_writes(start, connect, job):
    one, other = await start(connect()), await start(connect())
    await configure(one, job)
    await one.heartbeat(job, beat("a"))
    await other.pulse(job, Pulse(replica_id="a", unreachable=["b"]))
    await one.heartbeat(job, beat("a", progress=1))
    await one.heartbeat(job, beat("a", progress=2))
    assert await other.read(job, lambda job, now_ms: job.beats["a"].probe.unreachable) == ("b",)


async def test_a_pulse_keeps_the_heartbeat_that_went_to_another_instance(start, connect, job):
    one, other = await start(connect()), await start(connect())
    await configure(one, job)
    await one.heartbeat(job, beat("a"))
    await other.pulse(job, Pulse(replica_id="a"))
    await one.heartbeat(job, beat("a", blocked_s=2))
    await other.pulse(job, Pulse(replica_id="a"))
    assert await one.read(job, lambda job, now_ms: job.beats["a"].blocked_ms) == 2000
