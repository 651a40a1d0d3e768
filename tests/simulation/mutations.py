"""Each safety rule, as an edit that takes it out, with the invariant that must then be seen to break."""

import contextlib
import inspect
import textwrap
from typing import NamedTuple

from lighthouse.core.model import heal_plan
from lighthouse.core.rules import history, liveness, quorum, rounds
from lighthouse.store.memory import MemoryStore


class Mutation(NamedTuple):
    function: object
    old: str
    new: str
    invariant: str
    first_seed: int = 0  # Where to begin looking, for those that few seeds show.


ROLES = heal_plan.HealPlan._roles.func
MUTATIONS = {
    "ids follow the clock": Mutation(
        rounds.form_quorum,
        "max(job.meta.highest_quorum_id + 1, now_ms)",
        "job.meta.highest_quorum_id + 1",
        "one membership",
    ),
    "a restart gives a new id": Mutation(
        rounds._cause,
        "    if job.quorum is None:",
        "    if not gone and len(form.members) == len(job.seats) and any(m.restarted for m in form.members):\n"
        "        return None\n    if job.quorum is None:",
        "one membership",
    ),
    "a failed collective gives a new id": Mutation(rounds._cause, 'return "commit_failure"', "return None", "progress"),
    "writes are compare-and-set": Mutation(
        MemoryStore.sync, "stored.guarded_version <= _version(cursor)", "True", "one membership", 489
    ),
    "a step does not identify a state": Mutation(
        ROLES, "member.state == quorum.state", "member.state.step == quorum.state.step", "same state"
    ),
    "the later commit wins": Mutation(
        history.precedence, "*state)", "state.step, state.quorum_id)", "abandoned history", 1153
    ),
    "step 0 is copied from one member": Mutation(
        ROLES, "holders[:1] if first_sync else holders", "holders", "same state"
    ),
    "a partial state is not served": Mutation(ROLES, "member.has_state and ", "", "same state", 1002),
    "the last copy has a stand-in": Mutation(ROLES, "if len(sources) == 1 else None", "and None", "last copy"),
    "the guard on lost progress": Mutation(quorum._guard_progress, "if carriers or not", "if True or not", "guard"),
    "the wait before founding": Mutation(quorum._wait_after_outage, "now_ms >= until_ms", "True", "guard", 506),
    "step 0 displaces no history": Mutation(history.precedence, "-generation", "0", "abandoned history", 1739),
    "lost steps give an event": Mutation(history.record_loss, '"progress_lost"', '"nothing"', "silent loss"),
    "a returning history is counted": Mutation(
        history.record_quorum, "_count_superseded(job, now_ms, quorum)", "pass", "silent loss"
    ),
    "time to call in after an outage": Mutation(
        liveness.sweep, "max(beat.seen_ms, resumed_ms)", "beat.seen_ms", "no false eviction"
    ),
    "silence is death": Mutation(liveness.sweep, 'fail(job, now_ms, name, "silent")', "pass", "progress"),
    "a hung member is left behind": Mutation(liveness._find_hung_members, "or not waiting", "or True", "progress"),
    "a displaced history is counted": Mutation(
        history.record_quorum, "_count_displaced(job, now_ms, winner)", "pass", "silent loss"
    ),
}


@contextlib.contextmanager
def applied(mutation):
    function, source = mutation.function, textwrap.dedent(inspect.getsource(mutation.function))
    assert source.count(mutation.old) == 1, f"{function.__name__} no longer has {mutation.old!r}"
    scope = {}
    exec(source.replace(mutation.old, mutation.new), function.__globals__, scope)
    changed, original = scope[function.__name__], function.__code__
    function.__code__ = getattr(changed, "func", changed).__code__
    try:
        yield
    finally:
        function.__code__ = original
