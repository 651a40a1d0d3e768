"""Getting back what the store has lost, from trainers and from instances: settings, resets, quorum ids and members."""

import msgspec
from pydantic import ValidationError

from lighthouse.core.model.calls import MAX_INTEGER, StateCall
from lighthouse.core.model.errors import Refusal, invalid
from lighthouse.core.model.job import NEVER, Job
from lighthouse.core.model.records import INITIAL, Ask, Claim, Memo, Meta, Quorum
from lighthouse.core.model.settings import SettingsUpdate, check_settings
from lighthouse.core.rules import history, liveness

# Ids are times in milliseconds. Refusing those far beyond leaves room for every later one.
MAX_NEW_QUORUM_ID = 2**52


def check_ids(job: Job, **ids: int | None) -> None:
    for field, value in ids.items():
        if value and value > max(MAX_NEW_QUORUM_ID, job.meta.highest_quorum_id):
            raise invalid(field, f"{value} is too large to be a quorum id")


def check_memories(job: Job, call: StateCall) -> Memo | None:
    """Refuse a quorum id or a memo that no lighthouse gave out. Returns the memo, if it differs from the job's."""
    check_ids(job, last_quorum_id=call.last_quorum_id, committed_quorum_id=call.committed_quorum_id)
    if not call.memo or call.memo == job.memo:
        return None
    try:
        memo = msgspec.json.decode(call.memo, type=Memo)
        SettingsUpdate.model_validate(memo.settings)
        check_settings(memo.settings)
    except (msgspec.MsgspecError, ValidationError, Refusal):
        raise invalid("memo", "must be a memo from the lighthouse, unchanged") from None
    if not all(0 <= each <= MAX_INTEGER for each in (memo.revision, *memo.origins, *sum(memo.voids, ()))):
        raise invalid("memo", "must be a memo from the lighthouse, unchanged")
    return memo


def recall_memo(job: Job, now_ms: int, memo: Memo) -> None:
    ours = job.meta.memo
    if memo.revision > ours.revision:
        settings = {**ours.settings, **memo.settings}
    elif job.meta.merged_revision < memo.revision < job.meta.created_ms:
        settings = {**memo.settings, **ours.settings}  # The memo predates the loss, so settings made since then win.
    else:
        return
    try:
        check_settings(settings)
    except Refusal:
        settings = (memo if memo.revision > ours.revision else ours).settings
    voids = tuple(sorted({*ours.voids, *memo.voids}))[-history.MARKS_KEPT :]
    origins = sorted(each for each in {*ours.origins, *memo.origins} if not history.is_void(Memo(voids=voids), each))
    merged = Memo(max(memo.revision, ours.revision), settings, voids, tuple(origins[-history.MARKS_KEPT :]))
    job.update(
        memo=merged,
        merged_revision=memo.revision,
        highest_quorum_id=max([job.meta.highest_quorum_id, *origins, *(high - 1 for _, high in voids)]),
    )
    if merged != memo:  # One revision must never stand for two different memos.
        history.revise(job, now_ms)
    for fork in job.meta.forks:  # The memo may name an origin that these quorums did not know of.
        history.displace(job, now_ms, fork)


def recall_copy(job: Job, now_ms: int, copy: Meta) -> None:
    """Keep the settings, resets and progress of an instance's copy that the store's rows have replaced.

    It changes nothing if the copy was merely behind. `copy.high_water` must cover the copy's heartbeats too.
    """
    # A job that was made anew had been deleted, unless the store has been emptied since the copy's job was made.
    if not job.exists or (job.meta.created_ms != copy.created_ms and job.store_born_ms <= copy.created_ms):
        return
    before = job.meta
    if copy.memo.revision > job.meta.memo.revision:
        recall_memo(job, now_ms, copy.memo)
    # A later quorum may have given up the copy's progress, and has then counted the loss.
    if before.highest_quorum_id <= copy.highest_quorum_id:
        if copy.highest_quorum_id > job.meta.highest_quorum_id:
            job.update(highest_quorum_id=copy.highest_quorum_id)
        if history.newer(job, copy.high_water, history.high_water(job)):
            history.raise_high_water(job, copy.high_water)
    if job.meta != before:
        step = history.high_water(job).step
        detail = f"the store had lost writes; this instance put back the settings, and the progress up to step {step}"
        job.record(now_ms, "restored", detail, step=step)


def recall_quorum(job: Job, now_ms: int, call: StateCall) -> None:
    """Learn of quorums that the store does not know from a caller that has seen them."""
    last_id, meta = call.last_quorum_id or 0, job.meta
    highest = max(last_id, call.committed_quorum_id or 0)
    if highest > meta.highest_quorum_id:
        job.update(highest_quorum_id=highest)
    # The id alone may be known already, from a memo or a checkpoint, without the quorum.
    known_id = max(job.quorum.quorum_id if job.quorum else 0, meta.broken_quorum_id)
    claimed = meta.claim is not None and meta.claim.quorum_id == last_id
    if call.last_world_size and last_id == job.meta.highest_quorum_id > known_id and not claimed:
        job.update(claim=Claim(last_id, call.last_world_size, now_ms))
    elif call.last_world_size and known_id < last_id < job.meta.highest_quorum_id and not claimed:
        # A later quorum has formed, whose members may never call. Nothing else would tell this caller that its is over.
        job.update(broken_quorum_id=last_id, broken_ms=now_ms)
    claim = job.meta.claim
    if claim and claim.quorum_id == last_id and job.replicas[call.replica_id].claimed_quorum_id != last_id:
        job.update_replica(call.replica_id, claimed_quorum_id=last_id)
        job.put("ask", call.replica_id, None)  # That quorum answered the request, but the store lost the answer.


def settle_claim(job: Job, now_ms: int) -> int:
    """Put the claimed quorum back once all its members have called in, or have had the time to.

    Returns when to look again.
    """
    if (claim := job.meta.claim) is None:
        return NEVER
    names = sorted(name for name, replica in job.replicas.items() if replica.claimed_quorum_id == claim.quorum_id)
    deadline_ms = max(claim.since_ms, job.resumed_ms) + job.settings.heartbeat_timeout_ms
    if len(names) < claim.size and now_ms < deadline_ms:
        return deadline_ms
    job.update(claim=None)
    _rebuild_quorum(job, now_ms, claim, names)
    return NEVER


def _rebuild_quorum(job: Job, now_ms: int, claim: Claim, names: list[str]) -> None:
    members = tuple(
        Ask(name, beat.state, incarnation=job.replicas[name].incarnation, has_state=beat.has_state, init_sync=False)
        for name in names
        for beat in [job.beats[name]]
    )
    state = history.best(job, (member.state for member in members if member.has_state))
    # Those at step 0 may have been about to heal from a member that is missing, so they carry no history.
    unproven = state == INITIAL and len(names) < claim.size
    if state is None or unproven or history.is_void(job.meta.memo, claim.quorum_id):
        job.update(broken_quorum_id=max(claim.quorum_id, job.meta.broken_quorum_id), broken_ms=now_ms)
        return
    job.add_quorum(Quorum(claim.quorum_id, members, state, formed_ms=now_ms, cause="recovered"))
    detail = f"quorum {claim.quorum_id} was rebuilt from the heartbeats of {len(names)} of its {claim.size} members"
    job.record(now_ms, "recovered", detail, step=state.step)
    if len(job.sitting) < claim.size or any(job.asks[name].commit_failures for name in job.sitting_asks):
        liveness.break_quorum(job, now_ms)
