"""The addresses that gloo's members exchange. Their layout is private to gloo, and only this file knows it."""

import functools
import socket
import struct
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from lighthouse_client.connection import logger
from lighthouse_client.net.forks import Endpoint
from lighthouse_client.training.collectives.rendezvous import RendezvousClient, RendezvousStore
from lighthouse_client.training.errors import PeerError


def address_key(rank: int) -> str:
    """Where torch has a member publish its address: under the number of its gloo device."""
    return f"0/{rank}"


@dataclass(frozen=True)
class MemberAddress:
    listener: Endpoint
    pair_numbers: tuple[int, ...]
    """What each peer sends first when it dials. Empty if gloo connects lazily, when a peer sends its rank."""

    @classmethod
    def parse(cls, value: bytes) -> "MemberAddress | None":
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
            _warn_of_unknown_layout()
            return None
        return cls((host, port), numbers)


@functools.cache
def _warn_of_unknown_layout() -> None:
    logger.warning(
        "the gloo of torch %s publishes addresses that this release of Lighthouse cannot read. Training works, but a "
        "killed peer that has DataLoader workers is noticed only at its heartbeat timeout, and gloo's port stays "
        "open to strangers",
        torch.__version__,
    )


class GlooStore(RendezvousStore):
    """Learns the listeners of this member and of its `peers` from what gloo exchanges."""

    def __init__(self, client: RendezvousClient, prefix: str, rank: int, peers: Iterable[int]) -> None:
        super().__init__(client, prefix)
        self.listeners: list[Endpoint] = []
        self.own_address: MemberAddress | None = None
        self._rank = rank
        self._absent = {rank, *peers}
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

    def stop(self) -> MemberAddress | None:
        """Fail gloo's next call. If it needs no more answers, return this member's address instead."""
        with self._lock:
            self._stopped = bool(self._absent)
            return None if self._stopped else self.own_address

    def _observe(self, key: str, value: bytes) -> None:
        member = key.rpartition("/")[2]
        with self._lock:
            if self._stopped:
                raise PeerError("aborted")
            if not member.isdecimal() or int(member) not in self._absent:
                return
            self._absent.remove(int(member))
            if (address := MemberAddress.parse(value)) is not None:
                self.listeners.append(address.listener)
                if int(member) == self._rank:
                    self.own_address = address
