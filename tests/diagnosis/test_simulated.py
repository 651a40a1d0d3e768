"""The simulation with the timeouts left unset and replicas that report their pace, so that the early verdicts act."""

import asyncio
from collections import Counter

from lighthouse.core.model.calls import Pulse, StepTimes
from lighthouse.core.model.settings import SettingsUpdate
from tests.simulation import faults, processes, world
from tests.simulation.link import Link
from tests.simulation.servers import JOB


class WatchedLink(Link):
    """Does what the client's watchdog does."""

    def __init__(self, process):
        super().__init__(process)
        self.slowness, self.idle_s = 1, 0.0
        self.world.spawn(self._watch())

    def _heartbeat(self):
        step_s = self.world.job.step_s
        pace = StepTimes(computing_s=step_s * self.slowness, waiting_s=0, longest_s=step_s)
        return super()._heartbeat().model_copy(update={"pace": pace, "idle_s": self.idle_s, "watched": True})

    async def _watch(self):
        process = self.process
        while process.alive and not self.silent:
            await asyncio.sleep(0.5)
            await process.awake()
            waited_s = 0 if self.blocked_since is None else self.loop.time() - self.blocked_since
            self.idle_s = self.idle_s + 0.5 if process.hangs and not waited_s else 0.0
            if 0.3 < waited_s < 2.5:
                self.poke()
            if waited_s >= 3:
                await self._probe()

    async def _probe(self):
        process, seat = self.process, self.process.ranks[0].seat
        peers = [each.process for each in seat.group.seats.values()] if seat else []
        missed = [each.name for each in peers if each is not process and (each.isolations or process.isolations)]
        body = Pulse(replica_id=process.name, incarnation=process.incarnation, unreachable=missed)
        await self._call(lambda service: service.pulse(JOB, body), 1)


def hang_for_long(world, process):
    faults._afflict(world, process, "hangs", for_s=world.chance.uniform(12, 18))


def cut_from_peers(world, process):
    faults._afflict(world, process, "isolations", for_s=world.chance.uniform(8, 14))


def report_slow_steps(world, process):
    process.link.slowness = 3
    world.later(4, setattr, process.link, "slowness", 1)
    world.start()


def keep_crashing(world, process):
    def restart():
        if living := [each for each in world.processes if each.alive and each.name == process.name]:
            faults.restart_at_once(world, living[-1])

    for delay_s in (0.01, 3, 6):
        world.later(delay_s, restart)


FAULTS = (
    *(hang_for_long, cut_from_peers, report_slow_steps, keep_crashing, faults.freeze, faults.partition) * 2,
    *(faults.crash, faults.restart_at_once, faults.preempt, faults.join, faults.finish, faults.split_a_collective),
    *(faults.stop_an_instance, faults.redis_outage, faults.redis_is_wiped),
)
EARLY = ("was silent for", "stood idle for")


def play(seed):
    """Returns the world's log. Besides the referee's invariants, an early verdict needs a fault."""
    fixed = {"heartbeats": 5, "total": None, "samples": None, "deals_data": False}
    if seed % 2:
        fixed |= {"replicas": 3, "max_replicas": 2}  # Only a spare takes a straggler's seat.
    played = world.World(seed, faults=FAULTS, strikes=3, calm_commits=12, **fixed)
    sizes = {"min_replicas": played.job.min_replicas, "max_replicas": played.job.max_replicas}
    played.settings = SettingsUpdate(**sizes, progress_grace_s=4, replace_straggler_after_s=1, rejoin_backoff_s=2)
    note = played.note

    def judge(text):
        if any(words in text for words in EARLY):
            victim = [each for each in played.processes if each.name == text.split()[1]][-1]
            played.referee.require(not played.untroubled(victim), "no false eviction", text)
        note(text)

    played.note = judge
    played.run()
    return played.log


def test_the_invariants_hold_while_members_are_failed_early_and_set_aside(monkeypatch):
    monkeypatch.setattr(processes, "Link", WatchedLink)
    monkeypatch.setattr(world, "RECOVERY_S", 700)  # A straggler is set aside for ten minutes.
    seen = Counter()
    for seed in range(300):
        if seed >= 30 and len(seen) == 5:
            break
        try:
            log = "\n".join(play(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen.update(words for words in (*EARLY, "cannot reach", "times as long", "broken a quorum") if words in log)
    assert len(seen) == 5, seen
