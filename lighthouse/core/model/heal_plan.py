"""Who heals from whom.

Members are ranked by replica id. Those that hold the quorum's state are up to date, and the others heal. For
group rank g, the i-th healer copies from up-to-date member (i + g) mod their number. At step 0 with
`init_sync`, everyone copies from the first member for every g: different sources for different ranks would
leave parameters that are replicated inside a group unequal. For that reason too, g counts as 0 if a healer asks for
`one_source`.
"""

from dataclasses import dataclass
from functools import cached_property

from lighthouse.core.model.calls import described
from lighthouse.core.model.records import Ask, Quorum


@dataclass(slots=True)
class RankResult:
    """What one rank of the caller's group has to do."""

    store_address: str
    """Where this rank meets its peers in the other members, to make their process group."""
    recover_src_rank: int | None
    """The `replica_rank` of the member to heal from, if the caller must heal."""
    recover_src_metadata: str | None
    """That member's `checkpoint_metadata` for this rank."""
    recover_dst_ranks: list[int]
    """The `replica_rank` of each member that heals from this one."""
    store_secret: str
    """What the store at `store_address` demands of callers."""


@described
@dataclass(slots=True)
class QuorumResult:
    """One member's view of a quorum."""

    quorum_id: int
    """Names this set of processes. It changes when they do, or after a failure, and only rises."""
    replica_rank: int
    """The caller's place among the members, from 0."""
    replica_world_size: int
    """How many members there are."""
    max_step: int
    """The step of the winning state, from which the quorum goes on. It can be below the caller's."""
    max_quorum_id: int | None
    """The quorum that committed that state, if known."""
    max_replica_rank: int | None
    """The caller's place among the members that hold it. Null if it does not."""
    max_world_size: int
    """How many members hold it."""
    heal: bool
    """The caller must copy that state from a peer: see `ranks`."""
    stage: bool
    """It must keep its own state whole until the copy is complete."""
    closing: bool
    """Every member has reached its `target_step`, so the job ends here."""
    ranks: list[RankResult]
    """What each of the caller's ranks has to do."""


@dataclass(frozen=True)
class _Roles:
    holders: dict[int, int]  # Replica rank to rank among those at the winning state.
    stores: list[Ask]
    sources: list[int]
    turns: dict[int, int]  # Healer's replica rank to its source for group rank 0, as an index into `sources`.
    healers: dict[int, list[int]]  # The inverse of `turns`.
    stager: int | None
    spreads_ranks: bool  # The ranks of one healer copy from different members.


def holds(member: Ask, quorum: Quorum) -> bool:
    """Whether the member is up to date. The step alone does not say so."""
    return member.has_state and member.state == quorum.state


def copies_first_member(quorum: Quorum) -> bool:
    return quorum.state.step == 0 and any(member.init_sync for member in quorum.members)


class HealPlan:
    """A quorum, prepared once so that each member's result costs only its own size."""

    def __init__(self, quorum: Quorum) -> None:
        self.quorum = quorum
        self.ranks = {member.replica_id: rank for rank, member in enumerate(quorum.members)}

    def member(self, replica_id: str) -> Ask | None:
        rank = self.ranks.get(replica_id)
        return None if rank is None else self.quorum.members[rank]

    def source_of(self, replica_id: str) -> str | None:
        """The replica from which this one's first rank heals."""
        turn = self._roles.turns.get(self.ranks[replica_id])
        return None if turn is None else self.quorum.members[self._roles.sources[turn]].replica_id

    def result(self, replica_id: str) -> QuorumResult:
        quorum, roles, rank = self.quorum, self._roles, self.ranks[replica_id]
        return QuorumResult(
            quorum_id=quorum.quorum_id,
            replica_rank=rank,
            replica_world_size=len(quorum.members),
            max_step=quorum.state.step,
            max_quorum_id=quorum.state.quorum_id or None,
            max_replica_rank=roles.holders.get(rank),
            max_world_size=len(roles.holders),
            heal=rank in roles.turns,
            stage=rank == roles.stager,
            closing=quorum.closing,
            ranks=[self._for_rank(rank, group_rank) for group_rank in range(quorum.members[rank].group_size)],
        )

    def _for_rank(self, rank: int, group_rank: int) -> RankResult:
        roles = self._roles
        store = roles.stores[group_rank % len(roles.stores)]
        shift = group_rank if roles.spreads_ranks else 0
        if (turn := roles.turns.get(rank)) is not None:
            source = roles.sources[(turn + shift) % len(roles.sources)]
            metadata = self.quorum.members[source].checkpoint_metadata
            own = metadata[group_rank] if group_rank < len(metadata) else ""
            return RankResult(store.store_address, source, own, [], store.store_secret)
        index = roles.holders[rank] if len(roles.sources) > 1 else 0
        healers = roles.healers.get((index - shift) % len(roles.sources), [])
        return RankResult(store.store_address, None, None, healers, store.store_secret)

    @cached_property
    def _roles(self) -> _Roles:
        quorum, members = self.quorum, self.quorum.members
        holders = [rank for rank, member in enumerate(members) if holds(member, quorum)]
        # If every holder calls itself diverged, the first must still serve as the source.
        holders = [rank for rank in holders if not members[rank].diverged] or holders[:1]
        sources = holders[:1] if copies_first_member(quorum) else holders
        turns: dict[int, int] = {}
        healers: dict[int, list[int]] = {}
        for index, rank in enumerate(sorted(set(range(len(members))).difference(sources))):
            turns[rank] = (index + members[rank].heal_failures) % len(sources)
            healers.setdefault(turns[rank], []).append(rank)
        return _Roles(
            holders={rank: index for index, rank in enumerate(holders)},
            stores=[members[rank] for rank in holders],
            sources=sources,
            turns=turns,
            healers=healers,
            stager=self._stager(turns) if len(sources) == 1 else None,
            spreads_ranks=not any(members[rank].one_source for rank in turns),
        )

    def _stager(self, healers: dict[int, int]) -> int | None:
        """The healer that must not overwrite its copy, which is the next best should the only source die."""
        quorum, behind = self.quorum, set(self.quorum.one_behind)
        whole = [rank for rank in healers if quorum.members[rank].has_state]
        # A copy at step 0 is worth keeping only while the job has next to nothing else.
        useful = [rank for rank in whole if quorum.members[rank].state.step > 0 or quorum.state.step <= 1]
        return max(
            useful,
            key=lambda rank: (quorum.members[rank].replica_id in behind, quorum.members[rank].state),
            default=None,
        )


def compute_quorum_results(quorum: Quorum) -> dict[str, QuorumResult]:
    """Every member's result, by replica id."""
    plan = HealPlan(quorum)
    return {replica_id: plan.result(replica_id) for replica_id in plan.ranks}
