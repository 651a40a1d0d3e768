"""Who reads which shard of a stream. Pure, so that every member works out the same deal from the same reports.

- A *piece* is what is left of a shard, or of every n-th sample of a shard that several members share.
- A *hand* is a list of pieces, which one reader goes through in order. A member has one hand for each worker.
- Each untrained sample of the epoch is in exactly one piece, and each piece in at most one hand.
- A piece moves on only by its member's report. So the samples of a member that was lost are still in its pieces.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# A shard is shared among at most so many times the number of members, since each reader reads all of it.
_MAX_STRIDE_PER_MEMBER = 4


class Bookmark(NamedTuple):
    """Reading a shard from the byte `offset` gives the sample with this number first."""

    sample: int = 0
    offset: int = 0


class Piece(NamedTuple):
    """The samples `start`, `start + stride` and so on of the shard at `place` in the epoch's order."""

    place: int
    start: int = 0
    stride: int = 1
    bookmark: Bookmark = Bookmark()
    """At `start` or before it."""

    @property
    def identity(self) -> tuple[int, int, int]:
        """What stays the same while the piece is read."""
        return self.place, self.stride, self.start % self.stride


Hand = tuple[Piece, ...]


class Position(NamedTuple):
    """The committed state of a stream."""

    hand_size: int
    """A step begins with at least so many pieces in each hand, while there are any to deal."""
    epoch: int = 0
    commits: int = 0
    """In this epoch."""
    has_samples: bool = False
    """Whether this epoch has had a sample yet."""
    dealt: int = 0
    """The shards from this place on are whole, and in no hand."""
    hands: tuple[Hand, ...] = ()
    """The first member's, then the second's, and so on."""
    waiting: Hand = ()
    """Pieces in no hand, which are dealt before any further shard."""


def deal(position: Position, members: int, readers: int, shards: int) -> Position:
    """Fill `readers` hands for each member. A hand keeps the piece that it is reading."""
    count = members * readers
    if len(position.hands) == count and not position.waiting:
        shortest = min(map(len, position.hands))
        if shortest >= position.hand_size or (shortest and position.dealt == shards):
            return position
    hands, waiting, dealt = [list(hand) for hand in position.hands[:count]], list(position.waiting), position.dealt
    if len(position.hands) != count or not all(hands):  # The members have changed, or a reader is idle.
        hands += [[] for _ in range(len(hands), count)]
        waiting += itertools.chain(*position.hands[count:])
        for hand in hands:
            waiting += hand[1:]
            del hand[1:]
    waiting.sort(reverse=True)
    in_turn = [hand for reader in range(readers) for hand in hands[reader::readers]]
    # Filled beyond the need, so that with small shards most steps still have nothing to deal.
    for size in range(min(map(len, hands)), position.hand_size * 3 // 2):
        if not waiting and dealt == shards:
            break
        for hand in in_turn:
            if len(hand) == size and waiting:
                hand.append(waiting.pop())
            elif len(hand) == size and dealt < shards:
                hand.append(Piece(dealt))
                dealt += 1
    if not all(hands):
        idle = [hands[first] for first in range(0, count, readers) if not any(hands[first : first + readers])]
        _share_out(hands, idle, _MAX_STRIDE_PER_MEMBER * members)
    return position._replace(dealt=dealt, hands=tuple(map(tuple, hands)), waiting=tuple(waiting))


def _share_out(hands: list[list[Piece]], idle: list[list[Piece]], max_stride: int) -> None:
    """Split pieces that are being read, to give each idle member a part of one."""
    donors = sorted((hand for hand in hands if hand and idle), key=lambda hand: (hand[0].stride, hand[0].start))
    for number, donor in enumerate(donors):
        piece = donor[0]
        wanted = -(-len(idle) // (len(donors) - number))
        parts = max(min(wanted + 1, max_stride // piece.stride), 1)
        donor[0] = piece._replace(stride=piece.stride * parts)
        for part in range(1, parts):
            idle.pop(0).append(donor[0]._replace(start=piece.start + part * piece.stride))


def progress(dealt: Hand, left: Hand) -> list[int]:
    """How far a reader has come in its hand, as numbers that `settle` takes."""
    return [len(dealt) - len(left), *((left[0].start, *left[0].bookmark) if left else (0, 0, 0))]


def settle(position: Position, reports: Mapping[int, Sequence[int]], readers: int, shards: int) -> Position:
    """Move dealt hands on by each member's `progress`. The pieces of a member with no report wait for another."""
    hands, waiting, ran_dry = [], list(position.waiting), False
    for number, hand in enumerate(position.hands):
        member, reader = divmod(number, readers)
        if member not in reports:
            waiting += hand
            continue
        finished, start, sample, offset = reports[member][4 * reader : 4 * reader + 4]
        left = hand[finished:]
        hands.append(left and (Piece(left[0].place, start, left[0].stride, Bookmark(sample, offset)), *left[1:]))
        ran_dry = ran_dry or finished >= position.hand_size
    # Between two syncs of DiLoCo a reader may get through many small shards. Then it needs more at a time.
    hand_size = min(position.hand_size * 2, shards) if ran_dry else position.hand_size
    if position.dealt == shards and not waiting and not any(hands):
        return Position(hand_size, position.epoch + 1)
    return Position(
        hand_size, position.epoch, position.commits + 1, position.has_samples, position.dealt, (*hands,), (*waiting,)
    )


def to_state(position: Position) -> dict[str, Any]:
    def rows(hand: Hand) -> list[list[int]]:
        return [[piece.place, piece.start, piece.stride, *piece.bookmark] for piece in hand]

    return {**position._asdict(), "hands": list(map(rows, position.hands)), "waiting": rows(position.waiting)}


def from_state(state: dict[str, Any]) -> Position:
    def pieces(rows: list[list[int]]) -> Hand:
        return tuple(Piece(place, start, stride, Bookmark(*bookmark)) for place, start, stride, *bookmark in rows)

    fields: dict[str, Any] = {"hands": tuple(map(pieces, state["hands"])), "waiting": pieces(state["waiting"])}
    return Position(**{name: fields.get(name, state[name]) for name in Position._fields})
