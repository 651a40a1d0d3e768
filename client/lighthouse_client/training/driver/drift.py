"""Comparing the members' whole states, and naming what differs.

A roll call compares one digest. Only when that differs do the members exchange a digest for each entry, and only
when no majority says who is right do they look at how far apart the values are.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lighthouse_client.connection import logger
from lighthouse_client.protocol import actions, roll_call
from lighthouse_client.protocol.roll_call import NO_DIGEST, Reading, Row, Say
from lighthouse_client.training.data.chance import seed_for
from lighthouse_client.training.driver.context import Context
from lighthouse_client.training.state import digests
from lighthouse_client.training.sync.buckets import plain
from lighthouse_client.training.sync.channel import Channel

_NAMES_SHOWN = 5
_CHUNK = 2**20  # Values that are compared at a time.
_LEAST_ROUNDING = 1e-4  # Of a tensor's largest value. Rounding adds up over the steps between two digests.
_ROUNDING_STEPS = 4  # Of its dtype, where that is more.


class Drift:
    def __init__(self, context: Context) -> None:
        self.names: list[str] = []
        """The entries that differed in the last roll call."""
        self.is_disputed = False
        """The last roll call showed a tie, and did not show that it is one of rounding."""
        self._context = context

    def gather(self, channel: Channel, row: Row, fragment: int | None) -> Callable[[], tuple[list[Row], Reading]]:
        """Start a roll call. The function that is returned waits for all rows, and may raise PeerError."""
        self.is_disputed = False
        own = None if row.weights == NO_DIGEST else digests.of_entries(self._context.sync.shared_entries(fragment))
        wait = channel.gather(row if own is None else row._replace(weights=seed_for(own)))

        def read() -> tuple[list[Row], Reading]:
            rows, self.names = [Row(*fields) for fields in wait()], []
            if len({each.weights for each in rows} - {NO_DIGEST}) > 1:
                self.is_disputed = roll_call.is_tied(rows) and self._context.position.commits > 0
                self.names = ["their values"]  # Should the group fail before it has named them.
                self.names = _differing(channel, own)
                self.is_disputed = self.is_disputed and self._beyond_rounding(channel, rows)
            return rows, roll_call.read(rows, channel.group.rank, beyond_rounding=self.is_disputed)

        return read

    def report_mismatch(self, action: actions.ReportMismatch) -> None:
        """All ranks call this together, since any one of them may hold the shard that differs."""
        context = self._context
        self.names = list(dict.fromkeys(name for each in context.ranks.gather(self.names) for name in each))
        if action.disputed:
            whose = "no majority says who is right"
        else:
            whose = f"this replica is {'among the odd ones' if action.odd else 'like most others'}"
        if action.odd:
            context.link.report_incident(
                "drift", f"the states differ {self.where}" + f", and {whose}" * action.disputed
            )
        if context.ranks.rank == 0:
            logger.error(
                "the replicas' states differ at step %d, %s, and %s%s. Unless the hardware is at fault, something that "
                "update() reads is not the same everywhere, or a member's own value in `state` lacks a leading '_'",
                *(context.position.step, self.where, whose, "; it will heal" * action.heals),
            )

    @property
    def where(self) -> str:
        if not self.names:
            return "in their shapes, or in the options that they are trained with"
        more = len(self.names) - _NAMES_SHOWN
        return "in " + ", ".join(self.names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")

    def _beyond_rounding(self, channel: Channel, rows: Sequence[Row]) -> bool:
        """Each member holds its values against the first's. Buffers do not count: every commit takes one member's."""
        first = next(rank for rank, row in enumerate(rows) if row.say == Say.TRUSTED and row.weights != NO_DIGEST)
        takes_part = rows[channel.group.rank].say == Say.TRUSTED
        entries = self._context.sync.shared_entries() if takes_part else {}
        named = [entries.get(name) for name in self.names if not name.startswith("the buffer ")]
        values: list[torch.Tensor] = []
        outline = repr([[*_without_floats(each, values)] for each in named]) if takes_part else None
        outlines = channel.gather_json(outline and [seed_for(outline), [each.numel() for each in values]])
        if len(shown := [each for each in outlines if each is not None]) > 1:
            return True
        far_apart = False
        for number, size in enumerate(shown[0][1]):
            own = values[number] if takes_part else None
            far_apart = _is_far(channel, own, size, gives=channel.group.rank == first) or far_apart
        return any(each for (each,) in channel.gather([far_apart])())


def _differing(channel: Channel, own: dict[str, int] | None) -> list[str]:
    tables = [table for table in channel.gather_json(own) if table is not None]
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({table.get(name) for table in tables}) > 1]


def _without_floats(value: Any, floats: list[torch.Tensor]) -> Iterator[object]:
    """All of the value that must be equal to the bit. The rest is added to `floats`."""
    if isinstance(value, float) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"):
        value = torch.tensor(value)
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()) and not value.is_sparse:
        floats.append(plain(value.detach()).flatten())
        yield value.dtype, value.shape
    elif isinstance(value, Mapping):
        for key in sorted(value, key=repr):
            yield key, [*_without_floats(value[key], floats)]
    elif isinstance(value, list | tuple):
        yield [[*_without_floats(each, floats)] for each in value]
    else:
        yield digests.of_entries({"": value})


def _is_far(channel: Channel, own: torch.Tensor | None, size: int, *, gives: bool) -> bool:
    apart = largest = 0.0
    for start in range(0, size, _CHUNK):
        part = None if own is None else own[start : start + _CHUNK].to(channel.group.device, torch.float64)
        theirs = torch.zeros(min(_CHUNK, size - start), dtype=torch.float64, device=channel.group.device)
        if gives and part is not None:
            theirs.copy_(part)
        channel.group.all_reduce(theirs).wait()
        if part is not None:
            gaps = torch.where(part == theirs, 0, (part - theirs).abs()).nan_to_num(math.inf, math.inf)
            apart = max(apart, gaps.max().item())
            largest = max(largest, torch.minimum(part.abs(), theirs.abs()).nan_to_num(0, 0).max().item())
    return own is not None and apart > largest * max(_LEAST_ROUNDING, _ROUNDING_STEPS * torch.finfo(own.dtype).eps)
