"""The group of the quorum in which this replica sits, from connecting to leaving, and the roll calls in it."""

import contextlib
import dataclasses
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from lighthouse_client.connection import logger
from lighthouse_client.errors import ConfigurationError
from lighthouse_client.messages import Quorum
from lighthouse_client.net.address import advertised_host
from lighthouse_client.net.handshake import Ticket
from lighthouse_client.protocol import actions, events, roll_call
from lighthouse_client.protocol.roll_call import Reading, Row
from lighthouse_client.training.collectives import gpu
from lighthouse_client.training.collectives.gloo import check_gloo
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.rendezvous import RendezvousServer
from lighthouse_client.training.driver.context import Context
from lighthouse_client.training.driver.drift import Drift
from lighthouse_client.training.errors import PeerError
from lighthouse_client.training.sync.channel import Channel
from lighthouse_client.watch.device import DeviceWatch

_LINGER_S = 0.1  # After a goodbye, the others may still be reading the last collective from our connections.
_SET_UP_ERRORS_BORNE = 2

T = TypeVar("T")


class Seating:
    def __init__(self, context: Context) -> None:
        self.host = ""
        self._context = context
        self.drift = Drift(context)
        self._server: RendezvousServer | None = None
        self._seat: tuple[Quorum, Channel] | None = None
        self._connected = False
        self._set_up_errors = 0
        self.roll_calls = 0
        """How many the present group has held, which is the same number on all its members."""

    @property
    def quorum(self) -> Quorum:
        assert self._seat is not None
        return self._seat[0]

    @property
    def channel(self) -> Channel:
        assert self._seat is not None
        return self._seat[1]

    @property
    def group(self) -> Group:
        return self.channel.group

    @property
    def store(self) -> Ticket:
        """Of this process's rendezvous store."""
        assert self._server is not None
        return self._server.ticket

    def open(self) -> None:
        context = self._context
        self.host = advertised_host(context.options.advertise_address, context.client.url)
        if context.state.device.type == "cpu" or context.options.backend == "gloo":
            check_gloo(self.host)  # In the first group, all other members would wait for it.
        self._server = RendezvousServer(self.host)
        context.transport.open(self.host)
        context.ranks.connect(self._server.ticket, self.host, context.state.device)
        if gpu.Gpu.holds(context.state.device):
            context.link.pace.device = DeviceWatch(lambda: gpu.Marker(context.state.device))
        context.link.open(self._server)

    def close(self) -> None:
        self._close_group()
        # Its pinned memory must not be left to the collector: in a forked worker, freeing that would call CUDA.
        self._context.link.pace.device = None
        self._context.ranks.close()
        if self._server is not None:
            self._context.transport.close()
            self._server.close()

    def sit(self, action: actions.Sit) -> None:
        context, quorum, rank = self._context, action.quorum, self._context.ranks.rank
        if action.kept:
            self._seat = (quorum, self.channel)
            return
        group = Group(
            Ticket(quorum.ranks[rank].store_address, quorum.ranks[rank].store_secret),
            f"{quorum.quorum_id}/{rank}",
            quorum.replica_rank,
            quorum.replica_world_size,
            host=self.host,
            device=context.state.device,
            backend=context.options.backend,
        )
        # The link watches the new group first, or a heartbeat could report the old one's closing as a failure.
        context.link.watch(quorum.quorum_id, group)
        self._close_group()
        self._seat, self._connected, self.roll_calls = (quorum, Channel(group)), False, 0

    def connect(self, action: actions.Connect) -> events.Event:
        if self._connected:
            return events.Done()
        with self._context.link.blocked():
            outcome = self.on_all_ranks(self._connect_group)
        self._connected = not isinstance(outcome, events.Failed)
        return outcome or events.Done()

    def retire(self, action: actions.Retire) -> None:
        self.group.abort(action.why)
        if self._context.ranks.rank == 0:
            step = self._context.position.step
            logger.warning("quorum %d broke at step %d: %s", self.quorum.quorum_id, step, action.why)
        self._context.link.pace.finish_own_work()  # With a GPU that hangs, this replica would stall the next quorum.

    def leave(self, action: actions.Leave) -> None:
        started = time.monotonic()
        linger = action.announced and self._seat is not None and self.group.size > 1
        self._context.link.leave(action)
        if linger:
            time.sleep(max(started + _LINGER_S - time.monotonic(), 0))
        self._close_group()

    def report_seat(self, action: actions.ReportSeat) -> None:
        if self._context.ranks.rank == 0:
            logger.info("in quorum %d as rank %d of %d, at step %d", *action.deal, self._context.position.step)

    def report_mismatch(self, action: actions.ReportMismatch) -> None:
        if action.odd:
            self._context.link.add(digest_mismatches=1)
        self.drift.report_mismatch(action)

    def start_roll_call(self, row: Row, fragment: int | None = None) -> Callable[[], tuple[list[Row], Reading]]:
        """The function that is returned waits for all rows, and may raise PeerError."""
        context, options = self._context, self._context.options
        data = context.source and (len(context.source._report()), context.source._completes_steps)
        shared = (options.digest_every, options.audit_every, options.ask_every_step, context.checkpoints is None, data)
        row = row._replace(
            layout=zlib.crc32(repr((shared, context.sync.layout())).encode()),
            min_replicas=context.link.min_replicas,
        )
        self.roll_calls += 1
        return self.drift.gather(self.channel, row, fragment)

    def compare(self, row: Row) -> tuple[events.Event, list[Row]]:
        with self._context.link.blocked():
            outcome, failure = attempt(self.start_roll_call(row))
            rows, reading = outcome or ([], Reading())
            failed, *sums = self._context.ranks.sum([failure is not None, *reading])
        if failed or not rows:
            return self.failed_with_roll_call(failure), []
        found = (roll_call.trainers(rows), roll_call.salvageable(rows), roll_call.resumable(rows))
        return events.Compared(Reading(*sums), *found), rows

    def on_all_ranks(self, work: Callable[[], None]) -> events.Failed | None:
        """Do this rank's part of some work with peers, and say whether it failed on any rank."""
        _, failure = attempt(work)
        if failure is not None:
            self.group.abort(failure)
        return self.failed(failure) if self._context.ranks.any(failure is not None)[0] else None

    def failed(self, failure: str | None, *, spoiled: bool = False) -> events.Failed:
        return events.Failed(failure or self.group.failure or "another rank of this replica lost its peers", spoiled)

    def failed_with_roll_call(self, failure: str | None, *, spoiled: bool = False) -> events.Failed:
        """All ranks call this together."""
        return dataclasses.replace(
            self.failed(failure, spoiled=spoiled), disputed=self._context.ranks.any(self.drift.is_disputed)[0]
        )

    def _connect_group(self) -> None:
        try:
            self.group.connect()
        except ConfigurationError as error:
            # Both sides see such an error, as of two replicas on one GPU. The one that holds work outlasts the other.
            self._set_up_errors += 1
            if not self._context.position.commits or self._set_up_errors > _SET_UP_ERRORS_BORNE:
                raise
            raise PeerError(str(error)) from error
        self._set_up_errors = 0

    def _close_group(self) -> None:
        if self._seat is not None:
            self.group.close()
        self._seat = None


def attempt(work: Callable[[], T]) -> tuple[T | None, str | None]:
    """The work's result, or else why a peer made it fail."""
    try:
        return work(), None
    except PeerError as error:
        return None, str(error)


@contextlib.contextmanager
def giving_up_after(seconds: float, give_up: Callable[[], object]) -> Iterator[None]:
    """If the block lasts that long, another thread calls `give_up`, which must make it end."""
    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
