"""Three processes train one model. One is killed with kill -9, restarts and heals, and all end with the same bits."""

import argparse
import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

STEPS = 400
TRAIN = Path(__file__).with_name("train.py")


class Program:
    def __init__(self, stack: contextlib.ExitStack, arguments: list[str], **variables: str) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("LIGHTHOUSE_")}
        self._log = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *arguments], stdout=self._log, stderr=self._log, env={**inherited, **variables}
        )
        stack.callback(self.process.wait)
        stack.callback(self.process.kill)

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def await_line(self, pattern: str, *others: "Program") -> re.Match[str]:
        """Wait for a match in this program's output, or in that of one of the others."""
        deadline = time.monotonic() + 150
        while True:
            running = self.process.poll() is None
            for program in (self, *others):
                if match := re.search(pattern, program.log()):
                    return match
            if not running or time.monotonic() > deadline:
                sys.exit(f"The demo failed. The last output was:\n{self.log()[-2000:]}")
            time.sleep(0.01)


def show(start_trainer: Callable[[str], Program]) -> None:
    started = time.monotonic()

    def say(text: str) -> None:
        print(f"{time.monotonic() - started:5.1f} s  {text}", flush=True)

    say("starting trainers a, b and c")
    a, b, c = map(start_trainer, "abc")
    say(a.await_line(r"(step 0: .*)\n", b)[1])  # The first two to come up begin without the third.
    say(a.await_line(r"(step ([6-9]\d|\d{3}): .* 3 replicas)\n")[1])  # From step 60 on, once all three train.

    b.process.kill()
    say("kill -9 b")
    say("a and c go on from step " + a.await_line(r"(?s) of 3, at step.* of 2, at step (\d+)\n")[1])
    say("restarting b")
    b = start_trainer("b")
    say("b " + b.await_line(r"(healed to .*)\n")[1])
    say(a.await_line(rf"step {STEPS - 20}: .*\n")[0].strip())

    endings = [trainer.await_line(r"(finished at step \d+, digest \w+)\n")[1] for trainer in (a, b, c)]
    for name, ending in zip("abc", endings, strict=True):
        say(f"{name} {ending}")
    if len(set(endings)) > 1:
        sys.exit("The replicas differ.")
    print("Weights and optimizer state are bit-identical.")


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--text", help="any text file; by default, text that ships with Python")
    flags.add_argument("--redis-url", help="by default, the in-process store")
    arguments = flags.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    serve = ["-m", "lighthouse", "serve", "--port", address.partition(":")[2], "--redis-url", arguments.redis_url or ""]
    train = [str(TRAIN), "--steps", str(STEPS), "--step-delay-s", "0.03", "--min-replicas", "2"]
    train += ["--text", arguments.text] if arguments.text else []
    job = {"LIGHTHOUSE_URL": address, "LIGHTHOUSE_JOB": f"demo-{os.getpid()}", "OMP_NUM_THREADS": "1"}

    with contextlib.ExitStack() as stack:
        Program(stack, serve).await_line("serving on")
        print(f"The dashboard is at http://{address}/")
        show(lambda name: Program(stack, train, LIGHTHOUSE_REPLICA_ID=name, **job))


if __name__ == "__main__":
    main()
