"""An evaluation during training: the processes divide the calls of `prediction_step`, and each gets all results."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import recursively_apply, send_to_device
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_pt_utils import find_batch_size

from lighthouse_client.integrations._shared import Job
from lighthouse_client.integrations._shared.sharing import MAX_GATHERED_BYTES
from lighthouse_client.integrations._trainer import stock
from lighthouse_client.integrations._trainer.passes import as_one_process
from lighthouse_client.integrations._trainer.tallies import Apart, Calls, make_calls, put_off


class CannotShare(Exception):
    """`prediction_step` has built up state of the script's own, which has been taken back."""


class SharedEvaluation:
    """One call of `evaluation_loop`. Trainer's own loop gets this in place of its loader, and goes over the results.

    `whole` is the loader from which Accelerate has made `prepared`.
    """

    def __init__(self, trainer: Any, job: Job, prepared: Any, whole: DataLoader[Any]) -> None:
        self._trainer, self._job, self._prepared, self._whole = trainer, job, prepared, whole
        self._predict, self._preprocess = trainer.prediction_step, trainer.preprocess_logits_for_metrics
        self._cuts = trainer.gather_function != trainer.accelerator.gather  # Which is Seq2SeqTrainer's.
        self._name = ""
        self._current: dict[str, Any] = {}
        self._options: tuple[bool, Any] = (False, None)

    def run(
        self,
        loop: Callable[..., Any],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        *more: Any,
        **rest: Any,
    ) -> Any:
        trainer = self._trainer
        loss_only = trainer.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        self._options, self._name = (loss_only, ignore_keys), repr([description, loss_only, ignore_keys, more, rest])
        own = {"prediction_step": self._replay, "preprocess_logits_for_metrics": None, "gather_function": self._cut}
        with stock.replaced(trainer, own), as_one_process(trainer), self._reading():
            return loop(self, description, prediction_loss_only, ignore_keys, *more, **rest)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def __len__(self) -> int:
        return len(self._whole)

    def __iter__(self) -> Iterator[Any]:
        job, loader = self._job, self._prepared
        with contextlib.ExitStack() as undo:
            with job.script.watch.taken_back_by(undo, MAX_GATHERED_BYTES) as self._changes:
                results = job.sharing.each_batch(self._result, self._whole, self._name)
            if any(each["left"] is None for each in results):
                raise CannotShare
            undo.pop_all()
        while results:
            job.script.traces.set(results[0].pop("left"))
            self._current = send_to_device(results.pop(0), self._trainer.args.device)
            size, loader.end_of_dataloader = self._current["size"], not results
            if isinstance(loader, DataLoaderDispatcher):
                loader.remainder = size or -1
            yield self._current["inputs"] or ({} if size is None else {"size": torch.empty(size, 0)})
        job.script.traces.conclude(job.ranks)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Trainer and TRL ask the prepared loader whether a batch is the last, and how much of that counts."""
        (loader := self._prepared).begin()
        if loader.remainder > 0 and not self._trainer.accelerator.split_batches:
            loader.remainder %= loader.total_batch_size // self._trainer.args.world_size
        try:
            yield
        finally:
            loader.end()
            self._trainer.callback_handler.eval_dataloader = loader  # Callbacks may read it.

    def _cut(self, values: Any) -> Any:
        """Trainer repeats each batch's loss for a whole batch's samples."""
        count = self._prepared.remainder if self._cuts and self._prepared.end_of_dataloader else 0
        return recursively_apply(lambda each: each[:count], values) if count > 0 else values

    def _replay(self, *arguments: Any, **keywords: Any) -> Any:
        make_calls(self._trainer, self._current["calls"])
        return self._current["outputs"]

    def _result(self, number: int, inputs: Any) -> dict[str, Any]:
        trainer, args, (loss_only, ignore_keys) = self._trainer, self._trainer.args, self._options
        if not isinstance(self._whole.dataset, IterableDataset):
            self._prepared.end_of_dataloader = number == len(self._whole) - 1
        size = find_batch_size(inputs := send_to_device(inputs, args.device))
        later = put_off(trainer, [stock.TRACK_LOSSES], calls := Calls())
        with Apart(trainer, "eval", calls), stock.replaced(trainer, later):
            loss, logits, labels = self._predict(trainer.model, inputs, loss_only, ignore_keys=ignore_keys)
        if logits is not None and self._preprocess is not None:  # It exists to keep the logits from piling up.
            logits = self._preprocess(logits, labels)
        result = {
            "outputs": (loss, logits, labels),
            "inputs": dict(inputs) if "inputs" in args.include_for_metrics else None,
            "calls": calls,
            "size": size,
        }
        result = result if args.eval_accumulation_steps is None else dict(send_to_device(result, "cpu"))
        return result | {"left": self._job.script.left_by_evaluation(self._changes)}
