"""The task that serves one job on one instance: it batches calls, holds waiting callers and feeds streams.

All that touches the job's rows happens in this task, one batch at a time, so a slow or flooded job holds up
no other.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lighthouse.core.model.calls import Heartbeat, QuorumRequest
from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.heal_plan import HealPlan
from lighthouse.core.model.job import Job
from lighthouse.core.rules import admission, membership
from lighthouse.core.rules.quorum import Wait
from lighthouse.core.views import signals
from lighthouse.core.views.reasons import CallerReasons
from lighthouse.core.views.signals import Signal
from lighthouse.service.health import Health
from lighthouse.service.mirror import Command, Mirror
from lighthouse.service.pauses import Pauses
from lighthouse.store.base import JobDamaged, StoreRefused, StoreUnavailable

logger = logging.getLogger("lighthouse")

BATCH_SIZE = 1024  # Bounds how long one job keeps the event loop from the others.
_RETRY_S = 0.2
_DAMAGED_RETRY_S = 5.0


@dataclass(eq=False, slots=True)
class Waiter:
    """A quorum call that is being held."""

    call: QuorumRequest
    request_id: str
    outcome: "asyncio.Future[HealPlan | Wait]"
    before: Command | None = None
    outlasts_drain: bool = False
    first_ms: int | None = None
    expired: bool = False

    def ask(self, job: Job, now_ms: int) -> int | None:
        """The command that files the request, and later keeps it alive. Returns the time, or None once expired."""
        if not self.outcome.done():
            if self.before is not None:
                self.before(job, now_ms)
            membership.ask(job, now_ms, self.call, self.request_id, self.first_ms)
            if self.expired and self.first_ms is not None:
                membership.park(job, self.call, self.request_id)
        return None if self.expired else now_ms


@dataclass(eq=False, slots=True)
class Stream:
    """A replica's event stream. It holds only the latest signal, so a slow reader costs no memory."""

    call: Heartbeat
    number: int = 0
    signal: Signal | None = None
    ended: Refusal | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def end(self, why: Refusal) -> None:
        self.ended = why
        self.changed.set()


_Reply = Callable[[Any], None]  # Takes a command's outcome, once it is committed.


def _no_reply(outcome: Any) -> None:
    pass


class Runner:
    def __init__(self, mirror: Mirror, health: Health, pauses: Pauses) -> None:
        self.mirror = mirror
        self.job = mirror.job
        self.queue: deque[tuple[Command, _Reply]] = deque()
        self.waiters: dict[str, list[Waiter]] = {}
        self.streams: dict[str, list[Stream]] = {}
        self.damage: str | None = None  # Why the last batch failed, if the fault lies with the job's rows.
        self._health = health
        self._pauses = pauses
        self._reasons = CallerReasons()
        self._failures = 0  # Batches that have failed in a row.
        self._hung_up: list[Waiter] = []  # Callers that hung up in an outage, to be withdrawn after it.
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._pushed = mirror.signal
        self._refreshed_ms = 0

    def wake(self) -> None:
        self._woken.set()

    def post(self, command: Command, reply: _Reply = _no_reply) -> None:
        self.queue.append((command, reply))
        self._woken.set()

    def submit(self, command: Command, view: Callable[[Any], Any] | None = None) -> "asyncio.Future[Any]":
        """Run a command. `view` turns its result into the answer, and sees only committed rows."""
        future = self._loop.create_future()

        def reply(outcome: Any) -> None:
            if future.done():
                return
            if not isinstance(outcome, Exception) and view is not None:
                try:
                    outcome = view(outcome)
                except Exception as error:
                    outcome = error
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

        self.post(command, reply)
        return future

    def signal_for(self, replica_id: str) -> Signal:
        return signals.for_replica(self.job, self.job.synced_ms, replica_id, self.mirror.signal)

    def hold(self, waiter: Waiter) -> None:
        self.waiters.setdefault(waiter.call.replica_id, []).append(waiter)
        self._ask(waiter)

    def expire(self, waiter: Waiter) -> None:
        waiter.expired = True
        if waiter.first_ms is not None:  # Otherwise it has yet to be filed, and is answered after that.
            self._ask(waiter)

    def release(self, waiter: Waiter) -> None:
        name = waiter.call.replica_id
        self.waiters[name].remove(waiter)
        if not self.waiters[name]:
            del self.waiters[name]
        if waiter.outcome.cancelled():
            self._withdraw(waiter)
        elif not self.job.exists:
            self.wake()  # So that `run` ends, if this was the last caller.

    def dismiss_waiters(self, error: Exception, *, draining: bool = False) -> None:
        """Answer every held call with the error. Their requests stand, so that a retry finds its result."""
        for waiters in self.waiters.values():
            for waiter in waiters:
                if not waiter.outcome.done() and not (draining and waiter.outlasts_drain):
                    waiter.outcome.set_exception(error)

    def end_streams(self, why: Refusal) -> None:
        for streams in self.streams.values():
            for stream in streams:
                stream.end(why)

    async def run(self) -> None:
        """Returns once the job does not exist and nobody is calling. However it ends, no caller is left waiting."""
        batch: list[tuple[Command, _Reply]] = []
        try:
            while True:
                self._woken.clear()
                if self._health.outage is not None:
                    # Heartbeats are being turned away, and a sync would tell the store that all is well.
                    self._fail([], StoreUnavailable(self._health.outage))
                else:
                    self._resume()
                    batch = [self.queue.popleft() for _ in range(min(len(self.queue), BATCH_SIZE))]
                    await self._serve(batch)
                    batch = []
                if not self.job.exists and not (self.queue or self.waiters or self.streams or self.damage):
                    return
                await self._pause()
        finally:
            stopped = Refusal("unavailable", f"this instance has stopped serving job {self.job.name}; call again")
            self._fail(batch, stopped)
            self.end_streams(stopped)

    async def _serve(self, batch: list[tuple[Command, _Reply]]) -> None:
        crowded = bool(self.queue)
        self._pauses.crowded_jobs += crowded
        try:
            outcomes = await self.mirror.transact([command for command, _ in batch])
        except Exception as error:
            self._failures += 1
            self._fail(batch, self._report(error))
            return
        finally:
            self._pauses.crowded_jobs -= crowded
        self._failures, self.damage = 0, None
        for (_, reply), outcome in zip(batch, outcomes, strict=True):
            reply(outcome)
        self._answer_waiters()
        self._push_signals()

    def _resume(self) -> None:
        hung_up, self._hung_up = self._hung_up, []
        for waiter in hung_up:
            self._withdraw(waiter)
        self._refresh_waiters()

    async def _pause(self) -> None:
        if self._health.outage is not None:
            await self._woken.wait()  # The service wakes every job when the outage ends.
            return
        if self._failures and not self.damage:
            await asyncio.sleep(_RETRY_S)
            return
        if not (self.queue or self._woken.is_set()):
            wake_ms = self.mirror.schedule.wake_ms(self.job, has_callers=bool(self.waiters or self.streams))
            delay_ms = wake_ms - self.mirror.now_ms()
            timer = self._loop.call_later(_DAMAGED_RETRY_S if self.damage else max(delay_ms, 1) / 1000, self.wake)
            try:
                await self._woken.wait()
            finally:
                timer.cancel()
        await asyncio.sleep(0)  # Lets answers go out, and calls that have arrived join the next batch.

    def note_damage(self, error: Exception) -> Refusal:
        """Rows that decode may still break the rules' invariants, so any error of a rule counts as damage too."""
        why = str(error) if isinstance(error, JobDamaged) else f"its rows make the rules fail with {error!r:.300}"
        damage = (
            f"job {self.job.name} is damaged: {why}; `lighthouse delete` removes it, and its replicas bring it back"
        )
        if self.damage is None:
            logger.error("%s", damage, exc_info=None if isinstance(error, JobDamaged) else error)
        self.damage = damage
        return Refusal("damaged_job", damage)

    def _report(self, error: Exception) -> Exception:
        """Log one line for a run of failures, and return the error for the callers.

        An error that only this job meets is no outage for the others.
        """
        if isinstance(error, StoreRefused):
            self._health.doubt()
            if self._failures == 2:  # By the second failure, the health check has ruled out an outage.
                logger.error("job %s: %s", self.job.name, error)
        elif isinstance(error, StoreUnavailable):
            self._health.fail(error)
        elif not isinstance(error, Refusal):
            return self.note_damage(error)
        elif self._failures == 1:
            logger.error("job %s: %s", self.job.name, error)
        return error

    def _fail(self, batch: list[tuple[Command, _Reply]], error: Exception) -> None:
        batch = [*batch, *self.queue]
        self.queue.clear()
        self.dismiss_waiters(error)
        for _, reply in batch:
            reply(error)

    def _withdraw(self, waiter: Waiter) -> None:
        def reply(outcome: Exception | None) -> None:
            if isinstance(outcome, StoreUnavailable):
                self._hung_up.append(waiter)

        self.post(lambda job, now_ms: membership.withdraw(job, waiter.call.replica_id, waiter.request_id), reply)

    def _ask(self, waiter: Waiter) -> None:
        def reply(outcome: int | Exception | None) -> None:
            if waiter.outcome.done():
                return
            if isinstance(outcome, Exception):
                waiter.outcome.set_exception(outcome)
            elif plan := membership.find_result(self.job, waiter.call.replica_id, waiter.request_id):
                waiter.outcome.set_result(plan)
            elif outcome is None and waiter.first_ms is not None:
                waiter.outcome.set_result(self._reasons.explain(self.job, self.mirror.now_ms(), waiter.call.replica_id))
            else:
                waiter.first_ms = waiter.first_ms or outcome or self.job.synced_ms
                if waiter.expired:
                    self._ask(waiter)

        self.post(waiter.ask, reply)

    def _refresh_waiters(self) -> None:
        """A held call counts as a heartbeat."""
        now_ms = self.mirror.now_ms()
        interval_ms = signals.heartbeat_interval_ms(self.job)
        if self.waiters and abs(now_ms - self._refreshed_ms) >= interval_ms // 4:
            self._refreshed_ms, due_ms = now_ms, interval_ms * 3 // 4
            for name, waiters in self.waiters.items():
                beat = self.job.beats.get(name)
                for waiter in waiters:
                    if waiter.first_ms is not None and (beat is None or now_ms - beat.waited_ms >= due_ms):
                        self._ask(waiter)

    def _answer_waiters(self) -> None:
        job = self.job
        names, self.mirror.closed_asks = self.mirror.closed_asks, set()
        for name in sorted(names & self.waiters.keys()):
            for waiter in self.waiters[name]:
                if waiter.outcome.done() or waiter.first_ms is None:
                    continue
                if plan := membership.find_result(job, name, waiter.request_id):
                    waiter.outcome.set_result(plan)
                elif not job.exists:
                    waiter.outcome.set_exception(Refusal("unknown_job", f"job {job.name} was deleted"))
                elif name not in job.asks or job.asks[name].request_id != waiter.request_id:
                    self._ask(waiter)  # Files it again if the store lost it, and otherwise finds the reason.

    def _push_signals(self) -> None:
        job = self.job
        changed, self.mirror.changed_replicas = self.mirror.changed_replicas, set()
        everyone, self._pushed = self.mirror.signal != self._pushed, self.mirror.signal
        for name in self.streams if everyone else sorted(changed & self.streams.keys()):
            replica, signal = job.replicas.get(name), self.signal_for(name)
            for stream in self.streams[name]:
                old = stream.signal
                if replica is not None and stream.call.incarnation in replica.superseded:
                    stream.end(admission.superseded(name))
                elif everyone or old is None or (old.order, old.contested) != (signal.order, signal.contested):
                    stream.signal = signal
                    stream.changed.set()
