"""A quorum's group, with a guard against sums that lack a member.

Under NCCL, a member that aborts skips its share of a sum, and its peers can still see success. So every sum that is
acted on carries a stamp, which differs from one sum to the next and which all members must have added.
"""

from collections.abc import Callable, Sequence

import torch

from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.errors import PeerError

_STAMPS = 997  # So that 32-bit floats hold the stamps of 16,000 members exactly.


class Channel:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._sums = 0

    def next_stamp(self) -> int:
        self._sums += 1
        return self._sums % _STAMPS + 1

    def check_stamp(self, stamp: int, total: float) -> None:
        if total != stamp * self.group.size:
            self.fail("a member's share is missing from a sum")

    def fail(self, why: str) -> None:
        self.group.abort(why)
        raise PeerError(why)

    def gather(self, row: Sequence[int]) -> Callable[[], list[list[int]]]:
        """Start to show every member's row to all. The function that is returned waits, and may raise PeerError."""
        group, stamp = self.group, self.next_stamp()
        table = torch.zeros(group.size, 1 + len(row), dtype=torch.int64)
        table[group.rank] = torch.tensor([stamp, *row])
        table = table.to(group.device)
        pending = group.all_reduce(table)

        def rows() -> list[list[int]]:
            pending.wait()
            stamped = table.tolist()
            self.check_stamp(stamp, sum(each[0] for each in stamped))
            return [each[1:] for each in stamped]

        return rows
