"""The few spare elements that travel with a step's last bucket, and what the members conclude from their sum.

All members read the same sum, so all commit, discard, or ask for a new quorum before the same step. The sums
are of small whole numbers, which 32-bit floats hold exactly for up to 16,000 members.
"""

import zlib
from dataclasses import dataclass

from lighthouse_client.training.driver.link import JOB_PREEMPTED
from lighthouse_client.training.driver.membership import Membership
from lighthouse_client.training.errors import PeerError
from lighthouse_client.training.sync import digests

PRESENT, DISCARD, AGAIN, WANTED, LEAVING, ALL_LEAVING, MIN_REPLICAS = range(7)
_CHECK = 7
_CHECK_DIGITS = 3
SIZE = _CHECK + 2 * _CHECK_DIGITS


@dataclass(frozen=True)
class Departure:
    """This replica stops, for one of the reasons in `link`."""

    why: int
    announced: bool
    saves: bool = False


class Vote:
    """One attempt at one commit."""

    def __init__(self, membership: Membership) -> None:
        assert membership.seat is not None
        self.quorum, self.group = membership.seat
        self.comparison: digests.Comparison | None = None
        self.departure: Departure | None = None
        self.all_save = False  # Too few will remain, so the first member saves while the others wait.
        self.present = 0
        self._membership = membership
        self._stop = 0
        self._absent = False

    def ballot(
        self, layout: int, *, present: bool = True, discard: bool = False, again: bool = False, last: bool = False
    ) -> list[float]:
        """`last`: this replica will want a quorum after this step, whatever the lighthouse says."""
        membership = self._membership
        self._stop, self._absent = membership.link.stop, not present
        leader = membership.ranks.rank == 0
        values = [0.0] * SIZE
        values[PRESENT] = present
        values[DISCARD] = discard
        values[AGAIN] = again
        values[WANTED] = last or membership.link.wants_quorum(self.quorum.quorum_id)
        values[LEAVING] = leader and (self._stop > 0 or not present)
        values[ALL_LEAVING] = self._stop == JOB_PREEMPTED
        # Members hear of a new setting at different times, so the first one's view goes for all.
        values[MIN_REPLICAS] = membership.link.min_replicas if leader and self.group.rank == 0 else 0
        if present:
            check = zlib.crc32(b"%d %d" % (membership.step, layout))
            for index in range(_CHECK_DIGITS):
                digit = check >> (5 * index) & 31
                values[_CHECK + 2 * index : _CHECK + 2 * index + 2] = digit, digit * digit
        return values

    @staticmethod
    def in_step(sums: list[float]) -> bool:
        """Whether all are on the same step and layout: their digits have no variance, which all see alike."""
        pairs = zip(sums[_CHECK:SIZE:2], sums[_CHECK + 1 : SIZE : 2], strict=True)
        return all(sums[PRESENT] * squares == total * total for total, squares in pairs)

    def conclude(self, sums: list[float] | None) -> bool:
        """Agree with this replica's other ranks, and commit if all is well. `sums` is None if a collective failed."""
        membership, verdict = self._membership, digests.Verdict()
        if sums is not None and not self.in_step(sums):
            self.group.abort("the members are not on the same step, or do not train the same parameters")
            sums = None
        if sums is not None and self.comparison is not None:
            try:
                with membership.link.blocked():
                    verdict = self.comparison.verdict()
            except PeerError:
                sums = None
        flags = [0] * _CHECK if sums is None else [int(value) for value in sums[:_CHECK]]
        with membership.link.blocked():
            *flags, failed, mismatch, odd, stop = membership.ranks.sum(
                [*flags, sums is None, verdict.mismatch, verdict.odd, self._stop]
            )
        if failed:
            membership.fail(self.group.failure or "another rank of this replica lost its peers")
            return False

        self.present = flags[PRESENT] // membership.ranks.size
        committed = not self._absent and not flags[DISCARD]
        if committed:
            membership.commit()
        if mismatch:
            membership.note_mismatch(odd > 0, membership.options.heal_mismatch)
        if flags[WANTED] or flags[LEAVING] or membership.options.ask_every_step:
            membership.needs_quorum = True
        if stop:
            self.departure = Departure(stop, announced=True)
        too_few = flags[LEAVING] > 0 and self.group.size - flags[LEAVING] < flags[MIN_REPLICAS]
        self.all_save = too_few or flags[ALL_LEAVING] > 0
        return committed
