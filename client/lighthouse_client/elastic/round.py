"""One round: the nodes of a quorum meet in a fresh store at the first of them, and stay until it is over."""

import contextlib
import ipaddress
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future

from torch._C._distributed_c10d import Store
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo, RendezvousTimeoutError

from lighthouse_client.elastic.link import RoundOverError, StoreLink, listen
from lighthouse_client.elastic.options import Options
from lighthouse_client.elastic.store import FINISHED_KEY, AgentStore
from lighthouse_client.errors import ConfigurationError
from lighthouse_client.messages import Quorum, Signal
from lighthouse_client.net.address import ENVIRONMENT_VARIABLE, join_address, split_address

_SCHEME = "torchrun://"
_PRESENT = "present/"
_PORT_KEY = "port"
_GONE = "gone/"
_GIVEN_UP_KEY = "given_up"
_LINGER_S = 5.0
_CHECKS_PER_S = 1000  # By all nodes together.
_NAMES_SHOWN = 8


def store_address(host: str, listener: socket.socket, node_id: str) -> str:
    return f"{_SCHEME}{join_address(host, listener.getsockname()[1])}/{node_id}"


class Round:
    """`signal` gives the lighthouse's latest word, and `members` asks it for the names of the seated nodes."""

    def __init__(
        self,
        quorum: Quorum,
        listener: socket.socket,
        options: Options,
        signal: Callable[[], Signal | None],
        members: Callable[[], set[str]],
    ) -> None:
        address = quorum.ranks[0].store_address
        if quorum.max_step or not address.startswith(_SCHEME):
            raise ConfigurationError("this job has replicas that are not torchrun nodes; give --rdzv-id its own name")
        self.quorum = quorum
        self._options = options
        self._signal = signal
        self._members = members
        self._address, _, self._first_node = address.removeprefix(_SCHEME).partition("/")
        self._host, self._port = split_address(self._address)
        self._first = quorum.replica_rank == 0
        own = listener.dup() if self._first else None
        self._link = StoreLink(self._host, self._port, own, options.read_timeout, self.ended)
        self._store = AgentStore(self._link, quorum.replica_world_size, options.read_timeout, self._blame)
        self._asked: tuple[Future[bool], bool] | None = None  # And whether a new round was wanted by then.
        self._ask_at = 0.0
        self._finishing = False  # A node has finished, and none has asked for a new round.
        self._may_restart = False  # The store has said otherwise since a new round was wanted.
        self._outlived = False  # The workers have gone on after the end of the round.

    @property
    def finished(self) -> bool:
        """Whether this node's workers have succeeded, in a round that the others can still finish."""
        return self._store.finished and (self._outlived or not self.ended())

    def ended(self) -> bool:
        signal = self._signal()
        return signal is not None and signal.ends(self.quorum.quorum_id)

    def meet(self, node_id: str) -> RendezvousInfo:
        """Wait until every node has reached the store. Raises RoundOverError if one of them goes meanwhile."""
        rank, size = self.quorum.replica_rank, self.quorum.replica_world_size
        deadline = time.monotonic() + self._options.read_timeout
        try:
            self._link.call(lambda store: store.set(f"{_PRESENT}{rank}", node_id), deadline)
            if self._first:
                keys, own_port = [f"{_PRESENT}{each}" for each in range(size)], str(self._workers_port())
                self._link.until(lambda store: store.check(keys), deadline)
                self._link.call(lambda store: store.set(_PORT_KEY, own_port), deadline)
            self._link.until(lambda store: store.check([_PORT_KEY]), deadline)
            port = int(self._link.call(lambda store: store.get(_PORT_KEY), deadline))
        except TimeoutError:
            raise RendezvousTimeoutError(self._blame(_PRESENT)) from None
        return RendezvousInfo(self._store, rank, size, RendezvousStoreInfo(self._host, port))

    def needs_restart(self) -> bool:
        """Never blocks. Once a node has finished, no node's going or coming disturbs the rest, unless workers fail."""
        signal = self._signal()
        wanted = signal is not None and signal.wants_after(self.quorum.quorum_id)
        self._look_at_store(wanted)
        if self._finishing:
            self._outlived |= self.ended() and not self._store.finished
            return False
        self._outlived = False
        # A store that has gone from an unbroken round belonged to a node that finished.
        return self._link.over() or (wanted and self._may_restart)

    def give_up(self) -> None:
        """This node needs a new round, so the others must not go on to the end of this one."""
        if not self._link.lost:
            self._link.submit(lambda store: store.set(_GIVEN_UP_KEY, "1"))

    def close(self) -> None:
        if self._store.finished and not self._link.over():
            # The store stays until the others have seen the exit barrier open.
            deadline, size = time.monotonic() + _LINGER_S, self.quorum.replica_world_size
            keys = [f"{_GONE}{rank}" for rank in range(size)]
            with contextlib.suppress(RoundOverError, TimeoutError):
                # `set` gets no answer. The store could close before it had sent one, and torch would complain loudly.
                self._link.call(lambda store: store.set(keys[self.quorum.replica_rank], "1"), deadline)
                if self._first and self._store.all_finished:
                    self._link.until(lambda store: store.check(keys), deadline)
        self._link.close()

    def _look_at_store(self, wanted: bool) -> None:
        """It is asked all the time, since it goes with the first node, which may be the one that has finished."""
        if (asked := self._asked) is not None:
            answer, was_wanted = asked
            if not answer.done() or answer.exception() is not None:
                return
            self._asked, self._finishing = None, answer.result()
            self._may_restart = was_wanted and not self._finishing
        if not self._link.lost and (wanted or time.monotonic() >= self._ask_at):
            self._ask_at = time.monotonic() + self.quorum.replica_world_size / _CHECKS_PER_S
            self._asked = self._link.submit(_is_finishing), wanted

    def _workers_port(self) -> int:
        if self._options.use_agent_store:
            return self._port
        with listen("") as probe:  # The workers' own store will listen on every interface.
            return int(probe.getsockname()[1])

    def _blame(self, prefix: str) -> str:
        """Say who has not written its key under `prefix`."""

        def survey(store: Store) -> tuple[dict[int, str], list[int]]:
            ranks = range(self.quorum.replica_world_size)
            present = [rank for rank in ranks if store.check([f"{_PRESENT}{rank}"])]
            written = [rank for rank in ranks if store.check([f"{prefix}{rank}"]) and store.get(f"{prefix}{rank}")]
            names = {rank: store.get(f"{_PRESENT}{rank}").decode() for rank in present}
            return names, sorted(set(ranks) - set(written))

        waited = f"after read_timeout={self._options.read_timeout:g} s"
        try:
            names, late = self._link.call(survey, time.monotonic() + min(self._options.read_timeout, _LINGER_S))
        except (RoundOverError, TimeoutError):
            text = f"{waited}, the store of node {self._first_node} at {self._address} is out of reach"
            return f"{text}: {self._link.problem}{_loopback_advice(self._host)}"
        if prefix == _PRESENT and late:
            absent = sorted(self._members() - set(names.values())) or [f"with rank {rank}" for rank in late]
            text = f"{waited}, node {_some(absent)} has not reached the store at {self._address}"
            return text + _loopback_advice(self._host)
        slow = [names[rank] for rank in late or [0]]
        return f"{waited}, node {_some(slow)} is alive but has not done its part in assigning worker ranks"


def _is_finishing(store: Store) -> bool:
    return store.check([FINISHED_KEY]) and not store.check([_GIVEN_UP_KEY])


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _loopback_advice(host: str) -> str:
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return f". Other machines cannot reach that address: set --local-addr or {ENVIRONMENT_VARIABLE} on its node"
    return ""
