"""Real processes that a test tells what to run, for the tests of groups and transports."""

import itertools
import os
import signal
import time
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.rendezvous import RendezvousServer
from tests.support import fork

HOST = "127.0.0.1"
PATIENCE_S = 60
_names = itertools.count()


class Member:
    """Runs `function(own, *args)` on request. `own` is a namespace that lasts as long as the process."""

    def __init__(self, log: os.PathLike[str] | None = None) -> None:
        self._pipe, theirs = fork.context.Pipe()
        self.process = fork.start(_obey, theirs, log=log)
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
    def __init__(self, host: str = HOST) -> None:
        self.host = host
        self.server = RendezvousServer(host)
        self._members: list[Member] = []
        self._groups: list[Group] = []

    def member(self, log: os.PathLike[str] | None = None) -> Member:
        self._members.append(Member(log))
        return self._members[-1]

    def form(self, *others: Member, device: str = "cpu") -> Group:
        """Connect a group in which this process is rank 0 and `others` follow. Theirs is `own.group`."""
        group = self.invite(*others, device=device)
        group.connect()
        for member in others:
            member.result()
        return group

    def invite(self, *others: Member, absent: int = 0, device: str = "cpu") -> Group:
        """Have `others` start to connect, and return rank 0's group, which is not connected yet."""
        name, size = f"group-{next(_names)}", 1 + len(others) + absent
        for rank, member in enumerate(others, 1):
            member.begin(join, self.server.address, name, rank, size, self.host, device)
        self._groups = [group for group in self._groups if group.failure is None]
        self._groups.append(Group(self.server.address, name, 0, size, host=self.host, device=torch.device(device, 0)))
        return self._groups[-1]

    def close(self) -> None:
        for group in self._groups:
            group.close()
        for member in self._members:
            member.kill()
        self.server.close()


@contextmanager
def running_cluster(host: str = HOST) -> Iterator[Cluster]:
    cluster = Cluster(host)
    try:
        yield cluster
    finally:
        cluster.close()


def join(own: Any, address: str, name: str, rank: int, size: int, host: str, device: str) -> None:
    if hasattr(own, "group"):
        own.group.close()
    own.group = Group(address, name, rank, size, host=host, device=torch.device(device, rank))
    own.group.connect()


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def _obey(pipe: Any) -> None:
    own = types.SimpleNamespace(report=pipe.send)
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(function(own, *args))
        except Exception as error:
            pipe.send(error)
