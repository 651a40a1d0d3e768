"""A training loop on Hugging Face's Accelerate as a replica. It needs the `accelerate` extra.

Of Accelerator's private members, this uses the lists of what was prepared: `_models`, `_optimizers`, `_schedulers` and
`_custom_objects`.
"""

import contextlib
import copy
import functools
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator, DistributedType
from accelerate.data_loader import get_sampler
from accelerate.utils import RNG_STATE_NAME, set_seed
from torch.utils.data import IterableDataset

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._accelerate.draws import Draws
from lighthouse_client.integrations._accelerate.loop import Loop
from lighthouse_client.integrations._shared import (
    Job,
    Start,
    batches_per_step,
    check_arguments,
    logger,
    refuse_if_any,
)
from lighthouse_client.integrations._shared.arguments import folder_of_job
from lighthouse_client.integrations._shared.kept import Kept
from lighthouse_client.integrations._shared.logs.files import FILES
from lighthouse_client.integrations._shared.script.places import Places

__all__ = ["LighthouseAccelerator", "Loop"]


class LighthouseAccelerator(Accelerator):
    """In place of `Accelerator`. `lighthouse` holds `global_batch_size`, `per_replica_state` and `Replica`'s arguments.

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
        self._lighthouse_loaders: dict[Any, tuple[Any, Any]] = {}  # By the prepared one: the script's, its generator.
        self._lighthouse_wrappers: dict[torch.nn.Module, torch.nn.Module] = {}  # `_models` is without DDP's.
        super().__init__(*arguments, **keywords)
        FILES.expect(folder_of_job(lighthouse, self.project_dir or "."))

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
    ) -> Iterator[Loop]:
        """Train what has been prepared, on `loader`'s batches, for so many epochs or steps. `break` ends the whole job.

        With `weight`, a batch counts as `weight(batch)`, such as its tokens. `update` takes the clipping and the steps
        of optimizers and schedulers out of the loop.
        """
        self._refuse_what_cannot_work()
        whole, generator = self._lighthouse_loaders.get(loader, (loader, None))
        if self.num_processes > 1 and hasattr(sampler := get_sampler(whole), "generator") and whole is not loader:
            sampler.generator = generator  # prepare() gives it one for the ranks' sake, and so another order.
        if seed:
            set_seed(seed)
        ranks = 1 if self.split_batches else self.num_processes
        per_step = batches_per_step(self._lighthouse_arguments, whole, self.gradient_accumulation_steps, ranks)
        model, *models = (self._lighthouse_wrappers.get(each, each) for each in self._models)
        optimizer, *optimizers = self._optimizers
        state = {"models": models, "optimizers": optimizers, "schedulers": list(self._schedulers)}
        state |= {"registered": list(self._custom_objects), "scaler": self.scaler, "saves": _SaveNumber(self)}
        self._lighthouse_draws = draws = Draws(whole)
        others = [each for prepared, (each, _) in self._lighthouse_loaders.items() if prepared is not loader]
        generators = draws.generators_of(others)
        self._lighthouse_job = job = Job(
            model,
            optimizer,
            {**state, "_draws": draws.of_torch, "_shared_draws": draws.of_shared, "_generators": generators},
            whole,
            self._lighthouse_arguments,
            places=Places({}, {}),  # The loop finds them when it begins.
            directory=self.project_dir or ".",
            batches_per_step=per_step,
            config={"mixed_precision": self.mixed_precision},
            accumulation="gradient_accumulation_steps",
            follow=lambda: loop._follow(),
            start=_start_at(first_step, whole, per_step) if first_step else None,
            steps=steps,
            epochs=epochs,
            added={"_draws", "_shared_draws", "_generators"},
            draws=draws.draw,
            held_out={f"prepared loader {number}": each for number, each in enumerate(others)},
        )
        self._lighthouse_loop = loop = Loop(self, job, per_step, steps, weight, update)
        try:
            with job, contextlib.ExitStack() as hooks:
                for each in self._optimizers:
                    hooks.enter_context(each.optimizer.register_step_post_hook(loop._note_optimizer_step))
                for other in self._lighthouse_loaders.keys() - {loader}:
                    hooks.enter_context(draws.set_apart(other, self._lighthouse_loaders[other][0]))
                    count = functools.partial(loop._begin_reading, other, other.begin)
                    hooks.enter_context(patch.object(other, "begin", count))
                yield loop
                loop._finish()
        finally:
            self._lighthouse_loop, self.sync_gradients = None, True

    def prepare_model(self, model: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        prepared = super().prepare_model(model, *arguments, **keywords)
        if self.num_processes > 1:
            self._lighthouse_wrappers[model] = prepared
        return prepared

    def prepare_data_loader(self, data_loader: Any, *arguments: Any, **keywords: Any) -> Any:
        generator = getattr(get_sampler(data_loader), "generator", None)
        with torch.random.fork_rng(devices=[]):  # For several ranks it draws a seed, which one process does not.
            prepared = super().prepare_data_loader(data_loader, *arguments, **keywords)
        self._lighthouse_loaders.setdefault(prepared, (data_loader, generator))
        return prepared

    @property
    def is_main_process(self) -> bool:
        """Whether this process is the writer. Before `job()`, each replica's first rank takes itself for that."""
        return self._may_differ() and bool(self.state.is_main_process)

    @property
    def is_local_main_process(self) -> bool:
        return self._may_differ() and bool(self.state.is_local_main_process)

    def on_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """It asks at each call, since the writer may change."""
        return functools.wraps(function)(
            lambda *given, **named: function(*given, **named) if self.is_main_process else None
        )

    def on_local_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(function)(
            lambda *given, **named: function(*given, **named) if self.is_local_main_process else None
        )

    def accumulate(self, *models: Any) -> Any:
        return super().accumulate(*models) if self._lighthouse_loop is None else contextlib.nullcontext()

    def backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        backward = functools.partial(super().backward, **keywords)
        backward(loss) if self._lighthouse_loop is None else self._lighthouse_loop._backward(backward, loss)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        return super().clip_grad_norm_(
            self._noted("clip_grad_norm_", parameters, max_norm, norm_type), max_norm, norm_type
        )

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        super().clip_grad_value_(self._noted("clip_grad_value_", parameters, clip_value), clip_value)

    def print(self, *arguments: Any, **keywords: Any) -> None:
        if self._lighthouse_job is None or self._lighthouse_job.is_writer:
            super().print(*arguments, **keywords)

    def log(self, *arguments: Any, **keywords: Any) -> None:
        if (job := self._lighthouse_job) is None or job.is_over:
            self._if_writer(super().log, *arguments, **keywords)
            return
        # The next writer may come to it later, and a script often fills one dict again and again.
        kept = {name: copy.copy(each) for name, each in keywords.items()}
        job.log(functools.partial(self._unnoticed, super().log, *map(copy.copy, arguments), **kept))

    def save(self, *arguments: Any, **keywords: Any) -> None:
        self._if_writer(super().save, *arguments, **keywords)

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        self._if_writer(super().save_model, *arguments, **keywords)

    def save_state(self, output_dir: str | None = None, *arguments: Any, **keywords: Any) -> Any:
        job, project, save = self._lighthouse_job, self.project_configuration, super().save_state
        if job is None or self._lighthouse_loop is None:
            return self._if_writer(save, output_dir, *arguments, **keywords)
        number, is_named, was_writer = project.iteration, project.automatic_checkpoint_naming, job.is_writer
        folder = Path(self.project_dir, "checkpoints", f"checkpoint_{number}") if is_named else Path(output_dir or ".")

        def write() -> None:
            is_whole = self.reduce(torch.tensor(int((folder / f"{RNG_STATE_NAME}_0.pkl").exists()), device=self.device))
            if is_whole and not was_writer:  # The writer got to it before it was lost.
                return
            if is_named and self.state.is_main_process:  # A job that has gone back to a save comes here again.
                shutil.rmtree(folder, ignore_errors=True)
            self.wait_for_everyone()
            with patch.object(project, "iteration", number):
                save(output_dir, *arguments, **keywords)

        is_written = job.write(functools.partial(self._unnoticed, write))
        project.iteration += is_named  # Otherwise it names nothing, and the script may save on the writer alone.
        return folder if is_written else None

    def _noted(self, method: str, parameters: Any, *limits: float) -> list[torch.Tensor]:
        """A replica that is catching up clips as the others did in the step before."""
        listed = [parameters] if torch.is_tensor(parameters) else list(parameters)
        if self._lighthouse_loop is not None and self.sync_gradients:
            self._lighthouse_loop._clippings.append((method, listed, list(map(float, limits))))
        return listed

    def _modules_by_name(self) -> dict[str, torch.nn.Module]:
        """Without the wrappers of DDP and torch.compile, whose attributes are about the process."""
        models = (self.unwrap_model(each, keep_torch_compile=False) for each in self._models)
        registered = (each for each in self._custom_objects if isinstance(each, torch.nn.Module))
        kinds = {"model": models, "registered module": registered}
        return {f"{kind} {number}": each for kind, found in kinds.items() for number, each in enumerate(found)}

    def _if_writer(self, action: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """The next writer makes up for it, with the arguments as they were."""
        job, results = self._lighthouse_job, list[Any]([None])
        if job is None or job.is_over:  # No training is left to go on with, so a disk's error is the script's.
            return self._unnoticed(action, *arguments, **keywords) if job is None or job.is_writer else None
        step, kept = job.replica.step, Kept((arguments, keywords), copies=job.is_next_writer)

        def write() -> None:
            with kept.as_then() as then:
                if then is None:
                    raise OSError(f"two writers were lost around {action.__name__}() after step {step}")
                results.append(self._unnoticed(action, *then[0], **then[1]))

        job.write(write)
        return results[-1]

    def _unnoticed(self, action: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Accelerate asks for the main process as it writes, which is not the script asking."""
        with patch.object(self, "_lighthouse_loop", None):
            return action(*arguments, **keywords)

    def _may_differ(self) -> bool:
        """Whether this replica is the writer's. A script that asks may go on to do what the other members do not."""
        if self._lighthouse_loop is not None:
            self._lighthouse_loop._guards.note()
        return self._lighthouse_job is None or self._lighthouse_job.is_writer

    def _refuse_what_cannot_work(self) -> None:
        if not (self._models and self._optimizers):
            raise ConfigurationError("pass the model and its optimizer to accelerator.prepare() before job()")
        kinds = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.FSDP)
        others = [each for each in self._custom_objects if not isinstance(each, torch.nn.Module)]
        may_be_known = self._schedulers or others or self._lighthouse_arguments.get("state")
        reasons = {
            "its scheduler would start again after a failure. Pass it to accelerator.prepare()": (
                not may_be_known
                and any("initial_lr" in group for one in self._optimizers for group in one.param_groups)
            ),
            "DeepSpeed, Megatron-LM and FSDP1 keep the gradients to themselves. Use FSDP2": (
                self.distributed_type in kinds and not self.is_fsdp2
            ),
            "a replica's ranks can be joined by DDP or FSDP2, and this model is split in another way": (
                self.parallelism_config and self.parallelism_config.non_data_parallel_size > 1
            ),
            "without sync_with_dataloader, gradients that no commit has would be held from one epoch to the next": (
                not self.gradient_state.sync_with_dataloader
            ),
        }
        refuse_if_any("this Accelerator", reasons)


class _SaveNumber:
    def __init__(self, accelerator: Any) -> None:
        self._configuration = accelerator.project_configuration

    def state_dict(self) -> dict[str, int]:
        return {"iteration": self._configuration.iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._configuration.iteration = state["iteration"]


def _start_at(step: int, loader: Any, per_step: int) -> Start:
    if isinstance(loader.dataset, IterableDataset):
        logger.warning("first_step says nothing of the place in an iterable dataset, which starts from its beginning")
        return Start(step, goes_back=False)
    epoch, steps = divmod(step, math.ceil(len(loader) / per_step))
    return Start(step, epoch, steps * per_step, goes_back=False)
