"""The scripts whose saves are in checkpoints/format-2. They use only what the user docs of f2a00fd show.

Each trains for three epochs on samples that carry their own numbers, and notes what it does in every step.
"""

import json
import os
import signal
import tarfile
import uuid
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lighthouse_client import LighthouseClient
from lighthouse_client.training import DiLoCo, ElasticSampler, ElasticStream, Options, Replica
from tests.support import fork
from tests.support.servers import free_port

EPOCHS, BATCH_SIZE, SYNC_EVERY = 3, 2, 3
SHARD_SIZES = (9, 4, 11, 7, 5, 10, 8)
SIZE = sum(SHARD_SIZES)


@dataclass(frozen=True)
class Case:
    script: str  # "sampler" or "stream" for `own_loop`, or else a function of framework_scripts.py.
    saved_step: int  # In the middle of the second epoch.
    data: dict = field(default_factory=dict)  # Arguments of the sampler, the stream or the framework's dataset.
    members: int = 2
    ranks: int = 1
    diloco: bool = False
    salvaged: bool = False  # A member died in the step before the save, and the others committed it.
    ordered: bool = True  # The resumed job must keep the release's order. If not, all samples have one value.


FIXED = {"global_batch_size": 8}
CASES = {
    "sampler": Case("sampler", 19),
    "sampler-salvaged": Case("sampler", 13, members=3, salvaged=True),
    "sampler-fixed": Case("sampler", 10, FIXED, members=3),
    "sampler-diloco": Case("sampler", 40, members=1, diloco=True),
    "sampler-fsdp2": Case("sampler", 19, ranks=2),
    "stream": Case("stream", 13, {"shuffle_block": 3, "num_workers": 2}, members=3, ordered=False),
    "stream-fixed": Case("stream", 10, FIXED, members=3),
    "stream-fixed-salvaged": Case("stream", 10, FIXED, members=3, salvaged=True),
    "stream-diloco": Case("stream", 22, diloco=True, ordered=False),
    **{
        f"{framework}-{kind}": Case(framework, 10, {"iterable": kind == "iterable"}, ordered=kind == "iterable")
        for framework in ("trainer", "lightning", "accelerate")
        for kind in ("indexed", "iterable")
    },
}


class Model(torch.nn.Module):
    """Gives the mean loss of the samples with these numbers."""

    def __init__(self, case):
        super().__init__()
        self.hidden, self.head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, bias=False)
        self.ordered = case.ordered

    def forward(self, numbers):
        angles = numbers.float() if self.ordered else torch.ones(len(numbers))
        inputs = torch.stack([angles.sin(), angles.cos()], dim=1)
        return (self.head(self.hidden(inputs).tanh()) - 3 * inputs.flip(1)).square().mean()


def optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, gamma=0.8)


def weights_of(model):
    whole = (each.full_tensor() if isinstance(each, DTensor) else each for each in model.state_dict().values())
    return [round(value, 6) for each in whole for value in each.flatten().tolist()]


def note(**entry):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(json.dumps(entry) + "\n")


def write_shards(directory):
    directory.mkdir()
    numbers = iter(range(SIZE))
    for shard, size in enumerate(SHARD_SIZES):
        (directory / f"part-{shard}.jsonl").write_text("".join(f"{next(numbers)}\n" for _ in range(size)))


def own_loop(case, directory, arguments, dies):
    model, split = Model(case), (int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    if split[1] > 1:
        dist.init_process_group("gloo")
        fully_shard(model)
    optimizer, scheduler = optimizer_and_scheduler(model)

    def update():
        optimizer.step()
        scheduler.step()

    sync = DiLoCo(SYNC_EVERY) if case.diloco else None
    with Replica(model, optimizer, {"scheduler": scheduler}, update=update, sync=sync, **arguments) as replica:
        if case.script == "sampler":
            data = ElasticSampler(replica, SIZE, BATCH_SIZE, seed=5, epochs=EPOCHS, **case.data)
            batches = data.loader(range(SIZE), split)
        else:
            shards = str(directory / "shards/*.jsonl")
            data = batches = ElasticStream(replica, shards, BATCH_SIZE, seed=5, epochs=EPOCHS, **case.data)
        for step in replica.steps():
            optimizer.zero_grad()
            entry = {"step": step, "epoch": data.epoch, "seed": replica.seed, "weights": weights_of(model)}
            if dies and step == case.saved_step - 1:
                LighthouseClient().configure(min_replicas=1)
                os.kill(os.getpid(), signal.SIGKILL)
            samples = []
            for batch, share in batches:
                (model(batch) * share).backward()
                samples += batch.tolist() if share else []
            if replica.commit():
                note(**entry, samples=samples)
    note(step=replica.step, weights=weights_of(model), samples=[])


def train(case, directory, seed, dies):
    torch.manual_seed(seed)
    options = Options(keep_checkpoints=100, salvage=case.salvaged or None)
    arguments = {"checkpoint_dir": str(directory / "saves"), "checkpoint_every": case.saved_step, "options": options}
    if case.script in ("sampler", "stream"):
        own_loop(case, directory, arguments, dies)
    else:
        from tests.released import framework_scripts

        getattr(framework_scripts, case.script)(case, directory / "output", arguments)


def unpack(fixture, directory):
    with tarfile.open(fixture.with_suffix(".tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4.
        archive.extractall(directory / "saves")


def run(url, case, directory, *, seed, members=1, ranks=None, victim=None):
    """Train as a new job, which resumes from a save that was unpacked into `directory`.

    Returns an entry for each step, with all members' samples and the first one's view of the rest, and one for the end.
    """
    ranks, job, processes = ranks or case.ranks, uuid.uuid4().hex, []
    write_shards(directory / "shards")
    with LighthouseClient(url, job) as client:
        client.configure(min_replicas=members, heartbeat_timeout_s=60)
    env = {"LIGHTHOUSE_URL": url, "LIGHTHOUSE_JOB": job, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    try:
        for member in range(members):
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
            for rank in range(ranks):
                own = {**env, "LIGHTHOUSE_REPLICA_ID": str(member), "JOURNAL": f"{directory}/journal-{member}-{rank}"}
                own |= {**meeting, "RANK": str(rank)} if ranks > 1 else {}
                processes.append(fork.start(train, case, directory, seed, member == victim, env=own))
        for number, process in enumerate(processes):
            process.join(150)
            assert process.exitcode == (-signal.SIGKILL if number // ranks == victim else 0)
    finally:
        for process in processes:
            process.kill()
    return read_journals(directory)


def read_journals(directory):
    steps = {}
    for journal in sorted(directory.glob("journal-*")):
        for entry in map(json.loads, journal.read_text().splitlines()):
            steps.setdefault(entry["step"], {**entry, "samples": []})["samples"] += entry["samples"]
    return [steps[step] for step in sorted(steps)]
