"""What a replica says apart from its heartbeats while something is wrong: that it lives, its stacks, its bad links."""

from msgspec.structs import replace

from lighthouse.core.model.calls import Pulse
from lighthouse.core.model.job import Job
from lighthouse.core.model.records import Stacks
from lighthouse.core.rules.diagnosis import links

STACKS_KEPT = 64


def take(job: Job, now_ms: int, call: Pulse) -> None:
    """A pulse says nothing of the replica's state, so it never makes a job or a replica, and revives nobody."""
    name = call.replica_id
    replica = job.replicas.get(name)
    if replica is None or replica.incarnation != call.incarnation or replica.status not in ("live", "hung"):
        return
    beat = replace(job.beats[name], seen_ms=now_ms)
    if call.busy:
        beat = replace(beat, blocked_ms=0, idle_ms=0, silent_rank_ms=0)
    if call.unreachable is not None:
        beat = replace(beat, probe=links.probe_after(job, now_ms, name, call.unreachable))
    job.put("beat", name, beat)
    if call.stacks:
        texts = {stack.rank: stack.text for stack in call.stacks}
        _keep(job, name, Stacks(now_ms, beat.script_step or beat.state.step, call.waiting, texts))


def _keep(job: Job, name: str, stacks: Stacks) -> None:
    """In a full table, the stacks of a member that only waits for another give way first, and then the oldest."""
    if name not in job.stacks and len(job.stacks) >= STACKS_KEPT:
        first = min(job.stacks, key=lambda each: (not job.stacks[each].waiting, job.stacks[each].at_ms))
        if stacks.waiting and not job.stacks[first].waiting:
            return
        job.put("stacks", first, None)
    job.put("stacks", name, stacks)
