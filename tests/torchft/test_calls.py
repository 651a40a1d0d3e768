"""The protocol: fields, limits, deadlines and heartbeats."""

import asyncio
import io
import logging
import subprocess
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import grpc
import pytest

from lighthouse.api.torchft import members, torchft_front, wire
from lighthouse.core.model.calls import QuorumRequest
from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.settings import SettingsUpdate
from tests.support import torchfts
from tests.support.servers import free_port
from tests.support.waiting import eventually
from tests.torchft.fronts import HOST, instance, steps

MINUTE = timedelta(seconds=60)


async def real_client(url):
    from torchft.coordination import LighthouseClient

    return await asyncio.to_thread(LighthouseClient, url, MINUTE)


@pytest.mark.parametrize("version", torchfts.VERSIONS)
def test_torchfts_client_gets_every_field_from_another_instance(shared_redis, job, version):
    torchfts.run(version, ask_two_instances, SimpleNamespace(url=shared_redis.url), job)


async def ask_two_instances(shared_redis, job):
    fields = {
        "b:1": {"address": "http://b:1", "store_address": "b:2", "world_size": 8, "data": {"é\n\t": [1, None]}},
        "a:1": {"address": "http://a:1", "store_address": "a:2", "world_size": 2, "shrink_only": True},
    }
    async with instance(job, shared_redis, min_replicas=2) as one, instance(job, shared_redis) as other:
        clients = [await real_client(each.url) for each in (one, other)]
        await asyncio.to_thread(clients[0].heartbeat, "b:1")
        calls = [
            asyncio.to_thread(client.quorum, name, MINUTE, step=7, **fields[name])
            for client, name in zip(clients, fields, strict=True)
        ]
        quorums = await asyncio.gather(*calls)
    assert quorums[0].quorum_id == quorums[1].quorum_id
    for quorum in quorums:
        assert [(member.replica_id, member.step) for member in quorum.participants] == [("a:1", 7), ("b:1", 7)]
        for member in quorum.participants:
            assert {name: getattr(member, name) for name in fields[member.replica_id]} == fields[member.replica_id]
        assert time.time() - 600 < quorum.created.seconds <= time.time()


async def test_fields_that_we_do_not_know_are_handed_on(shared_redis, job):
    handle, number = b"\x4a\x06handle", b"\xa0\x06\x07"  # Field 9, a string, and field 100, an integer.

    def ask(instance, name, fields):
        request = wire.QuorumRequest(
            requester={"replica_id": name, "step": 3, "data": "x" * members.MAX_DATA_CHARACTERS}
        )
        request.requester.MergeFromString(fields)
        return instance.caller.send("Quorum", request.SerializeToString())

    async with instance(job, shared_redis, min_replicas=2) as one, instance(job, shared_redis) as other:
        largest = number * (members.MAX_UNKNOWN_BYTES // len(number))
        with pytest.raises(grpc.aio.AioRpcError, match="further fields have 12008 bytes"):
            await ask(one, "a", largest + handle)
        for body in await asyncio.gather(ask(one, "a", handle + number), ask(other, "b", largest)):
            a, b = wire.QuorumResponse.FromString(body).quorum.participants
            assert a.SerializeToString().endswith(b"x" + handle + number)
            assert b.SerializeToString().endswith(b"x" + largest)


def test_a_new_run_is_told_how_to_get_past_the_last_one():
    torchfts.run(torchfts.RELEASE, start_a_new_run)


async def start_a_new_run():
    logging.getLogger("lighthouse").addHandler(logging.StreamHandler(log := io.StringIO()))
    async with instance("nightly", heartbeat_timeout_s=0.5) as ours:
        await ours.caller.round(old=0)
        await ours.caller.round(old=1)
        client = await real_client(ours.url)
        with pytest.raises(TimeoutError, match=r"would_lose_progress.*lighthouse reset nightly"):
            await asyncio.to_thread(client.quorum, "new", timedelta(seconds=4))
        assert "lighthouse reset nightly" in log.getvalue()

        waiting = ours.caller.ask("new")
        await ours.until_asking("new")
        await ours.service.reset("nightly")
        assert steps(await waiting) == {"new": 0}


@pytest.mark.parametrize("how", ["deadline", "cancelled", "disconnected"])
async def test_no_quorum_counts_on_a_call_that_has_ended(how):
    async with instance(min_replicas=2, heartbeat_timeout_s=600) as ours:
        call = ours.caller.ask("gone", timeout_s=1 if how == "deadline" else 60)
        if how == "deadline":
            with pytest.raises(grpc.aio.AioRpcError) as raised:
                await call
            assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        else:
            await ours.until_asking("gone")
            call.cancel() if how == "cancelled" else await ours.caller.channel.close()
            await asyncio.gather(call, return_exceptions=True)
        await ours.until_asking()


async def test_a_second_call_replaces_the_first():
    async with instance(min_replicas=2) as ours:
        first = ours.caller.ask("a", 1)
        await ours.until_asking("a")
        second = ours.caller.ask("a", 2, timeout_s=None)
        with pytest.raises(grpc.aio.AioRpcError, match="replaced"):
            await first
        assert steps(await ours.caller.ask("b", 2)) == steps(await second) == {"a": 2, "b": 2}


async def test_bad_calls_name_their_cause_and_change_nothing():
    bad = [
        ("replica_id", {"replica_id": ""}),
        ("replica_id", {"replica_id": " a"}),
        ("replica_id", {"replica_id": "a\nb"}),
        ("step", {"step": -1}),
        ("commit_failures", {"commit_failures": -1}),
        ("address", {"address": "x" * 513}),
        ("store_address", {"store_address": "\0"}),
        ("data", {"data": "x" * (members.MAX_DATA_CHARACTERS + 1)}),
    ]
    async with instance() as ours:
        caller = ours.caller
        calls = [(cause, caller.ask(**{"replica_id": "a", **fields})) for cause, fields in bad]
        calls += [("the request is not", caller.send(method, b"\xff")) for method in ("Quorum", "Heartbeat")]
        calls += [("replica_id", caller.send(method, b"")) for method in ("Quorum", "Heartbeat")]
        for cause, call in calls:
            with pytest.raises(grpc.aio.AioRpcError) as raised:
                await call
            assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert raised.value.details().startswith(cause)
        assert (await ours.status()).replicas == []

        largest = {"address": '"' * 512, "data": "é" * members.MAX_DATA_CHARACTERS, "world_size": 2**64 - 1}
        (member,) = (await caller.ask("a", **largest)).participants
        assert {name: getattr(member, name) for name in largest} == largest


@pytest.mark.parametrize("data", ["[1]\nx", '["h", 1, "/w=="]\nx'])
async def test_a_rest_callers_data_is_not_taken_for_torchfts(data):
    async with instance(min_replicas=2) as ours:
        call = ours.caller.ask("a")
        await ours.service.quorum("job", QuorumRequest(replica_id="b", step=0, data=data))
        assert [(member.address, member.data) for member in (await call).participants] == [("", "")] * 2
        assert await ours.front.kill("b") is False


async def test_heartbeats_keep_a_replica_alive_and_leave_its_step_alone(shared_redis, job):
    async with instance(job, shared_redis, heartbeat_timeout_s=2) as one, instance(job, shared_redis) as other:
        await other.caller.keep_alive("a")
        await one.caller.round(a=40, b=40)
        await one.caller.round(a=41, b=41)
        await one.until_role("b", "dead")
        assert ((await one.replica("a")).role, (await one.replica("a")).step) == ("training", 41)

        await other.caller.heartbeat("b")
        await one.until_role("b", "training")
        assert (await one.replica("b")).step == 41


async def test_a_long_step_costs_no_seat_while_a_newcomer_waits():
    async with instance(join_timeout_s=0.1, heartbeat_timeout_s=2) as ours:
        await ours.caller.keep_alive("slow")
        await ours.caller.round(slow=5)
        await ours.caller.heartbeat("clock")
        newcomer = ours.caller.ask("new")
        await ours.until_role("clock", "dead")
        assert not newcomer.done()
        assert steps(await ours.caller.ask("slow", 6)) == steps(await newcomer) == {"new": 0, "slow": 6}


async def test_a_member_that_only_heartbeats_does_not_block_the_job():
    async with instance(min_replicas=2) as ours:
        await ours.caller.keep_alive("hung")
        await ours.caller.round(a=1, hung=1)
        await ours.service.configure("job", SettingsUpdate(min_replicas=1, join_timeout_s=0.3))
        assert steps(await ours.caller.round(a=2)) == {"a": 2}
        assert (await ours.replica("hung")).role == "hung"


async def test_heartbeats_reach_the_store_in_batches():
    async with instance(heartbeat_timeout_s=600) as ours:
        names = [f"replica-{number}" for number in range(20)]
        await asyncio.gather(*map(ours.caller.heartbeat, names))
        writes = []
        ours.service.observer.store_call = lambda seconds, failed: writes.append(seconds)
        for _ in range(10):
            for name in names:
                await ours.caller.heartbeat(name)
        assert len(writes) < 100


async def test_a_busy_port_is_not_shared():
    async with instance() as ours:
        with pytest.raises(OSError, match=rf"{HOST}:{ours.port}.*in use"):
            async with torchft_front(ours.service, host=HOST, port=ours.port, job="other", settings=SettingsUpdate()):
                pass


async def test_settings_come_back_with_a_deleted_job_but_an_operators_stand():
    async with instance(min_replicas=2, join_timeout_s=7) as ours:
        await ours.service.configure("job", SettingsUpdate(join_timeout_s=9))
        await ours.caller.round(a=0, b=0)
        assert (await ours.status()).settings.join_timeout_s == 9

        await ours.service.delete("job")
        alone = ours.caller.ask("c")
        await eventually(lambda: ours.service.read_all(lambda job, _: job.name))
        assert steps(await ours.caller.ask("d")) == steps(await alone) == {"c": 0, "d": 0}
        assert (await ours.status()).settings.join_timeout_s == 7


async def test_a_kill_that_cannot_be_delivered_says_so():
    async with instance() as ours:
        for address, why in [(f"http://{HOST}:{free_port()}", "cannot be reached"), ("nonsense", "not of the form")]:
            await ours.caller.ask("a", address=address)
            with pytest.raises(Refusal, match=why):
                await ours.front.kill("a")
        await ours.caller.ask("a", address=ours.url)
        with pytest.raises(Refusal, match="UNIMPLEMENTED"):
            await ours.front.kill("a")
        with pytest.raises(Refusal, match="no replica b"):
            await ours.front.kill("b")


def test_the_front_needs_no_torch_and_leaves_the_default_descriptors_alone():
    script = """
import sys, lighthouse.api.torchft
from google.protobuf import descriptor_pb2, descriptor_pool
rival = descriptor_pb2.FileDescriptorProto(name="torchft.proto", package="torchft", message_type=[{"name": "Quorum"}])
descriptor_pool.Default().Add(rival)
assert not {"torch", "torchft"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
