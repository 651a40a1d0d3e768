"""A trainer's process. It keeps to the protocol of `lighthouse_client.training.Replica`, without tensors."""

import asyncio
import contextlib
import itertools

from lighthouse.core.model.calls import Heartbeat, Leave, QuorumRequest
from lighthouse.core.model.errors import Refusal
from lighthouse.core.rules.quorum import Wait
from tests.simulation.clock import settle
from tests.simulation.groups import Broken, Seat, State
from tests.simulation.servers import JOB, call

POLL_S = 2.0


class Process:
    def __init__(self, world, name, incarnation):
        self.world, self.loop, self.name, self.incarnation = world, world.loop, name, incarnation
        self.instance = world.chance.randrange(len(world.instances))
        self.state, self.whole, self.claim, self.void_id = State(), True, None, 0
        self.seat, self.signal, self.memory, self.sequence = None, None, {}, itertools.count(1)
        self.progress, self.healing, self.blocked_since, self.heal_failures = 0, False, None, 0
        self.alive, self.stopping, self.silent, self.poked = True, False, False, None
        # How many faults of each kind are on it. A cut is from the lighthouse, and an isolation from its peers.
        self.freezes = self.hangs = self.cuts = self.isolations = 0
        self.troubled_at = self.loop.time()
        self.tasks = [world.spawn(self._train())]

    @property
    def healthy(self):
        return self.alive and not (self.freezes or self.hangs or self.cuts or self.isolations)

    def exit(self):
        self.alive = False
        if self.seat:
            self.seat.abort()
        for task in self.tasks:
            task.cancel()

    async def blocked(self, future):
        self.blocked_since = self.loop.time()
        try:
            return await future
        finally:
            await self._awake()
            self.blocked_since = None

    async def _awake(self, *, hangs=False):
        while self.alive and (self.freezes or (hangs and self.hangs)):
            await self.world.next_mending()

    def _fields(self):
        state = (self.claim or self.state).id
        return {
            **self.memory,
            "replica_id": self.name,
            "incarnation": self.incarnation,
            "sequence": next(self.sequence),
            "step": state.step,
            "committed_quorum_id": state.quorum_id,
            "has_state": self.whole or self.claim is not None,
        }

    def _heartbeat(self):
        return Heartbeat(
            **self._fields(),
            progress=self.progress,
            healing=self.healing,
            blocked_s=0 if self.blocked_since is None else max(self.loop.time() - self.blocked_since, 0.001),
            failed_quorum_id=self.seat.group.quorum_id if self.seat and self.seat.failed else None,
        )

    async def _call(self, make, timeout_s, held=False):
        """None if it should be tried again."""
        try:
            return await call(self, make, timeout_s, held=held)
        except Refusal as refusal:
            if refusal.code == "superseded":
                self.exit()
            elif refusal.code not in ("unavailable", "draining", "unknown_job"):
                raise
            await asyncio.sleep(self.world.chance.uniform(0.02, 0.3 if self.world.redis.outages else 0.04))
        finally:
            await self._awake()

    def _poke(self):
        if self.poked:
            settle(self.poked, None)

    async def _beat(self):
        while not self.silent:
            body, self.poked = self._heartbeat(), self.loop.create_future()
            if signal := await self._call(lambda service, body=body: service.heartbeat(JOB, body), 0.75):
                self._hear(signal)
                self.loop.call_later(signal.job.heartbeat_interval_s, settle, self.poked, None)
                await self.poked
                await self._awake()

    async def _listen(self):
        async def relay(service, body):
            async with service.stream(JOB, body) as stream:
                while stream.ended is None:
                    stream.changed.clear()
                    if not self.cuts:
                        self.loop.call_later(self.world.latency_s(), self._hear, stream.signal)
                    await stream.changed.wait()
                raise stream.ended

        while not self.silent:
            body = self._heartbeat()
            await self._call(lambda service, body=body: relay(service, body), 600, held=True)

    def _hear(self, signal):
        if self.freezes or not self.alive or (self.signal and signal.as_of_ms < self.signal.as_of_ms):
            return
        self.signal = signal
        if signal.job.memo:
            self.memory["memo"] = signal.job.memo
        if self.seat and not self.seat.failed and self._told(signal.job.broken):
            self.seat.abort()

    def _told(self, flag):
        """Whether the flag is about this process's quorum, or that is over anyway."""
        theirs, ours = self.signal.job.quorum_id, self.seat.group.quorum_id
        return theirs > ours or (theirs == ours and flag)

    async def _train(self):
        while not await self._call(lambda service: service.configure(JOB, self.world.settings), 1):
            pass
        self.tasks += [self.world.spawn(self._beat()), self.world.spawn(self._listen())]
        while result := await self._ask():
            try:
                await self._take_seat(result)
                if await self._steps():
                    break
            except Broken:
                self.healing = False
                self.seat.abort()
        self.silent = True
        fields = {name: value for name, value in self._fields().items() if name in Leave.model_fields}
        with contextlib.suppress(Refusal):
            await call(self, lambda service: service.leave(JOB, Leave(**fields, announced=bool(result))), 1)
        self.exit()

    def _better_on_disk(self):
        saves = [state for state in self.world.disk if state.id.quorum_id > self.void_id]
        newest = max(saves, key=lambda state: state.id, default=None)
        return newest if newest and (not self.whole or newest.id > self.state.id) else None

    async def _ask(self):
        body = None
        while not self.stopping:
            if body is None:
                if self.seat is None or self.claim or not self.whole:
                    self.claim = self._better_on_disk()
                fields = self._fields()
                body = QuorumRequest(
                    **fields,
                    request_id=f"{self.incarnation}.{fields['sequence']}",
                    diverged=self.claim is not None,
                    commit_failures=int(self.seat is not None and self.seat.failed),
                    heal_failures=self.heal_failures,
                    timeout_s=POLL_S,
                )
            outcome = await self._call(lambda service, body=body: service.quorum(JOB, body), POLL_S + 1, held=True)
            if outcome and not isinstance(outcome, Wait):
                return outcome.result(self.name)
            if outcome and outcome.code in ("state_void", "would_lose_progress", "no_state"):
                if outcome.code == "state_void" and self.claim:
                    self.void_id = self.claim.id.quorum_id
                if (best := self._better_on_disk()) is not self.claim:
                    self.claim, body = best, None
        return None

    async def _take_seat(self, result):
        self.memory.update(last_quorum_id=result.quorum_id, last_world_size=result.replica_world_size)
        old, group = self.seat, self.world.referee.admit(self, result)
        if old is None or old.group is not group:
            self.seat = Seat(self, group, result.replica_rank)
            if old:
                old.abort()
        if self.signal:
            self._hear(self.signal)
        if self.claim and not result.heal:
            self.state, self.whole, self.claim = self.claim, True, None

        plan = result.ranks[0]
        self.healing = result.heal or bool(plan.recover_dst_ranks)
        states = await self.seat.exchange(self.state if self.whole else None)
        if result.heal:
            self.heal_failures += 1
            if not result.stage or self.claim:
                self.world.referee.overwrite(self, states, plan.recover_src_rank)
                self.whole = False
                self._poke()
            await asyncio.sleep(self.world.chance.uniform(0.01, 0.3))
            await self._awake()
            self.progress += 1
        await self.seat.exchange(None)
        if result.heal:
            self.state, self.whole = self.world.referee.served(states[plan.recover_src_rank]), True
            self.claim, self.heal_failures = None, 0
            self._poke()
        self.healing = False

    async def _steps(self):
        """Train until the members agree to ask again. True if this one has said that it leaves."""
        while True:
            await asyncio.sleep(self.world.step_s)
            await self._awake(hangs=True)
            leaving = self.stopping
            wanted = leaving or (self.signal and self._told(self.signal.job.wanted or self.signal.job.broken))
            states, flags = zip(*await self.seat.exchange((self.state if self.whole else None, wanted)), strict=True)
            before, self.state = self.state, self.world.referee.commit(self.seat.group.quorum_id, states)
            if before.id.quorum_id != self.state.id.quorum_id:
                self._poke()
            if self.world.save_every and self.seat.rank == 0 and self.state.id.step % self.world.save_every == 0:
                self.world.disk.append(self.state)
            if any(flags):
                return leaving
