"""The invariants. The referee knows what really descends from what, and reads every write that reaches the store."""

from lighthouse.core.model.records import StateId
from lighthouse.store import rows
from tests.simulation.groups import Group, State


class Violation(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


class Referee:
    def __init__(self, world):
        self.world = world
        self.states = {}  # Every committed state, by id.
        self.known = set()  # The ids that the store has been told of, and has not lost since.
        self.mourned = set()  # The states whose loss an event has owned up to.
        self.groups, self.memberships = {}, {}
        self.reset_ms = self.amnesia_ms = 0

    def note_amnesia(self, still_known):
        self.known, self.amnesia_ms = still_known, self.world.loop.now_ms()

    def require(self, condition, invariant, detail):
        if not condition:
            self.world.fail(Violation(invariant, detail))

    def admit(self, process, result):
        group = self.groups.setdefault(result.quorum_id, Group(result.quorum_id, result.replica_world_size))
        seat = group.seats.get(result.replica_rank)
        same = group.size == result.replica_world_size and (seat is None or seat.process is process)
        self.require(same, "one membership", f"{process.name} got another's place in quorum {group.quorum_id}")
        return group

    def served(self, state):
        self.require(state is not None, "same state", "a partial state was served")
        return state or State()

    def overwrite(self, process, states, source_rank):
        """A healer is about to give up its copy. `states` are the members' as they connected."""
        source, rank = self.served(states[source_rank]), process.seat.rank
        states[rank] = None
        spare = process.whole and process.state is source.parent and source.id.step > 1
        spare = spare and not any(saved.id >= process.state.id for saved in self.world.disk)
        copies = sum(state is not None and state.id.step > 0 and state.id >= process.state.id for state in states)
        self.require(not spare or copies > 1, "last copy", f"{process.name} left step {source.id.step} no stand-in")

    def commit(self, quorum_id, states):
        parent = self.served(states[0])
        self.require(all(each is parent for each in states), "same state", f"quorum {quorum_id} trains on several")
        state_id = StateId(quorum_id, parent.id.step + 1)
        state = self.states.setdefault(state_id, State(state_id, parent))
        self.require(state.parent is parent, "one membership", f"{state_id} names two states")
        return state

    def read_write(self, write):
        records = [(kind, record) for (kind, _), record in rows.decode(write.rows).items() if record is not None]
        events = [] if write.restores else [record for kind, record in records if kind == "event"]
        for event in events:
            self.world.note(f"{event.kind}: {event.detail}")
            if event.kind == "left":  # Its last state may be written off in this very write.
                gone = [each for each in self.world.processes if each.name == event.replica_id and each.silent]
                self.known.update(each.state.id for each in gone[-1:] if each.state.id.step == event.step)
            if event.kind == "reset":
                self.reset_ms = event.at_ms
            if event.kind == "failure" and ("no heartbeat" in event.detail or "no progress" in event.detail):
                victims = [each for each in self.world.processes if each.name == event.replica_id]
                self.require(not self.world.untroubled(victims[-1]), "no false eviction", event.detail)
        kinds = {event.kind for event in events}
        self.known.update(record.state for kind, record in records if kind == "beat")
        rebuilt = " ".join(event.detail for event in events if event.kind == "recovered")
        for kind, quorum in records:
            if kind == "quorum" and not write.restores and f"quorum {quorum.quorum_id} " not in rebuilt:
                self._judge(quorum, kinds)

    def _judge(self, quorum, event_kinds):
        members = [(member.replica_id, member.incarnation) for member in quorum.members]
        same = self.memberships.setdefault(quorum.quorum_id, members) == members
        self.require(same, "one membership", f"quorum {quorum.quorum_id} now has {members}")

        winner = self.states.get(quorum.state, State())
        kept = set(winner.line())
        held = self.valid(member.state for member in quorum.members if member.has_state)
        for state in held:
            self.require(
                state is winner or not _beats(state, winner), "abandoned history", f"{winner.id} beat {state.id}"
            )

        known = self.valid(self.known)
        for state in (*held, *sorted(known, key=lambda state: state.id)[-1:]):
            lost = [each for each in state.line() if each not in kept and each not in self.mourned]
            # The store has lost where the two histories forked, so only the holder can tell what it gives up.
            if state.id.quorum_id < self.amnesia_ms and winner.id > state.id:
                continue
            owned_up = "progress_lost" in event_kinds or (len(lost) == 1 and "step_redone" in event_kinds)
            self.require(owned_up or not lost, "silent loss", f"{len(lost)} steps up to {state.id} go unmentioned")
            self.mourned.update(lost)
            self.require(winner.id.step or len(lost) < 2 or state in held, "guard", f"step 0 displaces {state.id}")
        # A member that is further on than its request said only makes the quorum fail: it never takes its seat.
        for process in (each for each in self.world.processes if (each.name, each.incarnation) not in members):
            if self.world.untroubled(process) and process.whole and self.valid([process.state.id]):
                ahead = _beats(process.state, winner) and process.state.id.step > winner.id.step + 1
                unmourned = process.state.parent not in self.mourned
                self.require(not (ahead and unmourned and process.state.id not in self.known), "guard", process.name)

    def valid(self, ids):
        """The states that no reset has voided."""
        return [self.states[each] for each in ids if each.step and each.quorum_id > self.reset_ms]


def _beats(state, other):
    """Within a history, the later commit. Of two that began at step 0, the earlier, if it got past its first step."""
    if _first(state) is _first(other) or _first(other) is None:
        return state.id > other.id
    return state.id.step > 1 and _first(state).id < _first(other).id


def _first(state):
    return [None, *state.line()][-1]
