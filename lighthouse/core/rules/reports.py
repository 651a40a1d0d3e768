"""What replicas tell operators: totals, incidents, saves and the script's step. No decision depends on any of it."""

from typing import Any

from lighthouse.core.model.calls import IncidentKind, Reports
from lighthouse.core.model.job import Job
from lighthouse.core.model.records import LastIncident, Save
from lighthouse.core.rules import history

INCIDENTS: dict[IncidentKind, str] = {
    "bad_batch": "had a bad batch",
    "bad_weights": "had bad weights",
    "drift": "drifted from its peers",
    "save_failed": "could not save",
}


def beat_fields(now_ms: int, call: Reports) -> dict[str, Any]:
    """The fields of the caller's `Beat` that the call renews."""
    fields: dict[str, Any] = {}
    if call.totals is not None:
        fields["totals"] = {name: amount for name, amount in vars(call.totals).items() if amount}
    if call.saved is not None:
        fields["saved"] = Save(call.saved.step, now_ms - round(call.saved.age_s * 1000))
    return fields


def record_incidents(job: Job, now_ms: int, name: str, call: Reports) -> None:
    for incident in sorted(call.incidents or (), key=lambda each: each.number):
        if incident.number <= job.replicas[name].incident_number:
            continue
        job.update_replica(name, incident_number=incident.number)
        job.update(last_incidents={**job.meta.last_incidents, incident.kind: LastIncident(name, now_ms)})
        job.count(f"incidents:{incident.kind}")
        detail = f"{name} {INCIDENTS[incident.kind]} at step {incident.step}"
        job.record(
            now_ms, incident.kind, f"{detail}: {incident.detail}" if incident.detail else detail, name, incident.step
        )


def keep(job: Job, name: str) -> None:
    """Move a process's totals and save to the job, before its `Beat` is deleted or replaced."""
    beat = job.beats[name]
    for total, amount in beat.totals.items():
        job.count(total, amount)
    if beat.saved and not (job.meta.saved and job.meta.saved.at_ms > beat.saved.at_ms):
        job.update(saved=beat.saved)


def totals(job: Job) -> dict[str, float]:
    """The job's counters, and the totals of all its processes, past and present."""
    sums = dict(job.meta.counters)
    for beat in job.beats.values():
        for total, amount in beat.totals.items():
            sums[total] = sums.get(total, 0) + amount
    return sums


def newest_save(job: Job) -> Save | None:
    """The last save since the last reset. It goes by time, since a job that loses progress saves lower steps again."""
    saves = [save for save in (job.meta.saved, *(beat.saved for beat in job.beats.values())) if save]
    newest = max(saves, key=lambda save: (save.at_ms, save.step), default=None)
    return newest if newest and newest.at_ms >= history.reset_ms(job) else None


def script_step(job: Job, step: int) -> int | None:
    """How far the scripts of the replicas at `step` have come, if they count differently. O(N)."""
    beats = (beat for name, beat in job.beats.items() if not job.replicas[name].observer)
    return max((each.script_step for each in beats if each.state.step == step and each.script_step), default=None)


def job_step_text(job: Job, step: int) -> str:
    return step_text(step, script_step(job, step))


def replica_step_text(job: Job, name: str) -> str:
    beat = job.beats[name]
    if job.replicas[name].observer:
        return f"step {beat.script_step or 0}"
    return step_text(beat.state.step, beat.script_step)


def step_text(step: int, script_step: int | None) -> str:
    return f"step {step}" if script_step in (None, step) else f"step {script_step} (sync {step})"
