"""Dividing a step's samples among the members, among forward passes, and among a replica's ranks."""

from collections.abc import Sequence
from typing import TypeVar

from lighthouse_client.errors import ConfigurationError

Sample = TypeVar("Sample")


def portion(count: int, place: int, places: int) -> tuple[int, int]:
    """The bounds of one of `places` nearly equal runs of `count` things. The first runs are the longer."""
    size, extra = divmod(count, places)
    return place * size + min(place, extra), (place + 1) * size + min(place + 1, extra)


def micro_batches(
    samples: Sequence[Sample], batch_size: int, split: tuple[int, int]
) -> list[tuple[list[Sample], float]]:
    """This rank's samples for each forward pass, with the share by which to multiply their mean loss."""
    pieces = []
    for start in range(0, len(samples), batch_size):
        piece = list(samples[start : start + batch_size])
        own = piece[slice(*portion(len(piece), *split))]
        # All ranks must run every pass, so a rank with no sample gets one that counts for nothing.
        pieces.append((own or piece[:1], len(own) * split[1] / len(samples)))
    return pieces


def checked_split(split: tuple[int, int]) -> tuple[int, int]:
    if len(split) != 2 or not 0 <= split[0] < split[1]:
        raise ConfigurationError(f"split must be (this rank's place, the number of ranks), not {split!r}")
    return split
