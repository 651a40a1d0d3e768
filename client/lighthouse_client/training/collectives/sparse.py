"""gloo for a large group, whose cost of forming grows with its size and not with the square of it.

- A member connects to its neighbours in gloo's ring and in a binary tree, and to rank 0, where most heals start.
- A small sum goes up the tree and down again: two messages for each member, where the ring has four for each pair.
- Any other two members get a gloo group of their own with their first message. gloo could add the connection to the
  large group, but a launch would block on it, and it can end the process if it completes after an abort.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable

import torch

from lighthouse_client.net.address import join_address
from lighthouse_client.net.sockets import Dialer
from lighthouse_client.training.collectives.backend import BACKSTOP, Backend, Launcher, Operation
from lighthouse_client.training.collectives.gloo import GlooBackend
from lighthouse_client.training.collectives.gloo_store import MemberAddress, address_key
from lighthouse_client.training.collectives.rendezvous import RendezvousClient
from lighthouse_client.training.errors import PeerError

SPARSE_FROM = 8
"""Smaller groups connect every pair."""

_TREE_TAG = 2**30 - 2  # Above every tag that a group's user may give.
# The ring cuts a tensor into two pieces for each member. Below this, a piece costs more than its bytes do.
_TREE_BYTES_PER_MEMBER = 8 << 10


class SparseGlooBackend(Backend):
    def __init__(
        self, client: RendezvousClient, name: str, rank: int, size: int, host: str, on_error: Callable[[str], None]
    ) -> None:
        self._store_address = client.address
        self._name, self._rank, self._size, self._host = name, rank, size, host
        self._on_error = on_error
        self._parent = (rank - 1) // 2
        self._children = [child for child in (2 * rank + 1, 2 * rank + 2) if child < size]
        near = {0, self._parent, *self._children, (rank - 1) % size, (rank + 1) % size} if rank else set(range(size))
        self._near = near - {rank}
        self._gloo = GlooBackend(client, name, rank, size, host, on_error, peers=self._near)
        self._tree = Launcher(on_error)
        self._pairs: dict[int, _Pair] = {}
        self._lock = threading.Lock()

    def connect(self, on_all_present: Callable[[], None]) -> None:
        self._gloo.connect(on_all_present)

    def interrupt_connect(self) -> None:
        self._gloo.interrupt_connect()

    def all_reduce(self, tensor: torch.Tensor, provisional: bool) -> Operation:
        if tensor.nbytes > _TREE_BYTES_PER_MEMBER * self._size or not tensor.is_contiguous():
            return self._gloo.all_reduce(tensor, provisional)
        return _Queued(self._tree, tensor.detach(), self._sum_over_tree)

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation:
        if peer in self._near:
            return self._gloo.send(tensor, peer, tag)
        pair = self._pair_with(peer)
        return _Queued(pair.launcher, tensor, lambda each: pair.gloo.send(each, pair.other, tag))

    def recv(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation:
        if peer in self._near:
            return self._gloo.recv(tensor, peer, tag)
        pair = self._pair_with(peer)
        return _Queued(pair.launcher, tensor, lambda each: pair.gloo.recv(each, pair.other, tag))

    def release(self) -> None:
        with self._lock:
            self._tree.stop()
        self._gloo.release()
        for pair in self._pairs.values():
            pair.release()

    def destroy(self) -> None:
        self._tree.join()
        self._gloo.destroy()
        for pair in self._pairs.values():
            pair.destroy()

    def _sum_over_tree(self, tensor: torch.Tensor) -> None:
        """Rank 0's total goes to all, so all have the same bits."""
        gloo, shares = self._gloo, [torch.empty_like(tensor) for _ in self._children]
        _await(gloo.recv(share, child, _TREE_TAG) for share, child in zip(shares, self._children, strict=True))
        for share in shares:
            tensor.add_(share)
        if self._rank:
            _await([gloo.send(tensor, self._parent, _TREE_TAG)])
            _await([gloo.recv(tensor, self._parent, _TREE_TAG)])
        _await(gloo.send(tensor, child, _TREE_TAG) for child in self._children)

    def _pair_with(self, peer: int) -> "_Pair":
        with self._lock:
            if self._tree.stopped:
                raise PeerError("aborted")
            if peer not in self._pairs:
                self._pairs[peer] = _Pair(self._store_address, self._name, self._rank, peer, self._host, self._on_error)
            return self._pairs[peer]


class _Pair:
    """A group of two within a large one. It connects once both have started a message for the other."""

    def __init__(
        self, store_address: str, name: str, rank: int, peer: int, host: str, on_error: Callable[[str], None]
    ) -> None:
        def lost(why: str) -> None:
            on_error(f"lost rank {peer}: {why.removeprefix(f'lost rank {self.other}: ')}")

        self.other = int(peer > rank)
        self._client = RendezvousClient(store_address)
        self._peer_key = f"{name}/{address_key(peer)}"
        self._lost = lost
        pair_name = f"{name}/pair-{min(rank, peer)}-{max(rank, peer)}"
        self.gloo = GlooBackend(self._client, pair_name, 1 - self.other, 2, host, lost)
        self.launcher = Launcher(lost)
        self.launcher.submit(self._connect)

    def release(self) -> None:
        self.launcher.stop()
        self._client.abort()
        self.gloo.interrupt_connect()
        self.gloo.release()

    def destroy(self) -> None:
        self.launcher.join()
        self.gloo.destroy()

    def _connect(self) -> None:
        address = MemberAddress.parse(self._client.wait(self._peer_key, math.inf) or b"")
        with contextlib.ExitStack() as stack:
            if address is not None:
                watch = Dialer(join_address(*address.listener))
                stack.callback(watch.abort)
                threading.Thread(target=self._watch_peer, args=(watch,), name="lighthouse-p2p", daemon=True).start()
            self.gloo.connect(lambda: None)
        if self.launcher.stopped:  # The release may have come too early to find the connection.
            self.gloo.release()

    def _watch_peer(self, watch: Dialer) -> None:
        """Notice a peer that goes before it connects. Its listener in the large group holds a silent connection."""
        with contextlib.suppress(OSError):
            watch.connection().recv(1)
        watch.disconnect()
        if not watch.aborted:
            self._lost("it left the group")


class _Queued(Operation):
    """Runs `start` on a launcher. That returns the operation to follow, or None when it has done all the work."""

    def __init__(
        self, launcher: Launcher, tensor: torch.Tensor, start: Callable[[torch.Tensor], Operation | None]
    ) -> None:
        self._launcher = launcher
        self._tensor: torch.Tensor | None = tensor
        self._inner: Operation | None = None
        self._started = threading.Event()
        launcher.submit(lambda: self._run(start))

    def wait(self, timeout_s: float) -> bool:
        if self.finished:
            return True
        abandoned = self._launcher.ended
        if not self._started.wait(timeout_s):
            if abandoned:
                self.error, self.finished = "the operation was aborted", True
        elif (inner := self._inner) is None:
            self.finished = True
        elif inner.wait(timeout_s):
            self.error, self.finished = inner.error, True
        return self.finished

    def drop(self) -> None:
        self._tensor = None
        if self._inner is not None:
            self._inner.drop()

    def _run(self, start: Callable[[torch.Tensor], Operation | None]) -> None:
        assert self._tensor is not None
        self._inner = start(self._tensor)
        self._started.set()


def _await(operations: Iterable[Operation]) -> None:
    for operation in list(operations):
        if not operation.wait(BACKSTOP.total_seconds()) or operation.error is not None:
            raise PeerError(operation.error or "a peer never answered")
