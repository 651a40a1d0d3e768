"""The trainer that the fault scenarios run, with traps at the points where a fault is worth having."""

import dataclasses
import json
import logging
import os
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from lighthouse_client import LighthouseClient
from lighthouse_client.training import ElasticSampler, HTTPTransport, Options, PeerError, ProcessGroupTransport
from tests.harness import journal

SAMPLES = 203


@dataclass(frozen=True)
class Script:
    steps: int | None = None
    step_s: float = 0.01
    sampler: dict | None = None
    http: bool = False
    ballast: int = 0  # Elements that only make a heal longer.
    options: dict = field(default_factory=dict)
    replica: dict = field(default_factory=dict)  # Further arguments of Replica.


class Net(nn.Module):
    """It has buffers, and tied, frozen and unused parameters."""

    def __init__(self, ballast=0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 16), nn.Linear(16, 32, bias=False)
        self.head.weight = self.embedding.weight
        self.first, self.norm, self.second = nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Linear(64, 16)
        self.frozen, self.unused = nn.Linear(16, 16).requires_grad_(False), nn.Linear(4, 4)
        self.ballast = nn.Parameter(torch.rand(ballast), requires_grad=False)

    def forward(self, samples, in_backward=None):
        tokens = (torch.tensor(samples)[:, None] * torch.arange(1, 5)).flatten() % 32
        hidden = self.first(self.frozen(self.embedding(tokens)))
        if in_backward:
            hidden.register_hook(lambda _: in_backward())
        return nn.functional.cross_entropy(self.head(self.second(self.norm(hidden).relu())), (tokens + 1) % 32)


def trap(point, step=None):
    """Spring the trap that is set at this point, if any. Actions that need the script's help are returned."""
    path = Path(f"{os.environ['JOURNAL']}.{point}")
    try:
        action, at_step = json.loads(path.read_text())
    except FileNotFoundError:
        return None
    if at_step not in (None, step):
        return None
    journal.write("trap", point=point, action=action)
    if action == "hang":
        while path.exists():
            time.sleep(0.01)
    elif action == "crawl":
        time.sleep(0.25)
    elif action != "refuse":
        path.unlink()
    if action in ("kill", "freeze", "terminate"):
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "terminate": signal.SIGTERM}[action])
    if action == "raise":
        raise RuntimeError("a bug in the script")
    return action


def held_back(step):
    """Whether the test does not yet allow this step. Discarding it keeps the quorum open to changes."""
    limit = Path(os.environ["JOURNAL"]).with_name("limit")
    return limit.exists() and step >= int(limit.read_text())


class Client(LighthouseClient):
    def quorum(self, *arguments, **keywords):
        quorum = super().quorum(*arguments, **keywords)
        trap("connect")
        return quorum


def trapped_transport(kind):
    def watched(transfer, point):
        def on_progress(count):
            transfer.on_progress(count)
            trap(point)

        return dataclasses.replace(transfer, on_progress=on_progress)

    class Transport(kind):
        def send(self, transfer, state):
            super().send(watched(transfer, "send"), state)

        def receive(self, transfer, into, *, in_place):
            state = super().receive(watched(transfer, "receive"), into, in_place=in_place)
            journal.write("healed", step=transfer.step, in_place=in_place)
            return state

    return Transport()


def lose_results(replica):
    """A trap at "result" fails, for this member alone, an all-reduce that the others saw succeed."""
    stepping, tally = replica._driver.stepping, replica._driver.stepping._tally

    def tally_or_fail(wait, **keywords):
        def wait_or_fail():
            sums = wait()
            if trap("result", replica.step):
                time.sleep(0.2)  # Lets the others read the sums before the connections close.
                raise PeerError("the sums were lost")
            return sums

        return tally(wait_or_fail, **keywords)

    stepping._tally = tally_or_fail


def train(script):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", stream=sys.stderr)
    signal.signal(signal.SIGTERM, lambda *_: journal.write("own_handler"))
    torch.seed()  # Replicas start from different weights.
    model = Net(script.ballast)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, gamma=0.99)
    transport = trapped_transport(HTTPTransport if script.http else ProcessGroupTransport)
    options = Options(**{"transport": transport, "bucket_mb": 0.004, "max_discards": 10**9, **script.options})
    state = {"scheduler": scheduler, "seen": {"steps": 0}}
    with journal.JournaledReplica(
        model, optimizer, state, client=Client(), options=options, **script.replica
    ) as replica:
        sampler = None if script.sampler is None else ElasticSampler(replica, SAMPLES, 4, **script.sampler)
        lose_results(replica)
        for step in replica.steps(script.steps):
            action = trap("forward", step)
            if action == "break":
                break
            optimizer.zero_grad()
            samples = sampler.indices() if sampler else [step * replica.world_size + replica.rank]
            if samples:
                model(samples, lambda step=step: trap("backward", step) and None).backward()
            time.sleep(script.step_s)
            trap("commit", step)
            if replica.commit(ok=action != "refuse" and not held_back(step)):
                if trap("optimizer", step) == "abort":
                    replica._driver.seating.group.abort("a cable was pulled")
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                state["seen"]["steps"] += 1
                if action == "drift":
                    model.first.bias.data += 1
