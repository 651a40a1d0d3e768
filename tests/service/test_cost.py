"""An instance's work follows its calls. Time is simulated, and the work is counted in calls to the store."""

import asyncio
import contextlib

from lighthouse.core.views import status
from lighthouse.service.service import Service
from lighthouse.store.base import JobDamaged, Write
from lighthouse.store.memory import Memory, MemoryStore
from lighthouse.store.redis import RedisStore
from tests.service.callers import Link, beat, configure, roles
from tests.simulation.clock import VirtualLoop

JOBS = [f"job {number}" for number in range(120)]


def on_two_instances(story):
    async def run():
        memory = Memory(loop.now_ms)
        async with contextlib.AsyncExitStack() as stack:
            await story(*[await stack.enter_async_context(Service(Link(MemoryStore(memory)))) for _ in range(2)])

    loop = VirtualLoop()
    loop.run_until_complete(run())


async def beat_for(service, seconds, jobs=JOBS):
    for _ in range(seconds):
        await asyncio.gather(asyncio.sleep(1), *(service.heartbeat(job, beat("a")) for job in jobs))


def test_a_heartbeat_costs_one_call_to_the_store_and_a_listing_none():
    async def story(busy, bystander):
        await beat_for(busy, 15)
        busy.store.syncs = bystander.store.syncs = 0
        await beat_for(busy, 30)
        assert len(await busy.read_all(status.summary)) == len(JOBS)
        assert busy.store.syncs == 30 * len(JOBS)
        assert 0 < bystander.store.syncs <= 4 * len(JOBS)

    on_two_instances(story)


def test_other_calls_are_served_all_through_a_listing():
    async def story(busy, bystander):
        await beat_for(busy, 1)
        seen = []
        listing = asyncio.create_task(busy.read_all(lambda job, now_ms: seen.append(job.name)))
        while not listing.done():
            before = len(seen)
            await asyncio.sleep(0)
            assert len(seen) - before <= 4
        assert len(seen) == len(JOBS)

    on_two_instances(story)


def test_deadlines_pass_on_time_and_an_instance_without_callers_takes_over_from_one_that_is_gone():
    async def story(busy, bystander):
        await beat_for(busy, 20, ["silent", "orphaned"])
        await beat_for(busy, 4, ["orphaned"])
        await asyncio.sleep(0.1)
        assert not busy.runners["silent"].job.live

        busy.store.down = True
        await asyncio.sleep(2.5 + 15 + 5.5)  # The last promise, the next look, and a heartbeat timeout.
        assert not bystander.runners["orphaned"].job.live
        assert await roles(bystander, "orphaned") == {"a": "dead"}

    on_two_instances(story)


def test_an_idle_job_costs_a_look_every_15_s():
    async def story(busy, bystander):
        await asyncio.gather(*(configure(busy, job) for job in JOBS))
        await asyncio.sleep(5)
        bystander.store.syncs = 0
        await asyncio.sleep(30)
        assert bystander.store.syncs == 2 * len(JOBS)

    on_two_instances(story)


async def test_calls_of_many_jobs_share_round_trips_to_redis_and_one_fails_alone(stack, empty_redis):
    store = RedisStore(empty_redis.url, timeout_s=30)
    stack.push_async_callback(store.close)
    with empty_redis.client() as client:
        client.set("lighthouse:v1:{damaged}:head", "another program's")
        await store.sync("first", "", None, 1000)
        before = client.info("stats")["total_writes_processed"]
        calls = [store.sync(job, "", Write(f"name\t{job}\n".encode(), 600_000), 1000) for job in ("damaged", *JOBS)]
        damaged, *written = await asyncio.gather(*calls, return_exceptions=True)
        assert client.info("stats")["total_writes_processed"] - before < len(JOBS) / 4
    assert isinstance(damaged, JobDamaged) and all(each.written for each in written)
    read = await asyncio.gather(*(store.sync(job, "", None, 1000) for job in JOBS))
    assert [each.missed for each in read] == [f"name\t{job}\n".encode() for job in JOBS]
