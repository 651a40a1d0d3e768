"""Which members read which sequence, and who gets each batch. Pure, so that all members work out the same.

Getting to a place in a sequence can mean reading all that comes before it. So each member says which sequences it has
*reached*, and is dealt batches only of those while it reads up to the others that it is meant to take.
"""

import math
from collections.abc import Collection, Sequence


class Readers:
    """`reached` is by rank. None stands for a member that takes no batches, since it is leaving."""

    def __init__(self, sequences: int, reached: Sequence[Collection[int] | None]) -> None:
        self.reached = [None if each is None else frozenset(each) for each in reached]
        self._present = present = {rank: each for rank, each in enumerate(self.reached) if each is not None}
        self._meant = _matched(_equal_parts(sequences, len(present)), present) if present else {}
        self._of_sequence = [self._choose(sequence) for sequence in range(sequences)]
        self.count = len({rank for ranks in self._of_sequence for rank in ranks})
        """How many members are dealt batches."""

    def dealt_from(self, rank: int) -> set[int]:
        return {sequence for sequence, ranks in enumerate(self._of_sequence) if rank in ranks}

    def kept_open_by(self, rank: int) -> set[int]:
        return self.dealt_from(rank) | self._meant.get(rank, set())

    def deal(self, numbers: Sequence[int], rank: int, loads: Sequence[int] = ()) -> list[int]:
        """This member's part of the batches. Each goes to the least busy of its readers, who have `loads` already."""
        counts, own, sequences = list(loads) or [0] * len(self.reached), [], len(self._of_sequence)
        for number in sorted(numbers, key=lambda number: len(self._of_sequence[number % sequences])):
            reader = min(self._of_sequence[number % sequences], key=counts.__getitem__)
            counts[reader] += 1
            if reader == rank:
                own.append(number)
        return sorted(own)

    def _choose(self, sequence: int) -> list[int]:
        meant = [rank for rank in self._present if sequence in self._meant[rank]]
        able = [rank for rank, reached in self._present.items() if sequence in reached]
        return [rank for rank in meant if sequence in self._present[rank]] or able or meant


def _equal_parts(sequences: int, members: int) -> list[set[int]]:
    """As many sequences as can be have one reader each. The rest are shared, among as few as keeps all equally busy."""
    alone = sequences - sequences % members
    groups = math.gcd(sequences - alone, members)
    return [{*range(n, alone, members), *range(alone + n % groups, sequences, groups)} for n in range(members)]


def _matched(parts: list[set[int]], reached: dict[int, frozenset[int]]) -> dict[int, set[int]]:
    """A part for each member, so that members keep the sequences that they have reached."""
    result: dict[int, set[int]] = {}
    pairs = sorted((-len(part & own), rank, n) for rank, own in reached.items() for n, part in enumerate(parts))
    free = set(range(len(parts)))
    for _, rank, n in pairs:
        if rank not in result and n in free:
            free.remove(n)
            result[rank] = parts[n]
    return result
