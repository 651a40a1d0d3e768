"""Who holds a job up, once the others have waited long enough to wonder."""

from collections.abc import Collection
from dataclasses import dataclass

from lighthouse.core.model.job import Job
from lighthouse.core.rules.diagnosis import links
from lighthouse.core.rules.quorum import Wait, name_some

_NOTABLE_WAIT_MS = 2000


@dataclass(frozen=True)
class Awaited:
    """`names` has those first that have been still for longest. It is empty if all wait for each other."""

    names: list[str]
    waited_ms: int
    healing: bool = False

    @property
    def text(self) -> str:
        whom = name_some(self.names) or "each other, in a collective"
        return f"members have waited {self.waited_ms / 1000:.0f} s for {whom}{' to heal' if self.healing else ''}"


def awaited(job: Job, now_ms: int, wait: Wait, healers: Collection[str]) -> Awaited | None:
    """O(N log N)."""
    if wait.code not in ("training", "waiting_for_replicas", "no_majority"):
        return None
    # A newcomer that waits for the end of a step is not held up: the job is training meanwhile.
    askers = job.sitting_asks if job.sitting else job.asks.keys()
    beats = {name: job.beats[name] for name in job.sitting - job.sitting_asks}
    # A frozen member may have been waiting at its last heartbeat, which says nothing of it now.
    silent = {name for name, beat in beats.items() if now_ms - beat.seen_ms > job.settings.heartbeat_timeout_ms // 2}
    waits = [(now_ms - job.asks[name].asked_ms, now_ms) for name in askers]
    waits += [(beat.blocked_ms, beat.seen_ms) for name, beat in beats.items() if name not in silent]
    waited_ms, reported_ms = max(waits, default=(0, 0))
    if links.bad_links(job, now_ms):
        return Awaited([], waited_ms)
    if waited_ms < _NOTABLE_WAIT_MS:
        return None

    # Heartbeats are staggered. One from the start of the wait is too old to show that its sender is still at work.
    fresh_ms = reported_ms - waited_ms + _NOTABLE_WAIT_MS // 2
    unblocked = {name for name, beat in beats.items() if not beat.blocked_ms}
    working = {name for name in unblocked if beats[name].seen_ms >= fresh_ms}
    computing = {name for name in working.difference(healers) if not beats[name].healing}
    names = silent | computing or set(healers) or working
    if not names and unblocked:
        return None
    if not names and askers:
        names = set(beats) or job.live - job.asks.keys() - job.aside
    stillest_first = sorted(names, key=lambda name: (job.beats[name].progress_ms, name))
    return Awaited(stillest_first, waited_ms, healing=bool(names) and names.issubset(healers))
