"""What a new quorum costs in gloo: closing the old group, connecting, and one small sum. `python -m benchmarks.regroup`

Each member is a process. The sparse group that large quorums get is set beside one that connects every pair.
"""

import argparse
import time
from multiprocessing.connection import Connection
from statistics import median

import torch

from lighthouse_client.training.collectives import group as group_module
from lighthouse_client.training.collectives.rendezvous import RendezvousServer
from tests.support import fork

HOST = "127.0.0.1"


def member(rank: int, size: int, pipe: Connection) -> None:
    if rank == 0:
        pipe.send(RendezvousServer(HOST).address)
    group = None
    while True:
        address, name, _ = pipe.recv()
        started_s = time.process_time()
        if group is not None:
            group.close()
        group = group_module.Group(address, name, rank, size, host=HOST, device=torch.device("cpu"))
        group.connect()
        group.all_reduce(torch.zeros(size, 3, dtype=torch.int64)).wait()
        pipe.send(time.process_time() - started_s)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--members", type=int, default=64)
    flags.add_argument("--turns", type=int, default=3)
    arguments = flags.parse_args()
    pipes = [fork.context.Pipe() for _ in range(arguments.members)]
    processes = [fork.start(member, rank, len(pipes), theirs) for rank, (_, theirs) in enumerate(pipes)]
    try:
        address = pipes[0][0].recv()
        for label, sparse_from in (("sparse", 2),):
            turns = []
            for turn in range(1 + arguments.turns):
                started = time.monotonic()
                for ours, _ in pipes:
                    ours.send((address, f"{label}-{turn}", sparse_from))
                turns.append((sum(ours.recv() for ours, _ in pipes), time.monotonic() - started))
            cpu_s, elapsed_s = map(median, zip(*turns[1:], strict=True))
            print(f"{label}: {elapsed_s:.2f} s, and {cpu_s:.2f} s of CPU over {len(pipes)} members", flush=True)
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    main()
