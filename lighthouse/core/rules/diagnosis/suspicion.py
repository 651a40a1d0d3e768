"""Failing a frozen or hung member before its timeout, when all the others are waiting for it.

Invariants:
- A timeout that somebody has set is never cut short.
- Nobody fails early if the job could not go on without it.
- Silence counts only once the waiting members have been heard after it, so a pause of the service evicts nobody.
"""

from collections.abc import Collection

from lighthouse.core.model.job import NEVER, Job
from lighthouse.core.rules import liveness, set_aside

SHORTEST_HANG_MS = 10_000
_SHORTEST_SILENCE_MS = 1500
_SUSPECTED_AFTER_MS = 1100  # A little over the default heartbeat interval.
_CONFIRMED_AFTER_MS = 500
_RECHECK_MS = 100


def sweep(job: Job, now_ms: int) -> int:
    """Returns when to look again. O(N)."""
    for name in sorted(job.live):
        if job.beats[name].silent_rank_ms >= job.settings.heartbeat_timeout_ms:
            liveness.fail(job, now_ms, name, "rank_silent")
    if len(job.sitting) < 2 or now_ms < job.resumed_ms + job.settings.heartbeat_timeout_ms or job.backlog_ms:
        return NEVER
    _find_hung(job, now_ms)
    return _find_frozen(job, now_ms)


def hang_limit_ms(job: Job) -> int:
    """How long a member may stand idle: learnt from the members' steps, unless the join timeout has been set."""
    timeout_ms = max(job.settings.join_timeout_ms, job.settings.heartbeat_timeout_ms)
    paces = [pace for name in job.sitting if (pace := job.beats[name].pace)]
    if not paces or "join_timeout_s" in job.meta.memo.settings:
        return timeout_ms
    learnt_s = max(max(20 * pace.computing_s, 2 * pace.longest_s) for pace in paces)
    return min(max(round(1000 * learnt_s), SHORTEST_HANG_MS, job.settings.heartbeat_timeout_ms), timeout_ms)


def all_hang(job: Job) -> bool:
    """Whether no member is waiting for another, and yet none has done anything for the limit."""
    beats = [job.beats[name] for name in job.sitting]
    if not beats or job.sitting_asks or any(beat.blocked_ms for beat in beats):
        return False
    return min(beat.idle_ms for beat in beats) >= max(hang_limit_ms(job), SHORTEST_HANG_MS)


def _waited_ms(job: Job, now_ms: int, name: str) -> int:
    return now_ms - job.asks[name].asked_ms if name in job.asks else job.beats[name].blocked_ms


def _others_wait(job: Job, now_ms: int, suspects: Collection[str], for_ms: int) -> bool:
    """Whether all other members have been waiting that long, and could go on by themselves."""
    others = job.sitting.difference(suspects)
    if not suspects or len(others) < len(suspects) or any(job.beats[name].healing for name in job.sitting):
        return False
    return all(_waited_ms(job, now_ms, name) >= for_ms for name in others) and set_aside.can_spare(job, suspects)


def _find_hung(job: Job, now_ms: int) -> None:
    idle = [name for name in job.sitting - job.sitting_asks if job.beats[name].idle_ms >= SHORTEST_HANG_MS]
    if not idle or "join_timeout_s" in job.meta.memo.settings:
        return
    limit_ms = hang_limit_ms(job)
    hung = sorted(name for name in idle if job.beats[name].idle_ms >= limit_ms and job.beats[name].pace)
    if _others_wait(job, now_ms, hung, limit_ms // 2):
        for name in hung:
            why = f"stood idle for {job.beats[name].idle_ms / 1000:.0f} s while the others waited for it"
            liveness.fail(job, now_ms, name, "hung", why)


def _silent_ms(job: Job, now_ms: int, name: str) -> int:
    """For how long the member, or one of its ranks, has been silent. 0 if silence proves little of it."""
    beat = job.beats[name]
    return max(now_ms - beat.seen_ms, beat.silent_rank_ms) if beat.watched and beat.pace else 0


def _find_frozen(job: Job, now_ms: int) -> int:
    if "heartbeat_timeout_s" in job.meta.memo.settings or len(job.replicas) > liveness.LARGE_JOB:
        return NEVER
    if not any(name in job.asks or job.beats[name].blocked_ms >= 2 * _RECHECK_MS for name in job.sitting):
        return NEVER
    silences = {name: _silent_ms(job, now_ms, name) for name in job.sitting}
    suspects = sorted(name for name, silent_ms in silences.items() if silent_ms >= _SUSPECTED_AFTER_MS)
    if not suspects:
        late = [name for name, silent_ms in silences.items() if silent_ms >= _SUSPECTED_AFTER_MS // 2]
        return now_ms + _RECHECK_MS if _others_wait(job, now_ms, late, 1) else NEVER
    if not _others_wait(job, now_ms, suspects, 1):
        return NEVER
    # A step that is redone costs more than a wait as long as two steps.
    step_s = max(pace.computing_s for name in job.sitting if (pace := job.beats[name].pace))
    limit_ms = max(_SHORTEST_SILENCE_MS, round(2000 * step_s))
    heard_ms = max(job.beats[name].seen_ms for name in job.sitting.difference(suspects))
    proven = [_confirm(job, now_ms, name, heard_ms) and silences[name] >= limit_ms for name in suspects]
    if all(proven) and _others_wait(job, now_ms, suspects, limit_ms - _CONFIRMED_AFTER_MS):
        for name in suspects:
            if job.beats[name].silent_rank_ms >= limit_ms:
                liveness.fail(job, now_ms, name, "rank_silent")
            else:
                why = f"was silent for {silences[name] / 1000:.1f} s while the others waited for it"
                liveness.fail(job, now_ms, name, "silent", why)
    return now_ms + _RECHECK_MS


def _confirm(job: Job, now_ms: int, name: str, others_heard_ms: int) -> bool:
    """Note the suspicion, and say whether calls have been getting through since, though none of the suspect's."""
    beat, suspected_ms = job.beats[name], job.replicas[name].suspected_ms
    if beat.silent_rank_ms >= _SUSPECTED_AFTER_MS:
        return beat.silent_rank_ms >= _SHORTEST_SILENCE_MS  # Its first rank vouches for that.
    if suspected_ms <= beat.seen_ms:
        job.update_replica(name, suspected_ms=now_ms)
        return False
    return others_heard_ms >= suspected_ms + _CONFIRMED_AFTER_MS
