"""The simulation really reaches each early verdict, and each reason to set a replica aside."""

from tests.simulation import faults
from tests.simulation.world import World

VERDICTS = ("was silent for", "stood idle for", "cannot reach each", "times as long", "broken a quorum")


def keep_crashing(world, process):
    def restart():
        if living := [each for each in world.processes if each.alive and each.name == process.name]:
            faults.restart_at_once(world, living[-1])

    for delay_s in (0.01, 3, 6):
        world.later(delay_s, restart)


FAULTS = (
    *(faults.hang, faults.break_a_link, faults.straggle, keep_crashing, faults.freeze, faults.partition) * 2,
    *(faults.crash, faults.restart_at_once, faults.preempt, faults.join, faults.finish, faults.split_a_collective),
    *(faults.stop_an_instance, faults.redis_outage, faults.redis_is_wiped),
)


def play(seed):
    """Returns the world's log."""
    job = {"total": None, "samples": None, "deals_data": False, "replace_straggler_after_s": 1}
    job |= {"heartbeats": 5, "heartbeat_timeout_s": None, "join_timeout_s": None}
    if seed % 2:
        job |= {"replicas": 3, "max_replicas": 2}  # Only a spare takes a straggler's seat.
    world = World(seed, faults=FAULTS, strikes=3, calm_commits=12, **job)
    world.settings.rejoin_backoff_s = 2
    world.run()
    return world.log


def test_the_invariants_hold_while_members_are_failed_early_and_set_aside():
    seen = set()
    for seed in range(300):
        if seed >= 30 and len(seen) == len(VERDICTS):
            break
        try:
            log = "\n".join(play(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen.update(words for words in VERDICTS if words in log)
    assert seen == set(VERDICTS)
