"""What trainers are told between quorums, on their streams and in answer to heartbeats."""

from dataclasses import dataclass

from lighthouse.core.model.job import Job
from lighthouse.core.model.records import Order
from lighthouse.core.rules.liveness import LARGE_JOB
from lighthouse.core.rules.quorum import has_room, seats_for


@dataclass(frozen=True, slots=True)
class NoticeSignal:
    """The open preemption notice. `sync_step` is null until every member has reported its step."""

    notice_id: int
    sync_step: int | None
    deadline_ms: int | None
    missed: bool


@dataclass(frozen=True, slots=True)
class JobSignal:
    """What is the same for every replica."""

    quorum_id: int
    wanted: bool
    broken: bool
    min_replicas: int
    heartbeat_timeout_s: float
    heartbeat_interval_s: float
    memo: str
    notice: NoticeSignal | None


@dataclass(slots=True)
class Signal:
    """What one replica needs to know of its job.

    Quorums below `job.quorum_id` are over. If `job.broken`, so is that one, and members abandon a blocked
    collective. If `job.wanted`, they ask for a quorum before their next step.
    """

    as_of_ms: int
    job: JobSignal
    order: Order | None
    contested: bool


def heartbeat_interval_ms(job: Job) -> int:
    """Large jobs call less often. Three heartbeats to a timeout still leave room for one to be lost."""
    return job.settings.heartbeat_timeout_ms // (5 if len(job.replicas) <= LARGE_JOB else 3)


def for_job(job: Job) -> JobSignal:
    """O(1)."""
    meta, settings = job.meta, job.settings
    quorum_id = max(job.quorum.quorum_id if job.quorum else 0, meta.broken_quorum_id)
    notice = meta.notices[0] if meta.notices else None
    return JobSignal(
        quorum_id=quorum_id,
        wanted=meta.claim is None and _wanted(job),
        broken=0 < quorum_id <= meta.broken_quorum_id,
        min_replicas=settings.min_replicas,
        heartbeat_timeout_s=settings.heartbeat_timeout_s,
        heartbeat_interval_s=heartbeat_interval_ms(job) / 1000,
        memo=job.memo,
        notice=NoticeSignal(notice.notice_id, notice.sync_step, notice.deadline_ms, notice.missed) if notice else None,
    )


def for_replica(job: Job, now_ms: int, replica_id: str, shared: JobSignal) -> Signal:
    replica = job.replicas.get(replica_id)
    return Signal(now_ms, shared, replica.order if replica else None, replica.contested if replica else False)


def _wanted(job: Job) -> bool:
    if job.quorum is None:
        return bool(job.asks)
    members = len(job.seats)
    oversized = not job.quorum.closing and 0 < seats_for(job.settings, members) < members
    changed = len(job.sitting) < members or bool(job.aside & job.sitting)
    return bool(job.sitting_asks) or changed or oversized or has_room(job)
