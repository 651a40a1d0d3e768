"""An NCCL process group that can be abandoned.

Stream rules: NCCL starts an operation after the work already queued on the launching thread's current
stream, and an operation counts as finished only once the host has seen its end. So its tensor may then
be used on any stream, and nothing queued on the user's streams ever waits for a dead peer.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from lighthouse_client.training.collectives.backend import BACKSTOP, Backend, Operation, describe
from lighthouse_client.training.collectives.rendezvous import RendezvousClient, RendezvousStore

# ProcessGroupNCCL reads these in its constructor, and has no options for them.
_NCCL_SETTINGS = {
    # Without a watchdog thread, which would end the process when a peer fails.
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
}
_environment_lock = threading.Lock()


class NcclBackend(Backend):
    def __init__(self, client: RendezvousClient, name: str, rank: int, size: int, device: torch.device) -> None:
        self._client = client
        self._store = RendezvousStore(client, name)
        self._name, self._rank, self._size, self._device = name, rank, size, device
        self._group: Any = None
        self._releasing = threading.Event()
        self._release_lock = threading.Lock()

    def connect(self, on_all_present: Callable[[], None]) -> None:
        torch.cuda.set_device(self._device)
        # Rank 0 hands out NCCL's id only when all are here, so the open-ended wait is in the rendezvous.
        if self._rank == 0:
            self._store.wait([f"present/{rank}" for rank in range(1, self._size)])
        else:
            self._store.set(f"present/{self._rank}", b"")
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options.config.blocking = 0
        options._timeout = BACKSTOP
        options.group_name = self._name
        options.global_ranks_in_group = list(range(self._size))
        with _environment(_NCCL_SETTINGS):
            self._group = nccl(self._store, self._rank, self._size, options)
        # Messages then share this communicator, instead of making one for each pair of ranks.
        self._group.eager_connect_single_device(self._device)
        on_all_present()
        # NCCL opens its connections in the first collective.
        with torch.cuda.stream(torch.cuda.Stream(self._device)):
            first = self.all_reduce(torch.zeros(1, device=self._device))
            while not first.wait(0.01):
                pass
        if first.error is not None:
            raise RuntimeError(first.error)

    def interrupt_connect(self) -> None:
        self._releasing.set()
        with contextlib.suppress(RuntimeError):  # no thread can be started at exit
            threading.Thread(target=self.release, name="lighthouse-nccl-abort", daemon=True).start()

    def all_reduce(self, tensor: torch.Tensor) -> Operation:
        options = dist.AllreduceOptions()
        options.asyncOp = True
        return _Kernel(self._group.allreduce([tensor], options), tensor, self._releasing)

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation:
        return _Kernel(self._group.send([tensor], peer, tag), tensor, self._releasing)

    def recv(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation:
        return _Kernel(self._group.recv([tensor], peer, tag), tensor, self._releasing)

    def release(self) -> None:
        self._releasing.set()
        # The keeper aborts again after an interrupted connect, in case the communicator came into being later.
        with self._release_lock, contextlib.suppress(RuntimeError):
            if self._group is not None:
                self._group.abort()

    def destroy(self) -> None:
        with self._release_lock:
            self._group = None


class _Kernel(Operation):
    # Like CUDA's own synchronization, a wait spins. Only one that has long lost its hurry naps.
    _SPIN_S = 1.0

    def __init__(self, work: dist.Work, tensor: torch.Tensor, releasing: threading.Event) -> None:
        self._held: tuple[dist.Work, torch.Tensor] | None = (work, tensor)
        self._releasing = releasing
        self._started = time.monotonic()
        self._lock = threading.Lock()

    def wait(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not self._poll() and (now := time.monotonic()) < deadline:
            time.sleep(0 if now < self._started + self._SPIN_S else 0.001)
        return self.finished

    def _poll(self) -> bool:
        with self._lock:
            if self.finished or self._held is None:
                return self.finished
            work = self._held[0]
            try:
                if not self._releasing.is_set():
                    if not work.is_completed():
                        return False
                    # Raises NCCL's error, if that is what ended the operation.
                    work.wait()
            except RuntimeError as error:
                self.error = f"NCCL failed: {describe(error)}"
            # An aborted kernel ends as if it had succeeded.
            if self.error is None and self._releasing.is_set():
                self.error = "NCCL was aborted"
            self.finished = True
            return True

    def drop(self) -> None:
        self._held = None


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    with _environment_lock:
        before = {name: os.environ.get(name) for name in settings}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
