"""What every `Store` promises."""

import asyncio
import contextlib

import pytest

from lighthouse.store import rows
from lighthouse.store.base import LOG_BYTES, LOG_ENTRIES, Turn, Write
from tests.support.waiting import eventually

HOUR_MS = 3_600_000


@pytest.fixture
def stores(connect, stack):
    stores = [connect() for _ in range(3)]
    for store in stores:
        stack.push_async_callback(store.close)
    return stores


@pytest.fixture
def store(stores):
    return stores[0]


async def put(store, cursor, lines, job="job", ttl_ms=HOUR_MS, promise_ms=HOUR_MS, **options):
    return await store.sync(job, cursor, Write(lines, ttl_ms, **options), promise_ms)


async def get(store, cursor="", job="job", promise_ms=HOUR_MS):
    return await store.sync(job, cursor, None, promise_ms)


async def content(store, job="job"):
    synced = await get(store, job=job)
    assert synced.whole
    return dict(rows.split(synced.missed))


async def clock_passes(store, time_ms):
    async def passed():
        return (await get(store, job="clock")).now_ms > time_ms

    await eventually(passed)


async def test_reading_an_absent_job_creates_nothing(store):
    synced = await get(store)
    assert (synced.written, synced.cursor, synced.whole, synced.missed) == (False, "", True, b"")
    assert await store.jobs() == []


async def test_rows_are_set_replaced_and_deleted(store):
    first = await put(store, "", b"a\t1\nb\t2\n")
    second = await put(store, first.cursor, b"a\t\nb\t3\nc\t\xff \r\x00\n")
    assert first.written and second.written and second.missed == b""
    assert await content(store) == {b"b": b"3", b"c": b"\xff \r\x00"}


async def test_a_reader_gets_what_it_missed_in_order(store):
    first = latest = await put(store, "", b"a\t1\n")
    for lines in (b"a\t2\n", b"a\t\nb\t1\n"):
        latest = await put(store, latest.cursor, lines)
    synced = await get(store, first.cursor)
    assert (synced.whole, synced.missed, synced.cursor) == (False, b"a\t2\na\t\nb\t1\n", latest.cursor)
    assert (await get(store, latest.cursor)).missed == b""


@pytest.mark.parametrize("guarded", [True, False])
async def test_a_guarded_write_makes_every_other_stale(store, guarded):
    base = await put(store, "", b"a\t1\n")
    await put(store, base.cursor, b"a\t2\n")
    lost = await put(store, base.cursor, b"a\t3\n", guarded=guarded)
    assert (lost.written, lost.missed) == (False, b"a\t2\n")
    assert await content(store) == {b"a": b"2"}
    assert (await put(store, lost.cursor, b"a\t3\n", guarded=guarded)).written


async def test_an_unguarded_write_makes_none_stale(store):
    base = await put(store, "", b"a\t1\n")
    await put(store, base.cursor, b"b\t1\n", guarded=False)
    synced = await put(store, base.cursor, b"a\t2\n")
    assert (synced.written, synced.missed) == (True, b"b\t1\n")


async def test_a_timely_write_is_refused_if_it_has_missed_another_and_its_cursor_is_old(store):
    base = await put(store, "", b"a\t1\n")
    await clock_passes(store, base.now_ms + 20)
    newer = await put(store, base.cursor, b"a\t2\n", guarded=False, timely=True, promise_ms=10)
    late = await put(store, base.cursor, b"a\t3\n", guarded=False, timely=True, promise_ms=10)
    assert (newer.written, late.written, late.missed) == (True, False, b"a\t2\n")
    assert (await put(store, base.cursor, b"a\t4\n", guarded=False, timely=True)).written
    assert (await put(store, base.cursor, b"a\t5\n", guarded=False, promise_ms=10)).written


async def test_one_of_many_racing_founders_wins(stores):
    outcomes = await asyncio.gather(*(put(stores[n % 3], "", b"a\t%d\n" % n) for n in range(60)))
    [winner] = [n for n, synced in enumerate(outcomes) if synced.written]
    assert {synced.missed for synced in outcomes if not synced.written} == {b"a\t%d\n" % winner}


@pytest.mark.parametrize("cursor", ["1:1.1", "2:1.1", "9:1.1"])
async def test_a_cursor_from_lost_writes_gets_the_whole_job(store, cursor):
    await put(store, (await put(store, "", b"a\t1\n")).cursor, b"a\t2\n")
    synced = await put(store, cursor, b"a\t3\n")
    assert (synced.written, synced.whole, synced.missed) == (False, True, b"a\t2\n")


async def test_a_change_to_a_lost_job_is_not_taken_for_the_whole(store):
    synced = await put(store, "7:1.1", b"a\t1\n")
    assert (synced.written, synced.whole, synced.cursor) == (False, True, "")
    assert await store.jobs() == []


@pytest.mark.parametrize(("writes", "size"), [(LOG_ENTRIES, 1), (5, LOG_BYTES // 4)], ids=["entries", "bytes"])
async def test_the_log_is_bounded(store, writes, size):
    cursors = [(await put(store, "", b"a\t1\n")).cursor]
    for _ in range(writes):
        cursors.append((await put(store, cursors[-1], b"b\t%b\n" % (b"x" * size))).cursor)
    assert (await get(store, cursors[0])).whole
    assert not (await get(store, cursors[-3])).whole


async def test_one_write_holds_many_rows(store):
    first = await put(store, "", b"".join(b"%d\tx\n" % n for n in range(20_000)))
    await put(store, first.cursor, b"".join(b"%d\t\n" % n for n in range(1, 20_000)))
    assert await content(store) == {b"0": b"x"}


async def test_odd_names_are_separate_jobs(store):
    names = ["a", "A", "a b", "a%20b", "a+b", "{a}", "a}:rows", "*", "[a]?", "a:b", "ジョブ", "\\", "%2F", "x" * 256]
    for name in names:
        assert (await put(store, "", b"name\t%b\n" % name.encode(), job=name)).written
    assert sorted(await store.jobs()) == sorted(names)
    for name in names:
        assert await content(store, name) == {b"name": name.encode()}


async def test_a_job_without_rows_is_not_listed_but_its_deletion_can_be_read(store):
    first = await put(store, "", b"a\t1\n")
    await put(store, first.cursor, b"a\t\n")
    assert await store.jobs() == []
    assert (await get(store, first.cursor)).missed == b"a\t\n"


async def test_a_job_expires(store):
    written = await put(store, "", b"a\t1\n", ttl_ms=20)
    await clock_passes(store, written.now_ms + 100)
    assert (await get(store, written.cursor)).cursor == ""
    assert await store.jobs() == []


async def test_a_broken_promise_marks_an_outage(store):
    first = await put(store, "", b"a\t1\n")
    kept = await get(store, first.cursor, promise_ms=1)
    await clock_passes(store, kept.now_ms + 1)
    late = await get(store, first.cursor)
    assert (kept.resumed_ms, late.resumed_ms) == (0, late.now_ms)
    assert (await get(store, first.cursor)).resumed_ms == late.now_ms


async def test_a_restored_job_has_just_had_an_outage(store):
    synced = await put(store, "", b"a\t1\n", restores=True)
    assert synced.resumed_ms == synced.now_ms


async def test_all_agree_on_when_the_store_was_born(stores):
    born_ms = await stores[0].born_ms()
    await clock_passes(stores[0], born_ms)
    assert await stores[1].born_ms() == born_ms


async def test_hints_come_only_from_others_and_only_on_request(stores):
    listener, other, _ = stores
    heard = []

    async def listen():
        async for job in listener.hints():
            heard.append(job)

    async def announce(store, job, hint=True):
        await put(store, (await get(store, job=job)).cursor, b"a\t1\n", job=job, hint=hint)
        return job in heard

    task = asyncio.create_task(listen())
    await eventually(lambda: announce(other, "first"))
    await announce(listener, "own")
    await announce(other, "quiet", hint=False)
    await eventually(lambda: announce(other, "läst one"))
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    assert set(heard) == {"first", "läst one"}


async def lose_a_race(store, cursor, since_ms, length_ms=HOUR_MS):
    synced = await put(store, cursor, b"a\tlate\n", turn=Turn(since_ms, length_ms))
    assert not synced.written
    return synced


@pytest.fixture
async def stale(store):
    base = await put(store, "", b"a\t1\n")
    await put(store, base.cursor, b"a\t2\n")
    return base.cursor


async def test_a_turn_defers_guarded_writes_until_its_holder_has_written(stores, stale):
    quick, slow, _ = stores
    cursor = (await lose_a_race(slow, stale, 100)).cursor
    held_up = await put(quick, cursor, b"a\t3\n")
    assert (held_up.written, held_up.deferred) == (False, True)
    assert (await put(quick, cursor, b"b\t1\n", guarded=False)).written
    won = await put(slow, cursor, b"a\t4\n")
    assert won.written and (await put(quick, won.cursor, b"a\t5\n")).written


async def test_the_turn_goes_to_whoever_has_waited_longest(stores, stale):
    assert not (await lose_a_race(stores[0], stale, 200)).deferred
    assert not (await lose_a_race(stores[1], stale, 100)).deferred
    refused = await lose_a_race(stores[2], stale, 150)
    assert refused.deferred
    assert [(await put(stores[n], refused.cursor, b"a\t3\n")).written for n in (0, 2, 1)] == [False, False, True]


@pytest.mark.parametrize("holder_dies", [True, False])
async def test_an_unused_turn_ends(stores, stale, holder_dies):
    quick, slow, _ = stores
    claimed = await lose_a_race(slow, stale, 100, 10 if holder_dies else HOUR_MS)
    await (clock_passes(quick, claimed.now_ms + 10) if holder_dies else get(slow, claimed.cursor))
    assert (await put(quick, claimed.cursor, b"a\t3\n")).written
