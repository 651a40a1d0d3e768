"""A gloo process group that can be abandoned at any moment.

gloo has no working abort, so this file leans on three things that it does do:

- When a wait for a message times out, it closes every connection of the group. `release` provokes that.
- When a connection closes, it fails the messages that have not started, but forgets one that is half
  transferred. So nothing here waits for a payload, only for an empty message that follows it.
  An all-reduce cannot be guarded so: cut at such a moment, it keeps its group's threads until the backstop.
- A member that is connecting accepts whoever names the right pair. `interrupt_connect` names them all.
"""

import contextlib
import ctypes
import mmap
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lighthouse_client.net import forks
from lighthouse_client.training.collectives.backend import BACKSTOP, CONNECT_TIMEOUT_S, Backend, Operation, describe
from lighthouse_client.training.collectives.rendezvous import RendezvousClient, RendezvousStore
from lighthouse_client.training.errors import PeerError

_UNANSWERED_TAG = 2**31 - 1
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


class GlooBackend(Backend):
    def __init__(
        self, client: RendezvousClient, name: str, rank: int, size: int, host: str, on_error: Callable[[str], None]
    ) -> None:
        self._client = client
        self._rank, self._size, self._host = rank, size, host
        self._on_error = on_error
        self._store = _ObservedStore(client, name, rank, size)
        self._group: Any = None
        self._options = dist.AllreduceOptions()
        self._options.timeout = BACKSTOP
        self._lock = threading.Lock()
        self._lanes: dict[tuple[int, int], deque[_Message]] = {}
        self._lane_threads: list[threading.Thread] = []
        self._stand_ins: list[socket.socket] = []
        # gloo drops a send whose handle is gone, and waiting for one could block for ever. A receipt is
        # written at once unless the socket is full, so keeping the latest ones is enough.
        self._receipts: deque[dist.Work] = deque(maxlen=4096)

    def connect(self, on_all_present: Callable[[], None]) -> None:
        self._store.on_all_present = on_all_present
        forks.hide_library_sockets(self, self._store.listeners)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        # Later than the group's own deadline, since an interrupted connect ends more quietly.
        options._timeout = timedelta(seconds=CONNECT_TIMEOUT_S + 10)
        options._devices = [gloo.create_device(hostname=self._host, lazy_init=False)]
        try:
            self._group = gloo(self._store, self._rank, self._size, options)
        finally:
            # After a failure the device must not go on accepting connections for pairs that are gone.
            self._store.own_card = None
            options._devices = []
            self._client.close()
        self._group._set_default_timeout(BACKSTOP)

    def interrupt_connect(self) -> None:
        if (card := self._store.stop()) is None:
            return
        with self._lock, contextlib.suppress(OSError):
            for number in card.pair_numbers if self._store.own_card else ():
                # Left open for now: gloo logs an error about a connection that closes while it is connecting.
                self._stand_ins.append(socket.create_connection(card.listener, timeout=0.1))
                self._stand_ins[-1].sendall(struct.pack("n", number))

    def all_reduce(self, tensor: torch.Tensor, provisional: bool) -> Operation:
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
        for peer in range(self._size):
            if peer != self._rank:
                try:
                    self._group.recv([_NOTHING], peer, _UNANSWERED_TAG).wait(timedelta(milliseconds=1))
                except RuntimeError as error:
                    if "Timed out waiting 1ms" in str(error):
                        return

    def destroy(self) -> None:
        for thread in self._lane_threads:
            thread.join()
        self._receipts.clear()
        self._group = None
        with self._lock:
            for stand_in in self._stand_ins:
                stand_in.close()
        self._store.on_all_present = None
        forks.stop_hiding(self)

    def _watch(self, message: "_Message", peer: int, slot: int) -> Operation:
        """gloo tells only a blocked thread that a message has ended, so each sequence of them gets one."""
        with self._lock:
            if (peer, slot) not in self._lanes:
                thread = threading.Thread(target=self._follow, args=(peer, slot), name="lighthouse-p2p", daemon=True)
                thread.start()
                self._lane_threads = [*filter(threading.Thread.is_alive, self._lane_threads), thread]
                self._lanes[peer, slot] = deque()
            self._lanes[peer, slot].append(message)
        return message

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
                message.error = f"lost rank {peer}: {describe(error)}"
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
        if storage.resizable() and torch._C._storage_Use_Count(storage._cdata) <= 2:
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


@dataclass(frozen=True)
class _Card:
    """What a gloo member publishes about itself."""

    listener: forks.Endpoint
    pair_numbers: tuple[int, ...]

    @classmethod
    def parse(cls, value: bytes) -> "_Card | None":
        """Read a sized host name, a sized sockaddr and a number for each pair. None if the layout is another."""
        word = struct.calcsize("N")
        try:
            (name_bytes,) = struct.unpack_from("N", value)
            (address_bytes,) = struct.unpack_from("N", value, word + name_bytes)
            start = 2 * word + name_bytes
            (family,) = struct.unpack_from("H", value, start)
            (port,) = struct.unpack_from("!H", value, start + 2)
            first, last = {socket.AF_INET: (4, 8), socket.AF_INET6: (8, 24)}[family]
            host = socket.inet_ntop(family, value[start + first : start + last])
            numbers = tuple(number for (number,) in struct.iter_unpack("n", value[start + address_bytes :]))
        except (struct.error, KeyError, ValueError, OverflowError):
            return None
        return cls((host, port), numbers)


class _ObservedStore(RendezvousStore):
    """Learns the members' listeners from what gloo exchanges."""

    def __init__(self, client: RendezvousClient, prefix: str, rank: int, size: int) -> None:
        super().__init__(client, prefix)
        self.listeners: list[forks.Endpoint] = []
        self.own_card: _Card | None = None
        self.on_all_present: Callable[[], None] | None = None
        self._rank = rank
        self._absent = set(range(size))
        self._stopped = False
        self._lock = threading.Lock()

    def set(self, key: str, value: str | bytes) -> None:
        if isinstance(value, bytes):
            self._observe(key, value)
        super().set(key, value)

    def get(self, key: str) -> bytes:
        value = super().get(key)
        self._observe(key, value)
        return value

    def stop(self) -> _Card | None:
        """Fail gloo's next call. If it needs no more answers, return this member's card instead."""
        with self._lock:
            self._stopped = bool(self._absent)
            return None if self._stopped else self.own_card

    def _observe(self, key: str, value: bytes) -> None:
        member = key.rpartition("/")[2]
        with self._lock:
            if self._stopped:
                raise PeerError("aborted")
            if not member.isdecimal() or int(member) not in self._absent:
                return
            self._absent.remove(int(member))
            if (card := _Card.parse(value)) is not None:
                self.listeners.append(card.listener)
                if int(member) == self._rank:
                    self.own_card = card
            if not self._absent and self.on_all_present is not None:
                self.on_all_present()
