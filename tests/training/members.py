"""Real processes that a test tells what to run, for the tests of groups and transports."""

import itertools
import os
import signal
import tempfile
import threading
import time
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any
from unittest import mock

import psutil
import pytest
import torch

from lighthouse_client.net.handshake import Ticket
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.rendezvous import RendezvousServer
from tests.support import fork
from tests.training import gpu_model

HOST = "127.0.0.1"
PATIENCE_S = 60
SMALL, LARGE = 100, 200_000  # Sums of so many floats go over the tree, and over gloo.
needs_gpu = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="needs a GPU")
ON_GPU = [pytest.param(kind, marks=[pytest.mark.gpu, needs_gpu]) for kind in ("cuda-gloo", "cuda-nccl")]
_names = itertools.count()


class Member:
    """Runs `function(own, *args)` on request. `own` is a namespace that lasts as long as the process."""

    def __init__(self, log: os.PathLike[str] | None = None, kind: str = "cpu") -> None:
        self._pipe, theirs = fork.context.Pipe()
        self.process = fork.start(_obey, theirs, kind, log=log)
        theirs.close()

    def begin(self, function: Callable[..., object], *args: object) -> None:
        self._pipe.send((function, args))

    def result(self) -> Any:
        """The next thing that the member returned or reported. What it raised is raised here."""
        assert self._pipe.poll(PATIENCE_S), "the member is stuck"
        outcome = self._pipe.recv()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def call(self, function: Callable[..., object], *args: object) -> Any:
        self.begin(function, *args)
        return self.result()

    def interrupt(self) -> None:
        """Abort its group, whatever it is doing, as a signal from the lighthouse would."""
        os.kill(self.process.pid, signal.SIGUSR2)

    def freeze(self) -> None:
        os.kill(self.process.pid, signal.SIGSTOP)
        self.wait_frozen()

    def wait_frozen(self) -> None:
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self._pipe.close()


class Cluster:
    """`kind` is "cpu", one of ON_GPU, or "nccl-model" or "staged-model" for those backends on gpu_model.py."""

    def __init__(self, host: str = HOST, kind: str = "cpu") -> None:
        self.host, self.kind = host, kind
        self.server = RendezvousServer(host)
        self.own = types.SimpleNamespace()
        self._members: list[Member] = []
        self._invited: tuple[Member, ...] = ()
        self._groups: list[Group] = []

    def member(self, log: os.PathLike[str] | None = None) -> Member:
        self._members.append(Member(log, self.kind))
        return self._members[-1]

    def form(self, *others: Member) -> Group:
        """Connect a group in which this process is rank 0 and `others` follow. Theirs is `own.group`."""
        group = self.invite(*others)
        group.connect()
        for member in others:
            member.result()
        return group

    def invite(self, *others: Member, absent: int = 0) -> Group:
        """Have `others` start to connect, and return rank 0's group, which is not connected yet."""
        name, size = f"group-{next(_names)}", 1 + len(others) + absent
        for rank, member in enumerate(others, 1):
            member.begin(join, self.server.ticket, name, rank, size, self.host, self.kind)
        self.own.group, self._invited = make_group(self.server.ticket, name, 0, size, self.host, self.kind), others
        self._groups = [*(group for group in self._groups if group.failure is None), self.own.group]
        return self.own.group

    def everyone(self, function: Callable[..., object]) -> list[Any]:
        """Run `function(own)` on all members of the latest group, and return the results in the order of rank."""
        for member in self._invited:
            member.begin(function)
        return [function(self.own), *(member.result() for member in self._invited)]

    def close(self) -> None:
        for group in self._groups:
            group.close()
        for member in self._members:
            member.kill()
        self.server.close()


@contextmanager
def running_cluster(host: str = HOST, kind: str = "cpu") -> Iterator[Cluster]:
    with ExitStack() as stack:
        if kind.endswith("-model"):
            directory = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            stack.enter_context(mock.patch.dict(os.environ, {gpu_model.DIRECTORY: directory}))
            stack.callback(wait_until, lambda: group_threads() == 0)
            stack.enter_context(gpu_model.installed())
        yield stack.enter_context(closing(Cluster(host, kind)))


def make_group(store: Ticket, name: str, rank: int, size: int, host: str, kind: str) -> Group:
    device = torch.device("cpu")
    if kind.startswith("cuda"):
        device = torch.device("cuda", rank % torch.cuda.device_count())
        if torch.cuda.device_count() < 3:
            os.environ.update(sharing_a_gpu())
    return Group(store, name, rank, size, host=host, device=device, backend="nccl" if "nccl" in kind else "gloo")


def sharing_a_gpu() -> dict[str, str]:
    """NCCL refuses two processes of one host on one GPU, so each poses as a host of its own."""
    return {"NCCL_HOSTID": f"process-{os.getpid()}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def join(own: Any, store: Ticket, name: str, rank: int, size: int, host: str, kind: str) -> None:
    if hasattr(own, "group"):
        own.group.close()
    own.group = make_group(store, name, rank, size, host, kind)
    own.group.connect()


def publish_early(cluster: Cluster, group: Group) -> None:
    """Members other than rank 0 then give gloo their addresses without waiting for the rest."""
    cluster.server.set(f"{group._name}/all/all-present", b"")


def reduce(own: Any, size: int = 4) -> float:
    tensor = torch.full((size,), own.group.rank + 1.0, device=own.group.device)
    own.group.all_reduce(tensor).wait()
    return tensor[-1].item()


def abort(own: Any) -> None:
    own.group.abort("told to")


def group_threads() -> int:
    names = ("lighthouse-group", "lighthouse-p2p", "lighthouse-launcher")
    return sum(thread.name in names for thread in threading.enumerate())


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def _obey(pipe: Any, kind: str) -> None:
    own = types.SimpleNamespace(report=pipe.send, stack=ExitStack())
    signal.signal(signal.SIGUSR2, lambda *_: own.group.abort("the quorum is broken"))
    if kind.endswith("-model"):
        own.stack.enter_context(gpu_model.installed())
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(function(own, *args))
        except Exception as error:
            pipe.send(error)
