"""A member that committed steps which the job then did again must heal, whatever its step says."""

import asyncio
import contextlib

from lighthouse.core.model.settings import SettingsUpdate
from tests.torchft.fronts import instance, steps


@contextlib.asynccontextmanager
async def job_without_a(a_step):
    """`a` is cut off, and `b` redoes step 11 without it. Then `a` returns with a history of its own."""
    async with instance(heartbeat_timeout_s=600) as ours:
        await ours.caller.round(a=9, b=9)
        await ours.caller.round(a=10, b=10)
        await ours.service.configure("job", SettingsUpdate(join_timeout_s=0))
        assert steps(await ours.caller.ask("b", 10, commit_failures=1)) == {"b": 10}
        await ours.service.configure("job", SettingsUpdate(join_timeout_s=600))

        async def meet(a, b, commit_failures=0):
            call = ours.caller.ask("a", a, commit_failures=commit_failures)
            await ours.until_asking("a")
            other = ours.caller.ask("b", b, commit_failures=commit_failures)
            quorums = await asyncio.gather(call, other)
            assert quorums[0] == quorums[1]
            return steps(quorums[0])

        assert await meet(a_step, 11) == {"a": 10, "b": 11}
        yield meet


async def test_the_next_commit_shows_that_it_has_healed():
    async with job_without_a(11) as meet:
        assert await meet(12, 12) == {"a": 12, "b": 12}


async def test_a_retry_after_a_lost_answer_is_no_sign_of_a_heal():
    async with job_without_a(11) as meet:
        assert await meet(11, 11) == {"a": 10, "b": 11}


async def test_a_heal_that_no_commit_follows_is_done_again_so_that_it_shows():
    async with job_without_a(11) as meet:
        assert await meet(11, 11, commit_failures=1) == {"a": 9, "b": 10}
        assert await meet(11, 11, commit_failures=2) == {"a": 9, "b": 10}  # That heal failed.
        assert await meet(10, 11, commit_failures=3) == {"a": 10, "b": 11}
        assert await meet(11, 11, commit_failures=4) == {"a": 11, "b": 11}


async def test_a_longer_history_loses_too_even_when_its_heal_fails():
    async with job_without_a(15) as meet:
        assert await meet(15, 11, commit_failures=1) == {"a": 10, "b": 11}
        assert await meet(11, 11, commit_failures=2) == {"a": 11, "b": 11}


async def test_after_a_reset_an_old_member_heals_from_one_at_step_0():
    async with instance(heartbeat_timeout_s=600) as ours:
        await ours.caller.round(old=0)
        await ours.caller.round(old=1)
        await ours.service.reset("job")
        assert steps(await ours.caller.round(old=2, new=0)) == {"new": 0, "old": -1}
