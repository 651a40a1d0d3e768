"""Healers pull the state from a small HTTP server in the source.

`GET /state/{quorum id}/{step}/{healer's rank}` returns the stream, less the frozen tensors whose digests are in the
request's body. A `DELETE` of that path on the same connection says that it arrived whole. The connection begins with
the listener's handshake, whose secret is in the source's metadata.
"""

import contextlib
import http.client
import json
import re
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

import torch

from lighthouse_client.net.handshake import Ticket
from lighthouse_client.net.listener import Listener
from lighthouse_client.net.sockets import Dialer, hang_up
from lighthouse_client.training.errors import PeerError
from lighthouse_client.training.state.tensors import CPU
from lighthouse_client.training.transport.base import CheckpointTransport, Transfer, aborting_on_failure
from lighthouse_client.training.transport.stream import MAX_HOLDINGS_BYTES, Holdings, Incoming, Outgoing

_PATH = re.compile(r"/state/(\d{1,20})/(\d{1,20})/(\d{1,10})")
_REQUEST_TIMEOUT_S = 30.0
# A healer may ask before the source has begun to send. It is held this long, then told to ask again.
_OFFER_WAIT_S = 0.5


class HTTPTransport(CheckpointTransport):
    """Keeps healing traffic off the process group. Each healer has a connection of its own to the source."""

    def __init__(self) -> None:
        self._offers = _OfferBoard()
        self._listener: Listener | None = None

    def open(self, host: str) -> None:
        self.close()
        self._listener = Listener(host, self._serve, name="lighthouse-http")

    def metadata(self) -> str:
        if self._listener is None:
            raise RuntimeError("the transport is not open")
        return json.dumps(self._listener.ticket._asdict())

    def send(self, transfer: Transfer, state: dict[str, Any]) -> None:
        with aborting_on_failure(transfer.group):
            whole, holdings = Outgoing(transfer, state), Holdings(transfer, state)

            def stream_for(healers_holdings: bytes) -> Outgoing:
                held = holdings.shared_with([healers_holdings])
                return Outgoing(transfer, state, held) if held else whole

            self._offers.serve(_Offer(transfer, stream_for, set(transfer.destination_ranks)))

    def receive(self, transfer: Transfer, into: dict[str, Any], *, in_place: bool) -> dict[str, Any]:
        with aborting_on_failure(transfer.group), contextlib.closing(_Download(transfer)) as download:
            with transfer.group.on_abort(download.abort):
                holdings = Holdings(transfer, into)
                download.start(holdings.pack() if holdings.digests else None)
                incoming = Incoming(transfer, download.read, into, in_place)
                for slot in incoming.slots(CPU, 1):
                    download.read_into(_memory(slot.buffer))
                    incoming.accept(slot)
                state = incoming.finish()
                download.confirm()
            return state

    def close(self) -> None:
        self._offers.withdraw()
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def _serve(self, connection: socket.socket) -> None:
        _Handler(connection, self._offers)


@dataclass
class _Offer:
    transfer: Transfer
    stream_for: Callable[[bytes], Outgoing]
    unserved: set[int]
    readers: set[socket.socket] = field(default_factory=set)
    progress_lock: threading.Lock = field(default_factory=threading.Lock)


class _OfferBoard:
    """Where `send()` and the request threads meet. The state is read only by the readers of the open offer."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._offer: _Offer | None = None
        self._newest_quorum_id = -1

    def serve(self, offer: _Offer) -> None:
        group = offer.transfer.group
        with group.on_abort(self._wake), self._changed:
            self._offer = offer
            self._newest_quorum_id = offer.transfer.quorum_id
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: not offer.unserved or group.failure is not None)
            finally:
                self._offer = None
                if offer.unserved:
                    for reader in offer.readers:
                        hang_up(reader)
                self._changed.wait_for(lambda: not offer.readers)
        if offer.unserved:
            group.check()

    def withdraw(self) -> None:
        if (offer := self._offer) is not None:
            offer.transfer.group.abort("the transport was closed")

    def admit(self, connection: socket.socket, quorum_id: int, step: int, rank: int) -> _Offer | HTTPStatus:
        def matching() -> _Offer | None:
            return self._offer if self._offer and self._offer.transfer.quorum_id == quorum_id else None

        with self._changed:
            self._changed.wait_for(lambda: matching() or quorum_id < self._newest_quorum_id, _OFFER_WAIT_S)
            if (offer := matching()) is None:
                return HTTPStatus.GONE if quorum_id < self._newest_quorum_id else HTTPStatus.SERVICE_UNAVAILABLE
            if step != offer.transfer.step or rank not in offer.unserved:
                return HTTPStatus.NOT_FOUND
            offer.readers.add(connection)
            return offer

    def dismiss(self, offer: _Offer, connection: socket.socket, rank: int, *, served: bool) -> None:
        if not served:
            offer.transfer.group.abort(f"rank {rank} did not receive the whole state")
        with self._changed:
            offer.readers.discard(connection)
            if served:
                offer.unserved.discard(rank)
            self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = _REQUEST_TIMEOUT_S

    def __init__(self, connection: socket.socket, offers: _OfferBoard) -> None:
        self._offers = offers
        self._reading: tuple[_Offer, int, str] | None = None
        server: Any = None
        try:
            super().__init__(connection, ("", 0), server)
        finally:
            self._stop_reading(served=False)

    def do_GET(self) -> None:
        if self._reading is not None or (match := _PATH.fullmatch(self.path)) is None:
            self._reply(HTTPStatus.NOT_FOUND)
            return
        length = self.headers.get("Content-Length", "0")
        if not re.fullmatch(r"[0-9]{1,10}", length) or int(length) > MAX_HOLDINGS_BYTES:
            self.close_connection = True
            self._reply(HTTPStatus.BAD_REQUEST)
            return
        holdings = self.rfile.read(int(length)) or b"{}"
        quorum_id, step, rank = map(int, match.groups())
        offer = self._offers.admit(self.connection, quorum_id, step, rank)
        if isinstance(offer, HTTPStatus):
            self._reply(offer)
            return
        self._reading = (offer, rank, self.path)
        # From here on it is the lighthouse that decides when the healer has taken too long.
        self.connection.settimeout(None)
        try:
            outgoing = offer.stream_for(holdings)
        except PeerError:
            self.close_connection = True
            self._reply(HTTPStatus.BAD_REQUEST)
            return
        self._reply(HTTPStatus.OK, outgoing.size)
        for message in outgoing.messages(CPU, 1):
            self.connection.sendall(_memory(message.buffer))
            with offer.progress_lock:
                offer.transfer.on_progress(len(message.buffer))

    def do_DELETE(self) -> None:
        if self._reading is None or self.path != self._reading[2]:
            self._reply(HTTPStatus.NOT_FOUND)
            return
        self.close_connection = True
        with contextlib.suppress(OSError):
            self._reply(HTTPStatus.OK)
        self._stop_reading(served=True)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _reply(self, status: HTTPStatus, size: int = 0) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(size))
        self.end_headers()

    def _stop_reading(self, *, served: bool) -> None:
        if self._reading is not None:
            offer, rank, _ = self._reading
            self._reading = None
            self._offers.dismiss(offer, self.connection, rank, served=served)


class _Download:
    """The healer's end. It dials the source itself, so proxy settings have no say."""

    def __init__(self, transfer: Transfer) -> None:
        try:
            metadata = json.loads(transfer.source_metadata)
            self._address, secret = str(metadata["address"]), str(metadata["secret"])
        except (ValueError, TypeError, KeyError):
            raise PeerError("the source does not serve HTTP: all replicas must use the same transport") from None
        self._group = transfer.group
        self._path = f"/state/{transfer.quorum_id}/{transfer.step}/{transfer.group.rank}"
        self._headers = {"Host": self._address}
        self._dialer = Dialer(Ticket(self._address, secret))
        self._http = http.client.HTTPConnection("source")
        self._http.auto_open = 0
        self._response: http.client.HTTPResponse | None = None

    def start(self, holdings: bytes | None) -> None:
        with self._failing_as_peer():
            self._http.sock = self._dialer.connection()
            while (response := self._request("GET", holdings)).status == HTTPStatus.SERVICE_UNAVAILABLE:
                response.read(1)
            if response.status != HTTPStatus.OK:
                raise OSError(f"the source answered {response.status} {response.reason}")

    def read(self, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into(memoryview(buffer))
        return bytes(buffer)

    def read_into(self, memory: memoryview) -> None:
        assert self._response is not None
        with self._failing_as_peer():
            self._group.check()
            if self._response.readinto(memory) != len(memory):
                raise OSError("the stream was cut short")

    def confirm(self) -> None:
        # The state is whole and verified, whatever has become of the source since.
        with contextlib.suppress(OSError, http.client.HTTPException):
            self._request("DELETE")

    def abort(self) -> None:
        self._dialer.abort()

    def close(self) -> None:
        if self._response is not None:
            self._response.close()
        self._dialer.disconnect()

    def _request(self, method: str, body: bytes | None = None) -> http.client.HTTPResponse:
        self._http.request(method, self._path, body, headers=self._headers)
        self._response = self._http.getresponse()
        return self._response

    @contextlib.contextmanager
    def _failing_as_peer(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise PeerError(self._group.failure or f"fetching the state from {self._address}: {error}") from None


def _memory(message: torch.Tensor) -> memoryview:
    return message.numpy().data
