"""A model of GPT-2's size, whose steps are timed in one plain process, under DDP, or in a replica."""

import json
import statistics
import sys
import time

import torch

from lighthouse_client.training import Options, Replica
from tests.gpu import trainer
from tests.gpu.jobs import ON_GPU

# GPT-2's vocabulary, width, layers and context. On the CPU only the script is on trial, so the model is tiny.
VOCABULARY, WIDTH, LAYERS, CONTEXT = (50257, 768, 12, 1024) if ON_GPU else (512, 64, 2, 32)
BATCH, WARM_UP_STEPS, SHORT_RUN_STEPS, LONG_RUN_STEPS = 8, 4, 14, 64
TOKENS = f"{BATCH} x {CONTEXT}"


class Gpt(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = torch.nn.Embedding(VOCABULARY, WIDTH), torch.nn.Embedding(CONTEXT, WIDTH)
        torch.nn.init.normal_(self.tokens.weight, std=0.02)
        shape = {"d_model": WIDTH, "nhead": WIDTH // 64, "dim_feedforward": 4 * WIDTH}
        layout = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = torch.nn.ModuleList(torch.nn.TransformerEncoderLayer(**shape, **layout) for _ in range(LAYERS))
        self.norm = torch.nn.LayerNorm(WIDTH)

    def forward(self, text):
        mask = torch.nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=text.device)
        hidden = self.tokens(text[:, :-1]) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.norm(hidden) @ self.tokens.weight.T
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def time_steps(spec, model, optimizer, steps, rank, commit):
    on_gpu, ends = spec.device != "cpu", []
    for _ in steps:
        text = torch.randint(VOCABULARY // 8, (BATCH, CONTEXT + 1), generator=torch.Generator().manual_seed(rank()))
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = model(text.to(spec.device))
        loss.backward()
        if commit():
            optimizer.step()
            last_loss, used_mb = loss.item(), trainer.memory_mb(spec.device)[1]
            ends.append(time.perf_counter())
    durations = [end - start for start, end in zip(ends[WARM_UP_STEPS - 1 :], ends[WARM_UP_STEPS:], strict=False)]
    peak_mb = torch.cuda.max_memory_allocated(spec.device) / 2**20 if on_gpu else used_mb
    times = {"step_ms": 1000 * statistics.median(durations), "mean_ms": 1000 * statistics.mean(durations)}
    spec.log("cost", **times, peak_mb=peak_mb, used_mb=used_mb, loss=last_loss)


def main(spec):
    with trainer.on_device(spec):
        torch.manual_seed(0)
        model, steps = Gpt().to(spec.device), spec.steps or SHORT_RUN_STEPS
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        if spec.way == "plain":
            time_steps(spec, model, optimizer, range(steps), lambda: 0, lambda: True)
            return
        if spec.wrap == "ddp":
            trainer.meet_ranks(spec, spec.backend, spec.name, spec.rank, spec.ranks)
            model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            time_steps(spec, model, optimizer, range(steps), lambda: spec.rank, lambda: True)
            torch.distributed.destroy_process_group()
            return
        with Replica(
            model, optimizer, options=Options(backend=spec.backend), min_replicas=spec.min_replicas
        ) as replica:
            time_steps(spec, model, optimizer, replica.steps(steps), lambda: replica.rank, replica.commit)


if __name__ == "__main__":
    main(trainer.Spec(**json.loads(sys.argv[1])))
