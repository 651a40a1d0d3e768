"""The last thing that is summed in a commit: some tensors, the module buffers, and the numbers that decide it."""

import zlib
from collections.abc import Sequence

import torch

from lighthouse_client.training.collectives.group import Pending
from lighthouse_client.training.sync.buckets import ModuleBuffers, views_of
from lighthouse_client.training.sync.channel import Channel

_CHECK_DIGITS = 3
_HEADER = 2 + 2 * _CHECK_DIGITS  # The stamp, whether the member gives a check, and each digit of it with its square.


class Tail:
    def __init__(self, like: Sequence[torch.Tensor], buffers: ModuleBuffers, counts: int, device: torch.device) -> None:
        dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in like) else torch.float32
        sizes = [sum(each.numel() for each in like), sum(each.numel() for each in buffers.wire), _HEADER + counts]
        self.counts = counts
        self.flat = torch.zeros(sum(sizes), dtype=dtype, device=device)
        self.data, self._buffer_part, self._count_part = self.flat.split(sizes)
        self.views = views_of(self.data, like)
        self._buffers = buffers
        self._buffer_views = views_of(self._buffer_part, buffers.wire)
        self._stamp = 0

    def launch(self, channel: Channel, counts: Sequence[float], check: object, *, gives_buffers: bool) -> Pending:
        """`check` must be equal on all members that give one. Exactly one member gives its buffers."""
        if self._buffer_views:
            self._buffers.write(self._buffer_views) if gives_buffers else self._buffer_part.zero_()
        self._stamp = channel.next_stamp()
        header = [self._stamp] + [0] * (_HEADER - 1)
        if check is not None:
            code = zlib.crc32(repr(check).encode())
            digits = [code >> (5 * index) & 31 for index in range(_CHECK_DIGITS)]
            header[1:] = 1, *digits, *(digit * digit for digit in digits)
        self._count_part.copy_(torch.tensor([*header, *counts], dtype=self.flat.dtype))
        return channel.group.all_reduce(self.flat)

    def read(self, channel: Channel) -> list[float]:
        """The sums of the counts. Raises PeerError, on all members alike, if their checks differ."""
        sums: list[float] = self._count_part.tolist()
        stamps, givers, *digits = sums[:_HEADER]
        channel.check_stamp(self._stamp, stamps)
        # The digits are all equal exactly if they have no variance.
        if any(givers * digits[_CHECK_DIGITS + index] != digits[index] ** 2 for index in range(_CHECK_DIGITS)):
            channel.fail("the members are not on the same step, or do not train the same parameters")
        return sums[_HEADER:]

    def adopt_buffers(self) -> None:
        if self._buffer_views:
            self._buffers.read(self._buffer_views)
