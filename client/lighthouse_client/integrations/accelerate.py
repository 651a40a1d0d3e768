"""A training loop on Hugging Face's Accelerate as a replica. It needs the `accelerate` extra."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import send_to_device

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._job import Event, Job, Pass, check_arguments, require_one_device
from lighthouse_client.integrations._loader import Loader

__all__ = ["LighthouseAccelerator", "Loop"]


class LighthouseAccelerator(Accelerator):
    """In place of `Accelerator`. `lighthouse` holds `global_batch_size` and the arguments of `Replica`.

        with accelerator.job(loader, epochs=3) as loop:
            for epoch in loop.epochs():
                for batch in loop.batches():
                    ...  # as before

    `backward()` commits the step after its last batch. Until a commit has succeeded, `sync_gradients` is False, so
    prepared optimizers and schedulers stand still as they do while gradients accumulate.
    """

    def __init__(self, *arguments: Any, lighthouse: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        check_arguments(lighthouse := {} if lighthouse is None else lighthouse)
        self._lighthouse_arguments = lighthouse
        self._lighthouse_job: Job | None = None
        self._lighthouse_loop: Loop | None = None
        super().__init__(*arguments, **keywords)
        require_one_device(self.num_processes)
        if self.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP):
            raise ConfigurationError("DeepSpeed and FSDP keep the gradients to themselves, so this cannot be a replica")

    @contextlib.contextmanager
    def job(
        self,
        loader: Any,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        first_step: int = 0,
        weight: Callable[[Any], Any] | None = None,
        update: Callable[[], None] | None = None,
    ) -> Iterator["Loop"]:
        """Train what has been prepared, on `loader`'s dataset, for so many epochs or steps. `break` ends the whole job.

        `weight(batch)` says how many things the batch's loss is a mean over, such as tokens. By default, its samples.
        `update` takes the clipping and the steps of optimizers and schedulers out of the loop, for a rolling heal.
        """
        if not (self._models and self._optimizers):
            raise ConfigurationError("pass the model and its optimizer to accelerator.prepare() before job()")
        arguments = dict(self._lighthouse_arguments)
        data = Loader(loader, self.gradient_accumulation_steps, arguments.pop("global_batch_size", None))
        (model, *models), (optimizer, *optimizers) = self._models, self._optimizers
        state = {"models": models, "optimizers": optimizers, "schedulers": list(self._schedulers)}
        state |= {"registered": list(self._custom_objects), "scaler": self.scaler, "saves": _SaveNumber(self)}

        def synced_update() -> None:
            assert update is not None
            self.sync_gradients = True
            update()

        self._lighthouse_job = job = Job(
            model,
            optimizer,
            state,
            data,
            arguments,
            directory=self.project_dir or ".",
            seed=seed,
            update=update and synced_update,
            first_step=first_step,
            steps=steps,
            epochs=epochs,
        )
        self._lighthouse_loop = loop = Loop(self, job, data, weight)
        try:
            with job.replica, contextlib.ExitStack() as hooks:
                for each in self._optimizers:
                    hooks.enter_context(each.optimizer.register_step_post_hook(loop._note_optimizer_step))
                yield loop
                loop._finish()
        finally:
            self._lighthouse_loop, self.sync_gradients = None, True

    @property
    def is_main_process(self) -> bool:
        """Whether this replica is the writer. Before `job()`, it takes itself for that."""
        return self._lighthouse_job is None or self._lighthouse_job.is_writer

    @property
    def is_local_main_process(self) -> bool:
        return self.is_main_process

    def backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        backward = functools.partial(super().backward, loss, **keywords)
        if self._lighthouse_loop is None:
            backward()
        else:
            self._lighthouse_loop._backward(backward, loss)

    def print(self, *arguments: Any, **keywords: Any) -> None:
        self._if_writer(super().print, *arguments, **keywords)

    def log(self, *arguments: Any, **keywords: Any) -> None:
        self._if_writer(super().log, *arguments, **keywords)

    def save(self, *arguments: Any, **keywords: Any) -> None:
        self._if_writer(super().save, *arguments, **keywords)

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        self._if_writer(super().save_model, *arguments, **keywords)

    def save_state(self, *arguments: Any, **keywords: Any) -> Any:
        if not self.is_main_process:
            self.project_configuration.iteration += 1  # As the writer does, for the next save's automatic name.
        return self._if_writer(super().save_state, *arguments, **keywords)

    def _if_writer(self, action: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not self.is_main_process:
            return None
        with self._lighthouse_job.reporting_progress() if self._lighthouse_job else contextlib.nullcontext():
            return action(*arguments, **keywords)

    def _do_sync(self) -> None:
        if self._lighthouse_loop is None:
            super()._do_sync()


class Loop:
    """The job's epochs and this replica's batches. Use `step` and `epoch` in place of the script's own counters."""

    def __init__(self, accelerator: Any, job: Job, loader: Loader, weight: Callable[[Any], Any] | None) -> None:
        self.replica = job.replica
        self.loss = float("nan")
        """The job's mean loss in the last committed step."""
        self._accelerator, self._job, self._loader, self._weight = accelerator, job, loader, weight
        self._events = job.events()
        self._event: Event | None = None
        self._pass: Pass | None = None
        self._own_loss: Any = 0.0
        self._any_batch: Any = None
        self._has_stepped = False

    @property
    def step(self) -> int:
        """How many steps the job has committed."""
        return self.replica.step

    @property
    def epoch(self) -> int:
        return self._job.epoch

    def epochs(self) -> Iterator[int]:
        """A replica that joins late begins in the job's epoch, and perhaps in its middle."""
        while self._advance() is not None:
            yield self.epoch
            if self._event is not Event.EPOCH_ENDS:  # The script has broken out of batches().
                return

    def batches(self) -> Iterator[Any]:
        """This replica's batches, up to the epoch's end. Call `accelerator.backward()` once for each."""
        if self._event is None:
            raise ConfigurationError("iterate over loop.batches() inside `for epoch in loop.epochs():`")
        while self._event not in (Event.EPOCH_ENDS, None):
            if self._event is Event.STEP:
                yield from self._batches_of_step()
            self._advance()

    def _advance(self) -> Event | None:
        self._event = next(self._events, None)
        self._accelerator.sync_gradients = True
        return self._event

    def _batches_of_step(self) -> Iterator[Any]:
        accelerator, self._own_loss, self._has_stepped = self._accelerator, 0.0, False
        for optimizer in accelerator._optimizers:
            optimizer.zero_grad()
        # With no samples the script must still reach its optimizer's step, so it gets a batch that counts for nothing.
        for one in self._job.passes(self._weight) or [Pass(self._batch_for_nothing(), 0, 0, is_last=True)]:
            self._pass, accelerator.sync_gradients = one, False
            yield send_to_device(one.batch, accelerator.device) if accelerator.device_placement else one.batch
            if self._pass is not None:
                raise ConfigurationError("call accelerator.backward() for every batch. To skip one, give it weight 0")
        if accelerator.sync_gradients and not (self._has_stepped or accelerator.optimizer_step_was_skipped):
            raise ConfigurationError(
                "a step was committed, and no optimizer has used its gradients. Call optimizer.step() for every "
                "batch, and accumulate through Accelerator(gradient_accumulation_steps=)"
            )

    def _note_optimizer_step(self, *arguments: object) -> None:
        self._has_stepped = True

    def _batch_for_nothing(self) -> Any:
        if self._any_batch is None:
            self._any_batch = self._loader.first_batch()
        return copy.deepcopy(self._any_batch)

    def _backward(self, backward: Callable[[], None], loss: torch.Tensor) -> None:
        accelerator, one, self._pass = self._accelerator, self._pass, None
        if one is None:
            raise ConfigurationError("call accelerator.backward() once for each batch of loop.batches()")
        steps, accelerator.gradient_accumulation_steps = accelerator.gradient_accumulation_steps, 1
        try:
            with self._job.during(one):
                backward()
        finally:
            accelerator.gradient_accumulation_steps = steps
        self._own_loss += one.share and one.share * loss.detach().float().reshape(())
        if one.is_last and (reduced := self._job.commit({"loss": self._own_loss}, {})) is not None:
            self.loss, accelerator.sync_gradients = reduced["loss"], True

    def _finish(self) -> None:
        if self.replica.stop_reason is None:
            self._job.finish()
        for _ in self._events:
            pass


class _SaveNumber:
    def __init__(self, accelerator: Any) -> None:
        self._configuration = accelerator.project_configuration

    def state_dict(self) -> dict[str, int]:
        return {"iteration": self._configuration.iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._configuration.iteration = state["iteration"]
