"""The three scripts whose saves are in checkpoints/format-1. They use only what 92f46cb, which wrote those, offers.

Each script trains for eight steps. The save of step 4 is kept, with what the script saw in the steps after it.
"""

import json
import os
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from lighthouse_client.training import DiLoCo, ElasticSampler, Replica
from tests.support import fork
from tests.support.servers import free_port

RANKS = {"plain": 1, "diloco": 1, "fsdp2": 2}
SAVED_STEP, STEPS = 4, 8


def make_model():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4), nn.Linear(4, 7, bias=False))
    model[4].weight = model[0].weight
    return model


def train(kind, directory, seed):
    torch.manual_seed(seed)
    model = make_model()
    if sharded := os.environ["WORLD_SIZE"] != "1":
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)
    state = {"scheduler": scheduler, "seen": []}
    sync = DiLoCo(3) if kind == "diloco" else None
    steps = []
    with Replica(model, optimizer, state, sync=sync, checkpoint_dir=directory, checkpoint_every=SAVED_STEP) as replica:
        sampler = ElasticSampler(replica, 20, 3)
        for step in replica.steps(STEPS):
            optimizer.zero_grad()
            samples = sampler.indices()
            tokens = torch.tensor(samples) % 7
            nn.functional.cross_entropy(model(tokens), (tokens + 1) % 7).backward()
            if replica.commit():
                optimizer.step()
                scheduler.step()
                state["seen"].append(samples)
                steps.append(step)
    weights = {key: each.full_tensor() if sharded else each for key, each in model.state_dict().items()}
    if os.environ["RANK"] == "0":
        result = {
            "steps": steps,
            "seen": state["seen"],
            "weights": {key: each.tolist() for key, each in weights.items()},
        }
        Path(directory, "result.json").write_text(json.dumps(result) + "\n")


def run(url, kind, directory, *, seed, ranks=None):
    """Train as a new job, and return the result."""
    ranks = ranks or RANKS[kind]
    env = {"LIGHTHOUSE_URL": url, "LIGHTHOUSE_JOB": f"{kind}-{uuid.uuid4().hex}", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    processes = [fork.start(train, kind, directory, seed, env={**env, "RANK": str(rank)}) for rank in range(ranks)]
    try:
        for process in processes:
            process.join(150)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
    return json.loads(Path(directory, "result.json").read_text())
