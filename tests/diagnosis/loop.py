"""A trainer whose script can be made to hang, hold the GIL, evaluate or crawl, by a trap at "forward"."""

import ctypes
import logging
import os
import random
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from lighthouse_client.training import Options, Replica
from tests.harness import journal
from tests.harness.trainer import trap


def read_batch():
    password = "hunter2"  # Neither its value nor this line may show in a stack.
    threading.Event().wait(len(password) * 1000)


def misbehave(action, replica):
    """An action is a word and perhaps a number of seconds, such as "hold 8"."""
    kind, _, seconds = action.partition(" ")
    deadline = time.monotonic() + float(seconds or 0)
    if kind == "block":
        read_batch()
    elif kind == "hold":  # PyDLL keeps the GIL during the call.
        assert ctypes.PyDLL(None).sleep(int(seconds)) == 0, "a signal cut the call short"
    while kind == "evaluate" and time.monotonic() < deadline:
        torch.ones(64, 64) @ torch.ones(64, 64)
    while kind == "await" and time.monotonic() < deadline:
        replica.report_progress()
        time.sleep(min(15, max(deadline - time.monotonic(), 0)))


def train(step_s=0.05, spread=1, options=None, arguments=None):
    """Steps take up to `spread` times `step_s`, and longer by the factor in the journal's `.slow` file."""
    logging.basicConfig(level=logging.INFO, stream=sys.stderr)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    model, slow = torch.nn.Linear(4, 1), Path(f"{os.environ['JOURNAL']}.slow")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Replica(model, optimizer, options=Options(**options or {}), **arguments or {}) as replica:
        for step in replica.steps():
            journal.write("begin", step=step)
            misbehave(trap("forward", step) or "", replica)
            factor = float(slow.read_text() or 1) if slow.exists() else 1
            time.sleep(step_s * factor * random.uniform(1, spread))
            optimizer.zero_grad()
            (loss := model(torch.ones(4)).square().sum()).backward()
            if replica.commit(means={"loss": loss}):
                optimizer.step()
                journal.write("commit", step=step, quorum=replica.quorum_id, size=replica.world_size)


def slow_down(process, factor):
    Path(f"{process.journal_path}.slow").write_text(str(factor))
