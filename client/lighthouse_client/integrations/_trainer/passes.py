"""This member's passes, through the trainer's own `training_step`, and what they add to the job's counters."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device
from transformers import Trainer

from lighthouse_client.integrations._shared import Job, Pass
from lighthouse_client.integrations._trainer import stock
from lighthouse_client.integrations._trainer.books import trl_metrics

_TRL_TOKENS_LOGGED = "num_tokens"


class Passes:
    """Make it before the trainer's methods are replaced."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._accelerator = trainer, trainer.accelerator
        names = ("training_step", "get_batch_samples", "floating_point_ops", stock.TRACK_TOKENS)
        self._stock = {name: getattr(trainer, name) for name in names}
        self._no_sync, self._backward = trainer.accelerator.no_sync, trainer.accelerator.backward
        self._may_change_batches = type(trainer).get_batch_samples is not Trainer.get_batch_samples
        self.start_again()

    def start_again(self) -> None:
        self._sums = defaultdict[str, Any](int, loss=0.0, flos=0.0, tokens=0)

    def sums(self) -> Mapping[str, Any]:
        return dict(self._sums)

    def count(self, batch: Any) -> Any:
        """Trainer's `num_items_in_batch`."""
        with as_one_process(self._trainer):
            # A copy, since a subclass may change the batch there, and gets it again before its pass.
            return self._stock["get_batch_samples"](iter([copy.copy(batch)]), 1, self._trainer.args.device)[1]

    def run(self, job: Job, model: torch.nn.Module, one: Pass) -> None:
        """With the arguments that one process would give, so that any loss comes out as it would there."""
        trainer, device = self._trainer, self._trainer.args.device
        count = None if job.count is None else torch.tensor(_whole_if_it_is(job.count), device=device)
        trainer.current_gradient_accumulation_steps, factor = job.size, job.size * one.share

        def backward(loss: torch.Tensor, **keywords: Any) -> None:
            self._backward(loss * factor, **keywords)

        with (
            as_one_process(trainer, backward=backward),
            contextlib.nullcontext() if one.is_last else self._no_sync(model),
            self._counting(one.counts) as sums,
        ):
            batch = one.batch if device.type == "cpu" else send_to_device(one.batch, device)
            if self._may_change_batches:
                (batch,), _ = self._stock["get_batch_samples"](iter([batch]), 1, device)
            sums["loss"] = self._stock["training_step"](model, batch, count)
            sums["flos"] = float(self._stock["floating_point_ops"](batch))
            self._stock[stock.TRACK_TOKENS](batch)

    def add_up(self, reduced: Mapping[str, Any]) -> None:
        """The step is committed."""
        trainer = self._trainer
        trainer.current_flos += reduced["flos"] / trainer.args.world_size  # Trainer sums this over the ranks.
        trainer.state.num_input_tokens_seen += int(reduced["tokens"])
        if (metrics := trl_metrics(trainer)) is None:
            return
        for name in [key.removeprefix("times ") for key in reduced if key.startswith("times ")]:
            times = int(reduced[f"times {name}"])
            metrics["train"][name] += [reduced[f"total {name}"] / times] * times
        if hasattr(trainer, stock.TRL_TOKENS):
            vars(trainer)[stock.TRL_TOKENS] += int(reduced.get("TRL's tokens", 0))
            if _TRL_TOKENS_LOGGED in metrics["train"]:
                metrics["train"][_TRL_TOKENS_LOGGED] = [getattr(trainer, stock.TRL_TOKENS)]

    @contextlib.contextmanager
    def _counting(self, counts: bool) -> Iterator[dict[str, Any]]:
        """What the block adds to the trainer's counters goes to the step's sums instead."""
        trainer, sums = self._trainer, dict[str, Any]()
        with (
            stock.replaced(trainer.state, {"num_input_tokens_seen": 0}),
            stock.replaced(trainer, {stock.TRL_TOKENS: 0} if hasattr(trainer, stock.TRL_TOKENS) else {}),
            apart(trainer, "train") as metrics,
        ):
            yield sums
            sums["tokens"] = trainer.state.num_input_tokens_seen
            if hasattr(trainer, stock.TRL_TOKENS):
                sums["TRL's tokens"] = getattr(trainer, stock.TRL_TOKENS)
        for name, values in metrics.items():
            sums |= {f"total {name}": float(sum(values)), f"times {name}": len(values)} if values else {}
        for name, value in sums.items() if counts else ():
            self._sums[name] += value


@contextlib.contextmanager
def as_one_process(trainer: Any, **methods: Any) -> Iterator[None]:
    """The job sums over ranks as it does over replicas, so Trainer must not. `methods` are the accelerator's."""
    alone = dict.fromkeys(("gather", "pad_across_processes") if trainer.args.world_size > 1 else (), _unchanged)
    with (
        stock.replaced(trainer.accelerator, alone | methods),
        stock.replaced(trainer.args, {"average_tokens_across_devices": False}),
    ):
        yield


@contextlib.contextmanager
def apart(trainer: Any, mode: str) -> Iterator[dict[str, list[Any]]]:
    """The metrics that TRL gathers in the block, which its own lists do not get."""
    metrics, own = trl_metrics(trainer) or {}, defaultdict[str, list[Any]](list)
    before, metrics[mode] = metrics.get(mode), own
    try:
        yield own
    finally:
        metrics[mode] = before


def _unchanged(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
    return tensor


def _whole_if_it_is(number: float) -> float:
    return int(number) if float(number).is_integer() else float(number)
