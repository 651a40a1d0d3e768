"""Lightning's `Trainer` as a replica. It needs the `lightning` extra."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Trainer, callbacks, strategies
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader, rank_zero_only
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader, IterableDataset

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._lightning import private
from lighthouse_client.integrations._lightning.files import Files
from lighthouse_client.integrations._lightning.fit import Fit
from lighthouse_client.integrations._lightning.ranks import RanksStrategy
from lighthouse_client.integrations._shared import batches_per_step, check_arguments, refuse_if_any
from lighthouse_client.integrations._shared.arguments import folder_of_job
from lighthouse_client.integrations._shared.logs.files import FILES

__all__ = ["LighthouseStrategy"]

_REFUSED_CALLBACKS = {
    callbacks.BatchSizeFinder: "would find another batch size on each replica",
    callbacks.LearningRateFinder: "would find another rate on each replica",
    callbacks.GradientAccumulationScheduler: "would change a step's size, by which a newcomer follows the data",
    callbacks.ModelPruning: "renames parameters as it goes, so a heal would not fit",
    callbacks.StochasticWeightAveraging: "swaps the scheduler, so a heal would not fit. Use WeightAveraging",
}


class LighthouseStrategy(RanksStrategy):
    """`Trainer(strategy=LighthouseStrategy())`. The remaining arguments are `per_replica_state` and `Replica`'s.

    A step's batches count alike, as in Lightning. With `weight`, each counts as `weight(batch)`, such as its tokens.
    """

    strategy_name = "lighthouse"
    _was_writer = True  # In this process's last fit. It holds for another Trainer that only tests or predicts.

    def __init__(
        self, *, global_batch_size: int | None = None, weight: Callable[[Any], Any] | None = None, **arguments: Any
    ) -> None:
        super().__init__()
        check_arguments(arguments)
        self.cluster_environment = LightningEnvironment()  # Slurm's would take the other replicas for ranks.
        self._weight, self._arguments = weight, {"global_batch_size": global_batch_size, **arguments}
        self._files: Files | None = None
        self._accumulation: int | None = None
        self._hidden_loggers: list[Any] = []
        self._fitting = contextlib.ExitStack()
        self._writes, rank_zero_only.rank = self.rank == 0, self.rank

    @property
    def is_global_zero(self) -> bool:
        """Whether this process is the writer. Before its replica has joined the job, rank 0 takes itself for that."""
        return self._files.is_writer if self._files else self._writes

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer = self.lightning_module.trainer
        if trainer.state.fn == TrainerFn.VALIDATING:
            FILES.expect(folder_of_job(self._arguments, trainer.default_root_dir))
        if trainer.state.fn != TrainerFn.FITTING:
            self._writes = self.rank == 0 and self._was_writer
            rank_zero_only.rank = self.rank or int(not self.is_global_zero)
            return
        _refuse_what_cannot_work(trainer)
        self._files, rank_zero_only.rank = Files(trainer, self.rank), self.rank
        self._fetcher = self._fitting.enter_context(private.Loops(trainer).prepared(self._take_loader))
        self._fitting.enter_context(
            patch.object(trainer.fit_loop, "run", functools.partial(self._fit, trainer.fit_loop.run))
        )
        # Before its next barrier, Trainer opens every logger's files or run. Only the writer should.
        self._hidden_loggers, trainer.loggers = trainer.loggers, []

    def barrier(self, name: str | None = None) -> None:
        if self._hidden_loggers:
            self.lightning_module.trainer.loggers, self._hidden_loggers = self._hidden_loggers, []
        super().barrier(name)

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            trainer.fit_loop.setup_data()  # It sets the accumulation, from which schedules are made in the next line.
            self._fitting.enter_context(FILES.noticing(folder_of_job(self._arguments, trainer.default_root_dir)))
            if FILES.aside:  # For the sanity check, whose hooks take it for a validation.
                self._fitting.enter_context(private.around_sanity_check(trainer, FILES.aside.taking_texts))
        super().setup(trainer)

    def validation_step(self, *arguments: Any, **keywords: Any) -> Any:
        if self._files and self._files.job and self.lightning_module.trainer.state.fn == TrainerFn.FITTING:
            self._files.job.replica.report_progress()
        return super().validation_step(*arguments, **keywords)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        place = filepath
        if FILES.aside and "://" not in str(filepath):
            place = FILES.aside.place_to_write(os.path.abspath(filepath))
        write = functools.partial(self.write_checkpoint, checkpoint, place, storage_options)
        self._files.save(os.fspath(filepath), write) if self._files else write()

    def remove_checkpoint(self, filepath: Any) -> None:
        remove = super().remove_checkpoint
        self._files.remove(os.fspath(filepath), remove) if self._files else remove(filepath)

    def teardown(self) -> None:
        self._fitting.close()
        super().teardown()

    def _take_loader(self, loader: Any) -> None:
        trainer = self.lightning_module.trainer
        self._loader = (
            loader if isinstance(loader, DataLoader) else DataLoader(_Batches(loader), None, collate_fn=_same)
        )
        self._accumulation = self._accumulation or trainer.accumulate_grad_batches
        trainer.accumulate_grad_batches = batches_per_step(
            self._arguments, self._loader, self._accumulation, self.ranks
        )

    def _fit(self, stock_run: Callable[[], None]) -> None:
        trainer = self.lightning_module.trainer
        if trainer.train_dataloader is not None:
            assert self._files is not None
            fit = Fit(trainer, self._loader, self._files, self._weight, self._arguments)
            self._fetcher.fetch = fit.fetch
            fit.run(stock_run)
            LighthouseStrategy._was_writer = self._files.is_writer


def take_over(given: dict[str, Any]) -> None:
    """From now on, each Trainer that is made gets a `LighthouseStrategy` in place of one of Lightning's own."""
    stock = Trainer.__init__

    @functools.wraps(stock)
    def make(trainer: Trainer, *, strategy: Any = "auto", **arguments: Any) -> None:
        if not isinstance(strategy, LighthouseStrategy):
            known = (strategies.SingleDeviceStrategy, strategies.DDPStrategy, strategies.ModelParallelStrategy)
            if not (
                type(strategy) in known or strategy in ("auto", "single_device") or str(strategy).startswith("ddp")
            ):
                raise ConfigurationError(f"the strategy {strategy!r} keeps the gradients to itself. Use DDP or FSDP2")
            strategy = LighthouseStrategy(**given)
        stock(trainer, strategy=strategy, **arguments)

    Trainer.__init__ = make


@dataclass
class _Batches(IterableDataset[Any]):
    """Several loaders, or any other iterable of batches. Every member reads all of it."""

    batches: Any

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.batches, CombinedLoader):
            yield from (batch for batch, *_ in copy.copy(self.batches))  # It is its own iterator.
        else:
            yield from self.batches


def _same(batch: Any) -> Any:
    return batch


def _refuse_what_cannot_work(trainer: Trainer) -> None:
    module = trainer.lightning_module
    reasons = {
        "with manual optimization, weights would change before the step is committed": (
            not module.automatic_optimization
        ),
        "training_step takes dataloader_iter, so no other replica could run the batches of a lost one": (
            is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True)
        ),
        "with reload_dataloaders_every_n_epochs, a newcomer could not find the job's place in the data": (
            trainer.reload_dataloaders_every_n_epochs
        ),
        "with a val_check_interval in time, replicas would validate at different steps": (
            private.validates_by_time(trainer)
        ),
    }
    for kind, reason in _REFUSED_CALLBACKS.items():
        reasons[f"{kind.__name__} {reason}"] = any(isinstance(each, kind) for each in trainer.callbacks)
    refuse_if_any("this Trainer", reasons)
