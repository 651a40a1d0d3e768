"""A table in which every member writes one row and reads all, and what the members conclude from it.

A new quorum fills one in before a heal, to agree on its kind, and after it, to check that all hold the same state.
That check is repeated every `digest_every` steps, and before every save.
"""

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

NO_DIGEST = -1


class Say(IntEnum):
    """How much a member's digests count in deciding which are the right ones."""

    ABSTAINS = 0
    CHECKED = 1  # They are checked against the others', as after a heal.
    TRUSTED = 2


class Row(NamedTuple):
    """The machine fills in the fields up to `rolls`, and the driver the rest."""

    say: int = Say.ABSTAINS
    weights: int = NO_DIGEST
    """A digest of the state. The machine gives 0 where it wants one."""
    deal_id: int = 0
    """The quorum that dealt the step whose gradients the member still holds."""
    dealt_to: int = 0
    """How many members had a share in that step."""
    resumes: int = False
    """The member's script waits in its loader, so it can still run more batches of that step."""
    heals: int = False
    follows: int = False
    """The member has applied every commit since its rolling heal began, so the pieces that it has are still good."""
    not_done: int = False
    """The member asked for this closing quorum, but the state that it has loaded since leaves it steps to do."""
    wary: int = False
    """The member has seen an audit fail."""
    rolls: int = False
    """The member can take part in a rolling heal."""
    layout: int = 0
    """A digest of what the members exchange, and when."""
    min_replicas: int = 0
    source: int = -1
    """The member from which this rank heals."""
    pieces: int = 0
    """How many pieces of a rolling heal this rank has."""
    complete: int = False


class Reading(NamedTuple):
    """What one rank reads in the table. The ranks of a replica add theirs up."""

    mismatch: int = 0
    odd: int = 0
    """This member is among those that differ."""
    unusable: int = 0
    """The members differ in how they exchange tensors, so no step may be tried."""
    must_block: int = 0
    """A heal cannot roll."""
    pieces_left: int = 0
    not_done: int = 0
    unchecked: int = 0
    """A member that holds the state has given no digest."""
    disputed: int = 0
    """As many members hold another state as hold the first's, and the two differ by more than rounding."""
    wary: int = 0


def read(rows: Sequence[Row], own_rank: int, *, beyond_rounding: bool = False) -> Reading:
    odd_layouts = _odd({rank: row.layout for rank, row in enumerate(rows)}, rows)
    odd_weights = _odd({rank: row.weights for rank, row in enumerate(rows) if row.weights != NO_DIGEST}, rows)
    holders = [row for row in rows if not row.heals]
    return Reading(
        mismatch=bool(odd_layouts or odd_weights),
        odd=own_rank in odd_layouts or own_rank in odd_weights,
        unusable=bool(odd_layouts),
        must_block=not all(row.rolls for row in rows) or len(holders) < max(row.min_replicas for row in rows),
        pieces_left=any(row.heals and not row.complete for row in rows),
        not_done=any(row.not_done for row in rows),
        unchecked=any(row.weights == NO_DIGEST for row in holders),
        disputed=beyond_rounding and is_tied(rows) and not odd_layouts,
        wary=any(row.wary for row in rows),
    )


def is_tied(rows: Sequence[Row]) -> bool:
    votes = Counter(row.weights for row in rows if row.weights != NO_DIGEST and row.say == Say.TRUSTED).most_common(2)
    return len(votes) == 2 and votes[0][1] == votes[1][1]


def trainers(rows: Sequence[Row]) -> tuple[int, ...]:
    """The ranks of the members that hold the state."""
    return tuple(rank for rank, row in enumerate(rows) if not row.heals)


def salvageable(rows: Sequence[Row]) -> int:
    """If all who hold the state also hold gradients of one step, how many members it was dealt to. Otherwise 0."""
    deals = {(row.deal_id, row.dealt_to, row.resumes) for row in rows if not row.heals}
    return deals.pop()[1] if len(deals) == 1 else 0


def resumable(rows: Sequence[Row]) -> bool:
    """Whether that step can be dealt anew, for the members to run the batches that none of them has."""
    return salvageable(rows) > 0 and all(row.resumes for row in rows if not row.heals)


def _odd(digests: dict[int, int], rows: Sequence[Row]) -> set[int]:
    """Most trusted members are right, and in a tie the first."""
    votes = Counter(digest for rank, digest in digests.items() if rows[rank].say == Say.TRUSTED)
    if not votes:
        return set()
    right = votes.most_common(1)[0][0]
    return {rank for rank, digest in digests.items() if digest != right and rows[rank].say != Say.ABSTAINS}
