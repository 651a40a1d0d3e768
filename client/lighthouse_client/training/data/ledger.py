"""Which of the data's numbers are left to train on. Pure, so that every member works out the same from the same facts.

A number is a sample of `ElasticSampler` or a batch of `ElasticLoader`, by its place in an epoch. Data may consist of
k sequences that take turns, as a DataLoader's workers do. Number n is then item n // k of sequence n % k, and the
numbers past the end of a sequence stand for nothing.
"""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self


class Run(NamedTuple):
    epoch: int
    start: int
    stop: int


Runs = tuple[Run, ...]


class Lengths:
    """How many items each sequence has in each epoch, as far as that is known."""

    def __init__(self, sequences: int = 1, always: int | None = None) -> None:
        self.sequences = sequences
        self.known: dict[tuple[int, int], int] = {}
        """By epoch and sequence."""
        self._always = always

    def of(self, epoch: int, sequence: int) -> int | None:
        return self.known.get((epoch, sequence), self._always)

    def end(self, epoch: int) -> int:
        """A number past the epoch's last."""
        lengths = [self.of(epoch, sequence) for sequence in range(self.sequences)]
        ends = (sys.maxsize if each is None else (each - 1) * self.sequences + n + 1 for n, each in enumerate(lengths))
        return max(0, *ends)

    def real(self, run: Run) -> Iterator[Run]:
        """The parts of the run that are not known to lie past the end of a sequence."""
        epoch, start, stop = run.epoch, run.start, min(run.stop, self.end(run.epoch))
        if self.sequences == 1:
            yield from [Run(epoch, start, stop)] * (start < stop)
            return
        for number in range(start, stop):
            item, sequence = divmod(number, self.sequences)
            if (length := self.of(epoch, sequence)) is None or item < length:
                yield Run(epoch, number, number + 1)


class Ledger(NamedTuple):
    """What is left: the numbers in `given_back`, and then all from `next` on."""

    epoch: int = 0
    next: int = 0
    given_back: Runs = ()

    @property
    def front(self) -> tuple[int, int]:
        """The epoch and the number that come first."""
        return self.given_back[0][:2] if self.given_back else (self.epoch, self.next)

    def take(self, count: int, lengths: Lengths) -> Runs:
        """The first `count` numbers, or fewer where their epoch ends."""
        taken, epoch = [], self.front[0]
        left = (run for run in (*self.given_back, Run(self.epoch, self.next, sys.maxsize)) if run.epoch == epoch)
        for run in itertools.chain.from_iterable(map(lengths.real, left)):
            taken.append(run._replace(stop=min(run.stop, run.start + count)))
            if (count := count - (run.stop - run.start)) <= 0:
                break
        return tuple(taken)

    def without(self, runs: Iterable[Run], lengths: Lengths) -> "Ledger":
        """Whatever lies before the last of these runs, and is in none, counts as given back."""
        epoch, following, left = self.epoch, self.next, list(self.given_back)
        done = sorted(runs)
        last = max(((run.epoch, run.stop) for run in done), default=(0, 0))
        while (epoch, following) < last:
            stop = last[1] if epoch == last[0] else lengths.end(epoch)
            left.append(Run(epoch, following, stop))
            epoch, following = (epoch, stop) if epoch == last[0] else (epoch + 1, 0)
        if following >= lengths.end(epoch):
            epoch, following = epoch + 1, 0
        return Ledger(epoch, following, joined(part for run in _minus(left, done) for part in lengths.real(run)))

    def to_state(self) -> dict[str, Any]:
        state = {"epoch": self.epoch, "offset": self.next}
        given_back = [[start, stop, epoch] for epoch, start, stop in self.given_back]
        return {**state, "given_back": given_back} if given_back else state

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """A run that is stored without an epoch is of the ledger's."""
        runs = (Run([*rest, state["epoch"]][0], start, stop) for start, stop, *rest in state.get("given_back", ()))
        return cls(state["epoch"], state["offset"], joined(runs))


def size_of(runs: Iterable[Run]) -> int:
    return sum(run.stop - run.start for run in runs)


def numbers_in(runs: Iterable[Run]) -> list[int]:
    return [number for run in runs for number in range(run.start, run.stop)]


def runs_of(epoch: int, numbers: Iterable[int]) -> Runs:
    return joined(Run(epoch, number, number + 1) for number in numbers)


def cut(runs: Iterable[Run], first: int, last: int) -> Runs:
    """From the `first` of the runs' numbers up to the `last`, counting through them in order."""
    parts = []
    for epoch, start, stop in runs:
        low, high = start + max(first, 0), min(start + last, stop)
        if low < high:
            parts.append(Run(epoch, low, high))
        first, last = first - (stop - start), last - (stop - start)
    return tuple(parts)


def joined(runs: Iterable[Run]) -> Runs:
    """The same numbers in as few runs as can be, in order."""
    result: list[Run] = []
    for run in sorted(runs):
        if result and result[-1].epoch == run.epoch and result[-1].stop >= run.start:
            result[-1] = result[-1]._replace(stop=max(result[-1].stop, run.stop))
        else:
            result.append(run)
    return tuple(result)


def _minus(runs: Sequence[Run], done: Iterable[Run]) -> Iterator[Run]:
    """`runs` are in order, so one sweep does it however many a sync brings."""
    holes = list(reversed(joined(done)))
    for epoch, start, stop in runs:
        while holes and holes[-1][:2] < (epoch, stop):
            if (hole := holes[-1]).epoch == epoch:
                if start < hole.start:
                    yield Run(epoch, start, hole.start)
                start = max(start, hole.stop)
                if hole.stop > stop:
                    break
            holes.pop()
        if start < stop:
            yield Run(epoch, start, stop)
