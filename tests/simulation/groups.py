"""Process groups, and the states that are trained in them."""

from dataclasses import dataclass, field

from lighthouse.core.model.records import INITIAL, StateId
from tests.simulation.clock import settle


@dataclass(eq=False)
class State:
    """Weights. Two replicas hold the same bits exactly if they hold the same object."""

    id: StateId = INITIAL
    parent: "State | None" = None

    def line(self):
        """This state and all that it descends from, newest first, without the weights at step 0."""
        state = self
        while state.parent is not None:
            yield state
            state = state.parent


class Broken(Exception):
    pass


@dataclass(eq=False)
class Group:
    quorum_id: int
    size: int
    closed: bool = False
    seats: dict = field(default_factory=dict)
    offers: dict = field(default_factory=dict)  # By the number of the collective, and then by rank.


class Seat:
    """One member's end of a group."""

    def __init__(self, process, group, rank):
        self.process, self.group, self.rank = process, group, rank
        self.failed, self.number, self.waiting = False, 0, None
        group.seats[rank] = self

    async def exchange(self, offer):
        """Every member's offer, by rank. It may succeed for some members and fail for others."""
        if self.failed or self.group.closed:
            raise Broken
        self.number += 1
        self.group.offers.setdefault(self.number, {})[self.rank] = offer
        self.waiting = self.process.world.loop.create_future()
        self.finish()
        return await self.process.blocked(self.waiting)

    def finish(self):
        group, world = self.group, self.process.world
        offers, seats = group.offers.get(self.number, ()), list(group.seats.values())
        if len(offers) < group.size or (group.size > 1 and any(seat.process.isolations for seat in seats)):
            return
        del group.offers[self.number]
        lucky = world.split_outcome([seat.process for seat in seats])
        for seat in seats:
            outcome = [offers[rank] for rank in range(group.size)] if seat.process in lucky else Broken()
            world.loop.call_later(0.001, settle, seat.waiting, outcome)

    def abort(self):
        """The others notice only if the closing of the connections reaches them, and not even then for certain."""
        world, self.failed = self.process.world, True
        noticed = not self.process.isolations and world.chance.random() < 0.8
        self.group.closed |= noticed
        for seat in self.group.seats.values() if noticed else [self]:
            if seat.waiting is not None:
                world.loop.call_later(0.002, settle, seat.waiting, Broken())
