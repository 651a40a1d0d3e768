"""Callers without the secret, at every port of real trainers. All traffic goes to those trainers, on loopback."""

import contextlib
import resource
import socket

import psutil
import pytest

from lighthouse_client.net.sockets import allow_open_files
from lighthouse_client.training.collectives.rendezvous import set_request
from tests.harness import trainer
from tests.support.waiting import wait_until

HOST = "127.0.0.1"
IDLE_CONNECTIONS = 1000


def train_with_few_files(script):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    trainer.train(script)


def ports_of(process):
    listening = [each for each in psutil.Process(process.process.pid).net_connections("tcp") if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {HOST}
    return [each.laddr.port for each in listening]


@pytest.fixture
def pair(run):
    """Each has a store, a tree, an HTTP server and a gloo group."""
    run.configure(http=True, replica={"min_replicas": 2})
    run.function = train_with_few_files
    trainers = run.launch("ab")
    wait_until(lambda: all(len(ports_of(each)) == 4 for each in trainers))
    return trainers


def test_requests_without_the_secret_get_no_answer_and_change_nothing(run, pair):
    quorum = pair[0].last()["quorum"]
    requests = [set_request(f"{quorum}/0/tree/0", b"") * 4, b"GET /state/1/1/1 HTTP/1.1\r\nHost: source\r\n\r\n" * 2]
    outcomes = []
    for port in ports_of(pair[0]):
        for request in requests:
            try:
                connection = socket.create_connection((HOST, port), timeout=0.5)
            except TimeoutError:
                outcomes.append("sealed")
                break
            with connection, contextlib.suppress(ConnectionResetError):
                connection.settimeout(60)
                connection.sendall(request)
                assert connection.recv(1) == b""
            outcomes.append("hung up")
    assert sorted(outcomes) == ["hung up"] * 6 + ["sealed"]
    run.together(*pair)
    assert pair[0].last()["quorum"] == quorum


def test_idle_connections_at_every_port_stop_neither_the_members_nor_a_newcomer(run, pair, lighthouse):
    (a, b), limits = pair, resource.getrlimit(resource.RLIMIT_NOFILE)
    quorum, process = a.last()["quorum"], psutil.Process(a.process.pid)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        allow_open_files(5 * IDLE_CONNECTIONS)
        files = most_files = process.num_fds()
        for port in ports_of(a):
            for _ in range(IDLE_CONNECTIONS):
                idle = stack.enter_context(socket.socket())
                idle.setblocking(False)
                idle.connect_ex((HOST, port))

        def strangers_have_come_and_gone():
            nonlocal most_files
            most_files = max(most_files, now := process.num_fds())
            return most_files > files + 30 and now < files + 10

        wait_until(strangers_have_come_and_gone, a.log)
        assert most_files < files + 120
        run.together(a, b)
        assert a.last()["quorum"] == quorum
        run.together(a, b, c := run.start("c"))  # It meets at a's store, and heals from a's HTTP server.
    assert c.records("healed") and lighthouse.events(run.job, "failure") == []
