"""The same seeded histories go to torchft's lighthouse and to ours, and the quorums must agree."""

import asyncio
import itertools
import random
import re
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support import torchfts
from tests.support.waiting import eventually
from tests.torchft.fronts import HOST, Caller, instance

SEEDS = range(6)
ROUNDS = 25
DEATHS = 3  # Each costs a heartbeat timeout.
HEARTBEAT_TIMEOUT_S = 3
MIN_REPLICAS = 2


async def play(seed, caller, until_asking):
    """Trainers join, die, fail to commit or to heal, and shut newcomers out. Returns the quorums that they got."""
    chance, numbers, deaths = random.Random(seed), itertools.count(), DEATHS
    members, waiting, quorums = {}, {}, []

    async def start():
        name = f"{chance.choice('abZé')}{next(numbers)}:{chance.getrandbits(32):08x}"
        await caller.keep_alive(name)
        addresses = {"address": f"http://{HOST}:{chance.randrange(1, 1000)}", "store_address": f"store-{name}"}
        return name, {**addresses, "step": 0, "world_size": chance.randrange(9), "data": f'{{"seed": {seed}}}'}

    members.update([await start() for _ in range(chance.randint(3, 5))])
    for _ in range(ROUNDS):
        if quorums and chance.random() < 0.25:
            name, fields = await start()
            waiting[name] = (fields, caller.ask(name, **fields))
        if quorums and deaths and len(members) > MIN_REPLICAS and chance.random() < 0.2:
            # Losing every copy of the newest state is where the two differ on purpose.
            victim = chance.choice(sorted(members, key=lambda name: members[name]["step"])[:-1])
            await caller.silence(victim)
            del members[victim]
            deaths -= 1
        await until_asking(*waiting)

        shrinker = chance.choice(list(members)) if chance.random() < 0.2 else None
        calls = [caller.ask(name, **fields, shrink_only=name == shrinker) for name, fields in members.items()]
        quorum, *others = await asyncio.gather(*calls)
        for member in quorum.participants:
            if member.replica_id in waiting:
                members[member.replica_id], call = waiting.pop(member.replica_id)
                others.append(await call)
        assert all(other == quorum for other in others)
        quorums.append(quorum)

        top, troubled = max(member.step for member in quorum.participants), chance.random() < 0.3
        for fields in members.values():
            if troubled and chance.random() < 0.5:
                failures = fields.get("commit_failures", 0) + 1
                fields.update(step=chance.choice([fields["step"], top]), commit_failures=failures)
            else:
                fields.update(step=top + 1, commit_failures=0)
    for _, call in waiting.values():
        call.cancel()
    return quorums


async def on_ours(seed, job, redis):
    settings = {"min_replicas": MIN_REPLICAS, "join_timeout_s": 600, "heartbeat_timeout_s": HEARTBEAT_TIMEOUT_S}
    async with instance(f"{job}-{seed}", redis, **settings) as ours:
        return await play(seed, ours.caller, ours.until_asking)


async def on_torchft(seed, server):
    port = urlsplit(server.address()).port
    async with Caller(port) as caller, httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as http:

        async def until_asking(*names):
            async def counted():
                page = (await http.get(f"http://{HOST}:{port}/status")).text
                return int(re.search(r"\[(\d+)\D+\d+ participants healthy", page.replace("&#x2f;", "/"))[1]) == len(
                    names
                )

            await eventually(counted, f"{names} to be asking")

        return await play(seed, caller, until_asking)


def comparable(quorums):
    """Ids differ by design, so only their order is compared."""
    ids = sorted({quorum.quorum_id for quorum in quorums})
    return [(ids.index(quorum.quorum_id), list(quorum.participants)) for quorum in quorums]


@pytest.mark.parametrize("version", torchfts.VERSIONS)
def test_both_lighthouses_form_the_same_quorums(shared_redis, job, version):
    torchfts.run(version, compare, job, shared_redis.url)


async def compare(job, redis_url):
    from torchft.coordination import LighthouseServer

    servers = [LighthouseServer(f"{HOST}:0", MIN_REPLICAS, 600_000, 100, HEARTBEAT_TIMEOUT_S * 1000) for _ in SEEDS]
    try:
        theirs, ours = await asyncio.gather(
            asyncio.gather(*map(on_torchft, SEEDS, servers)),
            asyncio.gather(*(on_ours(seed, job, SimpleNamespace(url=redis_url)) for seed in SEEDS)),
        )
    finally:
        for server in servers:
            server.shutdown()
    for seed in SEEDS:
        assert comparable(ours[seed]) == comparable(theirs[seed]), f"seed {seed}"

    pairs = [pair for history in theirs for pair in itertools.pairwise(history)]
    assert {-1, 0, 1} <= {len(after.participants) - len(before.participants) for before, after in pairs}
    members = [member for _, quorum in pairs for member in quorum.participants]
    assert any(member.shrink_only for member in members)
    assert any(member.commit_failures for member in members)
