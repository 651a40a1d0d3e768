"""A job as torchft's trainers need to see it.

torchft's trainers plan their own recovery: those listed at the highest step are the sources, and the others copy
from them and take that step. So the listed steps are our only means to say who heals.

Invariants:
- The members listed at the highest step are exactly those that hold the quorum's state.
- A member counts as healed only once its step shows it. Nothing else in its calls does.
"""

from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.job import Job
from lighthouse.core.model.records import Ask, Quorum


def listed_steps(quorum: Quorum) -> list[int]:
    """Each member's own step, but below the holders' for one whose history was abandoned."""
    top = quorum.state.step
    stale = [member.state != quorum.state or not member.has_state for member in quorum.members]
    members = list(zip(quorum.members, stale, strict=True))
    # A heal to the step that a member already has shows only in the next commit. If the holders alone are too few
    # to commit, that never comes. So after a failure it heals to the step before, and from there like any other.
    if top and any(heals and member.state.step == top and member.commit_failures for member, heals in members):
        top -= 1
    return [min(member.state.step, top - 1) if heals else top for member, heals in members]


def latest_request(job: Job, replica_id: str) -> Ask | None:
    """The replica's waiting request, or else the one with which it last took a seat, if the job still has that."""
    if replica_id not in job.replicas:
        raise Refusal("unknown_replica", f"job {job.name} has no replica {replica_id}")
    plans = sorted(job.plans.values(), key=lambda plan: -plan.quorum.round)
    return next(filter(None, (job.asks.get(replica_id), *(plan.member(replica_id) for plan in plans))), None)
