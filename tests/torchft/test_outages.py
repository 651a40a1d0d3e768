"""Calls are held through whatever happens to the store or to an instance."""

import asyncio
import contextlib

import grpc
import pytest

from lighthouse.api.torchft import torchft_front
from lighthouse.core.model.settings import SettingsUpdate
from tests.support.servers import RedisServer, free_port
from tests.support.waiting import eventually
from tests.torchft.fronts import HOST, Caller, instance, steps


async def until_outage(ours, present=True):
    async def noticed():
        return bool(ours.service.outage) == present

    await eventually(noticed, "the instance to notice")


@pytest.mark.parametrize("persistent", [True, False])
async def test_calls_are_held_while_redis_restarts(tmp_path, persistent):
    with RedisServer(tmp_path, persistent=persistent) as redis:
        async with instance("job", redis, min_replicas=2) as ours:
            before = await ours.caller.round(a=3, b=3)
            early = ours.caller.ask("a", 4)
            await ours.until_asking("a")
            redis.kill()
            await until_outage(ours)
            late = ours.caller.ask("b", 4)
            await ours.caller.heartbeat("a")
            await asyncio.to_thread(redis.start)
            assert steps(await early) == steps(await late) == {"a": 4, "b": 4}
            assert (await late).quorum_id >= before.quorum_id


async def test_an_outage_past_the_deadline_is_named_and_settings_follow_it(tmp_path):
    redis = RedisServer(tmp_path)
    async with instance("job", redis, min_replicas=2) as ours:
        with pytest.raises(grpc.aio.AioRpcError, match=f"Redis at .*{redis.port}") as raised:
            await ours.caller.ask("gone", timeout_s=3)
        assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED

        first = ours.caller.ask("a")
        with contextlib.ExitStack() as stack:
            await asyncio.to_thread(stack.enter_context, redis)
            await until_outage(ours, present=False)
            await eventually(lambda: ours.service.read_all(lambda job, _: job.name))
            await ours.until_asking("a")
            assert steps(await ours.caller.ask("b")) == steps(await first) == {"a": 0, "b": 0}


async def test_an_instance_that_is_stopping_answers_the_calls_that_it_holds(shared_redis, job):
    async with instance(job, shared_redis, min_replicas=2) as staying, instance(job, shared_redis) as leaving:
        port = free_port()
        front = torchft_front(leaving.service, host=HOST, port=port, job=job, settings=SettingsUpdate())
        await front.__aenter__()
        async with Caller(port) as caller:
            held = caller.ask("a")
            await staying.until_asking("a")
            leaving.service.drain()
            stopped = asyncio.create_task(front.__aexit__(None, None, None))

            async def told_to_go():
                return caller.channel.get_state() != grpc.ChannelConnectivity.READY

            await eventually(told_to_go)
            assert steps(await staying.caller.ask("b")) == steps(await held) == {"a": 0, "b": 0}
            await stopped


async def test_ids_rise_across_a_restart_with_an_empty_store():
    ids = []
    for step in range(3):
        async with instance() as ours:
            ids += [(await ours.caller.round(a=step, commit_failures=failures)).quorum_id for failures in range(3)]
    assert ids == sorted(set(ids))
