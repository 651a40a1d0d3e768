"""Stand-ins for the replica, which drive a sampler or a stream as training/data/source.py describes."""

import contextlib


class FakeReplica:
    def __init__(self, rank=0, world_size=1):
        self.seat(rank, world_size)
        self.accumulating = False

    def seat(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def unseat(self):
        """A newcomer that is catching up has no place, and a source that asks for one fails."""
        del self.rank, self.world_size

    @contextlib.contextmanager
    def no_sync(self):
        self.accumulating = True
        try:
            yield
        finally:
            self.accumulating = False

    def _attach(self, source):
        self.source = source
