"""gloo for tensors on a GPU, through pinned host memory.

A launch only records a CUDA event, so a backward hook never waits. The launcher thread takes the operations in
order: it waits for the event, copies the tensor to the host and hands the copy to gloo. Whoever waits for an
operation copies its result back, while later operations are still on the network.

gloo never sees the device's memory. So a failed operation leaves its tensor as it was.
"""

import threading
from collections.abc import Callable

import torch

from lighthouse_client.training.collectives.backend import Backend, Launcher, Operation, describe
from lighthouse_client.training.collectives.gpu import Gpu


class StagedBackend(Backend):
    def __init__(self, gloo: Backend, gpu: Gpu, on_error: Callable[[str], None]) -> None:
        self._gloo = gloo
        self._gpu = gpu
        self._launcher = Launcher(on_error)
        self._launcher.submit(gpu.adopt_thread)
        # Held while gloo is handed an operation, and while a result is copied back: `release` ends both.
        self._in_use = threading.Lock()

    def connect(self, on_all_present: Callable[[], None]) -> None:
        self._gloo.connect(on_all_present)

    def interrupt_connect(self) -> None:
        self._gloo.interrupt_connect()

    def all_reduce(self, tensor: torch.Tensor, provisional: bool) -> Operation:
        return self._stage(tensor, lambda host: self._gloo.all_reduce(host, provisional), reads=True, writes=True)

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation:
        return self._stage(tensor, lambda host: self._gloo.send(host, peer, tag), reads=True, writes=False)

    def recv(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation:
        return self._stage(tensor, lambda host: self._gloo.recv(host, peer, tag), reads=False, writes=True)

    def release(self) -> None:
        self._launcher.stop()
        with self._in_use:
            self._gloo.release()

    def destroy(self) -> None:
        self._launcher.join()
        self._gloo.destroy()
        self._gpu.close()

    def _stage(
        self, tensor: torch.Tensor, start: Callable[[torch.Tensor], Operation], *, reads: bool, writes: bool
    ) -> Operation:
        if not tensor.is_contiguous():
            raise ValueError("a tensor must be contiguous")
        operation, ready = _Staged(self, tensor.detach(), writes), self._gpu.mark()

        def launch() -> None:
            if (on_device := operation.tensor) is None:
                return
            host = self._gpu.pinned_like(on_device)
            ready.synchronize()
            if reads:
                self._gpu.copy(host, on_device)
            with self._in_use:
                if not self._launcher.stopped:
                    operation.on_host = (start(host), host)
                    operation.launched.set()

        self._launcher.submit(launch)
        return operation


class _Staged(Operation):
    def __init__(self, backend: StagedBackend, tensor: torch.Tensor, writes: bool) -> None:
        self.tensor: torch.Tensor | None = tensor
        self.on_host: tuple[Operation, torch.Tensor] | None = None
        self.launched = threading.Event()
        self._backend = backend
        self._writes = writes

    def wait(self, timeout_s: float) -> bool:
        if self.finished:
            return True
        backend = self._backend
        if not self.launched.wait(timeout_s) and not backend._launcher.stopped:
            return False
        if (on_host := self.on_host) is not None and not on_host[0].wait(timeout_s):
            return False
        with backend._in_use:
            if not self.finished and self.on_host is on_host:
                self.error = self._copy_back()
                self.finished = True
        return self.finished

    def glance(self) -> bool:
        # A result is left for its waiter to copy back, since the keeper must not block on the GPU.
        if (on_host := self.on_host) is not None and on_host[0].wait(0) and on_host[0].error is not None:
            self.error, self.finished = on_host[0].error, True
        return self.finished

    def drop(self) -> None:
        if (on_host := self.on_host) is not None:
            on_host[0].drop()
        self.tensor = self.on_host = None

    def shed_memory(self) -> None:
        # Pinned pages cannot be discarded, so gloo keeps the host's copy for as long as it is stuck.
        self.tensor = None
        if self.wait(0):
            self.drop()

    def _copy_back(self) -> str | None:
        """Return the operation's error, if any."""
        on_host, tensor = self.on_host, self.tensor
        if on_host is None or tensor is None or self._backend._launcher.stopped:
            return "the operation was aborted"
        if on_host[0].error is None and self._writes:
            try:
                self._backend._gpu.copy(tensor, on_host[1])
            except RuntimeError as error:
                return describe(error)
        return on_host[0].error
