"""A small key-value service through which the members of a new group find each other.

It stands in for torch's TCPStore, whose waits cannot be aborted and whose failures are loud.
A request is `_REQUEST`, a key and a value. A reply is `_REPLY` and a value.
"""

import math
import socket
import struct
import threading
import time
from collections import OrderedDict
from datetime import timedelta
from weakref import WeakValueDictionary

from torch._C._distributed_c10d import Store

from lighthouse_client.net.handshake import Ticket, read_exactly
from lighthouse_client.net.listener import Listener
from lighthouse_client.net.sockets import Dialer
from lighthouse_client.training.errors import PeerError

MAX_KEY_BYTES = 1024
MAX_VALUE_BYTES = 1 << 20
MAX_KEYS = 16_384
MAX_STORED_BYTES = 64 << 20

_REQUEST = struct.Struct("!4sHII")  # operation, key bytes, value bytes, milliseconds to wait
_REPLY = struct.Struct("!?I")  # found, value bytes
_SET, _WAIT, _SET_ON_HANG_UP = b"LHs1", b"LHw1", b"LHh1"
# A longer wait is made of several requests, so that a vanished client soon frees its thread.
_LONGEST_WAIT_S = 0.5
_REPLY_GRACE_S = 1.0


class RendezvousServer:
    """Serves whoever has its `ticket`. Past its bounds it drops the oldest keys, which belong to dead quorums."""

    def __init__(self, host: str) -> None:
        self._values: OrderedDict[bytes, bytes] = OrderedDict()
        self._stored_bytes = 0
        self._lock = threading.Lock()
        # By key, so that a value wakes only those who wait for it. In a new group, all members set one and wait.
        self._arrivals: WeakValueDictionary[bytes, threading.Condition] = WeakValueDictionary()
        self._closed = False
        self._listener = Listener(host, self._serve, name="lighthouse-rendezvous")
        self.ticket = self._listener.ticket

    def set(self, key: str, value: bytes) -> None:
        self._store(_checked(key, value), value)

    def get(self, key: str) -> bytes | None:
        with self._lock:
            return self._values.get(key.encode())

    def take(self, key: str) -> bytes | None:
        """Get a value, and delete it."""
        with self._lock:
            value = self._values.pop(key.encode(), None)
            self._stored_bytes -= len(value or b"")
            return value

    def close(self) -> None:
        self._listener.close()
        with self._lock:
            self._closed = True
            for arrival in self._arrivals.values():
                arrival.notify_all()

    def _store(self, key: bytes, value: bytes) -> None:
        with self._lock:
            self._stored_bytes += len(value) - len(self._values.pop(key, b""))
            self._values[key] = value
            while len(self._values) > MAX_KEYS or self._stored_bytes > MAX_STORED_BYTES:
                self._stored_bytes -= len(self._values.popitem(last=False)[1])
            if (arrival := self._arrivals.get(key)) is not None:
                arrival.notify_all()

    def _wait(self, key: bytes, timeout_s: float) -> bytes | None:
        with self._lock:
            arrival = self._arrivals.setdefault(key, threading.Condition(self._lock))
            arrival.wait_for(lambda: self._closed or key in self._values, min(timeout_s, _LONGEST_WAIT_S))
            return self._values.get(key)

    def _serve(self, connection: socket.socket) -> None:
        last_words: tuple[bytes, bytes] | None = None
        try:
            while request := _read_request(connection):
                operation, key, value, wait_s = request
                reply: bytes | None = b""
                if operation == _SET_ON_HANG_UP:
                    last_words = (key, value)
                elif operation == _SET:
                    self._store(key, value)
                else:
                    reply = self._wait(key, wait_s)
                connection.sendall(_REPLY.pack(reply is not None, len(reply or b"")) + (reply or b""))
        finally:
            if last_words is not None:
                self._store(*last_words)


class RendezvousClient:
    """Connects on first use. Calls raise PeerError when the server is gone, and after `abort()`."""

    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self._dialer = Dialer(ticket)
        self._in_use = threading.Lock()

    def set(self, key: str, value: bytes, timeout_s: float | None = None) -> None:
        """Store a value. A frozen server is waited for until `abort()`, or for `timeout_s`."""
        self._call(_SET, key, value, wait_s=0, timeout_s=timeout_s)

    def set_on_hang_up(self, key: str) -> None:
        """Have the server set the key when this connection closes, as when the process dies."""
        self._call(_SET_ON_HANG_UP, key, b"", wait_s=0, timeout_s=None)

    def wait(self, key: str, timeout_s: float) -> bytes | None:
        """Return the value once there is one, or None after `timeout_s`, which may be infinite."""
        deadline = time.monotonic() + timeout_s
        while True:
            left_s = max(deadline - time.monotonic(), 0)
            patience_s = None if math.isinf(left_s) else left_s + _REPLY_GRACE_S
            value = self._call(_WAIT, key, b"", wait_s=min(left_s, _LONGEST_WAIT_S), timeout_s=patience_s)
            if value is not None or time.monotonic() >= deadline:
                return value

    def abort(self) -> None:
        """End the call in progress, fail later ones and close the connection. Any thread may call this."""
        self._dialer.abort()
        if self._in_use.acquire(blocking=False):
            self._dialer.disconnect()
            self._in_use.release()

    close = abort

    def _call(
        self, operation: bytes, key: str, value: bytes, *, wait_s: float, timeout_s: float | None
    ) -> bytes | None:
        request = _request(operation, key, value, wait_s)
        with self._in_use:
            answered = False
            try:
                connection = self._dialer.connection(timeout_s)
                connection.sendall(request)
                found, size = _REPLY.unpack(read_exactly(connection, _REPLY.size))
                if size > MAX_VALUE_BYTES:
                    raise OSError("the reply is not a rendezvous server's")
                reply = read_exactly(connection, size)
                answered = True
                return reply if found else None
            except OSError as error:
                if isinstance(error, TimeoutError) and timeout_s is not None:
                    return None
                reason = "aborted" if self._dialer.aborted else error
                raise PeerError(f"rendezvous at {self.ticket.address}: {reason}") from None
            finally:
                # A late reply would be taken for the answer to the next request.
                if not answered or self._dialer.aborted:
                    self._dialer.disconnect()


class RendezvousStore(Store):
    """What gloo and NCCL need of a torch store, under a prefix. Waits ignore timeouts: only an abort ends them."""

    def __init__(self, client: RendezvousClient, prefix: str) -> None:
        super().__init__()
        self._client = client
        self._prefix = prefix
        self._seen: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self._client.set(f"{self._prefix}/{key}", data)
        self._seen[key] = data

    def get(self, key: str) -> bytes:
        while key not in self._seen:
            if (value := self._client.wait(f"{self._prefix}/{key}", math.inf)) is not None:
                self._seen[key] = value
        return self._seen[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        # Answered locally: NCCL's monitor thread polls this, and must not block on a frozen server.
        return all(key in self._seen for key in keys)


def set_request(key: str, value: bytes) -> bytes:
    """What to send after the handshake to store a value, for a process that cannot import this module."""
    return _request(_SET, key, value, 0)


def _request(operation: bytes, key: str, value: bytes, wait_s: float) -> bytes:
    encoded = _checked(key, value)
    return _REQUEST.pack(operation, len(encoded), len(value), math.ceil(wait_s * 1000)) + encoded + value


def _read_request(connection: socket.socket) -> tuple[bytes, bytes, bytes, float] | None:
    operation, key_bytes, value_bytes, wait_ms = _REQUEST.unpack(read_exactly(connection, _REQUEST.size))
    if operation not in (_SET, _WAIT, _SET_ON_HANG_UP) or key_bytes > MAX_KEY_BYTES or value_bytes > MAX_VALUE_BYTES:
        return None
    body = read_exactly(connection, key_bytes + value_bytes)
    return operation, body[:key_bytes], body[key_bytes:], wait_ms / 1000


def _checked(key: str, value: bytes) -> bytes:
    encoded = key.encode()
    if len(encoded) > MAX_KEY_BYTES or len(value) > MAX_VALUE_BYTES:
        raise ValueError(f"a rendezvous key may have {MAX_KEY_BYTES} bytes, and its value {MAX_VALUE_BYTES}")
    return encoded
