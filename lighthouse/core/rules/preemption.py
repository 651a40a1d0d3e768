"""Preemption notices, and the step at which all members act on one.

Each replica that takes part reports the highest step that it had reached when it heard of the notice, and does
not pass the next one until it knows the answer. The sync step is the highest report plus one, so nobody is past it.
"""

from msgspec.structs import replace

from lighthouse.core.model.calls import Preempt, SyncReport
from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.job import NEVER, Job
from lighthouse.core.model.records import Notice
from lighthouse.core.rules.quorum import name_some


def give_notice(job: Job, now_ms: int, call: Preempt) -> Notice:
    targets = [name for name in _named(job, call.replica_id) if job.replicas[name].status in ("live", "hung")]
    if call.replica_id is not None and not targets:
        raise Refusal("unknown_replica", f"job {job.name} has no live replica {call.replica_id}")
    for name in targets:
        if job.replicas[name].order not in ("kill", "preempt_job"):
            job.update_replica(name, order="preempt_job" if call.replica_id is None else "preempt")

    # Join the last notice, and so share its sync point, unless one of the targets has passed that point already.
    notices = list(job.meta.notices)
    if not notices or any(job.replicas[name].reached_notice_id >= notices[-1].notice_id for name in targets):
        used = max((replica.reported_notice_id for replica in job.replicas.values()), default=0)
        notices.append(Notice(max(now_ms, used + 1)))
    if call.deadline_s is not None:
        deadline_ms = min(now_ms + round(call.deadline_s * 1000), notices[-1].deadline_ms or NEVER)
        notices[-1] = replace(notices[-1], deadline_ms=deadline_ms)
    job.update(notices=tuple(notices))
    job.count("preemptions")
    within = "" if call.deadline_s is None else f" within {call.deadline_s:g} s"
    job.record(now_ms, "preemption", f"{call.replica_id or 'the whole job'} will be preempted{within}", call.replica_id)
    return notices[-1]


def _named(job: Job, replica_id: str | None) -> list[str]:
    """A scheduler knows a machine's name, and its processes call themselves MACHINE/PROCESS."""
    if replica_id in job.replicas:
        return [replica_id]
    return [name for name in job.replicas if replica_id is None or name.startswith(f"{replica_id}/")]


def take_report(job: Job, name: str, call: SyncReport | None) -> None:
    old = job.replicas[name]
    new = replace(old, syncs=call is not None)
    if call is not None:
        new = replace(new, reached_notice_id=max(call.reached_notice_id, old.reached_notice_id))
        if call.notice_id > old.reported_notice_id:
            new = replace(new, reported_notice_id=call.notice_id, reported_step=call.step)
    if new != old:
        job.put("replica", name, new)


def advance(job: Job, now_ms: int) -> int:
    """Fix the sync step once all have reported, and close the notice once all have acted on it.

    Returns when to look again.
    """
    if not job.meta.notices:
        return NEVER
    notice, *later = job.meta.notices
    alive = {name: replica for name, replica in job.replicas.items() if replica.status in ("live", "hung")}
    syncing = {name: replica for name, replica in alive.items() if replica.syncs}
    reports = {
        name: each.reported_step for name, each in syncing.items() if each.reported_notice_id == notice.notice_id
    }
    if notice.sync_step is None and syncing and len(reports) == len(syncing):
        notice = replace(notice, sync_step=max(reports.values()) + 1)
        job.record(now_ms, "sync_point", f"all members will save at step {notice.sync_step}", step=notice.sync_step)

    # Whoever arrived after the step was fixed has no part in this notice.
    bound = syncing if notice.sync_step is None else reports
    pending = [name for name in bound if syncing[name].reached_notice_id < notice.notice_id]
    pending += [name for name, each in alive.items() if not each.syncs and each.order in ("preempt", "preempt_job")]
    if not pending:
        job.update(notices=tuple(later))
        return NEVER
    due_ms = NEVER if notice.deadline_ms is None or notice.missed else notice.deadline_ms
    if now_ms >= due_ms:
        notice, due_ms = replace(notice, missed=True), NEVER
        job.count("missed_deadlines")
        job.record(now_ms, "deadline_missed", f"the preemption deadline passed; not ready: {name_some(pending)}")
    if notice != job.meta.notices[0]:
        job.update(notices=(notice, *later))
    return due_ms
