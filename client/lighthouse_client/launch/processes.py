"""Child processes whose output is prefixed, and which never outlive the launcher."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

_LONGEST_LINE = 2**16
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")  # A progress bar ends its lines with \r.
_STDOUT, _STDERR = 1, 2
_locks = {_STDOUT: threading.Lock(), _STDERR: threading.Lock()}


def announce(text: str) -> None:
    _write(_STDERR, f"lighthouse-run: {text}\n".encode(errors="replace"))


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


class Guard:
    """Starts children, each in a process group of its own, and tells guard.py of them."""

    def __init__(self, directory: Path) -> None:
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py")), str(directory)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        self._children: list[Child] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self._children:
            child.send(signal.SIGKILL)
        for child in list(self._children):
            self.dispose(child)
        self._process.communicate()

    def start(self, command: Sequence[str], environment: Mapping[str, str], label: str) -> "Child":
        child = Child(command, environment, label)
        self._children.append(child)
        self._tell(f"+{child.process.pid}\n")
        return child

    def dispose(self, child: "Child") -> None:
        """End the child and all that it has started, and pass on the last of their output."""
        with contextlib.suppress(OSError):
            os.killpg(child.process.pid, signal.SIGKILL)
        child.process.wait()
        self._tell(f"-{child.process.pid}\n")
        self._children.remove(child)
        for relay in child.relays:
            relay.join(2)  # A process that has left the group may hold the pipe open.

    def _tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.write(line.encode())


class Child:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], label: str) -> None:
        # In a session of its own, so that Ctrl-C reaches the launcher alone.
        pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
        self.process = subprocess.Popen(
            command, env=environment, stdin=nothing, stdout=pipe, stderr=pipe, start_new_session=True
        )
        self.relays = [
            threading.Thread(target=_relay, args=(source, target, f"[{label}] ".encode()), daemon=True)
            for source, target in ((self.process.stdout, _STDOUT), (self.process.stderr, _STDERR))
        ]
        for relay in self.relays:
            relay.start()

    def send(self, number: int) -> None:
        """To the child alone: a loader's workers must live until their trainer has finished its step."""
        self.process.send_signal(number)


def _relay(source: IO[bytes], target: int, prefix: bytes) -> None:
    with source:
        pending = b""
        while chunk := os.read(source.fileno(), _LONGEST_LINE):
            pending += chunk
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            lines, pending = _LINE.findall(pending, 0, end), pending[end:]
            if len(pending) >= _LONGEST_LINE:
                lines, pending = [*lines, pending + b"\n"], b""
            _write(target, b"".join(prefix + line for line in lines))
        if pending:
            _write(target, prefix + pending + b"\n")


def _write(target: int, data: bytes) -> None:
    """Training goes on when nobody reads its output any more, as after `| head` or a closed terminal."""
    with _locks[target], contextlib.suppress(OSError):
        while data:
            data = data[os.write(target, data) :]
