"""Every private member of Lightning and torchmetrics that the integration uses. Check them in a new release."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from lightning.fabric.utilities.init import _materialize_distributed_module as materialize
from lightning.pytorch import Trainer
from lightning.pytorch.loops import evaluation_loop, fit_loop
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

__all__ = ["ClosureResult", "materialize"]

call_strategy, callback_states = call._call_strategy_hook, call._call_callbacks_state_dict

# Fields that Lightning's own checkpoints leave out, and on which the logs and the files depend.
CHECKPOINT_FIELDS = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
CONNECTOR_FIELDS = ("_callback_metrics", "_logged_metrics", "_first_loop_iter")
RESULT_FIELDS = ("value", "cumulated_batch_size", "_forward_cache", "_update_count", "has_reset")
LINK_CHECKPOINT = "_link_checkpoint"
METRIC_COUNT, METRIC_LAST, METRIC_RESULT, METRIC_REDUCTIONS = (
    "_update_count",
    "_forward_cache",
    "_computed",
    "_reductions",
)


Fetched = tuple[tuple[Any, int, int], bool]
"""A batch with its number and its loader's, and whether it is known to be the last."""


class Fetcher(_DataFetcher):
    """It never iterates the script's loader."""

    fetch: Callable[[], Fetched]

    def __iter__(self) -> "Fetcher":
        loaders = self.combined_loader  # It has a length only once it has an iterator, which need not have begun.
        loaders._iterator = _SUPPORTED_MODES[loaders._mode]["iterator"](loaders.flattened, loaders.limits)
        return self

    def __next__(self) -> tuple[Any, int, int]:
        fetched, self.done = self.fetch()
        return fetched


class Loops:
    """Lightning's nested loops: over the epochs, over an epoch's batches, and through one batch."""

    def __init__(self, trainer: Trainer) -> None:
        self.epochs, self.batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.optimization, self.validation = self.batches.automatic_optimization, self.batches.val_loop
        self.connector, self.results = trainer._logger_connector, self.batches._results
        self.validation_results = self.validation._results
        self._trainer = trainer

    @contextlib.contextmanager
    def prepared(self, on_loader: Callable[[Any], None]) -> Iterator[Fetcher]:
        """Keep Lightning off the training data and the signals. A script may have it set up the data in any hook."""
        fetcher, setup_data = Fetcher(), self.epochs.setup_data

        def select(*arguments: object) -> Fetcher:
            loaders = self.epochs._combined_loader
            on_loader(loaders.iterables if loaders.flattened[0] is loaders.iterables else loaders)
            return fetcher

        def setup_unread() -> None:
            with patch.object(fit_loop, "_select_data_fetcher", select):
                setup_data()

        with (
            patch.object(self.epochs, "setup_data", setup_unread),
            patch.object(self._trainer._signal_connector, "register_signal_handlers", lambda: None),
        ):
            yield fetcher

    def with_closure(self, run: Callable[[Any, Any], Any]) -> contextlib.AbstractContextManager[Any]:
        """`run(batch, zero_grad)` takes the place of a batch's forward and backward pass. `zero_grad` may be None."""
        make_closure = self.optimization._make_closure

        def made(arguments: dict[str, Any], optimizer: Any, index: int) -> Any:
            closure = make_closure(arguments, optimizer, index)
            closure.closure = torch.enable_grad()(functools.partial(run, arguments["batch"], closure._zero_grad_fn))
            return closure

        return patch.object(self.optimization, "_make_closure", made)

    def transfer(self, batch: Any, loader: int = 0) -> Any:
        batch = self._trainer.precision_plugin.convert_input(batch)
        batch = self._trainer.lightning_module._on_before_batch_transfer(batch, loader)
        return call_strategy(self._trainer, "batch_to_device", batch, dataloader_idx=loader)

    def skip_next_transfer(self) -> None:
        """The next batch is on its device already."""
        module, strategy = self._trainer.lightning_module, self._trainer.strategy
        for place in ((module, "_on_before_batch_transfer"), (strategy, "batch_to_device")):
            replace_next_call(*place, lambda method, batch, *rest, **named: batch)

    def call_hook(self, owner: Any, name: str, *arguments: Any) -> None:
        """Of the module, or of one callback."""
        if owner is self._trainer.lightning_module:
            call._call_lightning_module_hook(self._trainer, name, *arguments)
            return
        with patch.object(self._trainer, "callbacks", [owner]):
            call._call_callback_hooks(self._trainer, name, *arguments)

    @contextlib.contextmanager
    def earlier_by(self, batches: int) -> Iterator[None]:
        progress = self.batches.batch_progress
        is_last = progress.is_last_batch
        progress.increment_by(-batches, is_last_batch=False)
        yield
        progress.increment_by(batches, is_last_batch=is_last)

    def is_stopping(self) -> bool:
        """Lightning ignores `should_stop` until `min_steps` and `min_epochs` have been reached."""
        return bool(self._trainer.should_stop and self.epochs._can_stop_early)

    def validated_batches(self) -> Any:
        return self.validation._seen_batches_per_dataloader

    def validation_loaders(self) -> list[Any]:
        return getattr(self.validation._combined_loader, "flattened", [])

    def validates_in_turn(self) -> bool:
        takes_iterator = is_param_in_hook_signature(
            self._trainer.lightning_module.validation_step, "dataloader_iter", explicit=True
        )
        return self.validation._is_sequential and not takes_iterator

    def validating_on(self, batches: Iterator[Fetched]) -> contextlib.AbstractContextManager[Any]:
        (fetcher := Fetcher()).fetch = batches.__next__
        return patch.object(evaluation_loop, "_select_data_fetcher", lambda *arguments: fetcher)

    def validation_step(self, batch: Any, number: int, loader: int) -> None:
        self.validation_results.batch = batch = self.transfer(batch, loader)
        named = self.validation._build_kwargs(batch, number, loader if self.validation.num_dataloaders > 1 else None)
        call_strategy(
            self._trainer,
            "validation_step",
            *self.validation._build_step_args_from_hook_kwargs(named, "validation_step"),
        )

    def training_step(self, batch: Any, index: int) -> Any:
        return self.optimization._training_step(self.batches._build_kwargs(OrderedDict(), batch, index))

    def optimizer_step(self) -> None:
        """With the gradients that are there."""
        with patch.object(self.epochs, "_should_accumulate", lambda: False):
            self.optimization._optimizer_step(self.batches.batch_idx, lambda: torch.zeros(()))

    def counters(self) -> dict[str, Any]:
        return {
            "epochs": self.epochs.epoch_progress,
            "batches": self.batches.batch_progress,
            "schedulers": self.batches.scheduler_progress,
            "optimizer": self.optimization.optim_progress,
            "validation": self.validation.batch_progress,
        }

    def settle(self) -> None:
        """The counters have been set. Lightning is not to take that for a resume of its own, which moves them."""
        self.batches._batches_that_stepped = self._trainer.global_step
        self.epochs.restarting = False
        for loop in (self.epochs, self.batches, self.validation):
            loop.on_iteration_done()

    def end_stream(self, totals: dict[str, torch.Tensor]) -> None:
        """Format 1 may have been saved after a stream's last batch, and before what follows that."""
        self.batches.batch_progress.is_last_batch = True
        self.batches.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if self._trainer.val_check_batch == float("inf"):
            self.batches._batches_that_stepped -= 1
            self.batches.on_advance_end(self.epochs._data_fetcher)
        self.connector.callback_metrics.update(totals)
        self.connector.log_metrics(
            {**totals, "epoch": self._trainer.current_epoch} if totals else {}, self._trainer.global_step - 1
        )


def replace_next_call(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the method that it replaces as its first argument."""

    def once(*arguments: Any, **keywords: Any) -> Any:
        del fields[name]
        fields.update(own)
        return wrapper(getattr(owner, name), *arguments, **keywords)

    fields = vars(owner)
    own, fields[name] = {name: fields[name]} if name in fields else {}, once  # A LambdaCallback keeps its hooks there.


def log(results: Any, arguments: dict[str, Any]) -> None:
    """`results.log` takes a millisecond to check a name that it knows, and each member logs for all batches."""
    key = f"{arguments['fx']}.{arguments['name']}"
    if results.dataloader_idx is None and key in results:
        results.update_metrics(key, arguments["value"], arguments["batch_size"])
    else:
        results.log(**arguments)


def active_results(trainer: Trainer) -> Any:
    """Where `self.log` writes, in the loop that is running."""
    return trainer._results


def around_sanity_check(
    trainer: Trainer, context: Callable[[], contextlib.AbstractContextManager[object]]
) -> contextlib.AbstractContextManager[Any]:
    def run(stock: Callable[[], None] = trainer._run_sanity_check) -> None:
        with context():
            stock()

    return patch.object(trainer, "_run_sanity_check", run)


def level_buffers(model: torch.nn.Module) -> None:
    """DDP would do it in the next forward pass, where it would look like that pass's doing."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel) and model.will_sync_module_buffers():
        model._sync_buffers()
        model.require_forward_param_sync = False


def validates_by_time(trainer: Trainer) -> bool:
    return trainer._val_check_time_interval is not None


def average_model(callback: Any) -> torch.nn.Module:
    return callback._average_model  # type: ignore[no-any-return]


def reopen(logger: Any, version: int | str) -> None:
    logger._version, logger._experiment = version, None


def flush_each_row(logger: Any) -> None:
    logger._flush_logs_every_n_steps = 1


def give_mesh(module: Any, mesh: Any) -> None:
    module._device_mesh = mesh
