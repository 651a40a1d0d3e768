"""The sentinel: a process that speaks for a trainer whose interpreter is held by a long native call.

Its standard input is a socket to the trainer, and it ends when that closes. The trainer sends a line several times a
second: nothing but the line's end if all is well, `!` if its heartbeats are late, or new orders in JSON (see
sentinel.Orders). The sentinel answers one byte once a sign of life has got through, to show that they can.
It is run as a file, and imports nothing of the client, so that it starts in a few milliseconds.
"""

import contextlib
import functools
import json
import os
import signal
import socket
import sys
import threading
import time

_LATE_S = 0.4
_PATIENCE_S = 2.0
_DUMP_AFTER_S = 20.0
_RETRY_S = 5.0


@functools.cache
def handshake() -> dict:  # type: ignore[type-arg]
    """The names in net/handshake.py. Only the sentinel of a rank other than 0 needs them."""
    names = {"__name__": __name__}
    with open(os.path.join(os.path.dirname(os.path.dirname(__file__)), "net", "handshake.py"), "rb") as file:
        exec(file.read(), names)
    return names


class Watch:
    def __init__(self, trainer: int, dump_file: int, dump_signal: int) -> None:
        self.line = socket.socket(fileno=0)
        self.trainer, self.dump_file, self.dump_signal = trainer, dump_file, dump_signal
        self.orders: dict = {}  # type: ignore[type-arg]  # Importing typing would slow the start.
        self.proven = self.dumped = False
        self.sent_at, self.turn = -_RETRY_S, 0

    def run(self) -> None:
        self.line.settimeout(0.1)
        unread, silent_s = b"", 0.0
        while os.getppid() == self.trainer:
            began = time.monotonic()
            try:
                if not (data := self.line.recv(65536)):
                    return
            except TimeoutError:
                # Capped, so that a pause of the whole machine does not count as the trainer's silence.
                silent_s = silent_s + min(time.monotonic() - began, 1.0) if self.trainer_runs() else 0.0
                if self.orders and silent_s >= _LATE_S:
                    self.stand_in(silent_s)
                continue
            *lines, unread = (unread + data).split(b"\n")
            silent_s, self.dumped = 0.0, False
            for line in lines:
                if line.startswith(b"{"):
                    self.orders = json.loads(line)
            if self.orders and (b"!" in lines or not self.proven):
                self.pulse({}, self.orders["every_s"] if self.proven else _RETRY_S)

    def trainer_runs(self) -> bool:
        with open(f"/proc/{self.trainer}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] not in (b"T", b"t", b"Z", b"X")

    def stand_in(self, silent_s: float) -> None:
        limit_s = self.orders["exit_after_s"] or float("inf")
        if not self.dumped and silent_s >= min(_DUMP_AFTER_S, limit_s):
            self.dumped, text = True, self.dump()
            self.pulse({"busy": True, "stacks": [{"text": text}]}, 0)
            self.log(f"a call has held the interpreter for {silent_s:.0f} s\n{text}")
        if silent_s >= limit_s:
            self.log(f"the process has made no progress for exit_when_hung_s, {limit_s:g} s, and is killed")
            os.kill(self.trainer, signal.SIGKILL)
        self.pulse({"busy": True}, self.orders["every_s"])

    def log(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"lighthouse_client: {text}\n".encode(errors="replace"))

    def dump(self) -> str:
        """The stacks from the trainer's faulthandler, which needs no GIL. The script's thread comes first."""
        start = os.fstat(self.dump_file).st_size
        # Linux hands the signal to the thread with this id, so it interrupts no system call of the script's.
        os.kill(self.orders["signal_thread"], self.dump_signal)
        time.sleep(0.2)
        script = f"{self.orders['script_thread']:016x}"
        threads: list[str] = []
        for part in os.pread(self.dump_file, 1 << 20, start).decode(errors="replace").strip().split("\n\n"):
            head, _, calls = part.partition("\n")
            if script in head:
                threads.insert(0, f"The script's thread, innermost call first:\n{calls}")
            elif "/lighthouse_client/" not in calls:
                threads.append(f"Another thread:\n{calls}")
        return "\n\n".join(threads)[:6000]

    def pulse(self, fields: dict[str, object], gap_s: float) -> None:
        """Each goes to the next address, in a thread of its own, so that a frozen instance holds up none."""
        if time.monotonic() >= self.sent_at + gap_s:
            self.sent_at, self.turn = time.monotonic(), self.turn + 1
            target = self.orders["targets"][self.turn % len(self.orders["targets"])]
            threading.Thread(target=self.send, args=(self.orders, target, fields), daemon=True).start()

    def send(self, orders: dict, target: dict, fields: dict[str, object]) -> None:  # type: ignore[type-arg]
        request = target["request"].encode("latin-1")
        if http := orders["body"] is not None:
            body = json.dumps({**orders["body"], **fields}).encode()
            request += b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.create_connection((target["host"], target["port"]), _PATIENCE_S))
            if target["tls"]:
                import ssl

                context = ssl.create_default_context(cafile=orders["ca_bundle"])
                connection = stack.enter_context(context.wrap_socket(connection, server_hostname=target["host"]))
            if orders["ticket"]:
                handshake()["introduce"](connection, handshake()["Ticket"](*orders["ticket"]))
            connection.sendall(request)
            answer = stack.enter_context(connection.makefile("rb")).read(65536 if http else 1)
            if not self.proven and (answer[8:13] == b" 200 " if http else answer):
                self.proven = True
                self.line.send(b".")
            if fields and b'"order":"kill"' in answer and os.getppid() == self.trainer:
                self.log("an operator has killed this replica")
                os.kill(self.trainer, signal.SIGKILL)


if __name__ == "__main__":
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):  # A scheduler signals every process of a job.
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    with contextlib.suppress(OSError):  # The trainer has gone.
        Watch(*map(int, sys.argv[1:])).run()
