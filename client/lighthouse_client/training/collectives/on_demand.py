"""The backend for tensors in host memory. It connects only the members that an operation needs, when it needs them.

- A new group costs each member one connection, for the tree that carries small sums.
- The first large sum makes a gloo group of all members. In a large one, each connects only to its two neighbours.
- The first message between two members makes a gloo group of those two. gloo could add the connection to the group of
  all, but a launch would block on it, and it can end the process if it completes after an abort.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence

import torch

from lighthouse_client.net.sockets import Dialer, allow_open_files
from lighthouse_client.training.collectives.backend import Backend, Launcher, Operation
from lighthouse_client.training.collectives.gloo import GlooGroup, check_gloo
from lighthouse_client.training.collectives.rendezvous import RendezvousClient
from lighthouse_client.training.collectives.small_sums import SmallSums
from lighthouse_client.training.errors import PeerError

_FILES_PER_PEER = 8  # A gloo group of two takes five, and the rendezvous up to three.
_FILES_FOR_THE_SCRIPT = 1000


class OnDemandBackend(Backend):
    def __init__(
        self, client: RendezvousClient, name: str, rank: int, size: int, host: str, on_error: Callable[[str], None]
    ) -> None:
        self.store = client.ticket
        self.rank, self.host, self.on_error = rank, host, on_error
        self.small_sums = SmallSums(client, name, rank, size, host)
        self._name, self._size = name, size
        self._parts: dict[int | None, _Part] = {}  # By peer. None is the group of all.
        self._released = False
        self._lock = threading.Lock()

    def connect(self, on_all_present: Callable[[], None]) -> None:
        check_gloo(self.host)
        allow_open_files(_FILES_FOR_THE_SCRIPT + _FILES_PER_PEER * self._size)  # A heal's source meets every healer.
        self.small_sums.connect()

    def interrupt_connect(self) -> None:
        self.small_sums.interrupt()

    def all_reduce(self, tensor: torch.Tensor, provisional: bool) -> Operation:
        # A provisional sum runs while its caller does other work, which takes gloo's threads.
        if not provisional and self.small_sums.takes(tensor):
            return self.small_sums.all_reduce(tensor)
        return self._part(None).launch(tensor, lambda gloo, each: gloo.all_reduce(each))

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation:
        return self._part(peer).launch(tensor, lambda gloo, each: gloo.send(each, int(peer > self.rank), tag))

    def recv(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation:
        return self._part(peer).launch(tensor, lambda gloo, each: gloo.recv(each, int(peer > self.rank), tag))

    def release(self) -> None:
        with self._lock:
            self._released = True
        self.small_sums.release()
        for part in self._parts.values():
            part.release()

    def destroy(self) -> None:
        while self._parts:
            self._parts.popitem()[1].destroy()

    def _part(self, peer: int | None) -> "_Part":
        with self._lock:
            if self._released:
                raise PeerError("aborted")
            if peer not in self._parts:
                members = range(self._size) if peer is None else sorted((self.rank, peer))
                label = "all" if peer is None else "pair-{}-{}".format(*members)
                self._parts[peer] = _Part(self, f"{self._name}/{label}", members)
            return self._parts[peer]


class _Part:
    """A gloo group of some members. It connects once all of them have started an operation in it."""

    def __init__(self, whole: OnDemandBackend, name: str, members: Sequence[int]) -> None:
        place = members.index(whole.rank)
        self._next = members[(place + 1) % len(members)]
        self._small_sums = whole.small_sums
        self._on_error = whole.on_error
        self._client = RendezvousClient(whole.store)
        self._gloo = GlooGroup(self._client, name, members, place, whole.host, whole.on_error)
        self._launcher = Launcher(whole.on_error)
        self._launcher.submit(self._connect)

    def launch(self, tensor: torch.Tensor, start: Callable[[GlooGroup, torch.Tensor], Operation]) -> Operation:
        if self._launcher.idle and not self._launcher.stopped:
            return start(self._gloo, tensor)
        return _Queued(self._launcher, tensor, lambda each: start(self._gloo, each))

    def release(self) -> None:
        self._launcher.stop()
        self._client.abort()
        self._gloo.interrupt_connect()
        self._gloo.release()

    def destroy(self) -> None:
        self._launcher.join()
        self._gloo.destroy()

    def _connect(self) -> None:
        ticket = self._small_sums.ticket_of(self._next, self._client, 0)
        watch = None if ticket is None else Dialer(ticket)
        if watch is not None:  # Without it, only the lighthouse tells of that member's death.
            threading.Thread(target=self._watch_next, args=(watch,), name="lighthouse-p2p", daemon=True).start()
        try:
            self._gloo.connect()
        finally:
            if watch is not None:
                watch.abort()
        if self._launcher.stopped:  # The release may have come too early to find the connections.
            self._gloo.release()

    def _watch_next(self, watch: Dialer) -> None:
        """Notice a member that goes before it has connected. Its listener holds a silent connection until then."""
        with contextlib.suppress(OSError):
            watch.connection().recv(1)
        watch.disconnect()
        if not watch.aborted:
            self._on_error(f"lost rank {self._next}: it left the group")


class _Queued(Operation):
    """An operation that is started once its group has connected."""

    def __init__(self, launcher: Launcher, tensor: torch.Tensor, start: Callable[[torch.Tensor], Operation]) -> None:
        self._launcher = launcher
        self._tensor: torch.Tensor | None = tensor
        self._inner: Operation | None = None
        self._started = threading.Event()
        launcher.submit(lambda: self._run(start))

    def wait(self, timeout_s: float) -> bool:
        if self.finished:
            return True
        abandoned = self._launcher.ended
        if self._started.wait(timeout_s) and (inner := self._inner) is not None:
            if inner.wait(timeout_s):
                self.error, self.finished = inner.error, True
        elif abandoned:
            self.error, self.finished = "the operation was aborted", True
        return self.finished

    def drop(self) -> None:
        self._tensor = None
        if self._inner is not None:
            self._inner.drop()

    def shed_memory(self) -> None:
        if self._inner is not None:
            self._inner.shed_memory()

    def _run(self, start: Callable[[torch.Tensor], Operation]) -> None:
        assert self._tensor is not None
        self._inner, self._tensor = start(self._tensor), None
        self._started.set()
