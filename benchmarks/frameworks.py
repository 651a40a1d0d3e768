"""Two replicas of Hugging Face's Trainer against the stock Trainer on two DDP processes, with the same global batch.

Targets: 1.1 times stock's tiny step and evaluation, 1.03 times its step with 10M parameters, and 50 ms more for 1,024
batches.
"""

import os
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks import servers
from tests.harness import journal
from tests.harness.run import Run
from tests.support.waiting import wait_until

TURNS, EVALUATIONS, EVALUATION_BATCHES = 7, 5, 64


class Case(NamedTuple):
    width: int
    layers: int
    batch_size: int
    tokens: int
    batches_per_step: int
    steps: int
    evaluates: bool = False


TINY, EVALUATION, MANY = "A step of a tiny GPT-2", "An evaluation", "A step of 1,024 batches"
CASES = {
    TINY: Case(64, 2, 8, 32, 2, 200, evaluates=True),
    "A step with 10M parameters": Case(384, 6, 4, 32, 2, 25),
    MANY: Case(8, 0, 1, 4, 1024, 8),
}


def train(case: Case, directory: Path, as_replica: bool) -> None:
    import transformers

    from lighthouse_client.integrations.transformers import LighthouseTrainer

    os.environ |= {"OMP_NUM_THREADS": "1", **({} if as_replica else {"LOCAL_RANK": os.environ["RANK"]})}
    ends: list[float] = []
    busy: list[float] = []
    evaluations: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            ends.append(time.perf_counter())
            busy.append(time.thread_time())
            control.should_evaluate = case.evaluates and state.global_step > case.steps

        def on_evaluate(self, *_: Any, **__: Any) -> None:
            evaluations.append(time.perf_counter() - ends[-1])

    def samples(batches: int) -> list[dict[str, torch.Tensor]]:
        rows = torch.randint(256, (batches * case.batch_size, case.tokens))
        return [{"input_ids": row, "labels": row} for row in rows]

    transformers.set_seed(0)
    sizes = {"n_embd": case.width, "n_layer": case.layers, "n_head": 2, "n_positions": case.tokens}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=256, **sizes))
    steps = case.steps + EVALUATIONS * case.evaluates
    args = transformers.TrainingArguments(
        str(directory / "output"),
        max_steps=steps,
        per_device_train_batch_size=case.batch_size,
        per_device_eval_batch_size=case.batch_size,
        gradient_accumulation_steps=case.batches_per_step // (1 if as_replica else 2),
        ddp_find_unused_parameters=False,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    data = {"train_dataset": samples(steps * case.batches_per_step), "eval_dataset": samples(EVALUATION_BATCHES)}
    job = {"lighthouse": {"min_replicas": 2, "checkpoint_dir": None}} if as_replica else {}
    kind: Any = LighthouseTrainer if as_replica else transformers.Trainer
    kind(model, args, callbacks=[Clock], **data, **job).train()
    clocks = {"step_s": ends[case.steps // 5 : case.steps], "host_s": busy[case.steps // 5 : case.steps]}
    medians = {name: median(end - start for start, end in pairwise(times)) for name, times in clocks.items()}
    journal.write("timed", **medians, evaluation_s=median(evaluations or [0]))


def timed(case: Case, as_replica: bool) -> dict[str, float]:
    with (
        servers.scratch() as directory,
        servers.ours(directory) as (server, _),
        Run(server.url, "bench", directory) as run,
    ):
        call = (train, case, directory, as_replica)
        processes = [run.start(name, *call) for name in "ab"] if as_replica else run.start_ranks("ddp", 2, *call)
        wait_until(lambda: all(each.last("timed") for each in processes), run.logs, 600)
        return dict(processes[0].last("timed"))


def measure() -> dict[str, Any]:
    """In milliseconds, stock and then as replicas: the medians of several turns."""
    results = {}
    for name, case in CASES.items():
        ways = list(
            zip(*([timed(case, as_replica) for as_replica in (False, True)] for _ in range(TURNS)), strict=True)
        )
        more = {TINY: {EVALUATION: "evaluation_s"}, MANY: {f"{MANY}, in the script's own CPU time": "host_s"}}
        for row, key in {name: "step_s", **more.get(name, {})}.items():
            results[row] = [1000 * median(turn[key] for turn in way) for way in ways]
    return results


def report(results: dict[str, Any]) -> list[list[str]]:
    rows = [["", "Stock, on DDP", "Replicas", "Added", "Times stock's"]]
    for name, (stock_ms, own_ms) in results.items():
        rows.append(
            [name, *(f"{each:.1f} ms" for each in (stock_ms, own_ms, own_ms - stock_ms)), f"{own_ms / stock_ms:.2f}"]
        )
    return rows
