"""What a replica's own calls do: heartbeat, ask, open a stream, leave. Each costs O(1).

Invariants:
- A call is checked before anything is written, so a refused call changes nothing.
- Every call may be applied twice, or late, with no harm.
"""

from msgspec.structs import replace

from lighthouse.core import history, liveness, memory, preemption
from lighthouse.core.calls import Heartbeat, Leave, QuorumRequest, ReplicaCall, StateCall, Totals
from lighthouse.core.errors import Refusal, invalid
from lighthouse.core.job import Job
from lighthouse.core.records import INITIAL, Ask, Beat, Replica, StateId
from lighthouse.core.recovery import Plan

INCARNATIONS_KEPT = 16


def heartbeat(job: Job, now_ms: int, call: Heartbeat) -> None:
    name = call.replica_id
    _admit(job, now_ms, call, observer=call.observer)
    old, replica = job.beats[name], job.replicas[name]
    if call.sequence and call.sequence < old.sequence:
        if replica.status == "live":
            job.put("beat", name, replace(old, seen_ms=now_ms))
        return

    state = INITIAL if call.observer else history.identify(job, name, call.step, call.committed_quorum_id)
    released = old.blocked_ms > 0 and not call.blocked_s  # The time that it waited for peers is not held against it.
    moved = state.step != old.state.step or call.progress != old.progress or released
    _write_beat(
        job,
        name,
        state,
        seen_ms=now_ms,
        progress_ms=now_ms if moved else old.progress_ms,
        has_state=call.has_state,
        progress=call.progress,
        healing=call.healing,
        blocked_ms=round(call.blocked_s * 1000),
        sequence=call.sequence or old.sequence,
        totals=_totals(call.totals, old),
    )
    if replica.status != "live" and (moved or replica.status != "hung"):
        _revive(job, now_ms, name)
    if call.failed_quorum_id and job.quorum and call.failed_quorum_id == job.quorum.quorum_id:
        _report_collective(job, now_ms, name)
    if call.preemption or replica.syncs:
        preemption.report(job, now_ms, name, call.preemption)


def answer(job: Job, replica_id: str, request_id: str) -> Plan | None:
    """The quorum that answered this very request, if one of the last few did."""
    if (replica := job.replicas.get(replica_id)) is None:
        return None
    beat = job.beats[replica_id]
    if beat.collected_id and beat.request_id == request_id:
        request_id = beat.collected_id
    for plan in job.plans.values():
        member = plan.member(replica_id)
        if member and member.request_id == request_id and member.incarnation == replica.incarnation:
            return plan
    return None


def ask(job: Job, now_ms: int, call: QuorumRequest, request_id: str, first_ms: int | None = None) -> None:
    """File a request for a quorum, or note that its caller is still waiting.

    `first_ms` is when this same call was first applied, if it has been held since.
    """
    name = call.replica_id
    _check_incarnation(job, now_ms, call)
    if _repeats(job, now_ms, call, request_id, first_ms):
        return
    _check_current(job, call, request_id, first_ms)
    _check_group_size(job, call)
    _check_finished(job, call)

    _admit(job, now_ms, call, observer=False)
    if job.replicas[name].status != "live":
        _revive(job, now_ms, name)
    if job.meta.group_size != call.group_size:
        job.update(group_size=call.group_size)
    state = history.identify(job, name, call.step, call.committed_quorum_id, failed=call.commit_failures > 0)
    asked_ms, old = first_ms or now_ms, job.beats[name]
    _write_beat(
        job,
        name,
        state,
        seen_ms=now_ms,
        progress_ms=now_ms,
        has_state=call.has_state,
        healing=False,
        blocked_ms=0,
        sequence=max(call.sequence, old.sequence),
        request_id=request_id,
        request_sequence=call.sequence,
        asked_ms=asked_ms,
        waited_ms=now_ms,
        collected_id="",
    )
    restarted = _restarted(job, call, state)
    # A caller that polls keeps its place in the queue, and the join timeout keeps running.
    queued_ms = job.asks[name].asked_ms if name in job.asks else asked_ms
    job.put("ask", name, _ask_row(job, call, request_id, state, queued_ms, restarted))
    job.sweep_by(now_ms + max(job.settings.join_timeout_ms, len(job.replicas) // 100))
    if restarted and name in job.seats and job.seats[name].incarnation is None:
        liveness.break_quorum(job, now_ms)  # With an incarnation, the takeover has seen to that.
    elif job.quorum and name in job.sitting:
        missed_it = call.sequence > 0 and (call.last_quorum_id or 0) < job.quorum.quorum_id
        if call.commit_failures or missed_it:
            _report_collective(job, now_ms, name)


def park(job: Job, call: QuorumRequest, request_id: str) -> None:
    """The caller is being told to ask again. Its next poll gets the quorum that forms meanwhile, whatever its id.

    Callers that number their calls resend the request id, and need none of this.
    """
    filed = job.asks.get(call.replica_id)
    if not call.sequence and filed is not None and filed.request_id == request_id and not filed.parked:
        job.put("ask", call.replica_id, replace(filed, parked=True))


def withdraw(job: Job, replica_id: str, request_id: str) -> None:
    """The caller hung up, and may be dead: no quorum may count on it until it asks again."""
    if (filed := job.asks.get(replica_id)) and filed.request_id == request_id:
        job.put("ask", replica_id, None)


def leave(job: Job, now_ms: int, call: Leave) -> None:
    name = call.replica_id
    _check_incarnation(job, now_ms, call)
    memory.check_ids(job, committed_quorum_id=call.committed_quorum_id)
    replica = job.replicas.get(name)
    if replica is None or replica.status == "left" or call.incarnation not in (None, replica.incarnation):
        return
    old = job.beats[name]
    if call.sequence and call.sequence < old.request_sequence:
        return
    state = old.state if call.step is None else history.identify(job, name, call.step, call.committed_quorum_id)
    sequence = max(call.sequence, old.sequence)
    _write_beat(job, name, state, sequence=sequence, request_sequence=sequence, totals=_totals(call.totals, old))
    if name in job.sitting and not call.announced:
        liveness.break_quorum(job, now_ms)
    finishes = call.finished and job.quorum is not None and job.quorum.closing and name in job.seats
    liveness.remove(job, now_ms, name, "left", "finished" if call.finished else "")
    job.record(now_ms, "left", f"{name} left at step {state.step}", name, state.step)
    if finishes and job.quorum and job.meta.finished != job.quorum.state:
        job.update(finished=job.quorum.state)
        job.record(now_ms, "finished", f"the job finished at step {job.quorum.state.step}", step=job.quorum.state.step)
    if job.meta.finished and not job.sitting:
        for waiting in list(job.asks):  # Each is filed again, and so told if it has come too late.
            job.put("ask", waiting, None)
    if job.meta.notices or job.meta.finished:
        job.sweep_by(now_ms + len(job.replicas) // 100)


def open_stream(job: Job, now_ms: int, call: Heartbeat) -> int:
    """Returns the stream's number. Only the closing of a replica's latest stream says anything about it."""
    heartbeat(job, now_ms, call)
    latest = job.replicas[call.replica_id].stream
    number = call.sequence or latest + 1
    if number >= latest:
        job.update_replica(call.replica_id, stream=number, stream_closed_ms=None)
    return number


def close_stream(job: Job, now_ms: int, call: Heartbeat, number: int) -> None:
    replica = job.replicas.get(call.replica_id)
    if replica is None or replica.status not in ("live", "hung"):
        return
    if call.incarnation == replica.incarnation and number >= replica.stream:
        job.update_replica(call.replica_id, stream_closed_ms=now_ms)
        job.sweep_by(now_ms + liveness.stream_grace_ms(job))


def superseded(replica_id: str) -> Refusal:
    return Refusal("superseded", f"a newer process has taken over replica_id {replica_id}; each needs an id of its own")


def _repeats(job: Job, now_ms: int, call: QuorumRequest, request_id: str, first_ms: int | None) -> bool:
    """Deal with a request that the job has already, as a waiting one or as a seat."""
    name = call.replica_id
    replica = job.replicas.get(name)
    if replica is None or call.incarnation not in (None, replica.incarnation):
        return False
    beat, filed, seat = job.beats[name], job.asks.get(name), job.seats.get(name)
    if filed is not None and filed.request_id == request_id:
        _check_finished(job, call)
        if filed.parked and first_ms is None:
            job.put("ask", name, replace(filed, parked=False))
        job.put("beat", name, replace(beat, seen_ms=now_ms, waited_ms=now_ms))
        return True
    uncollected = seat is not None and seat.parked and seat.request_id == beat.request_id and not beat.collected_id
    if seat and uncollected and name in job.sitting and not job.broken and _same_request(seat, call):
        job.put("beat", name, replace(beat, seen_ms=now_ms, request_id=request_id, collected_id=seat.request_id))
    return answer(job, name, request_id) is not None


def _same_request(seat: Ask, call: QuorumRequest) -> bool:
    then = (seat.state.step, seat.has_state, seat.commit_failures, seat.store_address, seat.group_size)
    return then == (call.step, call.has_state, call.commit_failures, call.store_address, call.group_size)


def _admit(job: Job, now_ms: int, call: StateCall, *, observer: bool) -> None:
    """Make sure that the job and the caller's process have their rows, and take in what the caller remembers."""
    name = call.replica_id
    _check_incarnation(job, now_ms, call)
    memo = memory.check(job, call)
    replica = job.replicas.get(name)
    if replica is None and len(job.replicas) >= job.policy.max_replicas_per_job:
        raise Refusal("too_many_replicas", f"a job may have {job.policy.max_replicas_per_job} replicas at most")

    job.create(now_ms)
    if memo:
        memory.recall_memo(job, now_ms, memo)
    if replica is None or call.incarnation not in (None, replica.incarnation):
        earlier = _supersede(job, now_ms, name) if replica else ()
        job.put("replica", name, Replica(now_ms, call.incarnation, earlier, observer=observer))
        job.put("beat", name, Beat(seen_ms=now_ms, progress_ms=now_ms))
        job.record(now_ms, "joined", f"{name} called in at step {call.step}", name, call.step)
        job.sweep_by(now_ms + min(500, job.settings.heartbeat_timeout_ms // 5))
    elif replica.observer and not observer:
        job.update_replica(name, observer=False)
    if call.last_quorum_id or call.committed_quorum_id:
        memory.recall_quorum(job, now_ms, call)


def _supersede(job: Job, now_ms: int, name: str) -> tuple[str, ...]:
    replica = job.replicas[name]
    if replica.status == "live":
        liveness.fail(job, now_ms, name, "restarted")
    liveness.forget_process(job, name)
    earlier = (*replica.superseded, replica.incarnation) if replica.incarnation else replica.superseded
    return earlier[-INCARNATIONS_KEPT:]


def _check_incarnation(job: Job, now_ms: int, call: ReplicaCall) -> None:
    name = call.replica_id
    replica = job.replicas.get(name)
    if replica is None or call.incarnation not in replica.superseded:
        return
    if not replica.contested:  # The one refusal that leaves a trace: the newer process must hear of it too.
        job.update_replica(name, contested=True)
        job.record(now_ms, "duplicate_id", f"two processes have called as {name}; the older one is refused", name)
    raise superseded(name)


def _check_current(job: Job, call: QuorumRequest, request_id: str, first_ms: int | None) -> None:
    """Refuse a request that the same process has since replaced, or followed with a goodbye."""
    replica = job.replicas.get(call.replica_id)
    if replica is None or call.incarnation not in (None, replica.incarnation):
        return
    beat = job.beats[call.replica_id]
    held = first_ms is not None
    if held and replica.status == "left" and replica.since_ms >= (first_ms or 0):
        raise Refusal("stale_request", f"{call.replica_id} has left the job")
    overtaken = held and beat.request_id != request_id and beat.asked_ms >= (first_ms or 0)
    if overtaken or 0 < call.sequence < beat.request_sequence:
        raise Refusal("stale_request", f"a later call from {call.replica_id} has replaced this one")


def _check_group_size(job: Job, call: QuorumRequest) -> None:
    size = job.meta.group_size
    if size not in (None, call.group_size) and {*job.asks, *job.sitting} - {call.replica_id}:
        raise invalid("group_size", f"is {call.group_size}, but the job's other replicas have {size} ranks each")


def _check_finished(job: Job, call: QuorumRequest) -> None:
    finished = job.meta.finished
    if finished is None or job.sitting or (call.target_step or 0) > finished.step:
        return
    state = StateId(call.committed_quorum_id or finished.quorum_id, call.step)
    if not call.has_state or history.newer(job, finished, state):
        advice = f"to run it again, use another job name or `lighthouse reset {job.name}`"
        raise Refusal("finished", f"job {job.name} finished at step {finished.step}; {advice}")


def _restarted(job: Job, call: QuorumRequest, state: StateId) -> bool:
    """Whether a member is no longer the process that took the seat."""
    seat = job.seats.get(call.replica_id)
    if seat is None or job.quorum is None:
        return False
    incarnation = job.replicas[call.replica_id].incarnation
    if incarnation is not None or seat.incarnation is not None:
        return incarnation != seat.incarnation
    peak = job.beats[call.replica_id].peak
    reached = peak.step if peak.quorum_id == job.quorum.quorum_id else min(seat.state.step, job.quorum.state.step)
    went_back = state.step < reached
    return went_back or call.store_address != seat.store_address


def _revive(job: Job, now_ms: int, name: str) -> None:
    if name in job.seats and not job.sitting and len(job.seats) > 1 and job.replicas[name].cause == "silent":
        # All were silent, so the fault was probably on the way here. The first one back must not leave the rest out.
        job.update(hold_until_ms=now_ms + job.settings.heartbeat_timeout_ms)
    order = None if job.replicas[name].status == "left" else job.replicas[name].order
    job.update_replica(name, status="live", cause="", since_ms=now_ms, order=order)
    job.record(now_ms, "returned", f"{name} is back", name)
    job.sweep_by(now_ms + min(500, job.settings.heartbeat_timeout_ms // 5))


def _report_collective(job: Job, now_ms: int, name: str) -> None:
    if not job.broken:
        liveness.break_quorum(job, now_ms)
        liveness.report(job, now_ms, name, "collective")


def _write_beat(job: Job, name: str, state: StateId, **fields: object) -> None:
    old = job.beats[name]
    if state < old.state or (state.quorum_id != old.state.quorum_id and history.newer(job, old.state, state)):
        history.retire(job, old.state)
    if state > old.peak and job.replicas[name].incarnation is None:
        fields["peak"] = state
    job.put("beat", name, replace(old, state=state, **fields))


def _totals(totals: Totals | None, old: Beat) -> dict[str, float]:
    return old.totals if totals is None else {name: amount for name, amount in vars(totals).items() if amount}


def _ask_row(job: Job, call: QuorumRequest, request_id: str, state: StateId, asked_ms: int, restarted: bool) -> Ask:
    return Ask(
        replica_id=call.replica_id,
        state=state,
        request_id=request_id,
        asked_ms=asked_ms,
        incarnation=job.replicas[call.replica_id].incarnation,
        has_state=call.has_state,
        diverged=call.diverged,
        restarted=restarted,
        group_size=call.group_size,
        store_address=call.store_address,
        checkpoint_metadata=tuple(call.checkpoint_metadata),
        init_sync=call.init_sync,
        shrink_only=call.shrink_only,
        commit_failures=call.commit_failures,
        heal_failures=call.heal_failures,
        target_step=call.target_step,
        data=call.data,
    )
