"""A real Redis Cluster of three masters, one of which has a replica."""

import asyncio
import contextlib

import pytest
from redis.crc import key_slot

from tests.service.callers import beat, configure, refusal, request, roles, until
from tests.service.test_redis import ACL, hints_arrive
from tests.support.servers import RedisServer, free_port
from tests.support.waiting import eventually, wait_until

BOUNDS = (0, 5461, 10_923, 16_384)
JOBS = [f"job {number}" for number in range(9)]


def slot_of(job):
    return key_slot(job.replace(" ", "%20").encode())


def master_of(job):
    return sum(slot_of(job) >= bound for bound in BOUNDS[1:])


class Node(RedisServer):
    def __init__(self, directory):
        self.bus_port = free_port()
        options = ["--cluster-enabled", "yes", "--cluster-node-timeout", "2000", "--cluster-port", str(self.bus_port)]
        options += ["--cluster-config-file", f"{self.bus_port}.conf", "--cluster-replica-validity-factor", "0"]
        options += ["--repl-diskless-sync-delay", "0", "--user", "least", "on", ">s3cret", *ACL.split()]
        super().__init__(directory, *options)

    def do(self, *command):
        with self.client() as client:
            return client.execute_command(*command)


@pytest.fixture
def nodes(tmp_path):
    """The last is the replica of the first."""
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Node(tmp_path)) for _ in range(4)]
        for number, node in enumerate(nodes[:3]):
            node.do("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            node.do("CLUSTER", "ADDSLOTSRANGE", BOUNDS[number], BOUNDS[number + 1] - 1)
        for node in nodes:
            for other in nodes:
                node.do("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
        wait_until(lambda: all(b"cluster_state:ok" in node.do("CLUSTER", "INFO") for node in nodes), "the cluster")
        nodes[3].do("CLUSTER", "REPLICATE", nodes[0].do("CLUSTER", "MYID"))
        wait_until(lambda: nodes[3].do("INFO", "replication")["master_link_status"] == "up", "replication")
        wait_until(lambda: all(b"slave" in node.do("CLUSTER", "NODES") for node in nodes), "all to know the replica")
        yield nodes


async def served(service, job, step):
    async def answered():
        return await refusal(service.heartbeat(job, beat("a", step))) is None

    await eventually(answered, f"{job} to be served")


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_jobs_outlast_a_move_of_their_slot_and_a_failover(start, stack, nodes, fault):
    url = f"redis+cluster://least:s3cret@127.0.0.1:{free_port()},127.0.0.1:{nodes[0].port}"
    one, other = await start(url), await start(url)
    await until(lambda: not one.outage and not other.outage)
    assert {master_of(job) for job in JOBS} == {0, 1, 2}
    before = {}
    for job in JOBS:
        await configure(one, job, min_replicas=2)
        plan, _ = await asyncio.gather(one.quorum(job, request("a", 5)), other.quorum(job, request("b", 5)))
        before[job] = plan.quorum.quorum_id
    assert await other.store.jobs() == JOBS
    for node in nodes[:3]:
        assert "must start with redis+cluster://" in (await start(node.url)).outage

    moved = next(job for job in JOBS if master_of(job) == 1)
    slot, source, target = slot_of(moved), nodes[1], nodes[2]
    target.do("CLUSTER", "SETSLOT", slot, "IMPORTING", source.do("CLUSTER", "MYID"))
    source.do("CLUSTER", "SETSLOT", slot, "MIGRATING", target.do("CLUSTER", "MYID"))
    keys = source.do("CLUSTER", "GETKEYSINSLOT", slot, 10)
    source.do("MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "KEYS", *keys)
    await served(one, moved, 5)
    for node in (target, source, nodes[0]):
        node.do("CLUSTER", "SETSLOT", slot, "NODE", target.do("CLUSTER", "MYID"))
    await served(other, moved, 5)

    getattr(nodes[0], fault)()  # It is also the only live node that the URL names.
    await until(lambda: nodes[3].do("INFO", "replication")["role"] == "master", "the failover")
    for job in JOBS:
        for service in (one, other):
            await served(service, job, 6)
        assert await roles(other, job) == {"a": "training", "b": "training"}
        calls = (
            service.quorum(job, request(name, 6, commit_failures=1)) for service, name in ((one, "a"), (other, "b"))
        )
        assert {plan.quorum.quorum_id > before[job] for plan in await asyncio.gather(*calls)} == {True}
    if fault == "kill":
        await hints_arrive(f"redis+cluster://least:s3cret@127.0.0.1:{nodes[1].port}", stack, JOBS)
