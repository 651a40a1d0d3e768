"""Sums of small tensors, over a binary tree of plain TCP connections.

Such a sum costs what its messages cost. gloo's ring has four for each pair of members, and each passes through three
threads. Here a member sends one up and gets one back, and whichever thread waits for the sum does the work.

- Rank 0's total goes to all, so all have the same bits.
- Until a member has that total, the closing of any of its connections fails the sum. So a member that dies while it
  waits fails the sum for all, and not only for those below it.
- Every member's listener demands the secret of the group's store.
"""

import contextlib
import hashlib
import math
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from lighthouse_client.net import forks, sockets
from lighthouse_client.net.handshake import Ticket, read_exactly
from lighthouse_client.net.listener import Listener
from lighthouse_client.training.collectives.backend import CONNECT_TIMEOUT_S, Operation
from lighthouse_client.training.collectives.rendezvous import RendezvousClient
from lighthouse_client.training.errors import PeerError

# Above these sizes the ring is quicker on a 10 Gbit/s network, since it spreads the bytes evenly over the members.
_MOST_BYTES, _MOST_BYTES_PER_MEMBER = 512 << 10, 8 << 10
_DTYPES = (torch.float32, torch.float64, torch.int64, torch.uint8)
_SIZE = struct.Struct("!Q")
_GREETING_BYTES = 16
_HUNG_UP = getattr(select, "POLLRDHUP", 0)
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_CLOSED = "the connection was closed"

_Waits = Iterator[tuple[socket.socket, int, dict[int, socket.socket]]]
"""Work that yields what it waits for: a socket, its event, and by rank the connections that must stay open."""


class SmallSums:
    def __init__(self, client: RendezvousClient, name: str, rank: int, size: int, host: str) -> None:
        self._client = client
        self._name, self._rank, self._size, self._host = name, rank, size, host
        self._most_bytes = max(_MOST_BYTES, _MOST_BYTES_PER_MEMBER * size)
        self._share = np.empty(0, dtype=np.uint8)  # Where a child's values arrive.
        self._parent: dict[int, socket.socket] = {}  # By rank, like the children. Rank 0 has none.
        self._children: dict[int, socket.socket] = {}
        self._sockets: list[socket.socket] = []
        self._listener: Listener | None = None
        self._arrivals: dict[int, socket.socket] = {}  # Children, as the listener's threads hand them over.
        self._bell: socket.socket | None = None  # Wakes the thread that waits for those.
        self._dialer: sockets.Dialer | None = None
        self._queue: deque[_Sum] = deque()
        self._failure: str | None = None
        self._working = threading.Lock()
        self._closing = threading.Lock()  # A closed socket's descriptor may be another's by the time of a hang-up.

    def ticket_of(self, rank: int, client: RendezvousClient, timeout_s: float) -> Ticket | None:
        """For a member's listener, which holds a connection that sends nothing until its group closes."""
        address = client.wait(self._address_key(rank), timeout_s)
        return None if address is None else Ticket(address.decode(), client.ticket.secret)

    def connect(self) -> None:
        """Returns once all members have connected. Raises PeerError."""
        rung, self._bell = map(self._own, socket.socketpair())
        self._listener = Listener(self._host, self._greet, name="lighthouse-tree", secret=self._client.ticket.secret)
        self._client.set(self._address_key(self._rank), self._listener.ticket.address.encode())
        if self._rank:
            self._dial((self._rank - 1) // 2)
        self._client.close()
        for work in (self._await_children(rung), self._sum(np.zeros(1, dtype=np.uint8))):
            started = self._start(work)
            while not started.wait(1.0):
                pass
            if started.error is not None:
                raise PeerError(started.error)

    def takes(self, tensor: torch.Tensor) -> bool:
        return 0 < tensor.nbytes <= self._most_bytes and tensor.dtype in _DTYPES and tensor.is_contiguous()

    def all_reduce(self, tensor: torch.Tensor) -> Operation:
        """Sums run in order. Each goes on whenever a thread waits for it, or for a later one."""
        return self._start(self._sum(tensor.numpy(force=True).reshape(-1)))

    def interrupt(self) -> None:
        self._failure = self._failure or "aborted"
        with self._closing:
            if self._dialer is not None:
                self._dialer.abort()
            if self._listener is not None:
                self._listener.abort()
            for each in self._sockets.copy():
                sockets.hang_up(each)

    def release(self) -> None:
        self.interrupt()
        if self._listener is not None:
            self._listener.close()
        with self._working, self._closing:
            for each in self._sockets:
                each.close()

    def advance(self, wanted: "_Sum", timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        if not self._working.acquire(timeout=timeout_s):
            return
        try:
            while not wanted.finished:
                first = self._queue[0]
                try:
                    if self._failure is None and (awaited := next(first.work, None)):
                        if _poll(*awaited, deadline - time.monotonic()):
                            continue
                        return
                except PeerError as error:
                    self._failure = self._failure or str(error)
                first.error, first.work, first.finished = self._failure, iter(()), True
                self._queue.popleft()
        except BaseException as error:  # Such as KeyboardInterrupt. Work that it has ended would pass for done.
            self._failure = self._failure or f"a sum was interrupted by {error!r}"
            raise
        finally:
            self._working.release()

    def _start(self, work: _Waits) -> "_Sum":
        self._queue.append(started := _Sum(self, work))
        self.advance(started, 0)
        return started

    def _own(self, connection: socket.socket) -> socket.socket:
        forks.hide(connection)
        connection.setblocking(False)
        self._sockets.append(connection)
        return connection

    def _address_key(self, rank: int) -> str:
        return f"{self._name}/tree/{rank}"

    def _greeting(self, rank: int) -> bytes:
        """It names the group too, since a later one with the same store may get the same port."""
        return hashlib.blake2b(f"{self._name}/{rank}".encode(), digest_size=_GREETING_BYTES).digest()

    def _dial(self, parent: int) -> None:
        ticket = self.ticket_of(parent, self._client, math.inf)
        assert ticket is not None
        self._dialer = sockets.Dialer(ticket)
        if self._failure is not None:  # The interrupt came too early to find the dialer.
            self._dialer.abort()
        try:
            self._parent[parent] = self._own(self._dialer.connection(CONNECT_TIMEOUT_S))
            self._parent[parent].sendall(self._greeting(self._rank))
        except OSError as error:
            raise _lost(parent, error) from None

    def _child_ranks(self) -> list[int]:
        return [rank for rank in (2 * self._rank + 1, 2 * self._rank + 2) if rank < self._size]

    def _greet(self, connection: socket.socket) -> None:
        """In a thread of the listener's, which closes `connection` afterwards."""
        greeting = read_exactly(connection, _GREETING_BYTES)
        rank = next((each for each in self._child_ranks() if self._greeting(each) == greeting), None)
        with self._closing:
            if rank is not None and rank not in self._arrivals and self._failure is None and self._bell is not None:
                self._arrivals[rank] = self._own(connection.dup())
                self._bell.send(b".", _NO_SIGNAL)

    def _await_children(self, rung: socket.socket) -> _Waits:
        while len(self._children) < len(self._child_ranks()):
            yield rung, select.POLLIN, self._parent | self._children
            with contextlib.suppress(BlockingIOError):
                rung.recv(2)
            self._children = dict(sorted(self._arrivals.copy().items()))

    def _sum(self, values: np.ndarray) -> _Waits:
        own, size, children = values.view(np.uint8).data, _SIZE.pack(values.nbytes), self._children
        if children:
            if self._share.size < values.nbytes:
                self._share = np.empty(values.nbytes, dtype=np.uint8)
            share, their_size, everyone = self._share[: values.nbytes], bytearray(_SIZE.size), self._parent | children
            for rank, child in children.items():
                yield from _receive(rank, child, memoryview(their_size), everyone)
                if their_size != size:
                    raise PeerError(f"rank {rank} sums a tensor of another size than this member's {len(own)} bytes")
                yield from _receive(rank, child, share.data, everyone)
                with np.errstate(all="ignore"):
                    values += share.view(values.dtype)
            _poll(child, 0, children, 0)
        for rank, parent in self._parent.items():
            yield from _send(rank, parent, memoryview(size + own), children)
            yield from _receive(rank, parent, own, children)
        for rank, child in children.items():
            with contextlib.suppress(PeerError):  # The sum stands for the others, and the next one will fail.
                yield from _send(rank, child, own, {})


class _Sum(Operation):
    wait_slice_s = 0.25  # A signal interrupts this wait, and an abort ends it by closing the connections.

    def __init__(self, sums: SmallSums, work: _Waits) -> None:
        self.work = work
        self._sums = sums

    def wait(self, timeout_s: float) -> bool:
        if not self.finished:
            self._sums.advance(self, timeout_s)
        return self.finished

    def drop(self) -> None:
        """Its tensor went with its work."""


def _send(rank: int, connection: socket.socket, data: memoryview, watched: dict[int, socket.socket]) -> _Waits:
    while data:
        try:
            data = data[connection.send(data, _NO_SIGNAL) :]
        except BlockingIOError:
            yield connection, select.POLLOUT, watched
        except OSError as error:
            raise _lost(rank, error) from None


def _receive(rank: int, connection: socket.socket, into: memoryview, watched: dict[int, socket.socket]) -> _Waits:
    while into:
        try:
            if not (count := connection.recv_into(into)):
                raise _lost(rank, _CLOSED)
            into = into[count:]
        except BlockingIOError:
            yield connection, select.POLLIN, watched
        except OSError as error:
            raise _lost(rank, error) from None


def _poll(awaited: socket.socket, event: int, watched: dict[int, socket.socket], timeout_s: float) -> bool:
    """Whether `awaited` has had its event, or has closed. Raises PeerError if one of the `watched` has closed."""
    poller = select.poll()
    for connection in watched.values():
        poller.register(connection, _HUNG_UP)
    poller.register(awaited, event | _HUNG_UP)
    ready = dict(poller.poll(max(timeout_s, 0) * 1000))
    for rank, connection in watched.items():
        if ready.get(connection.fileno(), 0) & ~event:
            raise _lost(rank, _CLOSED)
    return bool(ready)


def _lost(rank: int, why: object) -> PeerError:
    return PeerError(f"lost rank {rank}: {why}")
