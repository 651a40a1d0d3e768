"""Reading one of a loader's sequences of batches, from the first that the job has not trained on."""

import contextlib
import math
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lighthouse_client.training.data.chance import Generators, Stream
from lighthouse_client.training.data.hugging_face import may_be_told_epoch
from lighthouse_client.training.data.loader.cuts import Cut
from lighthouse_client.training.data.loader.marks import Mark, Marks

PROGRESS_EVERY_S = 0.5
READ_LOADERS = weakref.WeakSet[DataLoader[Any]]()
"""Those that a finished run has read. In the plain script, their persistent workers would be running."""

Place = tuple[int, int]
"""An epoch, and the number of an item in the sequence."""


class Entry(NamedTuple):
    item: int
    value: Any = None
    mark: Mark | None = None
    is_end: bool = False
    """The epoch has no such item."""


@dataclass
class Setting:
    """What all sequences of one loader share."""

    loader: DataLoader[Any]
    origin: Generators
    """The global generators where the plain script would begin its first epoch."""
    marks: Marks
    batch_seed: Callable[[int, int], int]
    """From an epoch and a batch's number."""
    on_progress: Callable[[], None]
    batches_per_step: int
    cuts: list[Cut]
    was_read: bool
    """The plain script would have read the loader before this run."""
    tells_epoch: Callable[[], bool]
    """It would call the dataset's `set_epoch`."""

    def starts_workers(self, epoch: int) -> bool:
        """Whether the plain loader would, and so draw a seed for them. It also does if it has none."""
        return not (self.loader.persistent_workers and (epoch or self.was_read))


class Sequence(ABC):
    """It keeps what it has read until the front has passed it, for a step that comes again or a member that is lost."""

    _read_ahead = 0

    def __init__(self, setting: Setting, number: int) -> None:
        self.number = number
        self.lengths: dict[int, int] = {}
        """By epoch, once its end has been read."""
        self.spent_s = 0.0
        """On reading. A newcomer needs about as long."""
        self._setting = setting
        self._front: Place = (0, 0)
        self._at: Place = (0, 0)  # Of the next entry.
        self._entries: Iterator[Entry | None] | None = None  # Of that epoch. None means "still reading".
        self._stream: Stream | None = None
        self._kept: dict[Place, Any] = {}
        self._caught_up = False

    @property
    def has_reached_front(self) -> bool:
        """It stays true until `lose_track`: a sequence that is a few steps behind holds nobody up."""
        self._caught_up = self._caught_up or self._reached() >= self._front
        return self._caught_up

    def lose_track(self) -> None:
        """The front has jumped, as in a heal."""
        self._caught_up = False

    def move_front(self, front: Place) -> None:
        if front != self._front:
            self._front, self._kept = front, {place: value for place, value in self._kept.items() if place >= front}

    def catch_up(self, deadline: float) -> None:
        """Read toward the front until `deadline`."""
        while self._at < self._front and not self._is_past_the_end(self._front):
            if not self._read_toward(self._front, deadline):
                return

    def has(self, place: Place) -> bool:
        """Read up to there, however long that takes."""
        while place not in self._kept and not self._is_past_the_end(place):
            if not self._read_toward(place, time.monotonic() + PROGRESS_EVERY_S):
                self._setting.on_progress()
        return place in self._kept

    def take(self, place: Place) -> Any:
        """The value at a place that it `has`."""
        return self._kept[place]

    def close(self) -> None:
        self._entries = None

    @abstractmethod
    def _open(self, epoch: int) -> Iterator[Entry | None]:
        """Set `_at` to this epoch, or to an earlier one that has to be read first, and return its entries."""

    def _reached(self) -> Place:
        return self._at

    def _must_reopen(self, place: Place) -> bool:
        return self._entries is None or place < self._at

    def _is_past_the_end(self, place: Place) -> bool:
        return place[1] >= self.lengths.get(place[0], math.inf)

    def _read_toward(self, place: Place, deadline: float) -> bool:
        """False if the deadline came first."""
        started = time.monotonic()
        try:
            if self._must_reopen(place):
                self._entries = self._open(place[0])
            with self._stream.resumed() if self._stream else contextlib.nullcontext():
                while self._entries is not None and self._at <= (place[0], place[1] + self._read_ahead):
                    if (entry := next(self._entries)) is not None:
                        self._accept(entry)
                    if time.monotonic() > deadline:
                        return False
        except BaseException:
            self.close()  # An iterator that has raised would now seem to have ended.
            raise
        finally:
            self.spent_s += time.monotonic() - started
        return True

    def _accept(self, entry: Entry) -> None:
        epoch = self._at[0]
        if entry.is_end:
            self.lengths[epoch], self._at, self._entries = entry.item, (epoch + 1, 0), None
            return
        self._at = (epoch, entry.item + 1)
        if entry.mark is not None and epoch >= self._front[0]:
            self._setting.marks.see((epoch, self.number), entry.mark)
        if (epoch, entry.item) >= self._front:
            self._kept[epoch, entry.item] = entry.value


def tell_epoch(part: object, epoch: int) -> None:
    """As a plain script does at the top of each epoch."""
    if callable(set_epoch := getattr(part, "set_epoch", None)) and may_be_told_epoch(part):
        set_epoch(epoch)
