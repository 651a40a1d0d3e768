"""The loop that a script goes through. Its body is the pass, so it runs for this member's batches alone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import send_to_device

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._accelerate.carried import Carried
from lighthouse_client.integrations._accelerate.last_batch import LastBatch
from lighthouse_client.integrations._shared import (
    Job,
    MeanLoss,
    Moved,
    Pass,
)
from lighthouse_client.integrations._shared.script.source.guards import Guards
from lighthouse_client.training import ReplicaError

_JOINING = ("gather", "gather_for_metrics", "pad_across_processes", "reduce")


class Loop:
    """The job's epochs and this replica's batches. Use `step` and `epoch` in place of the script's own counters."""

    def __init__(
        self,
        accelerator: Any,
        job: Job,
        per_step: int,
        steps: int | None,
        weight: Callable[[Any], Any] | None,
        update: Callable[[], None] | None,
    ) -> None:
        self.replica = job.replica
        self.loss = float("nan")
        """The job's mean loss in the last committed step."""
        self.epoch = job.epoch
        self._accelerator, self._job, self._per_step, self._steps = accelerator, job, per_step, steps
        self._weight, self._update = weight, update
        self._in_epoch = self._is_announcing = False
        self._slots = 0
        self._carried: Carried | None = None
        self._last_batch: LastBatch | None = None
        self._batch: Any = None  # As the script has it.
        self._last_step = 0  # The job's, when this loop last knew where it was.
        self._passes: Iterator[Pass] = iter(())
        self._pass: Pass | None = None  # Whose batch the script has, or gets next.
        self._owes_backward = self._has_stepped = self._has_checked = False
        self._guards = Guards()
        self._losses = MeanLoss(job)
        self._clippings: list[tuple[str, list[torch.Tensor], list[float]]] = []  # Since the last commit.
        self._watch, self._announcing = contextlib.ExitStack(), contextlib.ExitStack()

    @property
    def step(self) -> int:
        """How many steps the job has committed."""
        return self.replica.step

    def epochs(self) -> Iterator[int]:
        """A replica that joins late begins in the job's epoch, and perhaps in its middle."""
        job, self._in_epoch = self._job, False
        if self._carried is None:
            known = [job.state, *job.state.values(), *self._accelerator._custom_objects, self._accelerator.scaler]
            self._carried = Carried(job, self._accelerator._modules_by_name(), known, [self._update, self._weight])
        job.join()
        if job.released and job.released["in_epoch"] and job.released["epoch"] < job.epoch:
            self.epoch = job.released["epoch"]  # Format 1 was saved before the script had seen the end of a stream.
            yield self.epoch
        while not self._in_epoch and self._open_step():  # It is still in the epoch after a `break`.
            self._in_epoch, self._last_step = True, self.step
            with self._announcing:
                self._announcing.enter_context(job.script.announcing(self.epoch))
                self._announcing.enter_context(patch.object(self, "_is_announcing", True))
                yield self.epoch

    def batches(self) -> Iterator[Any]:
        """This replica's batches, up to the epoch's end. Call `accelerator.backward()` once for each."""
        if self._carried is None:
            raise ConfigurationError("iterate over loop.batches() inside `for epoch in loop.epochs():`")
        self._announcing.close()
        self._has_checked = self._job.script.is_per_replica
        with self._carried.in_epoch():
            while self._in_epoch and self._begin_step_of_epoch():
                yield from self._batches_of_step()
                if self._accelerator.sync_gradients and (self._job.epoch > self.epoch or self.step == self._steps):
                    break
        self._in_epoch, self._accelerator.sync_gradients = False, True

    def evaluate(self, function: Callable[[Any], Any], loader: Any) -> list[Any]:
        """`function(batch)` for each of the loader's batches, in order. All replicas call this, and divide the work.

        Results are tensors and plain values, in any lists, tuples and dicts.
        """
        accelerator = self._accelerator
        whole = accelerator._lighthouse_loaders.get(loader, (loader, None))[0]
        self._count_draws(whole)

        def run(number: int, batch: Any) -> Any:
            return function(send_to_device(batch, accelerator.device) if accelerator.device_placement else batch)

        # The job joins the ranks' results, so `function` must not.
        with patch.dict(vars(accelerator), dict.fromkeys(_JOINING, lambda own, *arguments, **keywords: own)):
            return self._job.sharing.each_batch(run, whole, "evaluate")

    def _open_step(self) -> bool:
        """The epoch's order is not drawn yet, since the script may change the sampler first."""
        while not self._job.is_over:
            with contextlib.suppress(Moved):
                self._job.open_step(self._job.epoch)
                self.epoch = self._job.epoch
                return True
        return False

    def _begin_step_of_epoch(self) -> bool:
        epoch = self.epoch
        if not self._open_step():
            return False
        if self.epoch == epoch:
            self._slots = self._job.begin_step(epoch)
            return True
        if self.step != self._last_step:  # What the script does between epochs can be neither run nor passed over.
            raise ReplicaError(f"this loop is in epoch {epoch}, and the job has gone to {self.epoch}. Start it again")
        self.epoch = epoch  # The data has ended where nobody knew it would.
        return False

    def _batches_of_step(self) -> Iterator[Any]:
        accelerator, self._has_stepped = self._accelerator, False
        for optimizer in accelerator._optimizers:
            optimizer.optimizer.zero_grad()
        accelerator.sync_gradients, self._passes = False, self._all_passes()
        self._losses.start_again()
        self._advance()
        while (one := self._pass) is not None:
            self._owes_backward = True
            self._batch = send_to_device(one.batch, accelerator.device) if accelerator.device_placement else one.batch
            self._watch.enter_context(self._job.in_pass(one))
            with self._watch:
                yield self._batch
            if self._owes_backward:
                raise ConfigurationError("call accelerator.backward() for every batch. To skip one, give it weight 0")
            if not one.is_last:
                self._advance()
        if accelerator.sync_gradients and not (self._has_stepped or accelerator.optimizer_step_was_skipped):
            raise ConfigurationError(
                "a step was committed, and no optimizer has used its gradients. Call optimizer.step() for every "
                "batch, and accumulate through Accelerator(gradient_accumulation_steps=)"
            )

    def _all_passes(self) -> Iterator[Pass]:
        job = self._job
        yield from job.checks(self._losses)
        if not job.has_pass(self._slots - 1):  # The script must still reach its optimizer's step.
            yield from job.probes.passes(is_last=True)
        yield from job.passes(self._slots - 1, self._losses)
        left = [each["left"] for each in job.end_step() if each and each["left"]]
        if left and self._last_batch is not None:
            self._last_batch.take(left[-1])
        self.loss, self._last_step = self._losses.of_step(), self.step
        self._accelerator.sync_gradients, self._clippings = True, []
        self._guards.begin_step()
        if self._update is not None:
            self._update()

    def _advance(self) -> None:
        """After a step's last pass, this commits."""
        try:
            self._pass = next(self._passes, None)
        except Moved:  # To the script, the batches so far were accumulation.
            self._pass = None

    def _backward(self, backward: Callable[[torch.Tensor], None], loss: torch.Tensor) -> None:
        if (one := self._pass) is None or not self._owes_backward or self._carried is None:
            raise ConfigurationError("call accelerator.backward() once for each batch of loop.batches()")
        if not self._has_checked:
            self._carried.check_targets(self._batch)
        self._owes_backward, self._has_checked, self._batch = False, True, None
        factor, weight = one.share * self._job.size / self._per_step, 1.0  # A short step counts less, as in stock.
        if self._weight is not None and one.number >= 0:
            self.replica.set_weight(weight := float(self._weight(one.batch)))
            factor = 1.0
        backward(loss * (factor * self._accelerator.gradient_accumulation_steps))
        self._losses.add(one, loss, weight)
        is_needed = one.is_last and self._job.script.is_shared
        self._last_batch = LastBatch(self._job.script, self._carried.loops) if is_needed else None
        left = self._last_batch and self._last_batch.own()
        if left or self._job.has_followers:
            self._job.report(one, {"clippings": self._describe_clippings() if not one.number else [], "left": left})
        if one.is_last:
            self._watch.close()  # The rest of the loop's body runs on every member.
            self._advance()

    def _follow(self) -> None:
        """Without `update`, what most loops do. If this one does more, the heal notices, and blocks in the end."""
        accelerator = self._accelerator
        accelerator.sync_gradients, self._clippings = True, []
        if self._update is not None:
            self._update()
            return
        parameters = self._parameters()
        for report in filter(None, self._job.reports()[:1]):
            for method, places, limits in report["clippings"]:
                getattr(accelerator, method)([parameters[at] for at in places], *limits)
        for optimizer in accelerator._optimizers:
            optimizer.step()

    def _describe_clippings(self) -> list[Any]:
        if not self._job.has_followers:
            return []
        places = {id(each): at for at, each in enumerate(self._parameters())}
        return [
            [method, [places[id(each)] for each in clipped if id(each) in places], limits]
            for method, clipped, limits in self._clippings
        ]

    def _parameters(self) -> list[torch.Tensor]:
        return [each for model in self._accelerator._models for each in model.parameters()]

    def _note_optimizer_step(self, *arguments: object) -> None:
        self._has_stepped = True

    def _begin_reading(self, loader: Any, begin: Callable[[], None]) -> None:
        self._count_draws(loader)
        begin()

    def _count_draws(self, loader: Any) -> None:
        if not self._job.script.is_repeating:
            epoch = self.epoch - self._is_announcing  # The draws of one epoch move the order of the next.
            self._accelerator._lighthouse_draws.count(loader, epoch, is_guarded=self._guards.may_apply())

    def _finish(self) -> None:
        step = self.step
        while not self._job.is_over:
            with contextlib.suppress(Moved):
                self._job.finish()
            if self.step < step:
                raise ReplicaError(
                    f"the job has gone back to step {self.step}, and this loop has ended. Start it again"
                )
