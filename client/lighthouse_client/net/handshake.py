"""How the two ends of a new connection show each other that they know the listener's secret, without sending it.

1. The dialer sends a hello: a random number and its signature. So a listener can tell a stranger at once, and sends
   it nothing.
2. The listener sends a random number of its own, and a signature of both.
3. The dialer sends another signature of both, which somebody who only repeats a recorded hello cannot make.

A signature is an HMAC that also covers the step and the listener's address, so it is of no use at another listener
with the same secret. What follows on the connection is neither signed nor encrypted.

The sentinel runs this file by its path, so it imports nothing of the client.
"""

import hmac
import os
import socket
from typing import NamedTuple

_NUMBER_BYTES, _SIGNATURE_BYTES = 16, 32
HELLO_BYTES = _NUMBER_BYTES + _SIGNATURE_BYTES


class Ticket(NamedTuple):
    """A listener's address, and the secret that it demands."""

    address: str
    secret: str

    def __repr__(self) -> str:
        return f"Ticket({self.address!r})"


def new_secret() -> str:
    return os.urandom(16).hex()


def introduce(connection: socket.socket, ticket: Ticket) -> None:
    """The dialer's part. Raises ConnectionError if the listener hangs up, and PermissionError if it is another."""
    ours = os.urandom(_NUMBER_BYTES)
    connection.sendall(ours + _sign(ticket, b"1", ours))
    answer = read_exactly(connection, _NUMBER_BYTES + _SIGNATURE_BYTES)
    both = ours + answer[:_NUMBER_BYTES]
    if not hmac.compare_digest(answer[_NUMBER_BYTES:], _sign(ticket, b"2", both)):
        raise PermissionError("what listens there does not know the secret")
    connection.sendall(_sign(ticket, b"3", both))


def is_hello(data: bytes, ticket: Ticket) -> bool:
    return hmac.compare_digest(data[_NUMBER_BYTES:], _sign(ticket, b"1", data[:_NUMBER_BYTES]))


def challenge(connection: socket.socket, ticket: Ticket, hello: bytes) -> None:
    """The listener's part, after a hello that is right. Raises OSError unless the dialer knows the secret."""
    ours = os.urandom(_NUMBER_BYTES)
    both = hello[:_NUMBER_BYTES] + ours
    connection.sendall(ours + _sign(ticket, b"2", both))
    if not hmac.compare_digest(read_exactly(connection, _SIGNATURE_BYTES), _sign(ticket, b"3", both)):
        raise PermissionError("the caller does not know the secret")


def read_exactly(connection: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (part := connection.recv(count - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += part
    return bytes(data)


def _sign(ticket: Ticket, step: bytes, numbers: bytes) -> bytes:
    return hmac.digest(ticket.secret.encode(), step + numbers + ticket.address.encode(), "sha256")
