"""Keeping a live replica out of quorums for a while, which is twice as long each time.

Invariant: a replica stays aside only while the job can go on without it.
"""

from collections.abc import Collection

from lighthouse.core.model.job import NEVER, Job
from lighthouse.core.model.records import Aside
from lighthouse.core.rules import history
from lighthouse.core.rules.quorum import seats_for

REASONS = ("unreachable", "straggler", "failures", "bad_gradients")
_LONGEST_MS = 3_600_000  # Also how long a replica must behave for its count to start again.


def can_spare(job: Job, names: Collection[str]) -> bool:
    """Whether the other members and the spares would fill a quorum, and one of those members holds its state. O(N)."""
    members = job.sitting.difference(names, job.aside)
    seats = seats_for(job.settings, len(members.union(job.asks).difference(names, job.aside)))
    if job.quorum is None or seats < job.settings.min_replicas:
        return False
    beats = (job.beats[name] for name in members)
    return any(beat.has_state and not history.newer(job, job.quorum.state, beat.state) for beat in beats)


def begin(job: Job, now_ms: int, name: str, reason: str, why: str, first_wait_ms: int) -> None:
    times = _times_so_far(job, now_ms, name)
    wait_ms = min(first_wait_ms << min(times, 32), _LONGEST_MS)
    job.update_replica(name, aside=Aside(now_ms + wait_ms, reason, times + 1))
    job.count(f"set_aside:{reason}")
    job.record(now_ms, "set_aside", f"{name} is set aside for {wait_ms / 1000:g} s: {why}", name)


def end(job: Job, now_ms: int, name: str) -> None:
    aside = job.replicas[name].aside
    assert aside is not None
    job.update_replica(name, aside=Aside(now_ms, "", aside.times))
    why = "its time aside is over" if now_ms >= aside.until_ms else "the job cannot go on without it"
    job.record(now_ms, "readmitted", f"{name} may have a seat again: {why}", name)


def note_failure(job: Job, now_ms: int, name: str) -> None:
    """A member has broken its quorum. With `rejoin_backoff_s`, only the first time costs it no wait."""
    if not job.settings.rejoin_backoff_s or name in job.aside:  # A wait that has begun must not be cut short.
        return
    if times := _times_so_far(job, now_ms, name):
        why = f"it has broken a quorum, which makes {times + 1} faults"
        begin(job, now_ms, name, "failures", why, round(job.settings.rejoin_backoff_s * 500))
    else:
        job.update_replica(name, aside=Aside(now_ms, "", 1))


def sweep(job: Job, now_ms: int) -> int:
    """Let back those whose time is up, and all if the job needs them. Returns when the next one's time is up."""
    if not job.aside:
        return NEVER
    needed, due_ms = not can_spare(job, ()), NEVER
    for name in sorted(job.aside):
        aside = job.replicas[name].aside
        assert aside is not None
        if needed or now_ms >= aside.until_ms:
            end(job, now_ms, name)
        else:
            due_ms = min(due_ms, aside.until_ms)
    return due_ms


def _times_so_far(job: Job, now_ms: int, name: str) -> int:
    aside = job.replicas[name].aside
    return aside.times if aside and now_ms < aside.until_ms + _LONGEST_MS else 0
