"""A seeded permutation that takes no memory, so that an epoch may have billions of samples.

Saved data positions depend on this very order: it must never change.
"""

import hashlib

import numpy as np
import numpy.typing as npt

_ROUNDS = 8


def shuffled(start: int, stop: int, size: int, seed: int, epoch: int) -> list[int]:
    """The samples at these places of the epoch's order."""
    keys = np.frombuffer(hashlib.sha512(b"%d %d" % (seed, epoch)).digest(), "<u8")[:_ROUNDS]
    half_bits = max(((size - 1).bit_length() + 1) // 2, 2)
    values = _feistel(np.arange(start, stop, dtype=np.uint64), keys, half_bits)
    # The network permutes a range that may be larger. Going on from a value outside ours comes back into it.
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], keys, half_bits)
    samples: list[int] = values.tolist()
    return samples


def _feistel(values: npt.NDArray[np.uint64], keys: npt.NDArray[np.uint64], half_bits: int) -> npt.NDArray[np.uint64]:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for key in keys:
        mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
        left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
    joined: npt.NDArray[np.uint64] = (left << shift) | right
    return joined
