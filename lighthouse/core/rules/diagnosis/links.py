"""Members that reach the lighthouse but not each other.

A member that has waited for a while tries to connect to its peers, and reports those that it could not reach. Once
all have reported, the fewest members whose absence leaves no bad link are set aside.
"""

from bisect import bisect_left
from collections import Counter
from itertools import combinations

from lighthouse.core.model.calls import MAX_PEERS
from lighthouse.core.model.job import Job
from lighthouse.core.model.records import Probe
from lighthouse.core.rules import liveness, set_aside
from lighthouse.core.rules.quorum import name_some

_FRESH_MS = 10_000
_FIRST_WAIT_MS = 30_000
_MOST_SEARCHED = 10  # Among more members with bad links than this, the choice is greedy and may not be the fewest.

Link = frozenset[str]


def peers_of(job: Job, name: str) -> dict[str, str]:
    """Addresses for a member to try: the first member's, where groups meet, and its neighbours' in rank. O(log N)."""
    if job.quorum is None or name not in job.sitting:
        return {}
    members, reach = job.quorum.members, MAX_PEERS // 2 - 1
    rank = bisect_left(members, name, key=lambda member: member.replica_id)
    chosen = [members[0], *(members[(rank + offset) % len(members)] for offset in range(-reach, reach + 1))]
    return {each.replica_id: each.store_address for each in chosen if each.replica_id != name and each.store_address}


def probe_after(job: Job, now_ms: int, name: str, unreachable: list[str]) -> Probe:
    """A member's new report. A fault counts as lasting from the first of its unbroken reports."""
    old = _fresh_probe(job, now_ms, name)
    since_ms = old.since_ms if old and set(old.unreachable) & set(unreachable) else now_ms
    return Probe(now_ms, since_ms, job.beats[name].state.step, tuple(unreachable))


def bad_links(job: Job, now_ms: int) -> set[Link]:
    """The pairs of members that have been out of touch for a heartbeat timeout. Empty until all have reported."""
    links: set[Link] = set()
    for name in job.sitting:
        if (probe := _fresh_probe(job, now_ms, name)) is None:
            return set()
        if probe.at_ms >= probe.since_ms + job.settings.heartbeat_timeout_ms:
            links.update(frozenset((name, peer)) for peer in probe.unreachable if peer in job.sitting and peer != name)
    return links


def sweep(job: Job, now_ms: int) -> None:
    if job.aside & job.sitting or not (links := bad_links(job, now_ms)):
        return
    if not (chosen := _fewest(job, links)):
        # A slow or unsteady member is better than none. Once it is a spare, the next sweep has more choice.
        for name in sorted(job.aside):
            if (aside := job.replicas[name].aside) and aside.reason != "unreachable":
                set_aside.end(job, now_ms, name)
    for name in chosen:
        peers = [peer for link in links if name in link for peer in link if peer != name]
        liveness.break_quorum(job, now_ms)
        why = f"it and {name_some(peers)} cannot reach each other"
        set_aside.begin(job, now_ms, name, "unreachable", why, _FIRST_WAIT_MS)


def _fresh_probe(job: Job, now_ms: int, name: str) -> Probe | None:
    beat = job.beats[name]
    fresh = beat.probe and now_ms < beat.probe.at_ms + _FRESH_MS and beat.probe.step == beat.state.step
    return beat.probe if fresh else None


def _fewest(job: Job, links: set[Link]) -> list[str]:
    """Members that touch every link, and without whom the job can go on. Empty if there are none."""
    counts = Counter(name for link in links for name in link)
    # Of equal choices, take the member with the most bad links, then one that was set aside before.
    names = sorted(counts, key=lambda name: (counts[name], job.replicas[name].aside is not None, name), reverse=True)
    if len(names) > _MOST_SEARCHED:
        place = {name: index for index, name in enumerate(names)}
        greedy: set[str] = set()
        for pair in sorted(sorted(place[name] for name in link) for link in links):
            if names[pair[1]] not in greedy:
                greedy.add(names[pair[0]])
        return sorted(greedy) if set_aside.can_spare(job, greedy) else []
    for size in range(1, len(names)):
        for chosen in combinations(names, size):
            if all(not link.isdisjoint(chosen) for link in links) and set_aside.can_spare(job, chosen):
                return sorted(chosen)
    return []
