"""How long healing 500 MB takes, and how much memory it needs, next to raw gloo and torchft.

Targets: 1.2 times raw gloo's time, and under 10% more memory.
"""

import contextlib
import ctypes
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lighthouse_client.net.handshake import Ticket
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.rendezvous import RendezvousServer
from lighthouse_client.training.transport import CheckpointTransport, HTTPTransport, ProcessGroupTransport, Transfer
from tests.support import fork, torchfts

HOST = "127.0.0.1"
TIMEOUT = timedelta(seconds=120)
SOURCE, HEALER = 0, 1
MEGABYTES, LAYERS, REPEATS = 500, 50, 11

State = dict[str, Any]
Copy = Callable[[], State | None]

_kept_alive: list[object] = []


def make_state(megabytes: int, layers: int) -> State:
    """Each layer has a weight and a bias."""
    elements = megabytes * 10**6 // 4 // layers
    bias = min(1024, elements // 2)
    sizes = {"weight": elements - bias, "bias": bias}
    return {"model": {f"{layer}.{name}": torch.rand(size) for layer in range(layers) for name, size in sizes.items()}}


def raw_gloo(rank: int, state: State, store: dist.Store) -> Copy:
    group = dist.ProcessGroupGloo(store, rank, 2, TIMEOUT)
    move = group.send if rank == SOURCE else group.recv

    def copy() -> State:
        for work in [move([tensor], 1 - rank, 0) for tensor in state["model"].values()]:
            work.wait()
        return state

    return copy


def lighthouse(kind: type[CheckpointTransport], rank: int, state: State, store: dist.Store) -> Copy:
    transport = kind()
    transport.open(HOST)
    if rank == SOURCE:
        store.set("rendezvous", " ".join(RendezvousServer(HOST).ticket))
        store.set("metadata", transport.metadata())
    ticket = Ticket(*store.get("rendezvous").decode().split())
    group = Group(ticket, "healing", rank, 2, host=HOST, device=torch.device("cpu"))
    group.connect()
    transfer = Transfer(group, 1, 1, SOURCE, store.get("metadata").decode(), (HEALER,), lambda _: None, lambda: None)
    if rank == SOURCE:
        return lambda: transport.send(transfer, state)
    return lambda: transport.receive(transfer, state, in_place=True)


def torchft(in_place: bool, rank: int, state: State, store: dist.Store) -> Copy:
    torchfts.use()
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.process_group import ProcessGroupGloo

    if rank == SOURCE:
        server = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
        _kept_alive.append(server)
        store.set("address", f"{HOST}:{server.port}/healing")
    group = ProcessGroupGloo(timeout=TIMEOUT)
    group.configure(store.get("address").decode(), str(rank), rank, 2)
    transport = PGTransport(group, TIMEOUT, torch.device("cpu"), state_dict=(lambda: state) if in_place else None)
    if rank == SOURCE:
        return lambda: transport.send_checkpoint([HEALER], 1, state, TIMEOUT)
    return lambda: transport.recv_checkpoint(SOURCE, transport.metadata(), 1, TIMEOUT)


METHODS: dict[str, Callable[[int, State, dist.Store], Copy]] = {
    "raw gloo": raw_gloo,
    "ProcessGroupTransport": lambda *args: lighthouse(ProcessGroupTransport, *args),
    "HTTPTransport": lambda *args: lighthouse(HTTPTransport, *args),
    "torchft PGTransport, in place": lambda *args: torchft(True, *args),
    "torchft PGTransport, default": lambda *args: torchft(False, *args),
}


def memory_bytes(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def serve(method: str, rank: int, store_file: str, pipe: Connection) -> None:
    state = make_state(MEGABYTES, LAYERS)
    copy = METHODS[method](rank, state, dist.FileStore(store_file, 2))
    while pipe.recv():
        for tensor in state["model"].values():
            tensor.add_(1 + rank)
        # Otherwise buffers that an earlier copy freed would count as already resident.
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
        Path("/proc/self/clear_refs").write_text("5")
        resident = memory_bytes("VmRSS")
        pipe.send("ready")
        pipe.recv()
        result = copy() or state
        pipe.send((time.monotonic(), memory_bytes("VmHWM") - resident))
        pipe.recv()
        pipe.send([float(tensor.sum()) for tensor in result["model"].values()])
        del result


def ask(pipes: list[Connection]) -> list[Any]:
    for pipe in pipes:
        pipe.send(True)
    return [pipe.recv() for pipe in pipes]


def copy_once(pipes: list[Connection]) -> tuple[float, int]:
    """Seconds until both sides are done, and the greater of their extra bytes."""
    ask(pipes)
    started = time.monotonic()
    ends, extras = zip(*ask(pipes), strict=True)
    sent, received = ask(pipes)
    if sent != received:
        raise RuntimeError("the healer's state differs from the source's")
    return max(ends) - started, max(extras)


def measure() -> dict[str, Any]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    pipes: dict[str, list[Connection]] = {method: [] for method in METHODS}
    samples: dict[str, list[tuple[float, int]]] = {method: [] for method in METHODS}
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        for number, method in enumerate(METHODS):
            for rank in (SOURCE, HEALER):
                ours, theirs = fork.context.Pipe()
                process = fork.start(serve, method, rank, f"{directory}/{number}", theirs)
                stack.callback(process.join)
                stack.callback(process.kill)
                theirs.close()
                pipes[method].append(ours)
            copy_once(pipes[method])  # The first copy waits for start-up and warms the connection.
        for _ in range(REPEATS):
            for method in METHODS:
                samples[method].append(copy_once(pipes[method]))
    return {
        method: {
            "seconds": statistics.median(each[0] for each in found),
            "extra_mb": max(each[1] for each in found) / 1e6,
        }
        for method, found in samples.items()
    }


def report(results: dict[str, Any]) -> list[list[str]]:
    raw_s = results["raw gloo"]["seconds"]
    rows = [
        [method, f"{each['seconds']:.3f} s", f"{each['seconds'] / raw_s:.2f}x", f"{each['extra_mb']:.0f} MB"]
        for method, each in results.items()
    ]
    return [["Transport", "Time", "Over raw gloo", "Extra peak memory"], *rows]
