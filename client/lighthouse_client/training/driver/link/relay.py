"""The line between rank 0 and the replica's other ranks, through rank 0's rendezvous store.

It is apart from all collectives, so that it reaches a rank that is blocked in one. Each rank's condition, stacks and
SIGTERM go up, and aborts come down.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable

from lighthouse_client.messages import LostRank
from lighthouse_client.net.address import split_address
from lighthouse_client.net.handshake import Ticket
from lighthouse_client.training.collectives import rendezvous
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.rendezvous import RendezvousClient, RendezvousServer
from lighthouse_client.training.errors import PeerError
from lighthouse_client.watch.pace import Condition
from lighthouse_client.watch.sentinel import Orders, Target

_RELAY_S = 0.1
_SILENT_S = 0.6  # Longer than a sentinel takes to stand in.
_BUSY = b"busy"


class Follower:
    """The end of a rank other than 0. Its watchdog sets the public attributes. `start` counts its joins."""

    def __init__(self, store: Ticket, rank: int, start: int, seat: Callable[[], tuple[int, Group] | None]) -> None:
        self.news: tuple[Condition, bool] = (Condition(), False)  # With whether a sentinel watches this rank.
        self.stacks: str | None = None
        self.stop = b""
        self.leader_gone = False
        host, port = split_address(store.address)
        request = rendezvous.set_request(f"rank/{rank}", _BUSY).decode("latin-1")
        target = Target(host=host, port=port, tls=False, request=request)
        self.sentinel_orders = Orders([target], every_s=0.25, ticket=store)
        self._rank = rank
        self._start = start
        self._seat = seat
        self._closed = self._has_lifeline = False
        self._leader = RendezvousClient(store)
        self._lifeline = RendezvousClient(store)  # Apart, since a wait that times out closes its connection.
        threading.Thread(target=self._run, name="lighthouse-relay", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._leader.abort()
        # A new connection needs rank 0's answer first, so the goodbye would be lost while its GIL is held.
        leader = self._lifeline if self._has_lifeline else RendezvousClient(self._leader.ticket)
        with contextlib.suppress(PeerError), contextlib.closing(leader):
            leader.set(f"left/{self._rank}/{self._start}", b"", timeout_s=1.0)
        self._lifeline.abort()

    def _run(self) -> None:
        leader = self._leader
        try:
            self._lifeline.set_on_hang_up(f"gone/{self._rank}/{self._start}")
            self._has_lifeline = True
            while True:
                leader.set(f"rank/{self._rank}", json.dumps(self.news).encode())
                if (stacks := self.stacks) is not None:
                    self.stacks = None
                    leader.set(f"stacks/{self._rank}", stacks.encode())
                if self.stop:
                    leader.set("stop", self.stop)
                seat = self._seat()
                open_id = seat[0] if seat and seat[1].failure is None else None
                if (why := leader.wait(f"ended/{open_id}", _RELAY_S)) is not None and seat:
                    seat[1].abort(why.decode())
        except PeerError as error:
            self.leader_gone = not self._closed
            if self.leader_gone and (seat := self._seat()):
                seat[1].abort(f"rank 0 of this replica has gone: {error}")


class Followers:
    """Rank 0's end."""

    def __init__(self, server: RendezvousServer, size: int, start: int) -> None:
        self.conditions = dict.fromkeys(range(1, size), Condition())
        self._server = server
        self._silent_s: dict[int, float] = {}  # Only of ranks that a sentinel watches.
        self._gone: int | None = None
        self._start = start

    def listen(self, elapsed_s: float) -> dict[int, str]:
        """Take in what the ranks have sent, and return their new stacks.

        Silence is summed from call to call, so a time in which rank 0 could not listen counts against nobody.
        """
        stacks = {}
        for rank, last in self.conditions.items():
            if (message := self._server.take(f"rank/{rank}")) is None and rank in self._silent_s:
                self._silent_s[rank] += elapsed_s
            elif message == _BUSY and rank in self._silent_s:
                self._silent_s[rank] = 0.0
            elif message is not None and message != _BUSY:
                fields, watched = json.loads(message)
                self.conditions[rank] = Condition(*fields)
                self._silent_s.pop(rank, None)
                self._silent_s.update({rank: 0.0} if watched else {})
            if message == _BUSY or self._silent_s.get(rank, 0.0) >= _SILENT_S:
                self.conditions[rank] = last._replace(blocked_s=0.0, idle_s=0.0, stuck_s=last.stuck_s + elapsed_s)
            if (text := self._server.take(f"stacks/{rank}")) is not None:
                stacks[rank] = text.decode()
        return stacks

    def lost(self) -> LostRank | None:
        present = [rank for rank in self.conditions if not self._has(f"left/{rank}")]
        self._gone = self._gone or next((rank for rank in present if self._has(f"gone/{rank}")), None)
        if self._gone:
            return LostRank(rank=self._gone, silent_s=0.0, gone=True)
        silent_s, rank = max(((self._silent_s.get(rank, 0.0), rank) for rank in present), default=(0.0, 0))
        return LostRank(rank=rank, silent_s=silent_s, gone=False) if silent_s >= _SILENT_S else None

    def await_news_of_a_death(self) -> None:
        """A collective can fail a moment before the dead rank's lifeline is seen to close."""
        deadline = time.monotonic() + 2 * _RELAY_S
        while time.monotonic() < deadline and not self.lost():
            if all(self._has(f"left/{rank}") for rank in self.conditions):
                return
            time.sleep(0.01)

    def _has(self, key: str) -> bool:
        return self._server.get(f"{key}/{self._start}") is not None
