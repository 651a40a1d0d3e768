"""A gloo process group that can be abandoned at any moment.

gloo has no working abort, so this file leans on three things that it does do:

- When a wait for a message times out, it closes every connection of the group. `release` provokes that.
- When a connection closes, it fails the messages that have not started, but forgets one that is half
  transferred. So nothing here waits for a payload, only for an empty message that follows it.
  An all-reduce cannot be guarded so: cut at such a moment, it keeps its group's threads until the backstop.
- A member that is connecting accepts whoever names the right pair. `interrupt_connect` names them all.

That listener asks for no secret. So it is opened only once all members have come, and sealed once they are connected.
"""

import contextlib
import ctypes
import functools
import mmap
import queue
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store

from lighthouse_client.connection import logger
from lighthouse_client.net import forks
from lighthouse_client.net.sealing import seal
from lighthouse_client.training.collectives.backend import (
    BACKSTOP,
    CONNECT_TIMEOUT_S,
    Operation,
    describe,
    torch_internals,
)
from lighthouse_client.training.collectives.gloo_store import GlooStore, address_key
from lighthouse_client.training.collectives.rendezvous import RendezvousClient

RING_ONLY_FROM = 8
"""Smaller groups connect every pair. Larger ones can only sum."""

_UNANSWERED_TAG = 2**31 - 1  # A message with tag t uses 2t, and its receipt 2t + 1.
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


@functools.cache
def check_gloo(host: str) -> None:
    """Raise ConfigurationError now if no group could be made later."""
    with torch_internals("gloo"):
        _make(HashStore(), 0, 1, host, lazy=False)._set_default_timeout(BACKSTOP)


@functools.cache
def _warn_of_open_listener(why: str) -> None:
    logger.warning("gloo's port cannot be closed to strangers on this system, so guard it with a firewall: %s", why)


def _make(store: Store, rank: int, size: int, host: str, *, lazy: bool) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timedelta(seconds=CONNECT_TIMEOUT_S)
    options._devices = [gloo.create_device(hostname=host, lazy_init=lazy)]
    try:
        return gloo(store, rank, size, options)
    finally:
        options._devices = []  # After a failure the device must not go on accepting connections.


class GlooGroup:
    """`members` are the ranks by which errors name its members. All other ranks here are places among those."""

    def __init__(
        self,
        client: RendezvousClient,
        name: str,
        members: Sequence[int],
        rank: int,
        host: str,
        on_error: Callable[[str], None],
    ) -> None:
        self._client = client
        self._members, self._rank, self._host = members, rank, host
        self._on_error = on_error
        size = len(members)
        self._lazy = size >= RING_ONLY_FROM
        self._peers = sorted({(rank - 1) % size, (rank + 1) % size} if self._lazy else set(range(size)) - {rank})
        self._store = GlooStore(client, name, rank, self._peers)
        self._group: Any = None
        self._options = dist.AllreduceOptions()
        self._options.timeout = BACKSTOP
        self._lock = threading.Lock()
        self._lanes: dict[tuple[int, int], deque[_Message]] = {}
        self._new_lanes: queue.SimpleQueue[tuple[int, int] | None] = queue.SimpleQueue()  # None ends a thread.
        self._lane_threads: list[threading.Thread] = []
        self._stand_ins: list[socket.socket] = []
        # gloo drops a send whose handle is gone, and waiting for one could block for ever. A receipt is
        # written at once unless the socket is full, so keeping the latest ones is enough.
        self._receipts: deque[dist.Work] = deque(maxlen=4096)

    def connect(self) -> None:
        forks.hide_library_sockets(self, self._store.listeners)
        try:
            self._await_members()
            group = _make(self._store, self._rank, len(self._members), self._host, lazy=self._lazy)
            if self._lazy:
                self._connect_peers(group)
        finally:
            own, self._store.own_address = self._store.own_address, None
            self._client.close()
        if own is not None:
            try:
                seal(own.listener)
            except OSError as error:
                _warn_of_open_listener(error.strerror or "it was not found")
        group._set_default_timeout(BACKSTOP)
        self._group = group

    def interrupt_connect(self) -> None:
        """From another thread, once the rendezvous is aborted: make `connect` end soon."""
        if (address := self._store.stop()) is None:
            return
        with self._lock, contextlib.suppress(OSError):
            for number in (address.pair_numbers or self._peers) if self._store.own_address else ():
                # Left open for now: gloo logs an error about a connection that closes while it is connecting.
                self._stand_ins.append(socket.create_connection(address.listener, timeout=0.1))
                self._stand_ins[-1].sendall(struct.pack("n", number))

    def all_reduce(self, tensor: torch.Tensor) -> Operation:
        # An alias of its own, by which the operation can tell when it is the memory's last user.
        alias = tensor.detach()
        return _Collective(self._group.allreduce([alias], self._options), alias)

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation:
        receipt = self._group.recv([_NOTHING], peer, 2 * tag + 1)
        works = [self._group.send([part], peer, 2 * tag) for part in (tensor, _NOTHING)]
        return self._watch(_Message([*works, receipt], tensor, receipt_tag=None), peer, 2 * tag + 1)

    def recv(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation:
        works = [self._group.recv([part], peer, 2 * tag) for part in (tensor, _NOTHING)]
        return self._watch(_Message(works, tensor, receipt_tag=2 * tag + 1), peer, 2 * tag)

    def release(self) -> None:
        if self._group is None:
            return
        # A connection that is closed already fails without a timeout, so try until one times out.
        for peer in self._peers:
            try:
                self._group.recv([_NOTHING], peer, _UNANSWERED_TAG).wait(timedelta(milliseconds=1))
            except RuntimeError as error:
                if "Timed out waiting 1ms" in str(error):
                    return

    def destroy(self) -> None:
        for _ in self._lane_threads:
            self._new_lanes.put(None)
        for thread in self._lane_threads:
            thread.join()
        self._receipts.clear()
        self._group = None
        with self._lock:
            for stand_in in self._stand_ins:
                stand_in.close()
        forks.stop_hiding(self)

    def _await_members(self) -> None:
        """The open-ended wait for an absent member is here, in the rendezvous."""
        if self._rank:
            self._store.set(f"present-{self._rank}", b"")
            self._store.wait(["all-present"])
        else:
            self._store.wait([f"present-{rank}" for rank in range(1, len(self._members))])
            self._store.set("all-present", b"")

    def _connect_peers(self, group: Any) -> None:
        """Open now each connection that a lazy group will use. Later, an abort could not safely interrupt it."""
        # Until it has the peers' addresses, `interrupt_connect` knows that gloo is not dialling.
        self._store.wait(list(map(address_key, self._peers)))
        for peer in self._peers:  # All go in the order of rank, so no two wait for each other.
            group.recv([_NOTHING], peer, _UNANSWERED_TAG)

    def _watch(self, message: "_Message", peer: int, slot: int) -> Operation:
        """gloo tells only a blocked thread that a message has ended, so each sequence of them gets one."""
        with self._lock:
            if (peer, slot) not in self._lanes:
                if len(self._lane_threads) == len(self._lanes):  # Every thread has a lane.
                    thread = threading.Thread(target=self._follow_lanes, name="lighthouse-p2p", daemon=True)
                    thread.start()
                    self._lane_threads.append(thread)
                self._lanes[peer, slot] = deque()
                self._new_lanes.put((peer, slot))
            self._lanes[peer, slot].append(message)
        return message

    def _follow_lanes(self) -> None:
        """A thread serves lane after lane, since torch never frees what it keeps for each thread that has waited."""
        while (lane := self._new_lanes.get()) is not None:
            self._follow(*lane)

    def _follow(self, peer: int, slot: int) -> None:
        while True:
            with self._lock:
                if not self._lanes[peer, slot]:
                    del self._lanes[peer, slot]
                    return
                message = self._lanes[peer, slot].popleft()
            try:
                message.works[-1].wait(BACKSTOP)
                if message.receipt_tag is not None:
                    self._receipts.append(self._group.send([_NOTHING], peer, message.receipt_tag))
            except RuntimeError as error:
                message.error = f"lost rank {self._members[peer]}: {describe(error)}"
                self._on_error(message.error)
            message.finish()


class _Collective(Operation):
    def __init__(self, work: dist.Work, tensor: torch.Tensor) -> None:
        self._held: tuple[dist.Work, torch.Tensor] | None = (work, tensor)

    def wait(self, timeout_s: float) -> bool:
        if self.finished or (held := self._held) is None:
            return self.finished
        work = held[0]
        if timeout_s > 0:
            # A timeout leaves a collective running, and raises the same type as a failure does.
            with contextlib.suppress(RuntimeError):
                self.finished = work.wait(timedelta(seconds=max(timeout_s, 0.001)))
        if not self.finished and work.is_completed():
            try:
                work.wait()
            except RuntimeError as error:
                self.error = f"all-reduce failed: {describe(error)}"
            self.finished = True
        return self.finished

    def drop(self) -> None:
        self._held = None

    def shed_memory(self) -> None:
        if (held := self._held) is None or not held[1].is_cpu:
            return
        storage = held[1].untyped_storage()
        # The two users are the alias and `storage`.
        count_users = getattr(torch._C, "_storage_Use_Count", None)
        if count_users is not None and storage.resizable() and count_users(storage._cdata) <= 2:
            # Freeing would be unsafe if gloo woke after all. Discarded pages just read as zeros.
            start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
            size = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if size > 0:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


class _Message(Operation):
    """The last of `works` is an empty message whose arrival shows that the payload is through."""

    def __init__(self, works: list[dist.Work], tensor: torch.Tensor, *, receipt_tag: int | None) -> None:
        self.works = works
        self.receipt_tag = receipt_tag
        self._tensor: torch.Tensor | None = tensor
        self._ended = threading.Event()

    def finish(self) -> None:
        self.finished = True
        self._ended.set()

    def wait(self, timeout_s: float) -> bool:
        return self.finished or (timeout_s > 0 and self._ended.wait(timeout_s))

    def drop(self) -> None:
        self.works = []
        self._tensor = None
