"""Where a job's stuck replicas stand, and the answer to a pulse."""

from dataclasses import dataclass

from lighthouse.core.model.calls import Pulse, described
from lighthouse.core.model.job import Job
from lighthouse.core.model.records import Order
from lighthouse.core.rules.diagnosis import links

_PAST_SHOWN_MS = 3_600_000


@described
@dataclass
class PulseAnswer:
    """What a replica is told during a stall."""

    order: Order | None
    """What an operator has told it to do."""
    peers: dict[str, str]
    """Where it can try to reach some of its peers, by their ids."""


@dataclass
class StackHolder:
    """One process, and when its stacks were taken."""

    replica_id: str
    """Its replica."""
    rank: int
    """Its rank within that."""
    step: int
    """The step at which it stood."""
    age_s: float
    """Time since its stacks were taken."""


@dataclass
class StackGroup:
    """Processes whose script stood at the same place."""

    text: str
    """The first one's stacks: its script's thread, then the others."""
    waiting: bool
    """They only wait for a peer."""
    past: bool
    """They have moved on or gone since."""
    holders: list[StackHolder]
    """The processes."""


def pulse_answer(job: Job, call: Pulse) -> PulseAnswer:
    replica = job.replicas.get(call.replica_id)
    if replica is None or replica.incarnation != call.incarnation:
        return PulseAnswer(None, {})
    return PulseAnswer(replica.order, links.peers_of(job, call.replica_id))


def stacks(job: Job, now_ms: int) -> list[StackGroup]:
    """The odd ones first: those that are stuck now, that wait for nobody, and that are fewest."""
    groups: dict[tuple[str, bool, bool], StackGroup] = {}
    for name, row in sorted(job.stacks.items()):
        replica, age_ms = job.replicas.get(name), max(now_ms - row.at_ms, 0)
        past = replica is None or replica.status in ("dead", "left") or job.beats[name].progress_ms > row.at_ms
        if past and (row.waiting or age_ms > _PAST_SHOWN_MS):
            continue
        for rank, text in sorted(row.texts.items()):
            key = (text.partition("\n\n")[0], row.waiting, past)
            group = groups.setdefault(key, StackGroup(text, row.waiting, past, []))
            group.holders.append(StackHolder(name, rank, row.step, age_ms / 1000))
    return sorted(groups.values(), key=lambda group: (group.past, group.waiting, len(group.holders)))
