"""What a heal and a save move for LoRA on distilgpt2. It downloads the model from the Hugging Face hub."""

from pathlib import Path
from typing import Any

import torch

from benchmarks import servers
from lighthouse_client.training import HTTPTransport, Options, ProcessGroupTransport
from lighthouse_client.training.state.tree import split_state
from tests.harness import journal
from tests.harness.run import Run
from tests.support.waiting import wait_until

HEALS = {  # The transport, and whether the script gives `update=`.
    "A blocking heal": (ProcessGroupTransport, False),
    "A blocking heal over HTTP": (HTTPTransport, False),
    "A rolling heal": (ProcessGroupTransport, True),
}


def train(heal: str, directory: Path) -> None:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = get_peft_model(base, LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    transport, rolls = HEALS[heal]
    update = optimizer.step if rolls else None
    options = Options(transport=transport(), keep_checkpoints=100)
    with journal.JournaledReplica(
        model, optimizer, checkpoint_dir=directory, checkpoint_every=2, options=options, update=update
    ) as replica:
        for _ in replica.steps():
            optimizer.zero_grad()
            tokens = torch.randint(50_000, (1, 4))
            model(tokens, labels=tokens).loss.backward()
            if replica.commit():
                if update is None:
                    optimizer.step()
                _, tensors = split_state([model.state_dict(), optimizer.state_dict()])
                journal.write("size", bytes=sum(each.nbytes for each in tensors))


def one_job(heal: str, directory: Path) -> dict[str, int]:
    saves = directory / "saves"
    with servers.ours(directory) as (server, _), Run(server.url, "bench", directory) as run:
        run.patience_s = 600
        a = run.start("a", train, heal, saves)
        wait_until(lambda: len(list(saves.glob("*/.metadata"))) >= 2, run.logs, run.patience_s)
        run.together(a, run.start("b", train, heal, saves), steps=2)
        totals = wait_until(lambda: (totals := server.status("bench")["totals"])["heals"] and totals)
        run.check()
    first, second = (
        {each.stat().st_ino: each.stat().st_size for each in folder.iterdir()} for folder in sorted(saves.iterdir())[:2]
    )
    return {
        "The whole state": a.last("size")["bytes"],
        heal: totals["heal_bytes"] // totals["heals"],
        "The first save": sum(first.values()),
        "A later save": sum(size for inode, size in second.items() if inode not in first),
    }


def measure() -> dict[str, Any]:
    """In bytes. A save's are those that it adds to the disk."""
    results: dict[str, int] = {}
    for heal in HEALS:
        with servers.scratch() as directory:
            results |= one_job(heal, directory)
    return results


def report(results: dict[str, Any]) -> list[list[str]]:
    return [["", "Size"], *([name, f"{size / 1e6:.2f} MB"] for name, size in results.items())]
