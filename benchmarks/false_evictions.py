"""Tries to get a healthy replica evicted at default settings, and exits with 1 if one is.

Three replicas of two ranks train with steps that vary tenfold, while busy processes fill every core. In turn, one rank
holds the GIL, evaluates without a word, or sleeps between calls of report_progress().
"""

import argparse
import itertools
import os
import subprocess
import sys
import time

from benchmarks import servers, stalls
from tests.diagnosis import loop

HARDSHIPS = ("hold 30", "evaluate 40", "await 45")


def main() -> int:
    flags = argparse.ArgumentParser(prog="python -m benchmarks.false_evictions", description=__doc__)
    flags.add_argument("--seconds", type=float, default=600)
    flags.add_argument("--busy", type=int, default=2 * (os.cpu_count() or 1), help="how many busy processes")
    arguments = flags.parse_args()
    spin = f"import time\nend = time.monotonic() + {arguments.seconds + 120}\nwhile time.monotonic() < end: pass"

    with stalls.job(servers.OURS) as (run, (lighthouse, *_)):
        ranks = [rank for name in "abc" for rank in run.start_ranks(name, 2, loop.train, 0.02, 10)]
        run.together(*ranks, steps=20)
        spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(arguments.busy)]
        started = time.monotonic()
        try:
            for turn in itertools.count():
                if time.monotonic() - started >= arguments.seconds:
                    break
                # One rank further on each round, so that every hardship meets first ranks and others.
                place, hardship = (turn + turn // len(HARDSHIPS)) % len(ranks), HARDSHIPS[turn % len(HARDSHIPS)]
                print(f"{time.monotonic() - started:4.0f} s: {ranks[place].name}.{place % 2} {hardship}", flush=True)
                ranks[place].set_trap("forward", hardship)
                run.together(*ranks, steps=60)
        finally:
            for spinner in spinners:
                spinner.kill()
                spinner.wait()
        failures = [each["detail"] for each in lighthouse.events(run.job, "failure")]
        print(*failures, f"{len(failures)} failures in {time.monotonic() - started:.0f} s", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
