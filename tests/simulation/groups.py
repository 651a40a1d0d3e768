"""Process groups: those of a quorum, which can fail, and that of a replica's own ranks."""

from tests.simulation.clock import settle


class Group:
    """Members must launch the same kinds of collective in the same order. On a real network, nothing tells them."""

    def __init__(self, world, quorum_id, size):
        self.world, self.quorum_id, self.size = world, quorum_id, size
        self.closed, self.seats = False, {}
        self.called = 0  # Under DiLoCo: the last sync that has been called, in the group's store.
        self.kinds, self.open = [], {}  # By the collective's number: its kind, and each member's offer and future.

    def finish(self):
        """End the collectives that all have launched. One may succeed for some members and fail for others."""
        processes = [seat.process for seat in self.seats.values()]
        if self.size > 1 and self.quorum_id and any(process.isolations for process in processes):
            return
        if self.world.bad_links and any(link.issubset(processes) for link in self.world.bad_links):
            return
        for number in [number for number, launched in self.open.items() if len(launched) == self.size]:
            launched = self.open.pop(number)
            offers = [launched[rank][0] for rank in range(self.size)]
            lucky = self.world.split_outcome(processes, self.kinds[number - 1]) if self.quorum_id else processes
            for rank, (_, future) in launched.items():
                self.world.loop.call_later(0.001, settle, future, offers if self.seats[rank].process in lucky else None)


class Seat:
    """One member's end of a group."""

    def __init__(self, process, group, rank):
        self.process, self.group, self.rank = process, group, rank
        self.failed, self.number, self.pending = False, 0, []
        group.seats[rank] = self

    def announce(self, kind):
        """Say what this member does next, which must be what the others do. False if the group has failed."""
        group = self.group
        if self.failed or group.closed:
            return False
        if self.number == len(group.kinds):
            group.kinds.append(kind)
        if (theirs := group.kinds[self.number]) != kind:
            group.world.referee.require(False, "same collective", f"{self.process.name} does {kind}, others {theirs}")
        self.number += 1
        return True

    def launch(self, kind, offer=None):
        self.pending.append(future := self.group.world.loop.create_future())
        if self.announce(kind):
            self.group.open.setdefault(self.number, {})[self.rank] = (offer, future)
            self.group.finish()
        else:
            future.set_result(None)

    async def wait(self):
        """For each collective that was launched, all members' offers by rank. None if any has failed."""
        outcomes = []
        for future in self.pending:
            outcomes.append(await future)
            if outcomes[-1] is None:
                outcomes = None
                break
        self.pending = []
        await self.process.awake()
        return outcomes

    async def gather(self, kind, offer=None):
        self.launch(kind, offer)
        return (await self.wait() or [None])[-1]

    def abort(self):
        """The others notice only if the closing of the connections reaches them, and not even then for certain."""
        if self.failed:
            return
        world, self.failed = self.group.world, True
        noticed = not self.process.isolations and world.chance.random() < 0.8
        self.group.closed |= noticed
        for seat in self.group.seats.values() if noticed else [self]:
            for future in seat.pending:
                world.loop.call_later(0.002, settle, future, None)
