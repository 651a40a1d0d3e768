"""Processes of any framework save at one and the same step when one of them is preempted. It needs no torch.

Start `lighthouse serve`, then run this in two terminals, once with `a` and once with `b`:

    LIGHTHOUSE_JOB=demo python examples/preemption.py a

Send one of them SIGTERM, or run `lighthouse preempt demo`. Both save, and those that are preempted stop.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

from lighthouse_client import PreemptionSync


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shard", help="names this process's part of the checkpoint")
    parser.add_argument("--directory", type=Path, default=Path("checkpoints"))
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--step-s", type=float, default=0.05, help="how long a step takes")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    checkpoint = arguments.directory / f"{arguments.shard}.json"
    state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"step": 0, "weight": 0.0}

    with PreemptionSync(deadline_s=30) as sync:
        print(f"process {os.getpid()} starts at step {state['step']}", flush=True)
        for step in range(state["step"] + 1, arguments.steps + 1):
            time.sleep(arguments.step_s)
            state = {"step": step, "weight": state["weight"] + 0.01 * (1 - state["weight"])}
            if sync.reached_sync_point(step):
                partial = checkpoint.with_suffix(".partial")
                partial.write_text(json.dumps(state))
                partial.replace(checkpoint)
                print(f"saved step {step}", flush=True)
                if sync.preempted:
                    sys.exit(143)  # Not 0, which a scheduler would take for the end of the job.
    print("finished", flush=True)


if __name__ == "__main__":
    main()
