"""Naming what differs between members.

A roll call compares one digest of the weights, and one of the rest of the state. Only when either differs do the
members exchange a digest for each entry. Differing weights are the protocol's to mend. The rest is only reported: a
script may well keep a member's own value in `state`, and no heal would make that equal for long.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence

from lighthouse_client.connection import logger
from lighthouse_client.protocol.roll_call import NO_DIGEST, Row
from lighthouse_client.training.driver.context import Context
from lighthouse_client.training.state import digests
from lighthouse_client.training.state.tensors import checksum
from lighthouse_client.training.sync.averaging import GradientAveraging
from lighthouse_client.training.sync.channel import Channel

_NAMES_SHOWN = 5


class Drift:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._channel: Channel | None = None
        self._known: set[str] = set()  # Entries that the channel's members know to differ, and no longer compare.
        self._reported: set[str] = set()
        self._weights: list[str] = []  # Those that differed in the last roll call.

    def gather(self, channel: Channel, row: Row) -> Callable[[], list[Row]]:
        """Start a roll call. The function that is returned waits for all rows, and may raise PeerError."""
        if channel is not self._channel:
            self._channel, self._known = channel, set()
        gives, entries = row.weights != NO_DIGEST, {}
        if gives and isinstance(self._context.sync, GradientAveraging):  # Under DiLoCo the rest is each member's own.
            entries = digests.by_entry(self._context.state)
            entries = {name: entries[name] for name in sorted(entries.keys() - self._known)}
        rest = zlib.crc32(repr(entries).encode())
        wait = channel.gather([rest, *row])

        def rows() -> list[Row]:
            table = [(digest, Row(*fields)) for digest, *fields in wait()]
            rests = Counter(digest for digest, each in table if each.weights != NO_DIGEST)
            self._weights = []
            if len({each.weights for _, each in table} - {NO_DIGEST}) > 1:
                self._weights = _differing(channel, self._weight_digests() if gives else None)
            if len(rests) > 1:
                names = _differing(channel, entries if gives else None)
                self._known.update(names)
                self._report_entries(names, odd=gives and rest != rests.most_common(1)[0][0])
            return [each for _, each in table]

        return rows

    def report_mismatch(self, *, odd: bool, heals: bool) -> None:
        """All ranks call this together, since any one of them may hold the shard that differs."""
        context = self._context
        names = list(dict.fromkeys(name for each in context.ranks.gather(self._weights) for name in each))
        what = f"in {_listed(names)}" if names else "in their shapes, or in the options that they are trained with"
        if odd:
            context.link.report_incident("drift", f"the parameters differ {what}")
        if context.ranks.rank == 0:
            logger.error(
                "the replicas' parameters differ at step %d, %s, and this replica's are %s%s. Something that affects "
                "the weights is not the same everywhere: is it missing from `state`?",
                context.position.step,
                what,
                "among the odd ones" if odd else "like most others'",
                "; it will heal" if heals else "",
            )

    def _weight_digests(self) -> dict[str, int]:
        state, weights = self._context.state, self._context.sync.shared_weights()
        names = state.names if weights is state.parameters else [f"global weight {n}" for n in range(len(weights))]
        return {name: checksum(weight) for name, weight in zip(names, weights, strict=True)}

    def _report_entries(self, names: list[str], *, odd: bool) -> None:
        if not (names := [name for name in names if name not in self._reported]):
            return
        self._reported.update(names)
        logger.warning(
            "the replicas differ at step %d in %s. A heal or a resume takes one member's. If that affects the weights, "
            "change it alike on all members, as with commit(means=, sums=)",
            self._context.position.step,
            _listed(names),
        )
        if odd:
            self._context.link.report_incident("drift", _listed(names))


def _differing(channel: Channel, own: dict[str, int] | None) -> list[str]:
    tables = [table for table in channel.gather_json(own) if table is not None]
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({table.get(name) for table in tables}) > 1]


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
