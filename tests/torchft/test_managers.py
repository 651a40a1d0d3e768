"""Unmodified torchft trainers against `lighthouse serve`."""

import asyncio
import contextlib

import pytest

from lighthouse.core.model.settings import SettingsUpdate
from tests.support import torchfts
from tests.support.servers import LighthouseServer, RedisServer, free_port
from tests.torchft.fronts import instance
from tests.torchft.trainers import Trainer, TrainerProcess

JOB = "migrated"


def serve(directory, port, *flags, **options):
    return LighthouseServer(directory, "--torchft-port", str(port), "--torchft-job", JOB, *flags, **options)


def assert_same_weights(*trainers):
    """Steps that several committed in one quorum left them equal, and each trainer shared some step."""
    seen = {}
    for trainer in trainers:
        for commit in trainer.commits():
            seen.setdefault((commit["quorum_id"], commit["step"]), {})[trainer] = commit["weights"]
    shared = [weights for weights in seen.values() if len(weights) > 1]
    assert {trainer for weights in shared for trainer in weights} == set(trainers)
    assert all(len({tuple(each) for each in weights.values()}) == 1 for weights in shared)


@pytest.mark.parametrize("version", torchfts.VERSIONS)
def test_a_kill_a_heal_and_a_redis_restart_over_two_instances(tmp_path, version):
    ports, flags = [free_port(), free_port()], ["--min_replicas", "2", "--heartbeat_timeout_ms", "3000"]
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(RedisServer(tmp_path, persistent=True))
        one, other = (stack.enter_context(serve(tmp_path, port, *flags, redis_url=redis.url)) for port in ports)
        a, b, c = (stack.enter_context(TrainerProcess(tmp_path, name, ports[name == "b"], version)) for name in "abc")
        a.trains_with(3)

        (victim,) = (each["replica_id"] for each in one.status(JOB)["replicas"] if each["replica_id"][0] == "c")
        other.http.post(f"/v1/jobs/{JOB}/kill", json={"replica_id": victim}).raise_for_status()
        c.process.join(60)
        assert c.process.exitcode not in (None, 0)  # torchft exits with 1, unless its own threads crash it first.
        before = a.trains_with(2)

        d = stack.enter_context(TrainerProcess(tmp_path, "d", ports[1], version))
        d.trains_with(3)
        assert d.commits()[0]["step"] > before["step"]

        redis.restart()
        for trainer in (a, b, d):
            trainer.trains_with(3)
        assert_same_weights(a, b, c, d)
        assert f'"{JOB}"' in one.http.get("/metrics").text
        assert not one.events(JOB, "progress_lost")


def test_trainers_with_retries_outlive_a_restart_with_an_empty_store(tmp_path):
    port = free_port()
    with (
        serve(tmp_path, port, "--min_replicas", "2", founding_delay_s=1) as server,
        TrainerProcess(tmp_path, "a", port, quorum_retries=100) as a,
        TrainerProcess(tmp_path, "b", port, quorum_retries=100) as b,
    ):
        before = a.trains_with(2)
        server.restart()
        after = a.trains_with(2)
        b.trains_with(2)
        assert after["quorum_id"] > before["quorum_id"]
        assert after["step"] > before["step"]
        assert server.status(JOB)["settings"]["min_replicas"] == 2
        assert_same_weights(a, b)


@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_replica_that_committed_a_step_alone_heals_at_the_same_step(asynchronous):
    """With an asynchronous quorum, the healer does not count, so no step commits until it is known to have healed."""
    torchfts.run(torchfts.RELEASE, heal_at_the_same_step, asynchronous)


async def heal_at_the_same_step(asynchronous):
    async def step(*trainers, failing=()):
        await asyncio.gather(*(asyncio.to_thread(trainer.step, trainer in failing) for trainer in trainers))

    async with instance(min_replicas=3, heartbeat_timeout_s=600) as ours:
        options = {"lighthouse_addr": ours.url, "min_replica_size": 2, "use_async_quorum": asynchronous}
        a, b, c = [await asyncio.to_thread(Trainer, name, **options) for name in "abc"]
        try:
            for _ in range(3):
                await step(a, b, c)
            await step(a, b, c, failing=(b, c))

            async def only(first, second):
                """The quorum forms without the third, which is hung."""
                calls = asyncio.create_task(step(first, second))
                while len(await ours.service.read("job", lambda job, _: set(job.asks))) < 2:
                    await asyncio.sleep(0.02)
                await ours.service.configure("job", SettingsUpdate(min_replicas=2, join_timeout_s=0))
                await calls
                await ours.service.configure("job", SettingsUpdate(join_timeout_s=600))

            await only(b, c)
            forked = a.manager.current_step()
            assert b.manager.current_step() == forked
            assert a.weights() != b.weights()

            await only(a, b)
            for _ in range(3):
                await step(a, b)
            assert a.manager.current_step() == b.manager.current_step() > forked
            assert a.weights() == b.weights()
        finally:
            for trainer in (a, b, c):
                await asyncio.to_thread(trainer.manager.shutdown)
