"""A replica's contact with the lighthouse: calls that are tried again, heartbeats, and the stream."""

import contextlib
import itertools

from lighthouse.core.model.calls import Heartbeat, Leave, QuorumRequest
from lighthouse.core.model.errors import Refusal
from lighthouse.core.rules.quorum import Wait
from lighthouse_client.messages import Signal
from lighthouse_client.protocol.ballot import Stop
from lighthouse_client.protocol.trainer import VERSION
from tests.simulation.clock import settle
from tests.simulation.servers import JOB, call

POLL_S = 2.0
ORDERS = {"drain": Stop.DRAINED, "preempt": Stop.PREEMPTED, "preempt_job": Stop.JOB_PREEMPTED}


class Link:
    def __init__(self, process):
        self.process, self.world, self.loop = process, process.world, process.world.loop
        self.signal, self.memory, self.sequence = None, {}, itertools.count(1)
        self.progress, self.healing, self.blocked_since = 0, False, None
        self.started, self.silent, self.poked, self.failures = False, False, None, 0

    async def configure(self):
        while not await self._call(lambda service: service.configure(JOB, self.world.settings), 1):
            pass

    async def ask(self, action):
        """Yields why the lighthouse has the replica wait, or None if it could not be reached, and at last a quorum."""
        if not self.started:
            self.started = True
            self.process.tasks += [self.world.spawn(self._beat()), self.world.spawn(self._listen())]
        fields = self._fields()
        body = QuorumRequest(
            **fields,
            request_id=f"{self.process.incarnation}.{fields['sequence']}",
            protocol=VERSION,
            group_size=len(self.process.ranks),
            diverged=action.diverged,
            init_sync=action.init_sync,
            one_source=action.one_source,
            target_step=action.target,
            commit_failures=action.commit_failures,
            heal_failures=action.heal_failures,
            timeout_s=POLL_S,
        )
        while True:
            outcome = await self._call(lambda service: service.quorum(JOB, body), POLL_S + 1, held=True)
            if outcome is None or isinstance(outcome, Wait):
                yield outcome and outcome.code
                continue
            quorum = outcome.result(self.process.name)
            self.memory.update(last_quorum_id=quorum.quorum_id, last_world_size=quorum.replica_world_size)
            yield quorum

    async def leave(self, action):
        if self.started and not self.silent:
            self.silent = True
            fields = {name: value for name, value in self._fields().items() if name in Leave.model_fields}
            body = Leave(**fields, announced=action.announced, finished=action.finished, early=action.for_good)
            with contextlib.suppress(Refusal):
                await call(self.process, lambda service: service.leave(JOB, body), 1)

    def poke(self):
        if self.poked:
            settle(self.poked, None)

    def check_seats(self):
        for rank in self.process.ranks:
            if self.signal and rank.seat and self.signal.ends(rank.seat.group.quorum_id):
                rank.seat.abort()

    def _fields(self):
        (quorum_id, step), has_state = self.process.ranks[0].trainer.offer
        return {
            **self.memory,
            "replica_id": self.process.name,
            "incarnation": self.process.incarnation,
            "sequence": next(self.sequence),
            "step": step,
            "committed_quorum_id": quorum_id,
            "has_state": has_state,
        }

    def _heartbeat(self):
        seat = self.process.ranks[0].seat
        return Heartbeat(
            **self._fields(),
            progress=self.progress,
            healing=self.healing,
            blocked_s=0 if self.blocked_since is None else max(self.loop.time() - self.blocked_since, 0.001),
            failed_quorum_id=seat.group.quorum_id if seat and seat.failed else None,
        )

    async def _call(self, make, timeout_s, held=False):
        """None if it should be tried again."""
        try:
            answer, self.failures = await call(self.process, make, timeout_s, held=held), 0
            return answer
        except Refusal as refusal:
            self.failures += 1
            if refusal.code == "superseded":
                self.process.exit()
            elif refusal.code not in ("unavailable", "draining", "unknown_job"):
                raise
            await self.loop.sleep(self.world.chance.uniform(0.02, 0.1 if self.failures < 3 else 0.5))
        finally:
            await self.process.awake()

    async def _beat(self):
        while not self.silent:
            body, self.poked = self._heartbeat(), self.loop.create_future()
            if signal := await self._call(lambda service, body=body: service.heartbeat(JOB, body), 0.75):
                self._hear(signal)
                interval_s = signal.job.heartbeat_timeout_s / self.world.job.heartbeats
                self.loop.call_later(interval_s, settle, self.poked, None)
                await self.poked
                await self.process.awake()

    async def _listen(self):
        async def relay(service, body):
            async with service.stream(JOB, body) as stream:
                while stream.ended is None:
                    stream.changed.clear()
                    if not self.process.cuts:
                        self.loop.call_later(self.world.latency_s(), self._hear, stream.signal)
                    await stream.changed.wait()
                raise stream.ended

        while not self.silent:
            body = self._heartbeat()
            await self._call(lambda service, body=body: relay(service, body), 600, held=True)

    def _hear(self, signal):
        process, job = self.process, signal.job
        if process.freezes or not process.alive or (self.signal and signal.as_of_ms < self.signal.as_of_ms):
            return
        self.signal = Signal(signal.as_of_ms, job.quorum_id, job.wanted, job.broken, 0, 0, 0, None, None, False)
        if job.memo:
            self.memory["memo"] = job.memo
        if signal.order in ORDERS:
            process.request_stop(ORDERS[signal.order])
        self.check_seats()
