"""One seed: a job, a few seconds of faults, and then the demand that it advances."""

import asyncio
import itertools
import logging
import random

from lighthouse.core.model.settings import SettingsUpdate
from lighthouse.core.rules import history
from lighthouse.core.views import status
from tests.simulation import faults
from tests.simulation.clock import VirtualLoop, settle
from tests.simulation.referee import Referee, Violation
from tests.simulation.servers import JOB, Instance, Redis
from tests.simulation.trainers import Process

HEARTBEAT_TIMEOUT_S = 2.5
RECOVERY_S = 60


class World:
    def __init__(self, seed):
        self.loop, self.chance, self.log = VirtualLoop(), random.Random(seed), []
        chance = self.chance
        self.size = chance.randint(2, 4)
        self.settings = SettingsUpdate(
            min_replicas=chance.choice([1, 1, 2]),
            max_replicas=chance.choice([None, None, max(self.size - 1, 2)]),
            heartbeat_timeout_s=HEARTBEAT_TIMEOUT_S,
            join_timeout_s=3,
            progress_grace_s=4,
        )
        self.step_s, self.save_every = chance.uniform(0.2, 0.6), chance.choice([0, 3])
        self.referee, self.redis = Referee(self), Redis(self)
        self.instances = [Instance(self) for _ in range(chance.choice([1, 2, 2, 3]))]
        self.processes, self.disk, self.splits = [], [], []
        self.lossy, self.lossy_at, self.last_mending_at = 0, -99.0, 0.0
        self._numbers, self._mending, self._verdict = itertools.count(), None, self.loop.create_future()

    def note(self, text):
        self.log.append(f"{self.loop.time():8.3f}  {text}")

    def fail(self, error):
        settle(self._verdict, error)

    def spawn(self, work):
        task = self.loop.create_task(work)
        task.add_done_callback(lambda _: task.cancelled() or (task.exception() and self.fail(task.exception())))
        return task

    def latency_s(self):
        return self.chance.uniform(0.001, 0.1 if self.lossy else 0.005)

    def start(self, name=None):
        number = next(self._numbers)
        name = name or f"{self.chance.choice('abc')}{number}"
        self.note(f"* {name} starts")
        self.processes.append(Process(self, name, str(number)))

    def later(self, delay_s, action, *arguments):
        """Have a fault end. The quiet period begins after the last of these."""

        def mend():
            action(*arguments)
            if self._mending is not None:
                settle(self._mending, None)
                self._mending = None

        self.last_mending_at = max(self.last_mending_at, self.loop.time() + delay_s)
        self.loop.call_later(delay_s, mend)

    async def next_mending(self):
        self._mending = self._mending or self.loop.create_future()
        await asyncio.shield(self._mending)

    def split_outcome(self, members):
        """Those for whom a finished collective succeeds."""
        if not self.splits or len(members) < 2:
            return members
        lucky = self.chance.choice(members)
        self.note(f"* a collective succeeds only for {lucky.name}")
        self.loop.call_later(self.chance.choice([0.002, 0.1]), self.splits.pop(), self, lucky)
        return [lucky]

    def untroubled(self, process):
        """Whether nothing has come between the process and the lighthouse for long enough to excuse a suspicion."""
        return process.healthy and not self.lossy and self.loop.time() > max(process.troubled_at, self.lossy_at) + 4

    def run(self):
        """Raises Violation, or whatever the service raised."""
        logging.disable(logging.WARNING)
        self.spawn(self._story()).add_done_callback(lambda _: settle(self._verdict, None))
        try:
            self.loop.run_until_complete(self._verdict)
        finally:
            logging.disable(logging.NOTSET)
            self.loop.set_exception_handler(lambda *_: None)
            for process in self.processes:
                process.alive = False
            while tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
            self.loop.close()

    async def _story(self):
        for instance in self.instances:
            instance.start()
        await asyncio.sleep(self.chance.choice([0, 3, 3]))  # For so long, a new instance founds no job.
        for _ in range(self.size):
            self.start()
        for _ in range(self.chance.randint(2, 7)):
            await asyncio.sleep(self.chance.choice([0.01, 0.3, 2, 3]) * self.chance.random() + 0.001)
            faults.strike(self)
        while self.splits or self.loop.time() <= self.last_mending_at:
            await asyncio.sleep(max(self.last_mending_at - self.loop.time(), 0) + 0.2)
            self.splits.clear()
        self.note("* the faults have stopped")
        await self._demand_progress()

    async def _demand_progress(self):
        known, deadline = len(self.referee.states), self.loop.time() + RECOVERY_S
        while self.loop.time() < deadline:
            healthy = [each for each in self.processes if each.healthy]
            for _ in range(self.settings.min_replicas - len(healthy)):
                self.start()
            await asyncio.sleep(1)
            fresh = set(list(self.referee.states.values())[known:])
            newest_id = max(self.referee.groups, default=0)
            training = [each for each in healthy if each.state.parent in fresh and each.state.id.quorum_id == newest_id]
            wanted = min(len(healthy), self.settings.max_replicas or len(healthy))
            if len(training) >= max(wanted, 1):
                return
            if self.loop.time() > deadline - RECOVERY_S + 10:
                await self._intervene(healthy)
        reason = (await self.instances[0].service.read(JOB, status.summary)).reason
        raise Violation("progress", f"the job does not advance; {reason.code}: {reason.detail}")

    async def _intervene(self, healthy):
        """What is left to an operator: all members hang, which looks like a long step, or all is lost."""
        service = self.instances[0].service
        sitting = await service.read(JOB, lambda job, now_ms: {job.seats[name].incarnation for name in job.sitting})
        members = [each for each in self.processes if each.incarnation in sitting]
        if all(each.hangs for each in members):
            for each in members:
                each.exit()
        states = [each.state.id for each in healthy if each.whole] + [state.id for state in self.disk]
        memo = await service.read(JOB, lambda job, now_ms: job.meta.memo)
        states = [state for state in states if not history.is_void(memo, state.quorum_id)]
        code = (await service.read(JOB, status.summary)).reason.code
        if code in ("would_lose_progress", "no_state", "state_void") and not self.referee.valid(states):
            await service.reset(JOB)
            self.start()
