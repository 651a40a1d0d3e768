"""Digests of a few batches, by which members check that they see the same data, and resume an iterable dataset."""

import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.state.tensors import checksum

MARK_EVERY = 64
"""Batches of a sequence."""
TELL_EVERY_S = 30.0

Key = tuple[int, int]
"""An epoch and a sequence."""


class Mark(NamedTuple):
    item: int
    digest: int
    bookmark: str | None = None
    """In JSON, the state of the dataset and of the random generators `MARK_EVERY` batches earlier."""


def check(mark: Mark, others: Iterable[Mark], key: Key) -> None:
    if any(other.item == mark.item and other.digest != mark.digest for other in others):
        raise ConfigurationError(
            f"the replicas' data differ, or have changed since the job began: batch {mark.item} of epoch {key[0]}"
            f"{f', in worker {key[1]},' if key[1] else ''} is not the same everywhere. Give every replica the whole "
            "data, not a part by its rank. Seed any generator that the dataset or the sampler makes for itself, and "
            "let them learn the epoch from set_epoch()"
        )


class Marks:
    """For each sequence, the job keeps the epoch's first mark, and the latest of those that it has trained past."""

    def __init__(self, front: Callable[[int], tuple[int, int]]) -> None:
        self.agreed: dict[Key, list[Mark]] = {}
        self._front = front  # A sequence's first untrained batch, as its epoch and item.
        self._own: dict[Key, list[Mark]] = {}
        self._told_at = -TELL_EVERY_S

    def see(self, key: Key, mark: Mark) -> None:
        check(mark, self.agreed.get(key, ()), key)
        self._own.setdefault(key, []).append(mark)

    def check_own(self) -> None:
        """Against the job's, which come from rank 0 of each replica. Drops the marks that are of no more use."""
        for key, marks in self._own.items():
            for mark in marks:
                check(mark, self.agreed.get(key, ()), key)
        self._own = {key: self._worth_keeping(key, marks) for key, marks in self._own.items() if self._is_open(key)}

    def has_news(self) -> bool:
        due = time.monotonic() >= self._told_at + TELL_EVERY_S
        return any(due or mark.item == 0 for _, mark in self._untold())

    def note(self) -> list[Any]:
        return [[*key, *mark] for key, mark in self._untold()]

    def hear(self, notes: Iterable[list[Any]]) -> None:
        """Raises ConfigurationError, and takes in nothing, if they conflict."""
        heard = {key: list(marks) for key, marks in self.agreed.items() if self._is_open(key)}
        for epoch, sequence, *fields in (row for rows in notes for row in rows):
            check(mark := Mark(*fields), marks := heard.setdefault((epoch, sequence), []), (epoch, sequence))
            marks.append(mark)
            self._told_at = time.monotonic() if mark.item else self._told_at
        ends = {key: (min(marks, key=_item), max(marks, key=_item)) for key, marks in heard.items()}
        self.agreed = {key: [first, last] if first.item < last.item else [first] for key, (first, last) in ends.items()}

    def to_state(self) -> list[Any]:
        return [[*key, *mark] for key, marks in sorted(self.agreed.items()) for mark in marks]

    def load(self, rows: list[Any]) -> None:
        self.agreed = {}
        self.hear([rows])

    def _is_open(self, key: Key) -> bool:
        return key[0] >= self._front(key[1])[0]

    def _passed(self, key: Key, marks: list[Mark]) -> list[Mark]:
        return [mark for mark in marks if mark.item and (key[0], mark.item) <= self._front(key[1])]

    def _worth_keeping(self, key: Key, marks: list[Mark]) -> list[Mark]:
        stale = self._passed(key, marks)[:-1]
        return [mark for mark in marks if mark not in stale] if stale else marks

    def _untold(self) -> Iterable[tuple[Key, Mark]]:
        for key, marks in self._own.items():
            agreed = [mark.item for mark in self.agreed.get(key, ())]
            first = [mark for mark in marks[:1] if not mark.item and 0 not in agreed]
            latest = [mark for mark in self._passed(key, marks)[-1:] if mark.item > max(agreed, default=0)]
            yield from ((key, mark) for mark in (*first, *latest) if self._is_open(key))


def _item(mark: Mark) -> int:
    return mark.item


def digest_of(value: Any, depth: int = 8) -> int:
    """Of samples or indices. An object of an unknown kind counts by its type alone, since it may hold addresses."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return checksum(value)
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value)
    if isinstance(value, str | int | float | np.generic):
        text = str(value)
    elif hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:  # Images too.
        return zlib.crc32(array.tobytes())
    elif depth and isinstance(value, Mapping | Set):
        entries = value.items() if isinstance(value, Mapping) else value
        text = repr(sorted(digest_of(entry, depth - 1) for entry in entries))
    elif depth and isinstance(value, list | tuple | range):
        text = repr([digest_of(entry, depth - 1) for entry in value])
    elif depth and hasattr(value, "__dataclass_fields__"):
        return digest_of([getattr(value, name, None) for name in value.__dataclass_fields__], depth - 1)
    else:
        text = type(value).__name__
    return zlib.crc32(text.encode(errors="replace"))
