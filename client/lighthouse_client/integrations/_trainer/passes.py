"""This member's passes, through the trainer's own `training_step`, and what they add to the job's counters."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device
from transformers import Trainer

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._shared import Job, Pass
from lighthouse_client.integrations._shared.reports import copy_to_send
from lighthouse_client.integrations._shared.script.traces import MAX_BYTES
from lighthouse_client.integrations._trainer import stock
from lighthouse_client.integrations._trainer.tallies import Apart, Calls, Unknown, make_calls, put_off, trl_metrics

_TRL_TOKENS_LOGGED = "num_tokens"
_NOTHING = contextlib.nullcontext()


class Passes:
    """Make it before the trainer's methods are replaced."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._accelerator = trainer, trainer.accelerator
        names = ("training_step", "get_batch_samples", "floating_point_ops", stock.TRACK_TOKENS)
        self._stock = {name: getattr(trainer, name) for name in names}
        self._no_sync, self._backward = trainer.accelerator.no_sync, trainer.accelerator.backward
        self._may_change_batches = type(trainer).get_batch_samples is not Trainer.get_batch_samples
        self.start_again()

    def begin(self) -> None:
        """Trainer has made its state. What each pass needs is made once, since a step may have thousands."""
        trainer, self._device = self._trainer, self._trainer.args.device
        self._has_trl_tokens = hasattr(trainer, stock.TRL_TOKENS)
        self._alone, self._in_pass = as_one_process(trainer), as_one_process(trainer)
        self._in_pass.also(trainer.accelerator, {"backward": self._scaled_backward})
        self._calls, self._unknown = Calls(), Unknown(trainer)
        self._in_pass.also(trainer, put_off(trainer, ["log", stock.TRACK_LOSSES], self._calls))
        self._in_pass.also(trainer.state, {"num_input_tokens_seen": 0})
        self._in_pass.also(trainer, {stock.TRL_TOKENS: 0} if self._has_trl_tokens else {})

    def start_again(self) -> None:
        self._sums = defaultdict[str, Any](int, loss=0.0, flos=0.0, tokens=0)
        self._constant = functools.lru_cache(4, typed=True)(self._new_constant)
        # Trainer would go through all of the model's parameters after each pass.
        count = getattr(model := self._trainer.model, "num_parameters", None)
        self._counting_once = stock.replaced(model, {"num_parameters": functools.cache(count)} if count else {})

    def sums(self) -> Mapping[str, Any]:
        return dict(self._sums)

    def count(self, batch: Any) -> Any:
        """Trainer's `num_items_in_batch`."""
        with self._alone:
            # A copy, since a subclass may change the batch there, and gets it again before its pass.
            return self._stock["get_batch_samples"](iter([copy.copy(batch)]), 1, self._device)[1]

    def run(self, job: Job, model: torch.nn.Module, one: Pass) -> None:
        """With the arguments that one process would give, so that any loss comes out as it would there.

        What the pass adds to the trainer's counters goes to the step's sums instead.
        """
        trainer, device = self._trainer, self._device
        count = None if job.count is None else self._constant(_whole_if_it_is(job.count), None, ())
        trainer.current_gradient_accumulation_steps, self._factor = job.size, job.size * one.share
        self._calls.clear()
        self._note_loss = job.note_loss
        with self._in_pass, _NOTHING if one.is_last else self._no_sync(model), Apart(trainer, "train", self._calls):
            batch = one.batch if device.type == "cpu" else send_to_device(one.batch, device)
            if self._may_change_batches:
                (batch,), _ = self._stock["get_batch_samples"](iter([batch]), 1, device)
            with (
                self._unknown.noticing() if one.is_last and job.script.reads_all and job.script.is_shared else _NOTHING
            ):
                sums = {"loss": self._stock["training_step"](model, batch, count)}
            with self._counting_once:
                sums["flos"] = float(self._stock["floating_point_ops"](batch))
            self._stock[stock.TRACK_TOKENS](batch)
            sums["tokens"] = trainer.state.num_input_tokens_seen
            if self._has_trl_tokens:
                sums["TRL's tokens"] = getattr(trainer, stock.TRL_TOKENS)
        if self._calls:
            if (calls := copy_to_send(self._calls, MAX_BYTES)) is None:
                raise ConfigurationError(
                    "a training pass may log only tensors and plain values, to be sent to the writer"
                )
            job.report(one, calls)
        for name, value in sums.items() if one.counts else ():
            self._sums[name] += value

    def make_calls(self, place: int, reports: list[Any]) -> None:
        """Those that the pass of that batch has put off, on whichever member."""
        make_calls(self._trainer, reports[place])

    def add_up(self, reduced: Mapping[str, Any]) -> None:
        """The step is committed."""
        trainer = self._trainer
        trainer.current_flos += reduced["flos"] / trainer.args.world_size  # Trainer sums this over the ranks.
        trainer.state.num_input_tokens_seen += int(reduced["tokens"])
        if (metrics := trl_metrics(trainer)) is None:
            return
        if hasattr(trainer, stock.TRL_TOKENS):
            vars(trainer)[stock.TRL_TOKENS] += int(reduced.get("TRL's tokens", 0))
            if _TRL_TOKENS_LOGGED in metrics["train"]:
                metrics["train"][_TRL_TOKENS_LOGGED] = [getattr(trainer, stock.TRL_TOKENS)]

    def _scaled_backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        self._note_loss(loss)
        if "gradient" in keywords:
            self._backward(loss * self._factor, **keywords)
        else:
            self._backward(
                loss, gradient=self._constant(self._factor, loss.dtype, loss.shape).to(loss.device), **keywords
            )

    def _new_constant(self, value: float, dtype: torch.dtype | None, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.full(shape, value, dtype=dtype, device=self._device)


def as_one_process(trainer: Any) -> stock.replaced:
    """The job sums over ranks as it does over replicas, so Trainer must not."""
    alone = dict.fromkeys(("gather", "pad_across_processes") if trainer.args.world_size > 1 else (), _unchanged)
    return stock.replaced(trainer.accelerator, alone).also(trainer.args, {"average_tokens_across_devices": False})


def _unchanged(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
    return tensor


def _whole_if_it_is(number: float) -> float:
    return int(number) if float(number).is_integer() else float(number)
