"""Our front inside the test's event loop, and a caller that can send every field of the protocol."""

import asyncio
import contextlib
from dataclasses import dataclass

import grpc

from lighthouse.api.torchft import TorchftFront, torchft_front, wire
from lighthouse.core.model.job import Policy
from lighthouse.core.model.settings import SettingsUpdate
from lighthouse.core.views import status
from lighthouse.service.service import Service
from lighthouse.store.memory import MemoryStore
from lighthouse.store.redis import RedisStore
from tests.support.servers import free_port
from tests.support.waiting import eventually

HOST = "127.0.0.1"


class Caller:
    def __init__(self, port):
        self.channel = grpc.aio.insecure_channel(f"{HOST}:{port}", [("grpc.use_local_subchannel_pool", 1)])
        self._beating = {}

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        for replica_id in list(self._beating):
            await self.silence(replica_id)
        await self.channel.close()

    def send(self, method, body, timeout_s=60):
        return self.channel.unary_unary(f"/{wire.LIGHTHOUSE_SERVICE}/{method}")(body, timeout=timeout_s)

    def ask(self, replica_id, step=0, timeout_s=60, **fields):
        """Starts the call, and returns the task that waits for its quorum."""
        request = wire.QuorumRequest(requester={"replica_id": replica_id, "step": step, **fields})

        async def quorum():
            body = await self.send("Quorum", request.SerializeToString(), timeout_s)
            return wire.QuorumResponse.FromString(body).quorum

        return asyncio.create_task(quorum())

    async def round(self, commit_failures=0, **steps):
        """These replicas ask together. All must get the same quorum."""
        for replica_id in steps:
            await self.heartbeat(replica_id)
        calls = [self.ask(name, step, commit_failures=commit_failures) for name, step in steps.items()]
        first, *others = await asyncio.gather(*calls)
        assert all(other == first for other in others)
        return first

    async def heartbeat(self, replica_id):
        await self.send("Heartbeat", wire.HeartbeatRequest(replica_id=replica_id).SerializeToString())

    async def keep_alive(self, replica_id):
        async def beat():
            while True:
                await asyncio.sleep(0.1)
                await self.heartbeat(replica_id)

        await self.heartbeat(replica_id)
        self._beating[replica_id] = asyncio.create_task(beat())

    async def silence(self, replica_id):
        task = self._beating.pop(replica_id)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@dataclass
class Instance:
    service: Service
    front: TorchftFront
    port: int
    caller: Caller

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    async def status(self):
        return await self.service.read(self.front.job, lambda job, now_ms: status.status(job, now_ms, 100))

    async def replica(self, replica_id):
        return next((each for each in (await self.status()).replicas if each.replica_id == replica_id), None)

    async def until_role(self, replica_id, *roles):
        async def has_role():
            replica = await self.replica(replica_id)
            return replica and replica.role in roles

        await eventually(has_role, f"{replica_id} to be {roles}")

    async def until_asking(self, *replica_ids):
        await eventually(lambda: self.service.read(self.front.job, lambda job, _: job.asks.keys() == {*replica_ids}))


@contextlib.asynccontextmanager
async def instance(job="job", redis=None, **settings):
    port, store = free_port(), RedisStore(redis.url) if redis else MemoryStore()
    async with (
        Service(store, Policy(founding_delay_s=0)) as service,
        torchft_front(service, host=HOST, port=port, job=job, settings=SettingsUpdate(**settings)) as front,
        Caller(port) as caller,
    ):
        yield Instance(service, front, port, caller)


def steps(quorum):
    return {member.replica_id: member.step for member in quorum.participants}
