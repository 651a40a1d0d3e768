"""Drives the rules as the service does, one transaction a call, on a clock that only the test moves."""

import itertools

from lighthouse.core.model.calls import Heartbeat, Leave, Preempt, QuorumRequest
from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.job import Job, Policy
from lighthouse.core.model.settings import SettingsUpdate
from lighthouse.core.rules import control, membership, preemption
from lighthouse.core.rules.schedule import Schedule
from lighthouse.core.views import signals, status
from lighthouse.core.views.reasons import CallerReasons
from lighthouse.store import rows

START_MS = 1_800_000_000_000


class Story:
    """One job. Replica ids may be given several at a time, apart by spaces."""

    def __init__(self, policy=None, **settings):
        self.now_ms = START_MS
        self._start_instance(policy or Policy())
        self.held = {}  # Quorum calls that are waiting: the call, its id, and when it came.
        self.results = {}
        self.refusals = {}
        self.steady = {}  # The heartbeats that go on by themselves.
        self._numbers = itertools.count()
        if settings:
            self.configure(**settings)

    def do(self, command):
        job = self.job
        job.synced_ms = self.now_ms
        try:
            outcome = command(job, self.now_ms)
        finally:
            self.schedule.advance(job, self.now_ms)
            job.commit()
        closed, self._closed_asks = self._closed_asks, set()
        for name in sorted(closed & self.held.keys()):
            self._collect(name)
        return outcome

    def configure(self, **settings):
        self.do(lambda job, now_ms: control.configure(job, now_ms, SettingsUpdate(**settings)))

    def ask(self, names, step, **fields):
        """Call for a quorum and hold the line."""
        for name in names.split():
            call = QuorumRequest(replica_id=name, step=step, **fields)
            request_id = call.request_id or f"~{next(self._numbers)}"
            self.results.pop(name, None)
            self.held.pop(name, None)
            self.do(lambda job, now_ms, call=call, its=request_id: membership.ask(job, now_ms, call, its))
            self.held[name] = (call, request_id, self.now_ms)
            self._collect(name)

    def poll(self, name, step, **fields):
        """Call with no patience: the result, or None for a 202."""
        self.ask(name, step, **fields)
        if name in self.held:
            call, request_id, _ = self.held[name]
            self.do(lambda job, now_ms: membership.park(job, call, request_id))
            self.held.pop(name, None)
        return self.results.get(name)

    def gather(self, names, step, **fields):
        """All call in and then ask, so that none gets a quorum to itself. Returns the quorum's id."""
        self.beat(names, step, **{key: fields[key] for key in ("incarnation", "committed_quorum_id") if key in fields})
        self.ask(names, step, **fields)
        assert self.members == sorted(names.split())
        return self.results[names.split()[0]].quorum_id

    def hang_up(self, name):
        _, request_id, _ = self.held.pop(name)
        self.do(lambda job, now_ms: membership.withdraw(job, name, request_id))

    def beat(self, names, step, **fields):
        for name in names.split():
            call = Heartbeat(replica_id=name, step=step, **fields)
            self.do(lambda job, now_ms, call=call: membership.heartbeat(job, now_ms, call))

    def keep_beating(self, names, step, *, working=False, **fields):
        """Heartbeats that go on while time passes. If `working`, they show progress."""
        self.beat(names, step, **fields)
        self.steady.update(dict.fromkeys(names.split(), (step, working, fields)))

    def silence(self, names):
        for name in names.split():
            self.steady.pop(name, None)
            self.held.pop(name, None)

    def leave(self, names, **fields):
        self.silence(names)
        for name in names.split():
            call = Leave(replica_id=name, **fields)
            self.do(lambda job, now_ms, call=call: membership.leave(job, now_ms, call))

    def open_stream(self, name, step=0, **fields):
        """Returns the function that closes it."""
        call = Heartbeat(replica_id=name, step=step, **fields)
        number = self.do(lambda job, now_ms: membership.open_stream(job, now_ms, call))
        return lambda: self.do(lambda job, now_ms: membership.close_stream(job, now_ms, call, number))

    def preempt(self, name=None, **fields):
        call = Preempt(replica_id=name, **fields)
        return self.do(lambda job, now_ms: preemption.give_notice(job, now_ms, call)).notice_id

    def reset(self):
        self.do(control.reset)

    def wait(self, seconds):
        until_ms = self.now_ms + round(seconds * 1000)
        while self.now_ms < until_ms:
            next_beat_ms = self.now_ms + signals.heartbeat_interval_ms(self.job)
            self.now_ms = max(min(until_ms, next_beat_ms, self.schedule.sweep_due_ms), self.now_ms + 1)
            self.do(self._signs_of_life)

    def outage(self, seconds):
        """No call gets through, and the store notes when that ends."""
        self.now_ms += round(seconds * 1000)
        self.job.resumed_ms = self.now_ms
        self.do(lambda job, now_ms: None)

    def wipe(self):
        """The store turns up empty, and no instance has a copy."""
        self.now_ms += 10
        self._start_instance(self.job.policy)
        self.job.store_born_ms = self.now_ms
        self.held.clear()
        self.steady.clear()

    def reload(self):
        """A new instance takes over, with nothing but the stored rows."""
        old = self.job
        self._start_instance(old.policy)
        for key, record in rows.decode(rows.encode(old.rows())).items():
            self.job.load(*key, record)

    @property
    def members(self):
        return sorted(self.job.seats)

    @property
    def quorum_id(self):
        return self.job.quorum.quorum_id

    @property
    def signal(self):
        return signals.for_job(self.job)

    @property
    def status(self):
        return status.status(self.job, self.now_ms, 1000)

    @property
    def roles(self):
        return {each.replica_id: each.role for each in self.status.replicas}

    def waits(self, name):
        """The code that a 202 would carry, or None if the caller has its answer."""
        return self._reasons.explain(self.job, self.now_ms, name).code if name in self.held else None

    def source(self, name):
        rank = self.results[name].ranks[0].recover_src_rank
        return None if rank is None else self.members[rank]

    def events(self, kind):
        return [event for event in status.events(self.job, 0, 1000) if event.kind == kind]

    def total(self, counter):
        return self.status.totals.get(counter, 0)

    def _start_instance(self, policy):
        self.job, self.schedule = Job("demo", policy, self._note_change), Schedule()
        self._reasons, self._closed_asks = CallerReasons(), set()

    def _note_change(self, kind, name, old):
        self.schedule.note_change(self.job, kind, name, old)
        if kind == "ask":
            self._closed_asks.add(name)

    def _collect(self, name):
        if name in self.held and (plan := membership.find_result(self.job, name, self.held[name][1])):
            self.results[name] = plan.result(name)
            del self.held[name]

    def _signs_of_life(self, job, now_ms):
        for name, (call, request_id, first_ms) in list(self.held.items()):
            try:
                membership.ask(job, now_ms, call, request_id, first_ms)
            except Refusal as refusal:
                self.refusals[name] = refusal.code
                del self.held[name]
        for name, (step, working, fields) in self.steady.items():
            if name not in self.held:
                call = Heartbeat(replica_id=name, step=step, progress=now_ms if working else 0, **fields)
                membership.heartbeat(job, now_ms, call)
