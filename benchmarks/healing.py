"""How long healing takes, and how much memory it needs, next to raw gloo and torchft.

    python -m benchmarks.healing [--json FILE]

Each method gets two fresh processes on loopback. Methods take turns, so that noise from other work
falls on all alike. Peak memory is read from /proc, so this needs Linux.
"""

import argparse
import ctypes
import importlib.util
import json
import multiprocessing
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

from lighthouse_client.training.group import Group
from lighthouse_client.training.rendezvous import RendezvousServer
from lighthouse_client.training.transport import CheckpointTransport, HTTPTransport, ProcessGroupTransport, Transfer

HOST = "127.0.0.1"
TIMEOUT = timedelta(seconds=120)
SOURCE, HEALER = 0, 1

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
        store.set("rendezvous", RendezvousServer(HOST).address)
        store.set("metadata", transport.metadata())
    group = Group(store.get("rendezvous").decode(), "healing", rank, 2, host=HOST, device=torch.device("cpu"))
    group.connect()
    transfer = Transfer(group, 1, 1, SOURCE, store.get("metadata").decode(), (HEALER,), lambda _: None, lambda: None)
    if rank == SOURCE:
        return lambda: transport.send(transfer, state)
    return lambda: transport.receive(transfer, state, in_place=True)


def torchft(in_place: bool, rank: int, state: State, store: dist.Store) -> Copy:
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


def serve(method: str, rank: int, megabytes: int, layers: int, store_file: str, pipe: Connection) -> None:
    torch.set_num_threads(1)
    state = make_state(megabytes, layers)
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


def measure(methods: list[str], megabytes: int, layers: int, repeats: int) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    pipes: dict[str, list[Connection]] = {method: [] for method in methods}
    samples: dict[str, list[tuple[float, int]]] = {method: [] for method in methods}
    processes = []
    with tempfile.TemporaryDirectory() as directory:
        try:
            for number, method in enumerate(methods):
                for rank in (SOURCE, HEALER):
                    ours, theirs = context.Pipe()
                    arguments = (method, rank, megabytes, layers, f"{directory}/{number}", theirs)
                    processes.append(context.Process(target=serve, args=arguments))
                    processes[-1].start()
                    theirs.close()
                    pipes[method].append(ours)
                # The first copy waits for start-up and warms the connection.
                copy_once(pipes[method])
            for _ in range(repeats):
                for method in methods:
                    samples[method].append(copy_once(pipes[method]))
        finally:
            for process in processes:
                process.kill()
                process.join()
    seconds = {method: [sample[0] for sample in samples[method]] for method in methods}
    return [
        {
            "method": method,
            "seconds": statistics.median(seconds[method]),
            "fastest_seconds": min(seconds[method]),
            "ratio_to_raw_gloo": statistics.median(seconds[method]) / statistics.median(seconds["raw gloo"]),
            "extra_peak_megabytes": max(extra for _, extra in samples[method]) / 10**6,
        }
        for method in methods
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--layers", type=int, default=50, help="each has a weight and a small bias")
    parser.add_argument("--repeats", type=int, default=11)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    methods = list(METHODS)
    if importlib.util.find_spec("torchft") is None:
        print("torchft is not installed, so it is left out")
        methods = [method for method in methods if not method.startswith("torchft")]

    rows = measure(methods, options.megabytes, options.layers, options.repeats)
    print(f"{options.megabytes} MB in {2 * options.layers} tensors, median of {options.repeats}")
    print(f"{'':32}{'seconds':>9}{'fastest':>9}{'ratio':>7}{'extra MB':>10}")
    for row in rows:
        method, seconds, fastest, ratio, extra = row.values()
        print(f"{method:32}{seconds:9.3f}{fastest:9.3f}{ratio:7.2f}{extra:10.1f}")
    if options.json:
        settings = {"megabytes": options.megabytes, "layers": options.layers, "repeats": options.repeats}
        machine = {"cores": os.cpu_count(), "torch": torch.__version__}
        options.json.write_text(json.dumps({**settings, **machine, "results": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
