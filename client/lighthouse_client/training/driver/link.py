"""A replica's background contact with the lighthouse: what it reports, and what it does about what it hears.

Only rank 0 talks to the lighthouse. The other ranks keep a line to rank 0 that is apart from all collectives,
so that an abort reaches a rank that is blocked in one.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, cast

from lighthouse_client.client import LighthouseClient
from lighthouse_client.connection import logger
from lighthouse_client.errors import LighthouseError
from lighthouse_client.heartbeats import Heartbeats
from lighthouse_client.messages import Incident, OperatorFields, Report, Signal
from lighthouse_client.protocol.actions import Leave, Offer
from lighthouse_client.protocol.ballot import Stop
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.ranks import Ranks
from lighthouse_client.training.collectives.rendezvous import RendezvousClient, RendezvousServer
from lighthouse_client.training.errors import PeerError

_ORDERS = {"drain": Stop.DRAINED, "preempt": Stop.PREEMPTED, "preempt_job": Stop.JOB_PREEMPTED}

_RELAY_S = 0.1
_LEAVE_S = 1.0
_DISK_PATIENCE_S = 1800.0
_INCIDENTS_KEPT = 8  # Every heartbeat repeats the last few, since any one of them may get lost.


class Link:
    """The script's thread writes the public attributes, except `min_replicas`, and background threads read them."""

    def __init__(
        self, client: LighthouseClient, ranks: Ranks, last_saved: Callable[[], tuple[int, float] | None]
    ) -> None:
        self.offer = Offer()
        self.script_step: int | None = None
        self.progress = 0
        self.healing = False
        self.min_replicas = 1
        self._client = client
        self._ranks = ranks
        self._last_saved = last_saved
        self._server: RendezvousServer | None = None
        self._heartbeats: Heartbeats | None = None
        self._relay: RendezvousClient | None = None
        self._watched: tuple[int, Group] | None = None
        self._blocked_since: float | None = None
        self._seated_since: float | None = None
        self._receiving = False
        self._busy_until = 0.0
        self._stop = Stop.NONE
        self._sums: dict[str, float] = {}
        self._incidents: list[Incident] = []

    def open(self, server: RendezvousServer) -> None:
        self._server = server

    def start(self) -> None:
        """Begin to count as live. From here on, rounds wait for this replica."""
        if self._ranks.rank == 0 and self._heartbeats is None:
            self._heartbeats = Heartbeats(self._client, self._report, on_signal=self._hear, on_error=self._give_up)
            self._heartbeats.start()
        elif self._ranks.rank > 0 and self._relay is None:
            self._relay = RendezvousClient(self._ranks.leader_address)
            threading.Thread(target=self._follow, args=(self._relay,), name="lighthouse-relay", daemon=True).start()

    def leave(self, leave: Leave) -> None:
        self._watched = None
        if self._relay is not None:
            self._relay.abort()
            self._relay = None
        if (heartbeats := self._heartbeats) is None:
            return
        self._heartbeats = None
        heartbeats.silence()
        quorum_id, commits = self.offer.state_id
        try:
            if heartbeats.error is None:
                self._client.leave(
                    announced=leave.announced,
                    finished=leave.finished,
                    early=leave.for_good,
                    step=commits,
                    committed_quorum_id=quorum_id,
                    script_step=self.script_step,
                    retry_s=5 * _LEAVE_S if leave.finished else _LEAVE_S,
                    **self._for_operators(),
                )
        except LighthouseError as error:
            logger.warning("could not say goodbye, so this replica will count as dead: %s", error)
        finally:
            heartbeats.stop()
        # If the script calls steps() again, it comes as a new process would, with totals of its own.
        self._client._session.renew()
        self._sums, self._seated_since, self._incidents = {}, None, []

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

    def report_incident(self, kind: Literal["bad_batch", "bad_weights", "drift", "save_failed"], detail: str) -> None:
        """Have the lighthouse record an event and count it. Only rank 0's reports reach it."""
        number = self._incidents[-1]["number"] + 1 if self._incidents else 1
        incident = Incident(number=number, kind=kind, step=self.script_step or 0, detail=detail[:500])
        self._incidents = [*self._incidents, incident][-_INCIDENTS_KEPT:]
        self.poke()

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

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        """A heal is of no use to a replica that has to stop, so a request to stop ends this block's transfer."""
        self._receiving = True
        try:
            yield
        finally:
            self._receiving = False

    def wants_quorum(self, quorum_id: int) -> bool:
        signal = self._heartbeats.signal if self._heartbeats else None
        return signal is not None and signal.wants_after(quorum_id)

    def request_stop(self, why: Stop = Stop.PREEMPTED) -> None:
        self._stop = max(self._stop, why)
        if self._receiving and (watched := self._watched):
            watched[1].abort("this replica has to stop, so its heal is of no use")

    @property
    def stop_requested(self) -> bool:
        """Whether this process has been told to stop."""
        return self._stop != Stop.NONE

    @property
    def stop(self) -> Stop:
        """Why the replica should stop. Only rank 0 knows, and its word goes for all ranks."""
        if self._ranks.rank > 0:
            return Stop.NONE
        if self._ranks.size > 1 and self._server is not None and self._server.get("stop") is not None:
            return max(self._stop, Stop.PREEMPTED)
        return self._stop

    def check(self) -> None:
        if self._heartbeats is not None and self._heartbeats.error is not None:
            raise self._heartbeats.error

    def _for_operators(self) -> OperatorFields:
        elapsed_s = time.monotonic() - self._seated_since if self._seated_since else 0.0
        fields = OperatorFields(totals={**self._sums, "elapsed_s": elapsed_s})
        if self._incidents:
            fields["incidents"] = self._incidents
        if saved := self._last_saved():
            fields["saved"] = {"step": saved[0], "age_s": max(time.time() - saved[1], 0.0)}
        return fields

    def _report(self) -> Report:
        ((quorum_id, commits), has_state), blocked_since, watched = self.offer, self._blocked_since, self._watched
        if busy := time.monotonic() < self._busy_until:
            self.advance()
        others: list[Any] = [
            self._server and self._server.get(f"progress/{rank}") for rank in range(1, self._ranks.size)
        ]
        report: Report = {
            "step": commits,
            "script_step": self.script_step,
            "committed_quorum_id": quorum_id,
            "has_state": has_state,
            "progress": self.progress + sum(int(progress or 0) for progress in others),
            "healing": self.healing or busy,
            "blocked_s": max(time.monotonic() - blocked_since, 0.001) if blocked_since else 0,
            "failed_quorum_id": watched[0] if watched and watched[1].failure else None,
        }
        return cast(Report, {**report, **self._for_operators()})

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
