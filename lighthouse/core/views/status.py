"""A job as operators see it. Opaque metadata, which may hold a transport's secret, is never shown."""

import shlex
from dataclasses import dataclass
from heapq import nsmallest
from typing import Literal

from lighthouse.core.model.job import Job
from lighthouse.core.model.records import Order
from lighthouse.core.model.settings import JobSettings
from lighthouse.core.rules import history, reports
from lighthouse.core.rules.diagnosis import links, stragglers, suspicion
from lighthouse.core.rules.quorum import Wait, name_some
from lighthouse.core.views import diagnosis, reasons

Role = Literal["hung", "dead", "healing", "waiting", "spare", "starting", "training", "observer", "left"]
# Those that need attention come first, so that a cut list still shows them.
ROLES: tuple[Role, ...] = ("hung", "dead", "healing", "waiting", "spare", "starting", "training", "observer", "left")
_NOTABLE_WAIT_MS = 2000


@dataclass
class Reason:
    """Why no new quorum is forming. `training` means that none is needed."""

    code: str
    detail: str


@dataclass
class ReplicaStatus:
    """One replica. `cause` says why it counts as dead or hung, and `blocked_s` how long it has waited for peers.

    `script_step` is the script's own step, where `step` counts something else. `computing_s` and `waiting_s` are
    those of a usual step. `slow_ratio` marks a straggler, and `set_aside` says why a replica gets no seat for now.
    """

    replica_id: str
    role: Role
    step: int
    script_step: int | None
    lag: int
    heartbeat_age_s: float
    blocked_s: float
    healing_from: str | None
    cause: str | None
    order: Order | None
    computing_s: float | None
    waiting_s: float | None
    slow_ratio: float | None
    set_aside: str | None


@dataclass
class Straggler:
    """The slowest member that computes much longer than the median one, and how many times as long."""

    replica_id: str
    ratio: float


@dataclass
class SaveStatus:
    """The newest checkpoint that a replica has written or resumed from."""

    step: int
    age_s: float


@dataclass
class IncidentStatus:
    """Which replica last reported an incident of one kind, and how long ago."""

    replica_id: str
    age_s: float


@dataclass
class JobSummary:
    """A job at a glance. `totals` only ever rise, and `stalled_s` is the time since the last step was seen."""

    job: str
    reason: Reason
    quorum_id: int | None
    quorum_size: int
    broken: bool
    max_step: int
    script_step: int | None
    max_lag: int
    stalled_s: float
    finished_step: int | None
    saved: SaveStatus | None
    last_incidents: dict[str, IncidentStatus]
    straggler: Straggler | None
    goodput: float | None
    roles: dict[str, int]
    totals: dict[str, float]
    settings: JobSettings


@dataclass
class JobStatus(JobSummary):
    """A job with its replicas. `roles` counts them all, even where the list is cut."""

    replicas: list[ReplicaStatus]
    stacks: list[diagnosis.StackGroup]


@dataclass
class EventView:
    """Something that happened to a job. `time` is in seconds since 1970, by the store's clock."""

    number: int
    time: float
    kind: str
    detail: str
    replica_id: str | None
    step: int | None


@dataclass
class StepPoint:
    """The members' highest and lowest step at one time, and their loss if the script gives one."""

    time: float
    max_step: int
    min_step: int
    members: int
    loss: float | None


def settings(job: Job) -> JobSettings:
    return job.settings.model_copy(update={"progress_grace_s": job.settings.progress_grace_ms / 1000})


def summary(job: Job, now_ms: int) -> JobSummary:
    wait = reasons.for_job(job)
    return _summary(job, now_ms, wait, _roles(job, now_ms, wait))


def status(job: Job, now_ms: int, limit: int) -> JobStatus:
    wait = reasons.for_job(job)
    roles = _roles(job, now_ms, wait)
    head, plan = _summary(job, now_ms, wait, roles), job.plan
    replicas, slow = [], stragglers.ratios(job)
    for name in nsmallest(limit, roles, key=lambda name: (ROLES.index(roles[name]), -slow.get(name, 0), name)):
        replica, beat = job.replicas[name], job.beats[name]
        replicas.append(
            ReplicaStatus(
                replica_id=name,
                role=roles[name],
                step=beat.state.step,
                script_step=beat.script_step,
                lag=0 if replica.observer else max(head.max_step - beat.state.step, 0),
                heartbeat_age_s=_age_s(now_ms, beat.seen_ms),
                blocked_s=beat.blocked_ms / 1000 if name in job.sitting else 0,
                healing_from=plan.source_of(name) if plan and roles[name] == "healing" else None,
                cause=replica.cause or None,
                order=replica.order,
                computing_s=beat.pace.computing_s if beat.pace else None,
                waiting_s=beat.pace.waiting_s if beat.pace else None,
                slow_ratio=slow.get(name),
                set_aside=replica.aside.reason or None if replica.aside else None,
            )
        )
    return JobStatus(**vars(head), replicas=replicas, stacks=diagnosis.stacks(job, now_ms))


def events(job: Job, after: int, limit: int) -> list[EventView]:
    """The last `limit` events with a number above `after`, oldest first."""
    chosen = sorted((event for event in job.events.values() if event.number > after), key=lambda event: event.number)
    return [
        EventView(event.number, event.at_ms / 1000, event.kind, event.detail, event.replica_id, event.step)
        for event in chosen[-limit:]
    ]


def steps(job: Job) -> list[StepPoint]:
    samples = sorted(job.samples.values(), key=lambda sample: sample.at_ms)
    return [StepPoint(each.at_ms / 1000, each.max_step, each.min_step, each.members, each.loss) for each in samples]


def _age_s(now_ms: int, then_ms: int) -> float:
    return max(now_ms - then_ms, 0) / 1000


def _roles(job: Job, now_ms: int, wait: Wait) -> dict[str, Role]:
    """Every replica that is worth showing: the departed stay for six heartbeat timeouts, a minute at most."""
    shown_since_ms = now_ms - min(60_000, 6 * job.settings.heartbeat_timeout_ms)
    roles: dict[str, Role] = {}
    for name, replica in job.replicas.items():
        if replica.status != "live":
            if replica.status == "hung" or replica.since_ms > shown_since_ms:
                roles[name] = replica.status
        elif replica.observer:
            roles[name] = "observer"
        elif name in job.asks:
            roles[name] = "spare" if name in wait.unseated else "waiting"
        elif name in job.sitting and job.quorum:
            beat = job.beats[name]
            behind = beat.state != job.quorum.state and history.newer(job, job.quorum.state, beat.state)
            roles[name] = "healing" if behind or not beat.has_state else "training"
        else:
            roles[name] = "starting"
    return roles


def _summary(job: Job, now_ms: int, wait: Wait, roles: dict[str, Role]) -> JobSummary:
    mark = history.high_water(job)
    counts: dict[str, int] = dict.fromkeys(ROLES, 0)
    for role in roles.values():
        counts[role] += 1
    save, totals = reports.newest_save(job), reports.totals(job)
    slowest = max(sorted(stragglers.ratios(job).items()), key=lambda each: each[1], default=None)
    return JobSummary(
        job=job.name,
        reason=_reason(job, now_ms, wait, roles),
        quorum_id=job.quorum.quorum_id if job.quorum else None,
        quorum_size=len(job.seats),
        broken=job.broken,
        max_step=mark.step,
        script_step=reports.script_step(job, mark.step),
        max_lag=max((max(mark.step - job.beats[name].state.step, 0) for name in job.sitting), default=0),
        stalled_s=_stalled_ms(job, now_ms, mark.step) / 1000,
        finished_step=job.meta.finished.step if job.meta.finished else None,
        saved=SaveStatus(save.step, _age_s(now_ms, save.at_ms)) if save else None,
        last_incidents={
            kind: IncidentStatus(last.replica_id, _age_s(now_ms, last.at_ms))
            for kind, last in job.meta.last_incidents.items()
        },
        straggler=Straggler(*slowest) if slowest else None,
        goodput=reports.goodput(totals),
        roles=counts,
        totals=totals,
        settings=settings(job),
    )


def _reason(job: Job, now_ms: int, wait: Wait, roles: dict[str, Role]) -> Reason:
    if wait.code in ("training", "waiting_for_replicas") and suspicion.all_hang(job):
        idle_s = min(job.beats[name].idle_ms for name in job.sitting) / 1000
        advice = f"see `lighthouse stacks {shlex.quote(job.name)}`"
        return Reason("all_hung", f"every member has stood idle for {idle_s:.0f} s; {advice}")
    if wait.code != "training":
        return Reason(wait.code, wait.detail)
    if pairs := [" and ".join(sorted(link)) for link in links.bad_links(job, now_ms)]:
        return Reason(wait.code, f"members cannot reach each other, and the job needs them: {name_some(pairs)}")
    return Reason(wait.code, _who_holds_up(job, roles) or wait.detail)


def _who_holds_up(job: Job, roles: dict[str, Role]) -> str | None:
    """Whom the members are waiting for, once that has taken long enough to wonder."""
    blocked_ms = {name: job.beats[name].blocked_ms for name in job.sitting}
    if (longest_ms := max(blocked_ms.values(), default=0)) < _NOTABLE_WAIT_MS:
        return None
    healing = [name for name in blocked_ms if roles.get(name) == "healing"]
    working = [name for name, each in blocked_ms.items() if not each]
    whom = f"{name_some(healing)} to heal" if healing else name_some(working) or "each other, in a collective"
    return f"members have waited {longest_ms / 1000:.0f} s for {whom}"


def _stalled_ms(job: Job, now_ms: int, step: int) -> int:
    """How long ago the job was last seen at another step, as far back as the samples go."""
    samples = sorted(job.samples.values(), key=lambda sample: -sample.at_ms)
    since_ms = now_ms
    for sample in samples:
        if sample.max_step != step and sample.members:
            break
        since_ms = sample.at_ms
    if samples and since_ms == now_ms and not job.sitting:
        since_ms = samples[0].at_ms
    return 0 if job.meta.finished else max(now_ms - since_ms, 0)
