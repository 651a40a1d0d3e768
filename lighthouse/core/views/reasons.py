"""Why no new quorum is forming."""

from lighthouse.core.model.job import Job
from lighthouse.core.rules.quorum import Wait, decide
from lighthouse.core.rules.schedule import scan_gap_ms


def for_job(job: Job) -> Wait:
    """O(N)."""
    decision = decide(job, job.synced_ms)
    return decision if isinstance(decision, Wait) else Wait("forming", "the quorum is about to form")


class CallerReasons:
    """The reason for each caller that is told to ask again. Those of a large job share one `for_job` for a moment."""

    def __init__(self) -> None:
        self._last: tuple[int, Wait] | None = None  # With the time at which it was worked out.

    def explain(self, job: Job, now_ms: int, replica_id: str) -> Wait:
        if self._last is None or not 0 <= now_ms - self._last[0] < 5 * scan_gap_ms(len(job.replicas)):
            self._last = (now_ms, for_job(job))
        _, reason = self._last
        if replica_id not in reason.unseated:
            return reason
        if replica_id in job.aside and (aside := job.replicas[replica_id].aside):
            left_s = max(aside.until_ms - now_ms, 0) / 1000
            return Wait("set_aside", f"set aside for {left_s:.0f} s more ({aside.reason}); see the job's events")
        if reason.shrink_only:
            return Wait("shrink_only", "the members admit no newcomer for now")
        if reason.code == "state_void":  # A spare must hear this too, to give up its checkpoint and offer step 0.
            return reason
        return Wait("spare", "no seat is free; waiting as a spare")
