"""A job as operators see it. Opaque metadata, which may hold a transport's secret, is never shown."""

from dataclasses import dataclass
from heapq import nsmallest
from typing import Literal

from lighthouse.core.model.job import Job
from lighthouse.core.model.records import Order
from lighthouse.core.model.settings import JobSettings
from lighthouse.core.rules import history, reports
from lighthouse.core.rules.quorum import Wait, name_some
from lighthouse.core.views import reasons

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

    `script_step` is the script's own step, where `step` counts something else.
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
    roles: dict[str, int]
    totals: dict[str, float]
    settings: JobSettings


@dataclass
class JobStatus(JobSummary):
    """A job with its replicas. `roles` counts them all, even where the list is cut."""

    replicas: list[ReplicaStatus]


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
    """The members' highest and lowest step at one time."""

    time: float
    max_step: int
    min_step: int
    members: int


def settings(job: Job) -> JobSettings:
    return job.settings.model_copy(update={"progress_grace_s": job.settings.progress_grace_ms / 1000})


def summary(job: Job, now_ms: int) -> JobSummary:
    wait = reasons.for_job(job)
    return _summary(job, now_ms, wait, _roles(job, now_ms, wait))


def status(job: Job, now_ms: int, limit: int) -> JobStatus:
    wait = reasons.for_job(job)
    roles = _roles(job, now_ms, wait)
    head, plan = _summary(job, now_ms, wait, roles), job.plan
    replicas = []
    for name in nsmallest(limit, roles, key=lambda name: (ROLES.index(roles[name]), name)):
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
            )
        )
    return JobStatus(**vars(head), replicas=replicas)


def events(job: Job, after: int, limit: int) -> list[EventView]:
    """The last `limit` events with a number above `after`, oldest first."""
    chosen = sorted((event for event in job.events.values() if event.number > after), key=lambda event: event.number)
    return [
        EventView(event.number, event.at_ms / 1000, event.kind, event.detail, event.replica_id, event.step)
        for event in chosen[-limit:]
    ]


def steps(job: Job) -> list[StepPoint]:
    samples = sorted(job.samples.values(), key=lambda sample: sample.at_ms)
    return [StepPoint(each.at_ms / 1000, each.max_step, each.min_step, each.members) for each in samples]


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
    save = reports.newest_save(job)
    return JobSummary(
        job=job.name,
        reason=Reason(wait.code, (wait.code == "training" and _who_holds_up(job, roles)) or wait.detail),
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
        roles=counts,
        totals=reports.totals(job),
        settings=settings(job),
    )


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
