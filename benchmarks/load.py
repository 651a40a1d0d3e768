"""A light load generator: bytes that were made beforehand go out on raw sockets, and replies are only counted.

It speaks HTTP/1.1 to us and gRPC over HTTP/2 to torchft, with one connection a replica.
"""

import json
import resource
import select
import socket
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lighthouse.api.torchft import wire

PATIENCE_S = 120.0
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW = 0, 1, 3, 4, 6, 8
_LARGEST_WINDOW = 2**31 - 1


def raise_open_file_limit() -> int:
    limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 20)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    return limit


def rest_request(job: str, name: str, route: str, **fields: Any) -> bytes:
    body = json.dumps({"replica_id": name, **fields})
    head = f"POST /v1/jobs/{job}/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


class Caller:
    def __init__(self, port: int, job: str, name: str) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.settimeout(None)
        self.job, self.name = job, name
        self.reply = b""

    def quorum_request(self, step: int) -> bytes:
        raise NotImplementedError

    def read(self) -> bool:
        """Take in what has arrived. True once the reply is whole."""
        raise NotImplementedError

    def members(self) -> int:
        """The size of the quorum in the last reply. It is parsed only here, outside the timing."""
        raise NotImplementedError


class RestCaller(Caller):
    _partial = b""

    def request(self, route: str, **fields: Any) -> bytes:
        return rest_request(self.job, self.name, route, **fields)

    def quorum_request(self, step: int) -> bytes:
        return self.request("quorum", step=step, store_address=f"{self.name}.trainers.example:29500", timeout_s=100)

    def read(self) -> bool:
        data = self._partial + self.socket.recv(65_536)
        if not data.startswith(b"HTTP/1.1 200"[: len(data) or None]):
            raise RuntimeError(f"{self.name} got {data!r}")
        whole = data.endswith(b"}") and data.count(b"{") == data.count(b"}")
        self.reply, self._partial = (data, b"") if whole else (b"", data)
        return whole

    def members(self) -> int:
        return int(json.loads(self.reply.partition(b"\r\n\r\n")[2])["replica_world_size"])


class GrpcCaller(Caller):
    def __init__(self, port: int, job: str, name: str) -> None:
        super().__init__(port, job, name)
        self._stream, self._unread = -1, b""
        self._parts: list[memoryview] = []
        settings = struct.pack("!HIHI", 4, _LARGEST_WINDOW, 5, 2**24 - 1)  # So that flow control never holds it up.
        window = _frame(_WINDOW, 0, 0, (_LARGEST_WINDOW - 65_535).to_bytes(4))
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0, settings) + window)

    def quorum_request(self, step: int) -> bytes:
        host = f"{self.name}.trainers.example"
        member = {"replica_id": self.name, "address": f"http://{host}:29600", "store_address": f"{host}:29500"}
        message = wire.QuorumRequest(requester={**member, "step": step, "world_size": 1}).SerializeToString()
        fields = {":method": "POST", ":scheme": "http", ":path": f"/{wire.LIGHTHOUSE_SERVICE}/Quorum"}
        fields |= {":authority": "localhost", "content-type": "application/grpc", "te": "trailers"}
        head = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in fields.items())
        self._stream += 2
        body = b"\0" + len(message).to_bytes(4) + message
        return _frame(_HEADERS, 4, self._stream, head.encode()) + _frame(_DATA, 1, self._stream, body)

    def read(self) -> bool:
        if not (received := self.socket.recv(1 << 18)):
            raise RuntimeError(f"the connection of {self.name} was closed")
        data, start, whole = memoryview(self._unread + received), 0, False
        while start + 9 <= len(data) and (end := start + 9 + int.from_bytes(data[start : start + 3])) <= len(data):
            kind, flags, payload = data[start + 3], data[start + 4], data[start + 9 : end]
            if kind == _DATA:
                self._parts.append(payload)
            elif kind == _HEADERS and flags & 1:
                self._whole, self._parts, whole = self._parts, [], True
            elif kind in (_SETTINGS, _PING) and not flags & 1:
                self.socket.sendall(_frame(kind, 1, 0, bytes(payload) if kind == _PING else b""))
            elif kind == _RESET:
                raise RuntimeError(f"the call of {self.name} was reset")
            start = end
        self._unread = bytes(data[start:])
        return whole

    def members(self) -> int:
        return len(wire.QuorumResponse.FromString(b"".join(self._whole)[5:]).quorum.participants)


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack("!BBI", kind, flags, stream) + payload


class Crowd:
    """Callers, and the one poll object that watches them all."""

    def __init__(self, callers: Iterable[Any]) -> None:
        self.callers = list(callers)
        self._poll = select.epoll()
        self._by_descriptor = {caller.socket.fileno(): caller for caller in self.callers}
        for descriptor in self._by_descriptor:
            self._poll.register(descriptor, select.EPOLLIN)

    def answered(self, timeout_s: float) -> Iterator[Any]:
        """The callers whose replies have become whole."""
        for descriptor, _ in self._poll.poll(timeout_s):
            if (caller := self._by_descriptor[descriptor]).read():
                yield caller

    def exchange(self, requests: Sequence[bytes]) -> float:
        """Each sends its request. Returns the seconds until the last reply."""
        started, waiting = time.perf_counter(), len(requests)
        for caller, request in zip(self.callers, requests, strict=True):
            caller.socket.sendall(request)
        while waiting:
            waiting -= sum(1 for _ in self.answered(1.0))
            if time.perf_counter() > started + PATIENCE_S:
                raise TimeoutError(f"{waiting} callers got no reply")
        return time.perf_counter() - started

    def round(self, step: int) -> float:
        seconds = self.exchange([caller.quorum_request(step) for caller in self.callers])
        if (members := self.callers[-1].members()) != len(self.callers):
            raise RuntimeError(f"the quorum has {members} of {len(self.callers)} replicas")
        return seconds

    def close(self) -> None:
        self._poll.close()
        for caller in self.callers:
            caller.socket.close()
