"""What a group needs of gloo or NCCL."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta

import torch

BACKSTOP = timedelta(hours=6)
"""The libraries insist on a timeout. It is the lighthouse that decides when a peer is gone."""

CONNECT_TIMEOUT_S = 30.0
"""For connecting, once every member has turned up."""


class Operation(ABC):
    """One collective or message. It holds its tensor for as long as the library may touch it."""

    finished = False
    error: str | None = None
    """Text, because an exception's traceback would keep the library's threads and sockets alive."""

    @abstractmethod
    def wait(self, timeout_s: float) -> bool:
        """Wait at most this long, and return `finished`. Several threads may wait at once."""

    @abstractmethod
    def drop(self) -> None:
        """Let go of the library's objects and the tensor."""

    def shed_memory(self) -> None:  # noqa: B027
        """The operation is stuck in a released group. Give back whatever memory can be had."""


class Backend(ABC):
    """Its life is connect, operations, release, destroy. All but the operations run on the group's own thread."""

    @abstractmethod
    def connect(self, on_all_present: Callable[[], None]) -> None: ...

    @abstractmethod
    def interrupt_connect(self) -> None:
        """From another thread, once the rendezvous is aborted: make `connect` end soon."""

    @abstractmethod
    def all_reduce(self, tensor: torch.Tensor) -> Operation: ...

    @abstractmethod
    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation: ...

    @abstractmethod
    def recv(self, tensor: torch.Tensor, peer: int, tag: int) -> Operation: ...

    @abstractmethod
    def release(self) -> None:
        """Close the connections, so that operations fail here and at the peers, and no more bytes move."""

    @abstractmethod
    def destroy(self) -> None:
        """Free everything. No operation is unfinished."""


def describe(error: BaseException) -> str:
    """The gist of a library's error, without its source location and its advice."""
    first_line = str(error).strip().partition("\n")[0]
    gist = re.sub(r"\[[^\]]*\.(?:cc|cpp|h):\d+\] ", "", first_line).partition(". This is typically")[0]
    return gist or type(error).__name__
