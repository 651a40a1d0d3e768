"""Dividing an evaluation among the members, between two steps.

It is no part of the protocol. The results travel in a group of their own, and a member that does not get them in time
computes them itself. So each ends with all results, whoever fails, and also if the others never come.
"""

import contextlib
import copy
import itertools
import math
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader, IterableDataset

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.reports import packed, unpacked
from lighthouse_client.training import Replica, StateError
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.data.chance import draw_seeds, seed_all, seed_for
from lighthouse_client.training.data.fetching import Indexed, IndexedData
from lighthouse_client.training.data.loader import contents
from lighthouse_client.training.data.refusals import has_own_iter
from lighthouse_client.training.errors import PeerError
from lighthouse_client.training.state.tensors import CPU
from lighthouse_client.training.sync.channel import Channel

MAX_GATHERED_BYTES = 16 << 20  # Of a script's tensor, which is copied in case a divided evaluation adds to it.
_GRACE_S = 3.0  # A member waits so long for the others, and as long again as its own part took.
_PROGRESS_INTERVAL_S = 0.2

T = TypeVar("T")
Results = Callable[[Callable[[int], bool]], Iterable[tuple[int, T]]]
"""Given which numbers are wanted, it yields those of them that exist, each with its result."""


class Sharing:
    def __init__(self, replica: Replica) -> None:
        self.is_dividing = False
        self._replica, self._context = replica, replica._context
        self._kept: tuple[Group, list[int], Channel] | None = None  # The quorum's group, its trainers, and ours.
        self._turn: tuple[int, str, int] = (0, "", 0)  # The step, what is evaluated, and how often that has been.
        self._times = Counter[str]()  # In that step.

    def seed_for(self, *what: object) -> int:
        """The same on all members."""
        return seed_for(self._context.position.seed, self._turn, *what)

    def seed_alike(self) -> None:
        """For an evaluation that every member runs whole."""
        seed_all(seed_for(self._context.position.seed, self._replica.step, "evaluation"), with_gpu=True)

    def each_batch(self, run: Callable[[int, Any], T], loader: Any, name: str, limit: float = math.inf) -> list[T]:
        """`run(number, batch)` for the loader's batches up to `limit`, divided among the members and their ranks.

        Under FSDP2 the ranks must run a row of batches together. Where the last row is short, they repeat its last.
        """
        self._take_turn(name, loader)
        ranks, count, indices = self._context.ranks.size, None if limit == math.inf else int(limit), None
        if isinstance(loader, DataLoader) and not (isinstance(loader.dataset, IterableDataset) or has_own_iter(loader)):
            # It is read once, since a sampler with a generator gives another order next.
            seed_all(self.seed_for("order"))
            if getattr(loader.sampler, "generator", None) is not None:
                draw_seeds(1, loader.generator)
            sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            indices = list(map(copy.copy, itertools.islice(sampler, count)))

        def rows(wanted: Callable[[int], bool]) -> Iterator[tuple[int, Any]]:
            for number, batch in self._batches(loader, indices, wanted, count):
                seed_all(self.seed_for(number), with_gpu=True)
                yield number // ranks, (number, run(number, batch))

        found = self._of_all_ranks(dict(self._gather(rows, zlib.crc32(repr(indices).encode()))))
        return [found[number] for number in sorted(found)]

    def union(self, own: dict[int, T]) -> dict[int, T]:
        """With those of all ranks of the members that answer."""
        return self._of_all_ranks({key: each for one in self._of_members(own, "union") for key, each in one.items()})

    def all_agree(self, own: bool) -> bool:
        """Of all members, or after a failure of this replica's ranks."""
        own = not self._context.ranks.any(not own)[0]
        return all(self._of_members(own, "agreement")) and own

    def close(self) -> None:
        if self._kept is not None:
            self._kept[-1].group.close()
        self._kept = None

    def _take_turn(self, name: str, loader: Any = None) -> None:
        """`name` and `loader` tell evaluations apart, in case one member runs one that the others do not."""
        what = repr([name, contents.describe(loader) if isinstance(loader, DataLoader) else None])
        if (step := self._replica.step) != self._turn[0]:
            self._times.clear()
        self._times[what] += 1
        self._turn = (step, what, self._times[what])

    def _gather(self, results: Results[T], order: int = 0) -> list[T]:
        """`order`: members whose loaders give other batches must not join their results."""
        seat = (driver := self._replica._driver).trainer.seat
        members = list(seat.trainers) if seat is not None and not self._replica.stop_reason else []
        if len(members) < 2 or driver.seating.group.rank not in members:
            found = self._compute(results, lambda number: True)
        else:
            with patch.object(self, "is_dividing", True):
                found = self._among(members, results, order)
        seed_all(self.seed_for("after"), with_gpu=True)
        return [found[number] for number in range(len(found))]

    def _of_members(self, own: T, name: str) -> list[T]:
        """After a failure, this one's stands for all."""
        members = range(self._replica._deal().size)
        self._take_turn(name)
        return self._gather(lambda wanted: ((number, own) for number in members if wanted(number)))

    def _of_all_ranks(self, own: dict[int, T]) -> dict[int, T]:
        for data in self._context.ranks.gather_bytes(packed(own)) if self._context.ranks.size > 1 else ():
            own |= unpacked(data, self._context.state.device)
        return own

    def _batches(
        self, loader: Any, indices: list[Any] | None, wanted: Callable[[int], bool], count: int | None
    ) -> Iterator[tuple[int, Any]]:
        """This rank's of the wanted rows, with their numbers. Other batches are loaded only if they must be."""
        rank, ranks = self._context.ranks.rank, self._context.ranks.size

        def own_of(items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
            seed_all(self.seed_for("order"))
            numbered = itertools.islice(enumerate(items), count)
            while row := list(itertools.islice(numbered, ranks)):
                if wanted(row[0][0] // ranks):
                    yield row[min(rank, len(row) - 1)]
                if items is loader:
                    seed_all(self.seed_for(row[0][0], "next"))

        if indices is None:
            yield from own_of(loader)
            return
        requests = [Indexed(0, number, self.seed_for(number, "batch"), each) for number, each in own_of(indices)]
        with contextlib.closing(IndexedData(loader, self.seed_for)) as data:
            for place, request in enumerate(requests, start=1):
                yield request.number, data.fetch(request, lambda: itertools.islice(requests, place, None))  # noqa: B023

    def _among(self, members: list[int], results: Results[T], order: int) -> dict[int, T]:
        quorum = self._replica._driver.seating.group
        place, started = members.index(quorum.rank), time.monotonic()
        found = self._compute(results, lambda number: number % len(members) == place)
        others = self._exchange(quorum, members, found, order, 2 * time.monotonic() - started + _GRACE_S)
        if self._context.ranks.any(others is None)[0] or others is None:
            self.close()
            others = self._compute(results, lambda number: number % len(members) != place)
        return found | others

    def _compute(self, results: Results[T], wanted: Callable[[int], bool]) -> dict[int, T]:
        found = {}
        self._replica.report_progress()
        for number, result in results(wanted):
            found[number] = result
            self._replica.report_progress()
        return found

    def _exchange(
        self, quorum: Group, members: list[int], own: dict[int, T], order: int, deadline: float
    ) -> dict[int, T] | None:
        channel, received = self._channel(quorum, members), list[dict[int, T]]()

        def exchange() -> None:
            try:
                with quorum.on_abort(channel.group.close):
                    if is_new:
                        channel.group.connect()
                    received.append(_all_gather(channel, own, self.seed_for(order), self._context.state.device))
            except (PeerError, StateError) as error:
                logger.info("this replica does all of the evaluation itself: %s", error)
                channel.group.close()

        is_new = self._kept is None
        self._kept = (quorum, members, channel)
        (thread := threading.Thread(target=exchange, name="lighthouse-sharing", daemon=True)).start()
        with self._context.link.resting():
            while thread.is_alive() and time.monotonic() < deadline:
                thread.join(_PROGRESS_INTERVAL_S)
                self._replica.report_progress()
        return received[0] if received else None

    def _channel(self, quorum: Group, members: list[int]) -> Channel:
        if self._kept is not None and self._kept[:2] == (quorum, members):
            return self._kept[-1]
        self.close()
        seating, place = self._replica._driver.seating, (members.index(quorum.rank), len(members))
        name = f"{seating.quorum.quorum_id}/{self._context.ranks.rank}/sharing/{seed_for(self._turn, members)}"
        return Channel(Group(quorum.store, name, *place, host=seating.host, device=CPU, backend="gloo"))


def _all_gather(channel: Channel, own: dict[int, Any], turn: int, device: torch.device) -> dict[int, Any]:
    """The other members' results."""
    group, data = channel.group, torch.frombuffer(bytearray(packed(own)), dtype=torch.uint8)
    rows = channel.gather([turn, len(data)])()
    if any(row[0] != turn for row in rows):
        raise PeerError("the members are at different evaluations")
    others = [rank for rank in range(group.size) if rank != group.rank]
    buffers = {rank: torch.empty(rows[rank][1], dtype=torch.uint8, device=CPU) for rank in others}
    for pending in [
        *(group.recv(buffers[rank], rank, 0) for rank in others),
        *(group.send(data, n, 0) for n in others),
    ]:
        pending.wait()
    with contextlib.suppress(PeerError):  # A member that closed the group sooner could cut off another's last bytes.
        channel.gather([])()
    return {
        number: result
        for rank in others
        for number, result in unpacked(buffers.pop(rank).numpy().tobytes(), device).items()
    }
