"""A plain DistributedDataParallel script. It knows nothing of Lighthouse: only the torchrun command does.

Start `lighthouse serve`, then run this in two or three terminals, and interrupt or add one at any time:

    torchrun --rdzv-backend lighthouse --rdzv-endpoint 127.0.0.1:29510 --rdzv-id demo \\
        --nnodes 1:3 --max-restarts 10 examples/torchrun_elastic.py

Every change of nodes restarts the workers, which go on from the last checkpoint. On several machines, that file
must be on a shared disk.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train(checkpoint: Path, steps: int, step_s: float) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = torch.nn.Linear(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    first_step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first_step = saved["step"]
    parallel = DistributedDataParallel(model)
    print(f"rank {rank} of {world_size} starts at step {first_step}", flush=True)

    for step in range(first_step + 1, steps + 1):
        inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(step * world_size + rank))
        loss = torch.nn.functional.mse_loss(parallel(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(step_s)
        if rank == 0 and (step % 10 == 0 or step == steps):
            partial = checkpoint.with_suffix(f".{os.getpid()}.partial")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, partial)
            partial.replace(checkpoint)
            print(f"saved step {step}, loss {loss.item():.4f}", flush=True)
    print(f"rank {rank} of {world_size} has finished", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, default=Path("torchrun_elastic.pt"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--step-s", type=float, default=0.1, help="a pause in each step, to leave time to watch")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.checkpoint, arguments.steps, arguments.step_s)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
