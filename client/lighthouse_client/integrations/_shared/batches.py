"""An `ElasticLoader` that also answers what a framework's loop asks: how large a step is, and where its epoch ends."""

import contextlib
import copy
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._shared.released import Rest, is_released
from lighthouse_client.integrations._shared.reports import Reports
from lighthouse_client.training import ElasticLoader, Replica
from lighthouse_client.training.data.chance import draw_seeds, seeded, set_aside
from lighthouse_client.training.data.fetching import Indexed
from lighthouse_client.training.data.hugging_face import is_streaming_dataset, unshared
from lighthouse_client.training.data.ledger import Ledger, Runs, cut, numbers_in
from lighthouse_client.training.data.loader.sequence import READ_LOADERS
from lighthouse_client.training.data.source import Notes

__all__ = ["Batches", "Draws", "Pass", "draw_as_if_read", "draw_seeds", "note_workers_stopped", "seeds_drawn"]

_COUNTED, _COUNT = "next step's batches", "next step's count"
_SHUFFLING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)

Draws = Callable[[int, float], object]
"""It draws from the generators what a framework would in an epoch's first so many batches, besides the loader.

Epoch -1 stands for what comes before the first."""


class Pass(NamedTuple):
    """One forward and backward pass. A loss that is the batch's mean is to be multiplied by `share`."""

    batch: Any
    share: float
    counts: bool
    """False for a pass that only keeps this rank in step with the replica's others."""
    is_last: bool
    """The ranks average their gradients in it. After a failure a step may have several such."""
    number: int
    """The batch's place in the step, or -1 for a pass whose batch is not the step's."""
    is_audit: bool = False
    """Every member runs this batch, and the pass is thrown away."""


def seeds_drawn(loader: Any, *, is_first: bool) -> int:
    """From torch's generator, by a loader that is read once."""
    if not isinstance(loader, DataLoader) or loader.generator is not None:
        return 0
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return (is_first or not loader.persistent_workers) + (type(sampler) is RandomSampler)


def draw_as_if_read(loader: Any, shared: torch.Generator | None, *, is_first: bool) -> None:
    """From torch's generator, and from the `shared` one of the training loader."""
    if isinstance(loader, DataLoader):
        if loader.generator in (None, shared):
            draw_seeds(is_first or not loader.persistent_workers, loader.generator)
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if isinstance(sampler, _SHUFFLING) and sampler.generator in (None, shared):
            deque(sampler, maxlen=0)


def note_workers_stopped(loader: DataLoader[Any]) -> None:
    """The stock framework ends even persistent ones after a run, so its next run draws a seed for new ones."""
    READ_LOADERS.discard(loader)


class _Draws(NamedTuple):
    """It stands among the samplers, to draw what the plain script draws between two epochs."""

    within: Draws

    def set_epoch(self, epoch: int) -> None:
        self.within(epoch - 1, math.inf)


class Batches(ElasticLoader):
    """`limit` cuts each epoch off after so many batches. `count` gives the number of a batch's tokens, or None.

    A loss may need the step's total of those before its first pass. So members load their batches a step early, and
    the counts travel with the commit. Where that has not worked, as at an epoch's start, each counts all the batches.
    """

    def __init__(
        self,
        replica: Replica,
        loader: DataLoader[Any],
        per_step: int,
        epochs: int | None,
        limit: int | None,
        count: Callable[[Any], Any] | None,
        start: Ledger,
        draws: Draws | None,
        tells_epoch: bool,
    ) -> None:
        self.reports = Reports(replica._context.ranks, replica._context.state.device)
        self._draws, self._script_tells_epoch = draws, tells_epoch
        self.total: float | None = None
        """Of `count` over all batches of the step, during a pass."""
        self._limit, self._count_of, self._least_epoch = limit, count, 0
        self._rest: Rest | None = None
        self._loads_all = False
        self.released_place: Callable[[], tuple[int, int] | None] = lambda: None
        self._early: dict[tuple[int, int], Any] = {}  # Batches that have been loaded before their pass.
        self._agreed_total: list[Any] | None = None  # A step's epoch, first number and size, and then its total.
        self._own_total: list[Any] | None = None  # The same, as this member has counted it.
        self._places: dict[int, int] = {}  # Of the step's batches, by their numbers.
        super().__init__(replica, loader, per_step, epochs)
        self._gives_counts = replica._context.ranks.rank < self.ranks
        self._start_from(start, ())
        if draws is not None:
            self._samplers.parts.append(_Draws(draws))

    @property
    def ranks(self) -> int:
        """How many of the replica's ranks take different batches."""
        return self._split[1]

    @property
    def is_audit(self) -> bool:
        return self._replica.is_audit

    def place(self, *, after_the_step: bool) -> tuple[int, int]:
        """The epoch, and how many of its batches are done."""
        ledger = self._after_step(self._ledger, 1) if after_the_step else self._ledger
        return ledger.front[0], self._done(ledger)

    def begin(self) -> int:
        """Deal the step that has begun. Returns its number of batches."""
        rank, members = self._seat
        if self._own_batches is None and not self.is_audit:
            self._begin_reading(rank, members)
            self._add(self._readers.deal(self._numbers(self._ledger), rank))
        return len(self._find_places())

    def has_pass_by(self, slot: int) -> bool:
        """The ranks run a row of batches together, and none before its turn."""
        row = (self._own_batches or ())[self._handed : self._handed + self.ranks]
        return bool(row) and self._places[row[-1]] // self.ranks <= slot

    def passes(self) -> Generator[Pass, None, None]:
        handed, place = 0, self._split[0]
        for batch, share in self:
            if self.is_audit:
                self.total = self._count_of and self._count_of(batch)
                yield Pass(batch, share, True, True, 0, is_audit=True)
                continue
            assert self._own_batches is not None
            number, handed = self._own_batches[handed + place * (share > 0)], self._handed
            yield Pass(batch, share, share > 0, handed == len(self._own_batches), self._places[number])

    def any_batch(self) -> Any:
        """It moves no generator and no reader of the data."""
        with seeded(0), self._replica.loading():
            if self._is_indexed and self._has(*self._ledger.front):
                return super()._load(*self._ledger.front, iter(()))
            dataset, spare = self._loader.dataset, copy.copy(self._loader)
            dataset = unshared(dataset) if is_streaming_dataset(dataset) else copy.copy(dataset)
            vars(spare).update(dataset=dataset, generator=None, persistent_workers=False)
            return next(iter(spare))

    def load_all(self) -> None:
        """From now on, `batch_at` is called for each of a step's batches in turn."""
        self._loads_all = True

    def batch_at(self, place: int) -> Any:
        """A copy of that batch of the step, whoever runs it. None if the data has ended."""
        epoch, numbers = self.epoch, self._numbers_by_place
        with self._replica.loading():
            if place >= len(numbers) or not self._has(epoch, numbers[place]):
                return None
            later = itertools.count(numbers[place] + 1)
            self._early[epoch, numbers[place]] = batch = super()._load(epoch, numbers[place], later)
        return copy.deepcopy(batch)

    def _tells_epoch(self) -> bool:
        return self._script_tells_epoch or self._rest is not None

    def _kept_open(self, rank: int) -> set[int]:
        return set(range(self._width)) if self._loads_all else super()._kept_open(rank)

    def leave_epochs_before(self, epoch: int) -> None:
        """It takes effect when the present step is over."""
        self._least_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        own = {"released": self._rest and self._rest.position, "total": self._agreed_total}
        return super().state_dict() | {name: value for name, value in own.items() if value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._least_epoch, self._early, self._agreed_total, self._own_total = 0, {}, state.get("total"), None
        self.reports.forget()
        if is_released(state) and (place := self.released_place()):
            self._start_from(Ledger(*place), ())
            self._follow(None)
        elif is_released(state):
            rest = Rest(state, self._loader)
            self._start_from(rest.start, ())
            self._follow(rest if rest.start.next or rest.loader is not self._loader or state.get("offset") else None)
        else:
            super().load_state_dict(state)
            self._follow(Rest(state["released"], self._loader) if "released" in state else None)

    def _edited(self, state: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
        if is_released(state):  # It counts samples, which fit any batch size.
            return state
        if "released" in state and "batch_size" in changed:
            raise ConfigurationError("in an epoch that an earlier release began, the batch size cannot change again")
        return super()._edited({name: value for name, value in state.items() if name != "total"}, changed)

    def _leave_generators(self) -> None:
        super()._leave_generators()
        last, batches = self._last_trained()
        if self._draws is not None and last >= 0:
            for epoch in () if self._is_indexed else range(-1, last):  # Among the samplers, `_Draws` has done those.
                self._draws(epoch, math.inf)
            self._draws(last, batches)

    def _last_trained(self) -> tuple[int, float]:
        epoch, batches = super()._last_trained()
        return epoch, batches if self._limit is None else min(batches, self._limit)

    # Counting.

    def count_next_step(self) -> dict[str, float]:
        """Sums for the commit."""
        following = self._after_step(self._ledger, 1)
        self._early.clear()
        uncounted = self._own_total is not None and self._own_total[-1] is None
        if self._count_of is None or uncounted or self.is_audit or following.front[0] != self.epoch:
            return {}
        own = self._readers.deal(self._numbers(following), self._replica.rank)
        counts = []
        # An error comes again in the step to which the batch belongs.
        with contextlib.suppress(Exception), set_aside(for_many=True) if self._is_indexed else contextlib.nullcontext():
            for number in own[self._split[0] :: self.ranks]:
                if self._has(self.epoch, number):
                    counts.append(float(self._count_of(self._load_early(number))))
        return {_COUNTED: len(counts), _COUNT: sum(counts)} if self._gives_counts else {}

    def hear_counts(self, reduced: Mapping[str, Any]) -> None:
        following = self._after_step(self._ledger, 1)
        step = [*following.front, len(self._numbers(following))]
        self._agreed_total = [*step, reduced[_COUNT]] if reduced.get(_COUNTED) == step[-1] else None
        self._own_total = None

    def _passes(self, first: int) -> Iterator[tuple[Any, float]]:
        places = self._find_places()
        if self._count_of is not None and self._own_batches and self._own_batches[first:]:
            step = [*self._ledger.front, len(places)]
            known = [each for each in (self._agreed_total, self._own_total) if each and each[:-1] == step]
            if not known:
                with self._replica.loading():
                    known = [[*step, self._count_all(self._own_batches)]]
            self._own_total, self.total = known[0], known[0][-1]
        yield from super()._passes(first)
        self.reports.seal()

    def _count_all(self, own: list[int]) -> float | None:
        assert self._count_of is not None
        epoch, kept, counts = self.epoch, dict.fromkeys(self._of_this_rank(own)), dict[int, float]()
        # Its own come first, since one batch shows whether any are counted. The end of a worker's data lets others in.
        while numbers := [each for each in dict.fromkeys([*kept, *self._find_places()]) if each not in counts]:
            for place, number in enumerate(numbers):
                if self._has(epoch, number):
                    batch = self._load(epoch, number, itertools.islice(numbers, place + 1, None))
                    if number in kept:
                        self._early[epoch, number] = batch
                    if (count := self._count_of(batch)) is None:
                        return None
                    counts[number] = float(count)
        self._follow_front(self._replica.rank)
        return sum(counts.values())

    def _load_early(self, number: int) -> Any:
        epoch = self.epoch
        if self._is_indexed:
            following = (each for each in self._following(epoch, iter(())) if each.number > number)
            batch = self._indexed.fetch(self._request(epoch, number), lambda: following)
        else:
            batch = self._load(epoch, number, iter(()))
        self._early[epoch, number] = batch
        return batch

    def _load(self, epoch: int, number: int, rest: Iterator[int]) -> Any:
        if (epoch, number) in self._early:
            return self._early.pop((epoch, number))
        at_hand = set(self._early) if self._loader.num_workers else set()
        return super()._load(epoch, number, (each for each in rest if (epoch, each) not in at_hand))

    # Reports.

    def _has_news(self) -> bool:
        return super()._has_news() or bool(self.reports.sealed)

    def _note(self, *, stays: bool = True) -> dict[str, Any]:
        return {**super()._note(stays=stays), "reports": self.reports.sealed}

    def _hear(self, notes: Notes) -> None:
        self.reports.hear(each for note in notes if note for each in note["reports"])
        super()._hear(notes)

    def _advance(self, reports: Any) -> None:
        super()._advance(reports)
        self.reports.forget()

    def _forget_step(self) -> None:
        super()._forget_step()
        self.reports.forget()

    # Where epochs end.

    def _numbers(self, ledger: Ledger) -> list[int]:
        return numbers_in(self._step(ledger, 1))

    def _find_places(self) -> dict[int, int]:
        """Also by the ends of the data that this member has found and the others have yet to hear of."""
        known = self._lengths.known
        self._lengths.known = known | self._found
        self._numbers_by_place = self._numbers(self._ledger)
        self._places = {number: place for place, number in enumerate(self._numbers_by_place)}
        self._lengths.known = known
        return self._places

    def _done(self, ledger: Ledger) -> int:
        epoch, number = ledger.front
        reached = [len(range(sequence, number, self._width)) for sequence in range(self._width)]
        lengths = [self._lengths.of(epoch, sequence) for sequence in range(self._width)]
        return sum(one if most is None else min(one, most) for one, most in zip(reached, lengths, strict=True))

    def _step(self, ledger: Ledger, members: int) -> Runs:
        step = super()._step(ledger, members)
        return step if self._limit is None else cut(step, 0, self._limit - self._done(ledger))

    def _after_step(self, ledger: Ledger, members: int) -> Ledger:
        return self._within_limit(super()._after_step(ledger, members))

    def _within_limit(self, ledger: Ledger) -> Ledger:
        return ledger if self._limit is None or self._done(ledger) < self._limit else Ledger(ledger.front[0] + 1)

    def _settle(self, trained: Runs) -> None:
        super()._settle(trained)
        self._ledger = max(self._within_limit(self._ledger), Ledger(self._least_epoch), key=lambda each: each.front)
        super()._settle(())
        if self._rest is not None and self.epoch != self._rest.start.epoch:
            self._follow(None)

    def _look_ahead(self, sequences: set[int], members: int) -> None:
        """Past the next step too, so that a member which reads no data yet knows that step's size."""
        super()._look_ahead(sequences, members)
        if self._width == 1 and sequences and self._step(self._ahead, members):
            self._has(self.epoch, self._ahead.take(2 * self._step_size(members) + 1, self._lengths)[-1].stop - 1)

    # The rest of an epoch that release 0.1.0 began.

    def _follow(self, rest: Rest | None) -> None:
        if rest or self._rest:
            self._close()
            self._rest, self._setting.loader = rest, rest.loader if rest else self._loader

    def _request(self, epoch: int, number: int) -> Indexed:
        request = super()._request(epoch, number)
        return request._replace(indices=self._rest.indices(number)) if self._rest else request
