"""Moving a job on: when to decide, and what forming a quorum writes.

Invariant: a quorum id names one set of processes. A new id is the greatest of the last id + 1, the highest id
reported + 1 and the store's time, so none is used twice even if the store forgets.
"""

from msgspec.structs import replace

from lighthouse.core import history, liveness, memory, preemption, reports
from lighthouse.core.job import Job
from lighthouse.core.quorum import Form, Wait, decide, name_some
from lighthouse.core.records import Ask, Quorum

CAUSES = ("first", "failure", "restart", "leave", "join", "commit_failure", "recovered")


def poll_ms(job: Job) -> int:
    """How often an instance looks at the job when nothing prompts it to."""
    if not job.live and not job.meta.notices and not any(each.status == "live" for each in job.replicas.values()):
        return 5000
    return min(500, job.settings.heartbeat_timeout_ms // 5)


def advance(job: Job, now_ms: int) -> None:
    """Do what time and the last calls have made due. Between sweeps and decisions it costs O(1)."""
    if not job.exists:
        job.sweep_due_ms = now_ms + poll_ms(job)
        return
    # Deadlines are judged by the time up to which the rows are complete. An instance that was frozen, or has
    # not heard of the others' heartbeats yet, would otherwise declare everyone dead.
    swept = job.synced_ms >= job.sweep_due_ms
    if swept:
        job.sweep_due_ms = now_ms + poll_ms(job)
        liveness.sweep(job, job.synced_ms)
        if not job.exists:
            return
        memory.settle_claim(job, job.synced_ms)
        preemption.advance(job, job.synced_ms)
    if not job.asks or not (swept or _may_be_ready(job)):
        return
    if not swept and now_ms < job.decide_after_ms:
        job.sweep_by(job.decide_after_ms)
        return

    decision = decide(job, job.synced_ms)
    for name in decision.hung:
        liveness.fail(job, now_ms, name, "hung")
    if isinstance(decision, Form):
        _form(job, now_ms, decision)
    else:
        job.sweep_by(decision.until_ms)
        # Arrivals that keep a large round "nearly ready" must not each pay for a whole decision.
        job.decide_after_ms = now_ms + len(job.asks) // 100
    job.undecided = False


def explain(job: Job, now_ms: int, replica_id: str | None = None) -> Wait:
    """Why there is no new quorum, for the job or for one caller."""
    if job.reason is None or now_ms >= job.reason[0]:
        decision = decide(job, job.synced_ms)
        wait = decision if isinstance(decision, Wait) else Wait("forming", "the quorum is about to form")
        job.reason = (now_ms + len(job.replicas) // 20, wait)
    reason: Wait = job.reason[1]
    if replica_id not in reason.unseated:
        return reason
    if reason.shrink_only:
        return Wait("shrink_only", "the members admit no newcomer for now")
    return Wait("spare", "no seat is free; waiting as a spare")


def _may_be_ready(job: Job) -> bool:
    if not job.undecided or len(job.sitting_asks) < len(job.sitting):
        return False
    return job.quorum is not None or len(job.asks) >= job.settings.min_replicas


def _cause(job: Job, form: Form, gone: list[str]) -> str | None:
    """Why the quorum needs a new id, if it does."""
    if job.quorum is None:
        return "first"
    if any(name not in job.replicas or job.replicas[name].status in ("dead", "hung") for name in gone):
        return "failure"
    if any(member.restarted for member in form.members):
        return "restart"
    if gone:
        return "leave"
    if len(form.members) > len(job.seats):
        return "join"
    if job.broken or any(member.commit_failures for member in form.members):
        return "commit_failure"
    if job.meta.highest_quorum_id > job.quorum.quorum_id or history.newer(job, form.high_water, form.state):
        return "recovered"
    return None


def _form(job: Job, now_ms: int, form: Form) -> None:
    last, names = job.quorum, {member.replica_id for member in form.members}
    gone = [name for name in job.seats if name not in names]
    cause = _cause(job, form, gone)
    behind = (each for each in form.members if each.state != form.state and each.state.step >= form.state.step - 1)
    quorum = Quorum(
        quorum_id=last.quorum_id if last and not cause else max(job.meta.highest_quorum_id + 1, now_ms),
        members=tuple(_seated(job, each) if each.parked else each for each in form.members),
        state=form.state,
        formed_ms=now_ms,
        cause=cause or (last.cause if last else ""),
        closing=form.closing,
        shrink_only=form.shrink_only,
        one_behind=tuple(each.replica_id for each in behind if each.replica_id in form.carriers),
    )
    if cause:
        history.take_up(job, now_ms, quorum, form.high_water, bool(form.carriers))
        job.update(highest_quorum_id=quorum.quorum_id, hold_until_ms=0)
        job.count(f"quorums:{cause}")
        job.count("formation_s", max(now_ms - form.started_ms, 0) / 1000)
        for name in gone:
            unseat(job, name)
    if job.meta.finished and not (form.closing or job.meta.finished_early):
        job.update(finished=None)
    for member in form.members:
        job.put("ask", member.replica_id, None)
    job.add_quorum(quorum)
    if cause:
        _announce(job, now_ms, quorum)


def _seated(job: Job, parked: Ask) -> Ask:
    """A caller that was parked in this very transaction has not been answered yet, and gets the result instead."""
    return replace(parked, parked=False) if ("ask", parked.replica_id) in job.undo else parked


def unseat(job: Job, name: str) -> None:
    """Note on the replica which quorum it last sat in, before that quorum is replaced."""
    if name in job.replicas:
        job.update_replica(name, seat=history.seat_of(job, name))


def _announce(job: Job, now_ms: int, quorum: Quorum) -> None:
    plan, step = job.plan, quorum.state.step
    at = reports.job_step_text(job, step)
    detail = f"quorum {quorum.quorum_id} ({quorum.cause}) at {at}: {name_some(job.seats)}"
    job.record(now_ms, "quorum", detail, step=step)
    heals = [f"{name} from {source}" for name in job.seats if plan and (source := plan.source_of(name))]
    if heals and step:
        job.record(now_ms, "heal", f"healing to {at}: {name_some(heals)}", step=step)
