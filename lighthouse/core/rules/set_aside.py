"""Keeping a live replica out of quorums for a while, which is twice as long each time.

Invariant: a replica stays aside only while the job can go on without it.
"""

from collections.abc import Collection
from heapq import nlargest

from lighthouse.core.model.job import NEVER, Job
from lighthouse.core.model.records import Aside
from lighthouse.core.rules import history
from lighthouse.core.rules.quorum import seats_for

REASONS = ("unreachable", "straggler", "failures", "bad_gradients")
_LONGEST_MS = 3_600_000  # Also how long a replica must behave for its count to start again.
_FRUITLESS_BACKOFF_S = 2.0
_FAILURES_BORNE = 2
_FIRST_WAIT_OF_A_SUSPECT_MS = 5000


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
    job.record(now_ms, "readmitted", f"{name} may take part again: {why}", name)


def note_failure(job: Job, now_ms: int, name: str) -> None:
    """A member has broken its quorum, and only the first time costs it no wait.

    Without `rejoin_backoff_s`, only quorums in a row count that it broke before they had committed a step. O(N).
    """
    if name in job.aside:  # A wait that has begun must not be cut short.
        return
    fruitless = _counts_steps(job) and not _has_committed(job)
    if not (job.settings.rejoin_backoff_s or (fruitless and can_spare(job, [name]))):
        if (aside := job.replicas[name].aside) and aside.times:
            job.update_replica(name, aside=Aside(aside.until_ms, "", 0))
    elif times := _times_so_far(job, now_ms, name):
        why = f"it has broken a quorum, which makes {times + 1} faults"
        begin(job, now_ms, name, "failures", why, round((job.settings.rejoin_backoff_s or _FRUITLESS_BACKOFF_S) * 500))
    else:
        job.update_replica(name, aside=Aside(now_ms, "", 1))


def note_failed_collective(job: Job, now_ms: int, witness: str) -> None:
    """If the same live members keep failing without a step, the likeliest cause goes aside. O(N).

    That is one who has come since the last step, or else the first to see the failure. After a wrong guess the
    failures go on, and the next one goes aside. Those without whom they have gone on are tried last.
    """
    quorum = job.quorum
    if quorum is None or quorum.cause != "commit_failure" or _has_committed(job):
        return
    if min(member.commit_failures for member in quorum.members) < _FAILURES_BORNE:
        return
    # torchft does not number its requests. It also counts a commit as failed while it waits for more replicas.
    if not job.beats[witness].request_sequence:
        return
    stepped_in = quorum.state.quorum_id  # A quorum's id is a time.

    def absent_since(name: str) -> int:
        """The quorum that it has left since the last step, or 0."""
        seat = job.replicas[name].seat
        return seat.quorum_id if seat and seat.quorum_id >= stepped_in else 0

    def is_new(name: str) -> bool:
        replica = job.replicas[name]
        came_ms = max(replica.since_ms, replica.aside.until_ms if replica.aside else 0)
        return came_ms > stepped_in or job.seats[name].state != quorum.state

    def likelihood(name: str) -> tuple[int, bool, bool, int, str]:
        return -absent_since(name), is_new(name), name == witness, job.replicas[name].since_ms, name

    members = job.sitting - job.aside
    likeliest = nlargest(2, members, key=likelihood)  # The first may be the state's only holder.
    if (suspect := next((name for name in likeliest if can_spare(job, [name])), None)) is None:
        return
    # A culprit that is left alone can step, and then nobody can rejoin it. So earlier suspects come back first.
    outnumbered = len(members) - 1 <= sum(absent_since(name) > 0 for name in job.aside)
    if is_new(suspect) or not outnumbered:
        why = "the quorums that include it keep failing before their first step"
        begin(job, now_ms, suspect, "failures", why, _FIRST_WAIT_OF_A_SUSPECT_MS)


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


def _has_committed(job: Job) -> bool:
    """Whether a member has reported a step of the present quorum."""
    quorum = job.quorum
    return quorum is not None and any(
        job.beats[name].state.quorum_id == quorum.quorum_id for name in job.seats if name in job.beats
    )


def _counts_steps(job: Job) -> bool:
    """torchrun's agents do not: they stay at step 0, and want no common start."""
    return job.quorum is not None and (job.quorum.state.step > 0 or any(each.init_sync for each in job.quorum.members))


def _times_so_far(job: Job, now_ms: int, name: str) -> int:
    aside = job.replicas[name].aside
    return aside.times if aside and now_ms < aside.until_ms + _LONGEST_MS else 0
