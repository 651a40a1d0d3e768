"""Who gets in at a listener, and what the others can cost."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from lighthouse_client.net import handshake, listener
from lighthouse_client.net.address import split_address
from lighthouse_client.net.handshake import HELLO_BYTES, Ticket, read_exactly
from lighthouse_client.net.listener import Listener
from lighthouse_client.net.sockets import Dialer
from tests.support.waiting import wait_until

HOST = "127.0.0.1"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def welcoming(stack, secret=""):
    opened = Listener(HOST, lambda connection: connection.sendall(b"welcome"), name="test", secret=secret)
    stack.callback(opened.close)
    return opened.ticket


def connect(stack, ticket):
    return stack.enter_context(socket.create_connection(split_address(ticket.address), timeout=60))


def enter(ticket):
    with Dialer(ticket).connection(60) as connection:
        return read_exactly(connection, 7)


def rest_of(connection):
    """All that comes until the other side hangs up."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while part := connection.recv(4096):
            data += part
    return data


def has_ended(connection):
    connection.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        return rest_of(connection) == b""
    return False


class Recorded:
    def __init__(self, connection):
        self.connection, self.sent, self.received = connection, [], b""

    def sendall(self, data):
        self.sent.append(data)
        self.connection.sendall(data)

    def recv(self, count):
        self.received += (data := self.connection.recv(count))
        return data


@pytest.mark.parametrize("words", [b"G", b"GET / HTTP/1.1\r\n" * 9, bytes(HELLO_BYTES)], ids=["few", "many", "zeros"])
def test_a_stranger_gets_no_byte_and_is_hung_up_on(stack, monkeypatch, words):
    monkeypatch.setattr(listener, "HELLO_TIMEOUT_S", 0.05)
    stranger = connect(stack, ticket := welcoming(stack))
    stranger.sendall(words)
    assert rest_of(stranger) == b""
    assert enter(ticket) == b"welcome"


def test_the_secret_does_not_travel_and_a_recording_is_of_no_use(stack):
    ticket = welcoming(stack)
    handshake.introduce(recorded := Recorded(connect(stack, ticket)), ticket)
    assert rest_of(recorded.connection) == b"welcome"
    for form in (ticket.secret.encode(), bytes.fromhex(ticket.secret)):
        assert form not in b"".join(recorded.sent) + recorded.received + repr(ticket).encode()

    again, elsewhere = connect(stack, ticket), connect(stack, welcoming(stack, ticket.secret))
    for connection in (again, elsewhere):
        connection.sendall(b"".join(recorded.sent))
    assert len(rest_of(again)) == len(recorded.received), "only a new challenge"
    assert rest_of(elsewhere) == b""


def test_a_dialer_tells_nothing_to_a_listener_that_lacks_the_secret(stack):
    other = stack.enter_context(socket.create_server((HOST, 0)))
    with ThreadPoolExecutor() as pool:
        entering = pool.submit(enter, Ticket(f"{HOST}:{other.getsockname()[1]}", "secret"))
        connection = stack.enter_context(other.accept()[0])
        connection.sendall(read_exactly(connection, HELLO_BYTES))
        with pytest.raises(PermissionError, match="does not know the secret"):
            entering.result()
    assert rest_of(connection) == b""


def test_only_the_newest_strangers_stay_and_members_get_in_meanwhile(stack, monkeypatch):
    monkeypatch.setattr(listener, "HELLO_TIMEOUT_S", 600)
    ticket, strangers = welcoming(stack), []
    for _ in range(3 * listener.MAX_STRANGERS):
        strangers.append(connect(stack, ticket))
        strangers[-1].sendall(b"?")
    assert enter(ticket) == b"welcome"
    wait_until(lambda: sum(not has_ended(each) for each in strangers) == listener.MAX_STRANGERS)
    assert has_ended(strangers[0]) and not has_ended(strangers[-1])


def test_a_member_whose_hello_is_late_dials_again(stack, monkeypatch):
    def late_once(connection, ticket):
        monkeypatch.undo()
        connection.sendall(b"?")
        assert rest_of(connection) == b""
        handshake.introduce(connection, ticket)

    ticket = welcoming(stack)
    stack.enter_context(pytest.MonkeyPatch.context()).setattr(listener, "HELLO_TIMEOUT_S", 0.2)
    monkeypatch.setattr(handshake, "introduce", late_once)
    assert enter(ticket) == b"welcome"


def test_more_members_than_there_is_room_for_strangers_get_in_at_once(stack):
    ticket, count = welcoming(stack), 4 * listener.MAX_STRANGERS
    with ThreadPoolExecutor(count) as pool:
        assert list(pool.map(enter, [ticket] * count)) == [b"welcome"] * count
