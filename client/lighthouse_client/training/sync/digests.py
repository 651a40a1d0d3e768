"""Finding out whether the members hold the same parameters, and which of them are the odd ones."""

from collections import Counter
from dataclasses import dataclass

import torch

from lighthouse_client.training.collectives.group import Group

# A member's say in which digest is the right one.
ABSTAINS, HEALED, TRUSTED = range(3)


@dataclass(frozen=True)
class Verdict:
    mismatch: bool = False
    odd: bool = False  # This member is among those that differ.
    unusable: bool = False  # They differ in how they exchange tensors, so no step may be tried.


class Comparison:
    """Every member writes its own row of a table, and the sum shows all rows to all. It doubles as a barrier."""

    def __init__(self, group: Group, weights: int, layout: int, say: int) -> None:
        self._rank = group.rank
        self._table = torch.zeros(group.size, 3, dtype=torch.int64, device=group.device)
        self._table[group.rank] = torch.tensor([weights, layout, say])
        self._pending = group.all_reduce(self._table)

    def verdict(self) -> Verdict:
        """Raises PeerError. Most trusted members are right, and in a tie the first."""
        self._pending.wait()
        rows = {rank: row for rank, row in enumerate(self._table.tolist()) if row[2] != ABSTAINS}
        votes = Counter((weights, layout) for weights, layout, say in rows.values() if say == TRUSTED)
        kinds = {(weights, layout) for weights, layout, _ in rows.values()}
        if len(kinds) <= 1 or not votes:
            return Verdict()
        right, own = votes.most_common(1)[0][0], rows.get(self._rank)
        return Verdict(True, own is not None and tuple(own[:2]) != right, len({layout for _, layout in kinds}) > 1)
