"""Lightning's `Trainer` as a replica. It needs the `lightning` extra."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._job import Job, check_arguments, refuse_if_any, require_one_device
from lighthouse_client.integrations._lightning_fit import Fit
from lighthouse_client.integrations._loader import Loader

__all__ = ["LighthouseStrategy"]

_CALLBACKS_THAT_RESHAPE_STEPS = (
    callbacks.BatchSizeFinder,
    callbacks.GradientAccumulationScheduler,
    callbacks.LearningRateFinder,
    callbacks.StochasticWeightAveraging,
)


class LighthouseStrategy(SingleDeviceStrategy):
    """`Trainer(strategy=LighthouseStrategy())`. The remaining arguments are those of `Replica`.

    `weight(batch)` says how many things the batch's loss is a mean over, such as tokens. By default, its samples.
    """

    strategy_name = "lighthouse"

    def __init__(
        self, *, global_batch_size: int | None = None, weight: Callable[[Any], Any] | None = None, **arguments: Any
    ) -> None:
        super().__init__()
        check_arguments(arguments)
        self.parallel_devices: list[torch.device] = []  # Trainer fills this in from `accelerator` and `devices`.
        self._global_batch_size, self._weight, self._arguments = global_batch_size, weight, arguments
        self._job: Job | None = None
        self._hidden_loggers: list[Any] = []

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else self._root_device

    @property
    def is_global_zero(self) -> bool:
        """Whether this replica is the writer. Before it has joined the job, it takes itself for that."""
        return self._job is None or self._job.is_writer

    def setup_environment(self) -> None:
        require_one_device(len(self.parallel_devices))
        super().setup_environment()
        trainer = self.lightning_module.trainer
        if trainer.state.fn == TrainerFn.FITTING:
            self._job, rank_zero_only.rank = None, 0
            # Before its next barrier, Trainer opens every logger's files or run. Only the writer should.
            self._hidden_loggers, trainer.loggers = trainer.loggers, []

    def barrier(self, name: str | None = None) -> None:
        if self._hidden_loggers:
            self.lightning_module.trainer.loggers, self._hidden_loggers = self._hidden_loggers, []

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn != TrainerFn.FITTING:
            return super().setup(trainer)  # type: ignore[no-any-return]
        _refuse_what_cannot_work(trainer)
        trainer.fit_loop.setup_data()
        loader = Loader(trainer.train_dataloader, trainer.accumulate_grad_batches, self._global_batch_size)
        trainer.fit_loop._data_fetcher.teardown()  # It has started the DataLoader's own workers.
        trainer.fit_loop._data_fetcher = None
        trainer.accumulate_grad_batches = loader.batches_per_step  # Schedules are made from it, in the next line.
        super().setup(trainer)
        if isinstance(self.optimizers[0], torch.optim.LBFGS):
            raise ConfigurationError("LBFGS needs several gradients for a step, and the job averages one")
        trainer.fit_loop.run = functools.partial(self._fit, trainer, loader, trainer.enable_autolog_hparams)
        trainer.enable_autolog_hparams = False  # Each writer logs them when it takes over.
        return None

    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        self._write(super().save_checkpoint, *arguments, **keywords)

    def remove_checkpoint(self, filepath: str | os.PathLike[str]) -> None:
        self._write(super().remove_checkpoint, filepath)

    def _write(self, action: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        if self._job is None:
            action(*arguments, **keywords)
        else:
            self._job.write(lambda: action(*arguments, **keywords))

    def _fit(self, trainer: Trainer, loader: Loader, logs_hyperparameters: bool) -> None:
        trainer.enable_autolog_hparams = logs_hyperparameters
        if not trainer.fit_loop.skip:
            fit = Fit(trainer, loader, self._weight, self._arguments)
            self._job = fit.job
            fit.run()


def _refuse_what_cannot_work(trainer: Trainer) -> None:
    module = trainer.lightning_module
    reshaping = [type(each).__name__ for each in trainer.callbacks if isinstance(each, _CALLBACKS_THAT_RESHAPE_STEPS)]
    reasons = {
        "with manual optimization, weights would change before the step is committed": (
            not module.automatic_optimization
        ),
        "training_step takes dataloader_iter, and the job must deal out the batches": is_param_in_hook_signature(
            module.training_step, "dataloader_iter", explicit=True
        ),
        "reload_dataloaders_every_n_epochs would change the data under the job's position in it": (
            trainer.reload_dataloaders_every_n_epochs
        ),
        "overfit_batches repeats batches, and the job gives each sample once an epoch": trainer.overfit_batches,
        "with a val_check_interval in time, replicas would validate at different steps": (
            trainer._val_check_time_interval is not None
        ),
        f"{' and '.join(reshaping)} would change what a step is while the job runs": reshaping,
    }
    refuse_if_any("this Trainer", reasons)
