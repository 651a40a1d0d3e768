"""Iterable data in shards, each sample once an epoch. deal.py has the rules, and readers.py does the reading."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.data import deal
from lighthouse_client.training.data.batches import checked_split
from lighthouse_client.training.data.deal import Hand, Position
from lighthouse_client.training.data.readers import Part, Reader, Recipe
from lighthouse_client.training.data.shards import Read, Shards
from lighthouse_client.training.data.source import Consumer, Reports
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.options import require_integer

FORMAT_VERSION = 1
_WHOLE_LOAD = Part()


class _Progress(NamedTuple):
    """This member's reading since the position was last committed: one step, or under DiLoCo many."""

    rank: int
    world_size: int
    dealt: tuple[Hand, ...]
    left: tuple[Hand, ...]
    samples: int = 0
    """How many it has read, which with a fixed global batch includes the other members'."""
    steps: int = 0


@dataclass
class _Step:
    progress: _Progress
    """As it will be if the step is committed."""
    count: int
    batches: list[tuple[Any, float]] | None
    """None once the script has had them, since it may have changed them."""


class ElasticStream:
    """Deals out `shards`, `batch_size` samples a replica a pass. Make it before `replica.steps()` begins.

        for batch, share in stream:  # in each step
            (loss_of(batch) * share).backward()

    `shards` is a list of files or datasets, a glob, a Hugging Face streaming dataset, or any iterable dataset as one
    shard. `read` turns a shard into its samples, and `collate_fn` a list of samples into a batch. A shard must give
    the same samples in the same order to every replica. All replicas of a job need the same arguments.
    """

    def __init__(
        self,
        replica: Consumer,
        shards: Any,
        batch_size: int,
        seed: int = 0,
        *,
        read: Read | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        accumulation_steps: int = 1,
        global_batch_size: int | None = None,
        epochs: int | None = None,
        shuffle: bool = True,
        shuffle_block: int = 1,
        split: tuple[int, int] = (0, 1),
        num_workers: int = 0,
        pin_memory: bool = False,
    ) -> None:
        batch_size, seed = _whole("batch_size", batch_size, 1), _whole("seed", seed, 0)
        passes = _whole("accumulation_steps", accumulation_steps, 1)
        block = _whole("shuffle_block", shuffle_block, 1)
        self._fixed = global_batch_size is not None
        if self._fixed and passes > 1:
            raise ConfigurationError("global_batch_size decides how many passes a step has: drop accumulation_steps")
        if block > 1 and not shuffle:
            raise ConfigurationError("shuffle_block has no effect with shuffle=False")
        self._replica, self._seed = replica, seed
        self._epochs = None if epochs is None else _whole("epochs", epochs, 1)
        self._shards = Shards(shards, read, seed if shuffle else None, block)
        size = _whole("global_batch_size", global_batch_size, 1) if self._fixed else batch_size
        collate = collate_fn or default_collate
        self._recipe = Recipe(self._shards, size, passes, batch_size, checked_split(split), collate)
        self._in_workers, self._pin_memory = _whole("num_workers", num_workers, 0) > 0, pin_memory
        # With a fixed global batch there is one hand, which every member reads.
        self._hands = 1 if self._fixed else max(min(operator.index(num_workers), len(self._shards)), 1)
        self._readers: dict[int, Reader] = {}
        self._least_hand_size = 2 * (size * passes + 1)  # Enough for a full step even if each shard is one sample.
        self._position = Position(self._least_hand_size)
        self._last_deal: tuple[Position, int, Position] | None = None
        self._step: _Step | None = None
        self._unshared: _Progress | None = None  # Under DiLoCo: the local steps since the last sync.
        self._before_sync: _Progress | None = None
        self._has_trained = self._steps_are_local = False
        replica._attach(self)

    @property
    def epoch(self) -> int:
        """The present step's epoch, from 0. No step has samples of two."""
        return self._position.epoch

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        """The present step's `(batch, share)` pairs. All but the last accumulate. There may be none."""
        step = self._present_step()
        if step.batches is None:
            step = self._step = self._load_step()
        batches, step.batches = step.batches or [], None
        while batches:
            pair = batches.pop(0)
            with self._replica.no_sync() if batches else contextlib.nullcontext():
                yield pair

    def state_dict(self) -> dict[str, Any]:
        position = deal.to_state(self._position)
        return {"stream_format": FORMAT_VERSION, "data": self._shards.description(), "position": position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "stream_format" not in state:
            raise StateError("the job's data is dealt by an ElasticSampler, and this script's by an ElasticStream")
        if state["stream_format"] != FORMAT_VERSION:
            raise StateError(f"the stream's position has format {state['stream_format']}: use a newer client")
        if state["data"] != (own := self._shards.description()):
            advice = self._shards.advice(state["data"])
            raise StateError(f"the job streams {state['data']}, and this script {own}. {advice}")
        position = deal.from_state(state["position"])
        if position.trained and not self._fixed:
            raise StateError("the job's position is in the middle of a fixed global batch: keep global_batch_size")
        self._position = position
        self._step = self._unshared = self._before_sync = None

    @property
    def _allows_salvage(self) -> bool:
        return not self._fixed

    @property
    def _allows_skipping(self) -> bool:
        return not self._fixed

    def _count(self) -> tuple[int, int]:
        members = 1 if self._fixed else self._replica.world_size
        return self._present_step().count, self._recipe.load_size * self._recipe.loads_per_step * members

    def _report(self) -> list[int]:
        """The seat in which this member read, how many samples it read, and its progress in each hand."""
        # Under DiLoCo a step that is still open here has been discarded, since syncs are sent between steps.
        progress = self._step.progress if self._step and not self._steps_are_local else self._unshared
        if progress is None:
            return [0] * (3 + len(deal.progress((), ())) * self._hands)
        hands = map(deal.progress, progress.dealt, progress.left)
        return [progress.rank, progress.world_size, progress.samples, *itertools.chain(*hands)]

    def _advance(self, reports: Reports | None) -> None:
        if reports is None:
            self._unshared, self._step = self._present_step().progress, None
        elif self._fixed and None in reports:
            total = max((report[2] for report in reports if report is not None), default=0)
            dealt = self._deal(1)._replace(has_samples=self._position.has_samples or total > 0)
            self._position = deal.settle_in_part(dealt, total, [report is not None for report in reports])
            self._step = None
        else:
            self._share(reports)
        self._has_trained, self._steps_are_local = True, reports is None

    def _share(self, reports: Reports) -> None:
        # A report names its own seat, since under DiLoCo the members may have changed between the deal and the sync.
        readings = [report for report in reports if report is not None and report[1]]
        self._before_sync, self._step, self._unshared = self._unshared or self._before_sync, None, None
        if not readings:
            return
        world_size = readings[0][1]
        readings.sort(key=lambda report: report[2])  # With a fixed global batch, a member that left may have read less.
        by_member = {0 if self._fixed else rank: hands for rank, size, _, *hands in readings if size == world_size}
        dealt = self._deal(world_size)
        if not dealt.has_samples and any(report[2] for report in readings):
            dealt = dealt._replace(has_samples=True)
        position = deal.settle(dealt, by_member, self._hands, len(self._shards))
        if position.epoch != self.epoch:
            if not dealt.has_samples:
                raise ConfigurationError(f"the stream's shards gave no sample in epoch {self.epoch}")
            self._before_sync = None
        self._position = position

    def _exhausted(self) -> bool:
        return self._epochs is not None and self.epoch >= self._epochs

    def _close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _deal(self, world_size: int) -> Position:
        """Kept, since a step needs it both to read and to commit."""
        last, position = self._last_deal, self._position
        if last is None or last[0] is not position or last[1] != world_size:
            if position.hand_size < self._least_hand_size:
                position = position._replace(hand_size=self._least_hand_size)
            dealt = deal.deal(position, 1 if self._fixed else world_size, self._hands, len(self._shards))
            last = self._last_deal = (self._position, world_size, dealt)
        return last[2]

    def _present_step(self) -> _Step:
        step, seat = self._step, self._unshared or self._replica
        if step is None or (step.progress.rank, step.progress.world_size) != (seat.rank, seat.world_size):
            if not self._has_trained:
                self._close()  # Workers from a warm-up would have the seeds of rank 0, in every replica.
            step = self._step = self._load_step()
        return step

    def _take_hands(self) -> _Progress:
        rank, world_size = self._replica.rank, self._replica.world_size
        first = 0 if self._fixed else rank * self._hands
        dealt = self._deal(world_size).hands[first : first + self._hands]
        if (earlier := self._before_sync) is None:
            return _Progress(rank, world_size, dealt, dealt)
        left = tuple(map(_skip_what_was_read, dealt, earlier.dealt, earlier.left))
        return _Progress(rank, world_size, dealt, left, earlier.samples)

    def _load_step(self) -> _Step:
        before = self._unshared or self._take_hands()
        part = Part(before.rank, before.world_size, self._position.trained) if self._fixed else _WHOLE_LOAD
        hands, passes = list(before.left), self._recipe.loads_per_step
        for number, hand in enumerate(hands):
            if hand and number not in self._readers:  # So that all workers begin at once.
                self._reader(number).start(self.epoch, hand, part)
        read, count, batches = before.samples, 0, []
        first_turn = (self._position.commits + before.steps) * passes
        for turn in range(first_turn, first_turn + passes):
            if not (in_use := [number for number, hand in enumerate(hands) if hand]):
                break
            number = in_use[turn % len(in_use)]
            reader = self._reader(number)
            load, hands[number] = reader.load(self.epoch, hands[number], part, self._replica.report_progress)
            read, count = read + load.total, count + load.own
            batches += [(batch, share * load.own) for batch, share in load.batches]
        after = _Progress(before.rank, before.world_size, before.dealt, tuple(hands), read, before.steps + 1)
        return _Step(after, count, [(batch, weight / count) for batch, weight in batches])

    def _reader(self, number: int) -> Reader:
        if number not in self._readers:
            # For a worker's random generators, so that no two workers augment their samples alike.
            place = (self._replica.rank, self._recipe.split[0], number, self.epoch, self._position.commits)
            seed = hash((self._seed, *place)) % 2**62
            reader = Reader(self._recipe, in_worker=self._in_workers, pin_memory=self._pin_memory, seed=seed)
            self._readers[number] = reader
        return self._readers[number]


def _skip_what_was_read(hand: Hand, dealt_before: Hand, left_before: Hand) -> Hand:
    """With DiLoCo's `delay`, a member has read on while its report travelled. It goes on from there if it can."""
    finished = {piece.identity for piece in dealt_before[: len(dealt_before) - len(left_before)]}
    while hand and hand[0].identity in finished:
        hand = hand[1:]
    if hand and left_before and hand[0].identity == left_before[0].identity:
        return (max(hand[0], left_before[0]), *hand[1:])
    return hand


def _whole(name: str, value: Any, minimum: int) -> int:
    require_integer(name, value, minimum)
    return operator.index(value)
