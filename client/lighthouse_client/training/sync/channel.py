"""A quorum's group, with a guard against sums that lack a member.

Under NCCL, a member that aborts skips its share of a sum, and its peers can still see success. So every sum that is
acted on carries a stamp, which differs from one sum to the next and which all members must have added.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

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

    def gather_json(self, value: Any) -> list[Any]:
        """The different values that the members give, in the order of their first givers. Raises PeerError."""
        data = json.dumps(value).encode()
        marks = [(size, digest) for size, digest in self.gather([len(data), _digest_of(data)])()]
        sizes = {rank: marks[rank][0] for rank in sorted({marks.index(mark) for mark in set(marks)})}
        if len(sizes) == 1:
            return [json.loads(data)]
        texts = (data if rank == self.group.rank else bytes(size) for rank, size in sizes.items())
        joined = self._merged(b"".join(texts))
        ends = accumulate(sizes.values())
        return [json.loads(joined[end - size : end]) for size, end in zip(sizes.values(), ends, strict=True)]

    def sum(self, numbers: Sequence[float]) -> list[float]:
        """The members' sums, in 32-bit floats. Raises PeerError."""
        stamp = self.next_stamp()
        flat = torch.tensor([stamp, *numbers], dtype=torch.float32).to(self.group.device)
        self.group.all_reduce(flat).wait()
        stamps, *sums = flat.tolist()
        self.check_stamp(stamp, stamps)
        return sums

    def _merged(self, data: bytes) -> bytes:
        """Of equally long data, in which only one member has anything but zeros at each place."""
        stamp = self.next_stamp()
        words = torch.frombuffer(bytearray(bytes(8) + data + bytes(-len(data) % 8)), dtype=torch.int64)
        words[0] = stamp
        self.group.all_reduce(words := words.to(self.group.device)).wait()
        sums = words.cpu().numpy()
        self.check_stamp(stamp, sums[0])
        return sums[1:].tobytes()[: len(data)]


def _digest_of(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())
