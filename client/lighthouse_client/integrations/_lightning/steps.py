"""A step in Lightning's loop, which goes through all its batches with their hooks, and runs only this member's."""

import contextlib
import copy
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.memory import recursive_detach

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._lightning import private
from lighthouse_client.integrations._lightning.books import Books
from lighthouse_client.integrations._lightning.effects import Effects, Report
from lighthouse_client.integrations._lightning.hooks import START, BatchHooks
from lighthouse_client.integrations._lightning.private import ClosureResult
from lighthouse_client.integrations._shared import Job, MeanLoss, Pass, logger

_STOPS_LATE = (
    "on_train_batch_end has set should_stop after batch %d, from results that come only at the step's end. So the job "
    "takes step %d, which one process would have dropped. To get the same, stop only when the optimizer has stepped"
)
_READS_A_METRIC = (
    "training_step calls compute() on %s, which there lacks the step's earlier batches, so the value is not that of "
    "one process. Log the metric itself, or compute it in on_train_batch_end"
)


class Steps:
    def __init__(
        self, trainer: Trainer, job: Job, books: Books, effects: Effects, weight: Callable[[Any], Any] | None
    ) -> None:
        self._is_open = self._has_named_reads = False
        self._trainer, self._job, self._books, self._effects, self._weight = trainer, job, books, effects, weight
        self._module, self._loops = trainer.lightning_module, private.Loops(trainer)
        self._passes: Iterator[Pass] | None = None  # Of the present slot, until it has been run.
        self._own: Pass | None = None  # The one whose batch Lightning has fetched.
        self._latest: tuple[Any, Any] | None = None  # A batch on its device, and its result.
        self._losses = MeanLoss(job)
        self._hooks = BatchHooks(trainer, books, job.script)
        self._first = 0  # The step's first batch, counted in its epoch.
        if self._hooks.read_batches:
            logger.info("a hook reads `batch`, so every replica loads all batches")
            job.load_all_batches()

    def fetch(self) -> Any:
        if self._passes is not None:  # on_train_batch_start has ended the last epoch, by returning -1.
            self._books.slot = self._books.waiting = 0
            self.leave()
        if not self._is_open:
            self._begin()
        job, slot = self._job, self._books.slot
        if self._hooks.exist:
            job.script.turns.come_to(slot)
        # The ranks run a row of batches together, when Lightning has come to its last.
        row = slot // job.ranks if (slot + 1) % job.ranks == 0 or slot + 1 >= job.size else None
        batch = job.batch_at(slot) if self._hooks.read_batches else None
        self._passes = filter(self._has_batch, () if row is None else job.passes(row, self._losses))
        self._own = next(self._passes, None) if row is not None and job.has_pass(row) else None
        if self._own is not None:
            if self._own.number == slot or not (self._hooks.starting or self._hooks.read_batches):
                return self._own.batch
            self._passes, self._own = itertools.chain([self._own], self._passes), None  # The hooks are for another.
        if batch is not None:
            return batch
        if self._latest is None and self._hooks.exist:
            return job.probes.any_batch()
        self._loops.skip_next_transfer()
        return () if self._latest is None else copy.copy(self._latest[0])

    def run(self, batch: Any, zero_grad: Callable[[], None] | None) -> Any:
        passes, self._passes = self._passes, None
        if passes is None:
            raise ConfigurationError("the optimizer has called its closure twice, and the job has one gradient a step")
        if self._own is not None:
            is_late = 0 <= self._own.number < self._books.slot
            with self._job.script.turns.as_before(self._own.number) if is_late else contextlib.nullcontext():
                self._run_pass(self._own, batch, zero_grad)
        else:
            self._rehearse(batch)
            if zero_grad is not None:
                zero_grad()
        for one in passes:
            self._run_further_pass(one)
        assert self._latest is not None
        self._loops.results.batch = batch  # For what the hooks log.
        slot, self._books.slot = self._books.slot, self._books.slot + 1
        if self._books.slot >= self._job.size:
            return self._end(slot, self._latest[1].extra)
        self._hooks.after(slot, batch)
        return self._latest[1]

    def count_unfinished_step(self) -> None:
        """The epoch ends within a step. Its batches so far count in metrics and hooks, as in one process."""
        if not (self._is_open and (done := self._books.slot)):
            return
        self._is_open, first_waiting, self._books.waiting = False, done - self._books.waiting, 0

        def after_batch(slot: int, report: Any) -> None:
            if report["effects"]:
                self._effects.apply(report["effects"])
                self._trainer.callback_metrics.update(self._loops.results.metrics(on_step=True)["callback"])
            if slot >= first_waiting:
                self._catch_up(slot, self._loops.batches.batch_idx - self._first - slot, report)

        if missing := self._job.end_unfinished_step(done, after_batch):
            logger.warning("training has stopped within a step, and the epoch's metrics lack %d batches of it", missing)

    def leave(self) -> None:
        self._is_open, self._passes = False, None

    def follow(self) -> None:
        """The update of a newcomer that is catching up, and whose loop stands still."""
        self._loops.optimizer_step()
        for callback in self._trainer.callbacks:
            if isinstance(callback, WeightAveraging):
                callback.on_train_batch_end(self._trainer, self._module, None, None, 0)

    def _begin(self) -> None:
        job, progress = self._job, self._loops.batches.batch_progress
        if not job.begin_step(self._trainer.current_epoch):
            self._loops.end_stream(self._effects.take_released_totals())
            raise StopIteration
        job.script.is_divided |= self._hooks.read_effects
        progress.reset_on_run()
        progress.current.increment_by(job.batch + self._books.slot)
        for one in filter(self._has_batch, job.checks(self._losses)):
            if one.is_audit:
                self._module.zero_grad()
            self._run_further_pass(one)
        self._is_open, self._first = True, job.batch
        self._hooks.find_late()
        for slot in range(self._books.slot - self._books.waiting, self._books.slot):  # It takes over within a step.
            self._hooks.keep(slot, self._transfer_again(job.batch_at(slot)) if self._hooks.read_batches else None)
        self._losses.start_again()

    def _end(self, last: int, extra: dict[str, Any]) -> Any:
        job, progress, waiting = self._job, self._loops.batches.batch_progress, self._books.waiting
        self._is_open, self._books.slot, self._books.waiting = False, 0, 0

        def after_batch(slot: int, reports: list[Any]) -> None:
            if not slot:  # Where a stream ends, a member that did not read it may have taken the step for longer.
                progress.increment_by(len(reports) - job.size, is_last_batch=job.epoch > self._trainer.current_epoch)
            if reports[slot]["effects"]:
                self._effects.apply(reports[slot]["effects"])
            if last - waiting <= slot < min(last, len(reports) - 1):
                was_stopping = self._trainer.should_stop
                self._catch_up(slot, len(reports) - 1 - slot, reports[slot])
                if not was_stopping and self._loops.is_stopping():
                    logger.error(_STOPS_LATE, self._first + slot, self._trainer.global_step + 1)
            if slot < len(reports) - 1:
                self._hooks.check_none_has_missed(has_waited=slot >= last - waiting)

        reports = job.end_step(after_batch)
        self._loops.results.batch_size = reports[-1].get("size")  # For what the hooks after the step log.
        if reports[-1]["outputs"] is not None:
            self._hooks.give_last(reports[-1])
        if progress.is_last_batch:
            self._effects.take_released_totals()
        return ClosureResult(reports[-1]["loss"], extra=extra)

    def _catch_up(self, slot: int, batches_ago: int, report: Any) -> None:
        with self._loops.earlier_by(batches_ago), self._job.script.in_late_hooks(slot):
            self._hooks.catch_up(slot, self._first + slot, report)

    def _has_batch(self, one: Pass) -> bool:
        """A collator may return None, to have a batch skipped."""
        if one.batch is None:
            self._report(one, {}, None, {})
        return one.batch is not None

    def _transfer_again(self, batch: Any) -> Any:
        if not self._hooks.count_batches:
            return self._loops.transfer(batch)
        with contextlib.ExitStack() as undo, self._job.script.repeating(undo):
            return self._loops.transfer(batch)

    def _run_further_pass(self, one: Pass) -> None:
        """The hooks of its batch have run. The script's may have changed the batch, so they run again if they can."""
        batch = self._transfer_again(one.batch)
        owners = self._hooks.may_change_batches if one.is_audit or one.number < 0 else self._hooks.starting
        script, is_own = self._job.script, one.number >= 0 and not one.is_audit
        with script.turns.as_before(one.number if is_own else math.inf), contextlib.ExitStack() as stack:
            if owners and not script.teachers.has_one_moving:
                with script.repeating(stack), self._effects.taken():  # They have counted this batch.
                    for owner in owners:
                        self._loops.call_hook(owner, START, batch, self._job.batch + max(one.number, 0))
            self._run_pass(one, batch)

    def _run_pass(self, one: Pass, batch: Any, zero_grad: Callable[[], None] | None = None) -> None:
        job, kept = self._job, copy.copy(batch)
        factor = one.share * job.size  # Lightning divides by a whole step's number of batches, also in a short one.
        if self._weight is not None and one.number >= 0:
            job.replica.set_weight(self._weight(batch))
            factor = self._trainer.accumulate_grad_batches
        self._loops.results.batch = batch
        with job.in_pass(one, is_late=one.number < self._books.slot), self._effects.taken() as report:
            result = self._loops.training_step(batch, job.batch + max(one.number, 0))
            if zero_grad is not None:
                job.script.within_pass(zero_grad)
            if result.closure_loss is not None:
                private.call_strategy(
                    self._trainer, "backward", result.closure_loss * factor, self._trainer.optimizers[0]
                )
        if report["reads"] and job.size > 1 and not self._has_named_reads:
            self._has_named_reads = True
            logger.warning(_READS_A_METRIC, report["reads"][0])
        self._latest = self._keep(kept, result, report)
        self._report(one, report, result.loss, self._latest[1].extra)

    def _report(self, one: Pass, effects: Report, loss: torch.Tensor | None, extra: dict[str, Any]) -> None:
        if loss is None and self._job.ranks > 1:
            raise ConfigurationError("a batch or its loss is None, and the replica's other ranks wait for its pass")
        if loss is not None:
            self._losses.add(one, loss * self._trainer.accumulate_grad_batches)
        outputs = self._hooks.report(extra) if self._hooks.read_outputs and self._hooks.must_wait else None
        report = {"effects": effects, "loss": loss, "outputs": outputs}
        if self._hooks.weigh_logs and one.batch is not None and one.number == self._job.size - 1:
            with contextlib.suppress(MisconfigurationException), warnings.catch_warnings(action="ignore"):
                report["size"] = extract_batch_size(self._loops.results.batch)
        self._job.report(one, report)

    def _rehearse(self, batch: Any) -> None:
        """If the first batches are other members', a hook may look for a logged value before there is one."""
        if self._latest is None and self._hooks.exist:
            for one in self._job.probes.passes():
                self._run_pass(one, batch)
        self._latest = self._latest or ((), ClosureResult(torch.zeros(())))

    def _keep(self, batch: Any, result: Any, report: Report) -> tuple[Any, Any]:
        for entry in report["logs"]:
            if entry["on_step"] and entry["value"] is not None:  # A hook may look for it before the first commit.
                for name in (entry["name"], f"{entry['name']}_step")[: 1 + entry["on_epoch"]]:
                    self._trainer.callback_metrics.setdefault(name, entry["value"])
        return batch, ClosureResult(result.loss, extra=recursive_detach(result.extra))
