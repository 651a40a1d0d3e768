"""A replica's background contact with the lighthouse: what it reports, and what it does about what it hears.

Only rank 0 talks to the lighthouse. The other ranks keep a line to rank 0 that is apart from all collectives,
so that an abort reaches a rank that is blocked in one.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from lighthouse_client.client import LighthouseClient
from lighthouse_client.connection import logger, parse
from lighthouse_client.errors import ConfigurationError, LighthouseError, UnavailableError
from lighthouse_client.heartbeats import Heartbeats
from lighthouse_client.messages import JobSettings, Report, Signal
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.ranks import Ranks
from lighthouse_client.training.collectives.rendezvous import RendezvousClient, RendezvousServer
from lighthouse_client.training.errors import PeerError
from lighthouse_client.training.options import Options

# Why a replica should stop, as a number that ranks can agree on. A higher one overrides a lower.
CARRY_ON, DRAINED, PREEMPTED, JOB_PREEMPTED = range(4)
_ORDERS = {"drain": DRAINED, "preempt": PREEMPTED, "preempt_job": JOB_PREEMPTED}

_RELAY_S = 0.1
_LEAVE_S = 1.0
_DISK_PATIENCE_S = 1800.0


def first_contact(client: LighthouseClient, settings: JobSettings, options: Options) -> int:
    """Set the job's settings, and check ours against them. Returns the job's `min_replicas`."""
    deadline = time.monotonic() + options.connect_timeout_s
    session, warned = client._session, False
    while True:
        try:
            response = session.connection.call("PUT", session.path, settings, timeout_s=5.0, retry_s=1.0)
            applied = parse(response, "min_replicas")
            break
        except UnavailableError as error:
            if time.monotonic() >= deadline or client.closed:
                raise
            if not warned:
                logger.warning("%s; trying for up to %.0f s", error, options.connect_timeout_s)
            warned = True
    limit_s, needed_s = options.quorum_timeout_s, max(applied["join_timeout_s"], applied["heartbeat_timeout_s"])
    if limit_s is not None and limit_s <= needed_s:
        name = "join_timeout_s" if needed_s == applied["join_timeout_s"] else "heartbeat_timeout_s"
        raise ConfigurationError(
            f"quorum_timeout_s is {limit_s:g}, but the job's {name} is {needed_s:g}: "
            "this replica would give up before the lighthouse gives up on a missing one"
        )
    return int(applied["min_replicas"])


class Link:
    """The training thread writes the public attributes, and background threads read them."""

    def __init__(self, client: LighthouseClient, ranks: Ranks) -> None:
        self.state_id = (0, 0)  # The committing quorum, and the step.
        self.has_state = True
        self.progress = 0
        self.healing = False
        self.receiving = False
        self.min_replicas = 1
        self._client = client
        self._ranks = ranks
        self._server: RendezvousServer | None = None
        self._heartbeats: Heartbeats | None = None
        self._relay: RendezvousClient | None = None
        self._watched: tuple[int, Group] | None = None
        self._blocked_since: float | None = None
        self._seated_since: float | None = None
        self._busy_until = 0.0
        self._stop = CARRY_ON
        self._sums: dict[str, float] = {}

    def start(self, server: RendezvousServer) -> None:
        """Begin to count as live. From here on, rounds wait for this replica."""
        self._server = server
        if self._ranks.rank == 0 and self._heartbeats is None:
            self._heartbeats = Heartbeats(self._client, self._report, on_signal=self._hear, on_error=self._give_up)
            self._heartbeats.start()
        elif self._ranks.rank > 0 and self._relay is None:
            self._relay = RendezvousClient(self._ranks.leader_address)
            threading.Thread(target=self._follow, args=(self._relay,), name="lighthouse-relay", daemon=True).start()

    def leave(self, *, announced: bool, finished: bool = False) -> None:
        self._watched = None
        if self._relay is not None:
            self._relay.abort()
            self._relay = None
        if (heartbeats := self._heartbeats) is None:
            return
        self._heartbeats = None
        heartbeats.silence()
        quorum_id, step = self.state_id
        try:
            if heartbeats.error is None:
                self._client.leave(
                    announced=announced,
                    finished=finished,
                    step=step,
                    committed_quorum_id=quorum_id,
                    totals=self._totals(),
                    retry_s=5 * _LEAVE_S if finished else _LEAVE_S,
                )
        except LighthouseError as error:
            logger.warning("could not say goodbye, so this replica will count as dead: %s", error)
        finally:
            heartbeats.stop()
        # If the script calls steps() again, it comes as a new process would, with totals of its own.
        self._client._session.renew()
        self._sums, self._seated_since = {}, None

    def watch(self, quorum_id: int, group: Group) -> None:
        """Abort the group as soon as the lighthouse says that its quorum is over."""
        self._watched = (quorum_id, group)
        self._seated_since = self._seated_since or time.monotonic()
        if self._heartbeats is not None and (signal := self._heartbeats.signal):
            self._hear(signal)

    def poke(self) -> None:
        if self._heartbeats is not None:
            self._heartbeats.poke()

    def add(self, **amounts: float) -> None:
        """Add to the totals from which the job's metrics are summed."""
        for name, amount in amounts.items():
            self._sums[name] = self._sums.get(name, 0) + amount

    def advance(self, amount: int = 1) -> None:
        """Show that this replica is working, though its step stands still."""
        self.progress += amount

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Pause the lighthouse's deadlines during disk work, whose progress cannot be counted, for a limited time."""
        self._busy_until = time.monotonic() + _DISK_PATIENCE_S
        try:
            yield
        finally:
            self._busy_until = 0.0

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """Waiting for peers has no deadline here: heartbeats say how long it has lasted, and the lighthouse decides."""
        self._blocked_since = time.monotonic()
        try:
            yield
        finally:
            self._blocked_since = None

    def wants_quorum(self, quorum_id: int) -> bool:
        signal = self._heartbeats.signal if self._heartbeats else None
        return signal is not None and signal.wants_after(quorum_id)

    def request_stop(self, why: int = PREEMPTED) -> None:
        self._stop = max(self._stop, why)
        if self.receiving and (watched := self._watched):
            watched[1].abort("this replica has to stop, so its heal is of no use")

    @property
    def stop(self) -> int:
        """Why the replica should stop. Only rank 0 knows, and its word goes for all ranks."""
        if self._ranks.rank > 0:
            return CARRY_ON
        if self._ranks.size > 1 and self._server is not None and self._server.get("stop") is not None:
            return max(self._stop, PREEMPTED)
        return self._stop

    def check(self) -> None:
        if self._heartbeats is not None and self._heartbeats.error is not None:
            raise self._heartbeats.error

    def _totals(self) -> dict[str, float]:
        elapsed_s = time.monotonic() - self._seated_since if self._seated_since else 0.0
        return {**self._sums, "elapsed_s": elapsed_s}

    def _report(self) -> Report:
        (quorum_id, step), blocked_since, watched = self.state_id, self._blocked_since, self._watched
        if busy := time.monotonic() < self._busy_until:
            self.advance()
        others: list[Any] = [
            self._server and self._server.get(f"progress/{rank}") for rank in range(1, self._ranks.size)
        ]
        return {
            "step": step,
            "committed_quorum_id": quorum_id,
            "has_state": self.has_state,
            "progress": self.progress + sum(int(progress or 0) for progress in others),
            "healing": self.healing or busy,
            "blocked_s": max(time.monotonic() - blocked_since, 0.001) if blocked_since else 0,
            "failed_quorum_id": watched[0] if watched and watched[1].failure else None,
            "totals": self._totals(),
        }

    def _hear(self, signal: Signal) -> None:
        self.min_replicas = signal.min_replicas
        if signal.order == "kill":
            logger.error("an operator has killed replica %s", self._client.replica_id)
            os._exit(1)
        if signal.order in _ORDERS:
            self.request_stop(_ORDERS[signal.order])
        if (watched := self._watched) and signal.ends(watched[0]):
            self._end(*watched, "the lighthouse says that the quorum is broken")

    def _give_up(self, error: LighthouseError) -> None:
        if watched := self._watched:
            self._end(*watched, str(error))

    def _end(self, quorum_id: int, group: Group, why: str) -> None:
        group.abort(why)
        if self._ranks.size > 1 and self._server is not None:
            self._server.set(f"ended/{quorum_id}", why.encode())

    def _follow(self, leader: RendezvousClient) -> None:
        """On the other ranks: pass progress and SIGTERM up, and aborts down."""
        reported = 0
        try:
            while True:
                if (progress := self.progress) != reported:
                    leader.set(f"progress/{self._ranks.rank}", b"%d" % progress)
                    reported = progress
                if self._stop:
                    leader.set("stop", b"")
                watched = self._watched
                open_id = watched[0] if watched and watched[1].failure is None else None
                if (why := leader.wait(f"ended/{open_id}", _RELAY_S)) is not None and watched:
                    watched[1].abort(why.decode())
        except PeerError as error:
            if self._relay is leader and (watched := self._watched):
                watched[1].abort(f"rank 0 of this replica has gone: {error}")
