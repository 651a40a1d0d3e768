"""The trainer's end of its sentinel, whose program is sentinel_process.py."""

import contextlib
import faulthandler
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple, TypedDict
from urllib.parse import quote, urlsplit

from lighthouse_client.net import forks
from lighthouse_client.net.handshake import Ticket

_PROGRAM = Path(__file__).with_name("sentinel_process.py")


class Target(TypedDict):
    host: str
    port: int
    tls: bool
    request: str  # Bytes, as Latin-1.


class Orders(NamedTuple):
    """Where signs of life go. With a `body`, each request is HTTP's head. With a `ticket`, it follows a handshake."""

    targets: list[Target]
    body: dict[str, str] | None = None
    ca_bundle: str | None = None
    every_s: float = 0.5
    ticket: Ticket | None = None


def http_target(url: str, token: str | None) -> Target:
    parts = urlsplit(url)
    tls = parts.scheme == "https"
    head = f"POST {quote(parts.path, safe='/%')} HTTP/1.1\r\nHost: {parts.netloc}\r\nConnection: close\r\n"
    head += "Content-Type: application/json\r\n" + (f"Authorization: Bearer {token}\r\n" if token else "")
    return Target(host=parts.hostname or "", port=parts.port or (443 if tls else 80), tls=tls, request=head)


class Sentinel:
    """Raises OSError where none can run. Call `tick` several times a second, and `close` from the same thread."""

    def __init__(self, exit_after_s: float | None) -> None:
        if not (
            hasattr(os, "memfd_create") and os.path.exists("/proc/self/stat") and sys.executable and _PROGRAM.exists()
        ):
            raise OSError("a sentinel needs Linux's /proc, and a Python interpreter to start")
        self.proven = False
        """The sentinel runs, and its signs of life get through."""
        self._exit_after_s = exit_after_s
        self._told: object = None
        self._unsent = b""
        dump_file, dump_signal = _dump_on_signal(os.getpid())
        self._line, theirs = socket.socketpair()
        forks.hide(self._line)
        self._line.setblocking(False)
        arguments = map(str, (os.getpid(), dump_file, dump_signal))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", str(_PROGRAM), *arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[dump_file],
            )

    def tick(self, orders: Orders, script_thread: int, *, late: bool) -> None:
        """Show that the interpreter runs. `late`: its heartbeats do not get through, so the sentinel should try."""
        if (orders, script_thread) != self._told:
            self._told = (orders, script_thread)
            threads = {"script_thread": script_thread, "signal_thread": threading.get_native_id()}
            self._unsent += json.dumps({**orders._asdict(), **threads, "exit_after_s": self._exit_after_s}).encode()
            self._unsent += b"\n"
        data = self._unsent or (b"!\n" if late else b"\n")
        try:
            with contextlib.suppress(BlockingIOError):
                self._unsent = data[self._line.send(data, socket.MSG_NOSIGNAL) :]
                self.proven = bool(self._line.recv(16))
        except OSError:
            self.proven = False

    def close(self) -> None:
        self.proven = False
        self._line.close()
        self._process.kill()
        self._process.wait()


@functools.cache
def _dump_on_signal(process: int) -> tuple[int, int]:
    """Once for each process, and never undone: without a handler, a late signal would end the process."""
    file, number = os.memfd_create("lighthouse-stacks"), signal.SIGRTMAX - 3
    faulthandler.register(number, file, all_threads=True)
    return file, number
