"""`ElasticLoader`: the ledger's numbers are whole batches of the script's own DataLoader, in the plain order."""

import contextlib
import dataclasses
import itertools
import math
import operator
import time
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.data.batches import checked_split
from lighthouse_client.training.data.chance import Generators, draw_seeds, seed_all, seed_for
from lighthouse_client.training.data.fetching import Indexed, IndexedData
from lighthouse_client.training.data.ledger import Ledger, Lengths, Run, numbers_in, runs_of, size_of
from lighthouse_client.training.data.loader import contents
from lighthouse_client.training.data.loader.cuts import Cut
from lighthouse_client.training.data.loader.indices import Indices, Samplers
from lighthouse_client.training.data.loader.iterables import InProcess, InWorker
from lighthouse_client.training.data.loader.marks import Marks
from lighthouse_client.training.data.loader.readers import Readers
from lighthouse_client.training.data.loader.sequence import READ_LOADERS, Place, Sequence, Setting
from lighthouse_client.training.data.numbered import NumberedSource
from lighthouse_client.training.data.refusals import check_loader
from lighthouse_client.training.data.source import Notes, Owner, Reports, check_kind, epoch_again
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.options import require_integer

FORMAT_VERSION = 1
_FIRST_CATCH_UP_S = 0.01
_CATCH_UP_SHARE = 0.6  # Of a step's time, for a newcomer that reads up to the job's position in the script's thread.


class ElasticLoader(NumberedSource):
    """Divides the whole batches of `loader` among the replicas. Make it before `replica.steps()` begins.

        for batch, share in batches:  # in each step
            (loss_of(batch) * share).backward()

    A step is the loader's next `batches_per_step` batches, which count alike. Without that, it has one for each member.
    With `epochs`, the job finishes when they are done. `split` is this rank's place among those of its replica that
    take different batches, and their number. By default they are the ranks of DDP or FSDP2.
    """

    def __init__(
        self,
        replica: Owner,
        loader: DataLoader[Any],
        batches_per_step: int | None = None,
        epochs: int | None = None,
        *,
        split: tuple[int, int] | None = None,
    ) -> None:
        check_loader(loader)
        for name, value in {"batches_per_step": batches_per_step, "epochs": epochs}.items():
            if value is not None:
                require_integer(name, value, 1)
        self._loader, self._per_step = loader, batches_per_step and operator.index(batches_per_step)
        self._is_indexed = not isinstance(loader.dataset, IterableDataset)
        self._width = 1 if self._is_indexed else max(loader.num_workers, 1)
        split = split and checked_split(split)
        super().__init__(replica, Lengths(self._width), epochs)
        self._completes_steps = batches_per_step is not None and not self._replica.local_steps
        self._split = split or self._replica.split
        self._samplers, self._was_read = Samplers(loader), loader in READ_LOADERS or loader._iterator is not None
        self._indexed = IndexedData(loader, lambda: seed_for(self._replica.seed, self.epoch, self._seat))
        self._sequences: dict[int, Sequence] = {}
        self._start_at(Generators.now(), [])
        self._readers = Readers(self._width, [()])
        self._missing: list[int] = []  # By the latest notes: the step's batches that nobody has, and each one's load.
        self._loads: list[int] = []
        self._began: deque[float] = deque(maxlen=3)  # When this member began to read in its last steps.
        self._own_batches: list[int] | None = None  # In the present step, once the script has asked for them.
        self._handed = self._planned = 0  # Of those: how many the script has had, and over how many the shares run.
        self._is_summed = self._owes_note = False

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        """This member's `(batch, share)` pairs of the present step, and then any that a lost member has left."""
        rank, members = self._seat
        if self._replica.is_audit:
            yield from self._audit()
            return
        if self._own_batches is None:
            self._begin_reading(rank, members)
            self._add(self._readers.deal(numbers_in(self._step(self._ahead, members)), rank))
        yield from self._passes(0)
        while self._completes_steps and not self._is_summed:
            if self._replica.sum_gradients():
                rank, done = self._replica.rank, self._handed
                self._add(self._readers.deal(self._missing, rank, self._loads))
                yield from self._passes(done)
            else:
                self._is_summed = True
        self._seed_script("after the batches")

    def state_dict(self) -> dict[str, Any]:
        own = {"data": self._description(), "origin": self._origin, "marks": self._marks.to_state()}
        cuts = [cut.to_state() for cut in self._setting.cuts if cut.left.epoch >= self._ledger.front[0]]
        return {"loader_format": FORMAT_VERSION, **own, "cuts": cuts, **self._position()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_kind(state, "ElasticLoader")
        if state["loader_format"] != FORMAT_VERSION:
            raise StateError(f"the loader's position has format {state['loader_format']}: use a newer client")
        if state["data"] != (own := self._description()):
            raise StateError(f"the job's position counts the batches of {state['data']}, and this script has {own}")
        cuts = list(map(Cut.from_state, state.get("cuts", ())))
        if (state["origin"], cuts) != (self._origin, self._setting.cuts):
            self._start_at(Generators.from_json(state["origin"]), cuts)
        self._load_position(state)
        self._marks.load(state["marks"])
        for number, sequence in self._sequences.items():
            sequence.move_front(self._front(number))
            sequence.lose_track()

    def _settings(self) -> dict[str, Any]:
        batches = {"batch_size": self._description()["batch_size"], "batches_per_step": self._per_step}
        return {**contents.describe(self._loader), **batches, "drop_last": self._loader.drop_last}

    def _edited(self, state: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
        check_kind(state, "ElasticLoader")
        self._load_position(state)
        left = self._ahead
        epoch, size, cuts = left.front[0], state["data"]["batch_size"], state.get("cuts", [])
        if {"samples", "sampler", "workers"} & {*changed}:
            epoch, cuts = epoch_again(epoch), []
        elif "batch_size" not in changed:  # Corrected samples keep their places.
            return {**state, "lengths": []} if "drop_last" in changed else state
        elif left != Ledger(epoch):
            if size is None or type(self._loader.batch_sampler) is not BatchSampler:
                raise ConfigurationError("with a batch_sampler, the batch size can change only at an epoch's end")
            firsts = {(at, sequence): digest for at, sequence, item, digest, _ in state["marks"] if not item}
            cuts = [*cuts, Cut(size, left, self._width, firsts).to_state()]
        fresh = {"data": self._description(), "marks": [], "cuts": cuts, **Ledger(epoch).to_state()}
        return {"loader_format": state["loader_format"], "origin": state["origin"], **fresh}

    # Dealing.

    def _steps_in_all(self) -> int | None:
        if self._epochs and self._per_step:
            with contextlib.suppress(TypeError, NotImplementedError):  # It has no length.
                return self._epochs * math.ceil(len(self._loader) / self._per_step)
        return None

    def _step_size(self, members: int) -> int:
        return self._per_step or self._readers.count

    def _count(self) -> tuple[int, int]:
        self._own_batches, self._handed, self._planned, self._is_summed = None, 0, 0, False
        return 0, self._step_size(self._replica.world_size)

    def _add(self, numbers: list[int]) -> None:
        """Take these batches too, as far as the data has them, and look past the step for the epoch's end."""
        rank, members = self._seat
        with self._replica.loading():
            self._follow_front(rank)
            real = [number for number in numbers if self._has(self.epoch, number)]
            self._look_ahead(self._readers.dealt_from(rank), members)
        self._own_batches = [*(self._own_batches or ()), *real]
        self._hand, self._planned = runs_of(self.epoch, self._own_batches), self._planned or len(real)
        self._replica.weigh(self._planned, self._step_size(members), len(self._own_batches) - self._planned)

    def _passes(self, first: int) -> Iterator[tuple[Any, float]]:
        """All ranks must run every pass, so one that has no batch in it gets another's, which counts for nothing."""
        assert self._own_batches is not None
        (place, places), epoch, numbers = self._split, self.epoch, self._own_batches[first:]
        for start in range(0, len(numbers), places):
            counts = start + place < len(numbers)
            with self._replica.loading():
                number = numbers[start + place * counts]
                batch = self._load(epoch, number, self._of_this_rank(numbers, start + places))
            self._handed = max(self._handed, min(first + start + places, len(self._own_batches)))
            seed_all(seed_for(self._replica.seed, epoch, number, "pass"), with_gpu=True)
            with self._replica.one_pass(last=start + places >= len(numbers), counts=counts):
                yield batch, counts * places / self._planned

    def _audit(self) -> Iterator[tuple[Any, float]]:
        """A batch that all members can get at once. One that is still reading up to the job takes no part."""
        epoch, number = self._ahead.front
        with self._replica.loading():
            if self._width > 1:
                setting = dataclasses.replace(self._setting, marks=Marks(self._untrained))
                with contextlib.closing(InWorker(setting, 0)) as first:
                    first.move_front(place := (epoch, 0))
                    batches = [first.take(place)] if first.has(place) else []
            else:
                self._follow_front(rank := self._replica.rank)
                can = self._readers.dealt_from(rank) and self._has(epoch, number)
                batches = [self._load(epoch, number, iter(()))] if can else []
        for batch in batches:
            self._seed_script("audit")
            with self._replica.one_pass(last=True):
                yield batch, 1.0

    def _of_this_rank(self, numbers: list[int], first: int = 0) -> Iterator[int]:
        place, places = self._split
        return (numbers[at + place * (at + place < len(numbers))] for at in range(first, len(numbers), places))

    def _check_step(self) -> None:
        if self._own_batches is None or self._handed < len(self._own_batches):
            raise ConfigurationError(
                "take all of the step's batches before commit(), with `for batch, share in batches:`. "
                "To pass over one, use `continue`"
            )

    def _seed_step(self, process_seed: int) -> None:
        """What the script draws outside its passes must not depend on which batches this member has had."""
        self._seed_script("before the batches")

    def _leave_generators(self) -> None:
        (epoch, batches), loader = self._last_trained(), self._loader
        if epoch >= 0 and self._is_indexed:
            indices = self._sequence(0)
            assert isinstance(indices, Indices)
            indices.leave_after(epoch, batches)
        elif epoch >= 0:
            self._setting.origin.restore()
            draw_seeds(sum(map(self._setting.starts_workers, range(epoch + 1))), loader.generator)
        READ_LOADERS.add(loader)

    def _last_trained(self) -> tuple[int, float]:
        """An epoch, and how many of its batches."""
        epoch, number = self._ledger.front
        return (epoch, number) if number else (epoch - 1, math.inf)

    def _deal_local_step(self, step: int, members: int) -> None:
        if self._is_indexed:  # Every member runs the sampler, so none has to wait for a sync to learn of its end.
            self._sequence(0).move_front(self._front(0))
            self._look_ahead({0}, members)
            self._lengths.known |= self._found
        super()._deal_local_step(step, members)

    def _advance(self, reports: Reports | None) -> None:
        super()._advance(reports)
        self._own_batches = None

    def _forget_step(self) -> None:
        super()._forget_step()
        self._own_batches = None

    # Notes.

    def _has_news(self) -> bool:
        rank, reached = self._replica.rank, self._readers.reached
        moved = self._own_batches is not None and rank < len(reached) and reached[rank] != frozenset(self._reached())
        return super()._has_news() or self._owes_note or moved or self._marks.has_news()

    def _note(self, *, stays: bool = True) -> dict[str, Any]:
        own = {"reached": self._reached(), "quick": self._is_quickly_reached(), "marks": self._marks.note()}
        return {**super()._note(stays=stays), **own}

    def _hear(self, notes: Notes) -> None:
        self._owes_note = False
        is_quick = any(note and note["quick"] for note in notes)
        reached = [None if note is None else [0] if is_quick else note["reached"] for note in notes]
        self._readers = Readers(self._width, reached)
        super()._hear(notes)
        self._marks.hear(note["marks"] for note in notes if note is not None)
        if self._completes_steps:
            done = set(numbers_in(self._heard or ()))
            self._missing = [each for each in numbers_in(self._step(self._ledger, len(notes))) if each not in done]
            self._loads = [size_of(Run(*run) for run in note["taken"]) if note else 0 for note in notes]

    def _regroup(self, notes: Notes) -> None:
        super()._regroup(notes)
        self._owes_note = self._own_batches is not None  # This step was dealt by other readers than the notes give.

    def _lacks_batches(self) -> bool:
        return bool(self._missing)

    def _reached(self) -> list[int]:
        if self._replica.local_steps and (self._is_indexed or not self._loader.num_workers):
            return [0]  # Its own steps are the only time that it has for reading, and nobody waits for those.
        return sorted(number for number, sequence in self._sequences.items() if sequence.has_reached_front)

    def _is_quickly_reached(self) -> bool:
        """Whether waiting for a newcomer to run the sampler costs the others less than a step without it."""
        if self._replica.local_steps or not (self._is_indexed and self._reached()):
            return False
        return self._sequences[0].spent_s * (self._readers.count + 1) < (self._step_s() or 0)

    def _step_s(self) -> float | None:
        return min((end - start for start, end in itertools.pairwise(self._began)), default=None)

    # Reading.

    def _description(self) -> dict[str, Any]:
        kind = {} if self._is_indexed else {"iterable_with_workers": self._width}
        return {"batch_size": getattr(self._loader.batch_sampler, "batch_size", None), **kind}

    def _start_at(self, origin: Generators, cuts: list[Cut]) -> None:
        self._close()
        self._origin, self._marks = origin.to_json(), Marks(self._untrained)
        progress, per_step = self._replica.report_progress, self._per_step or 1
        self._setting = Setting(
            self._loader,
            origin,
            self._marks,
            self._batch_seed,
            progress,
            per_step,
            cuts,
            self._was_read,
            self._tells_epoch,
        )
        self._has_compared = False

    def _tells_epoch(self) -> bool:
        return True

    def _batch_seed(self, epoch: int, number: int) -> int:
        return seed_for(self._replica.seed, epoch, number, "batch")

    def _untrained(self, sequence: int, ledger: Ledger | None = None) -> Place:
        epoch, number = (ledger or self._ledger).front
        return epoch, -((sequence - number) // self._width)

    def _begin_reading(self, rank: int, members: int) -> None:
        if len(self._readers.reached) != members:  # A step to warm up has no quorum, and so no notes.
            self._readers = Readers(self._width, [()] * members)
        self._began.append(now := time.monotonic())
        step_s = self._step_s()
        with self._replica.loading():
            self._marks.check_own()
            if not (self._marks.agreed or self._has_compared) and self._untrained(0)[1] == 0:
                self._has(self.epoch, 0)  # Members that read different sequences need one batch in common to compare.
            self._has_compared = True
            self._follow_front(rank)
            for sequence in self._sequences.values():
                sequence.catch_up(now + (_FIRST_CATCH_UP_S if step_s is None else _CATCH_UP_SHARE * step_s))

    def _follow_front(self, rank: int) -> None:
        wanted = self._kept_open(rank)
        for number in self._sequences.keys() - wanted:
            self._sequences.pop(number).close()
        for number in wanted:
            self._sequence(number).move_front(self._front(number))

    def _kept_open(self, rank: int) -> set[int]:
        return self._readers.kept_open_by(rank)

    def _front(self, sequence: int) -> Place:
        """Indices are kept until a sync has them. Batches are too large for that, and are read again if need be."""
        return self._untrained(sequence, self._ledger if self._is_indexed else self._ahead)

    def _sequence(self, number: int) -> Sequence:
        if number not in self._sequences:
            if self._is_indexed:
                self._sequences[number] = Indices(self._setting, self._samplers)
            else:
                in_worker = self._loader.num_workers > 0
                self._sequences[number] = InWorker(self._setting, number) if in_worker else InProcess(self._setting)
            self._sequences[number].move_front(self._front(number))
        return self._sequences[number]

    def _has(self, epoch: int, number: int) -> bool:
        item, sequence = number // self._width, self._sequence(number % self._width)
        if not (found := sequence.has((epoch, item))):
            length = sequence.lengths[epoch]
            if length != self._lengths.of(epoch, sequence.number):
                self._found[epoch, sequence.number] = length
        return found

    def _look_ahead(self, sequences: set[int], members: int) -> None:
        """Far enough that all members know where a sequence ends before they deal the step in which it does."""
        size = self._step_size(members)
        beyond = 1 if self._width == 1 else max(size, self._width)
        if self._step(self._ahead, members):
            for number in numbers_in(self._ahead.take(size + beyond, self._lengths))[-beyond:]:
                if number % self._width in sequences:
                    self._has(self.epoch, number)

    def _load(self, epoch: int, number: int, rest: Iterator[int]) -> Any:
        if not self._is_indexed:
            return self._sequences[number % self._width].take((epoch, number // self._width))
        return self._indexed.fetch(self._request(epoch, number), lambda: self._following(epoch, rest))

    def _request(self, epoch: int, number: int) -> Indexed:
        return Indexed(epoch, number, self._batch_seed(epoch, number), self._sequences[0].take((epoch, number)))

    def _following(self, epoch: int, rest: Iterator[int]) -> Iterator[Indexed]:
        """This rank's further batches of the epoch, if the members stay the same."""
        ledger, (rank, members), readers = self._ahead, self._seat, self._readers
        while True:
            for number in rest:
                if (
                    (epoch, number) < self._front(0)
                    or self.epoch != epoch
                    or not self._sequence(0).has((epoch, number))
                ):
                    return
                yield self._request(epoch, number)
            if (ledger := self._after_step(ledger, members)).front[0] != epoch:
                return
            if not (numbers := readers.deal(numbers_in(self._step(ledger, members)), rank)):
                return
            rest = self._of_this_rank(numbers)

    def _close(self) -> None:
        self._indexed.close()
        while self._sequences:
            self._sequences.popitem()[1].close()
