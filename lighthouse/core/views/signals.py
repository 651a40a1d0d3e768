"""What trainers are told between quorums, on their streams and in answer to heartbeats."""

from dataclasses import dataclass

from lighthouse.core.model.calls import described
from lighthouse.core.model.job import Job
from lighthouse.core.model.records import Order
from lighthouse.core.rules.liveness import LARGE_JOB
from lighthouse.core.rules.quorum import has_room, seats_for


@dataclass(frozen=True, slots=True)
class NoticeSignal:
    """The open preemption notice."""

    notice_id: int
    """Rises with each notice."""
    sync_step: int | None
    """The step at which all members save. Null until each has reported its own."""
    deadline_ms: int | None
    """When the machines go, in milliseconds since 1970, if that is known."""
    missed: bool
    """That deadline has passed."""


@dataclass(frozen=True, slots=True)
class JobSignal:
    """What is the same for every replica."""

    quorum_id: int
    """The last quorum, or 0. All below it are over."""
    wanted: bool
    """Members should ask for a quorum before their next step."""
    broken: bool
    """The last quorum is over too, so members abandon a blocked collective."""
    min_replicas: int
    """The fewest replicas that may train."""
    heartbeat_timeout_s: float
    """How long a replica may be silent."""
    heartbeat_interval_s: float
    """How often to send a heartbeat."""
    memo: str
    """Opaque. Send it back unchanged, so that the job's settings outlive the store."""
    notice: NoticeSignal | None
    """The open preemption notice, if there is one."""


@described
@dataclass(slots=True)
class Signal:
    """What one replica needs to know of its job."""

    as_of_ms: int
    """The store's time, in milliseconds since 1970. Of two signals, keep the later."""
    job: JobSignal
    """The job's quorum, settings and preemption notice."""
    order: Order | None
    """What an operator has told this replica to do."""
    contested: bool
    """An older process is still calling with this replica id."""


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
