"""A validation within `fit()`: the members and their ranks divide its batches, and each applies the effects of all.

That is right only if `validation_step` leaves nothing behind that a report lacks. So every member runs the first
validation whole, and watches it.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import Trainer

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._lightning import private
from lighthouse_client.integrations._lightning.effects import Effects, Report
from lighthouse_client.integrations._lightning.hooks import counts_in_transfer, hooks_of_script
from lighthouse_client.integrations._shared import Job, logger
from lighthouse_client.integrations._shared.script.values.marks import changed
from lighthouse_client.integrations._shared.sharing import MAX_GATHERED_BYTES

_TRIES = 2  # The first may fill a cache.


class Validation:
    """`shared` is the training loader's generator, from which the job draws in validation's place."""

    def __init__(self, trainer: Trainer, effects: Effects, shared: torch.Generator | None) -> None:
        self.is_shared = False
        self.job: Job | None = None
        self._trainer, self._effects, self._loops = trainer, effects, private.Loops(trainer)
        if trainer.enable_validation:  # A newcomer needs the loaders for the data's order, before its first validation.
            trainer.validating = True
            self._loops.validation.setup_data()
            trainer.training = True
        self._tries, self._shared = 0, shared
        self._obstacles: list[str] = []
        self._growth: dict[Any, dict[str, int]] = {}  # By loader: how many items a batch adds to each list.

    def run(self, stock: Callable[[], Any]) -> Any:
        assert self.job is not None
        self.job.sharing.seed_alike()
        with contextlib.ExitStack() as stack:
            if self._shared is not None:
                stack.callback(self._shared.set_state, self._shared.get_state())
                self._shared.manual_seed(torch.initial_seed())
            return self._run(stock)

    def _run(self, stock: Callable[[], Any]) -> Any:
        assert self.job is not None
        private.level_buffers(self._trainer.strategy.model)
        if self.is_shared and not self._trainer.should_stop:  # Which one member alone may have set.
            with contextlib.closing(self._replayed(self.job)) as batches, self._loops.validating_on(batches):
                return stock()
        if self.is_shared or self._tries == _TRIES or self._trainer.should_stop:
            return stock()
        self._tries, self._obstacles, self._growth = self._tries + 1, self._known_obstacles(), {}
        strategy = self._trainer.strategy
        with patch.object(strategy, "validation_step", self._watched(strategy.validation_step)):
            outputs = stock()
        self.is_shared = self.job.sharing.all_agree(not self._obstacles)
        if self._obstacles and self._tries == _TRIES and self.job.is_writer:
            logger.warning("every replica runs the whole validation, because of %s", self._obstacles[0])
        return outputs

    def state_dict(self) -> dict[str, Any]:
        generators = [each.get_state() for each in self._generators()]
        return {"is_shared": self.is_shared, "tries": self._tries, "generators": generators}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_shared, self._tries = state["is_shared"], state["tries"]
        for generator, its in zip(self._generators(), state.get("generators", ()), strict=False):
            generator.set_state(its)

    def _generators(self) -> list[torch.Generator]:
        loaders = self._loops.validation_loaders()
        found = (getattr(each, "generator", None) for one in loaders for each in (one, getattr(one, "sampler", None)))
        return [each for each in found if isinstance(each, torch.Generator) and each is not self._shared]

    def _known_obstacles(self) -> list[str]:
        owners = hooks_of_script(self._trainer, "on_validation_batch_start", "on_validation_batch_end")
        found = [f"the batch hooks of {type(each).__name__}" for each in owners]
        if not self._loops.validates_in_turn():
            found.append("how it reads its batches")
        assert self.job is not None
        step = self.job.script.places.code_of([self._trainer.lightning_module], "validation_step".__eq__)
        if step.reports_from_writer:
            found.append("what validation_step reports from the main process")
        if counts_in_transfer(self._trainer, self.job.script.places):
            found.append("what the script keeps as it moves a batch")
        return found

    def _watched(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            if self._obstacles:
                return step(*arguments)
            with self._noting_traces(), self._effects.taken() as report:
                output = step(*arguments)
            self._effects.apply(report)
            growth = {name: len(items) for name, items in report["lists"].items()}
            if (
                report["reads"]
                or self._growth.setdefault(self._loops.validation_results.dataloader_idx, growth) != growth
            ):
                self._obstacles.append("a batch that looks at what the earlier ones have left")
            return output

        return watched

    @contextlib.contextmanager
    def _noting_traces(self) -> Iterator[None]:
        assert self.job is not None
        before = self.job.script.places.marks()
        yield
        self._obstacles += changed(before, self.job.script.places.marks())

    def _replayed(self, job: Job) -> Generator[private.Fetched, None, None]:
        """For Lightning's loop, which runs as ever. Each of its batches applies a report."""
        loaders, before = list(enumerate(self._loops.validation_loaders())), job.script.places.marks()
        with contextlib.ExitStack() as undo:
            with job.script.watch.taken_back_by(undo, MAX_GATHERED_BYTES):
                batches = [(index, *each) for index, loader in loaders for each in self._gather(job, index, loader)]
            if job.sharing.all_agree(not changed(before, job.script.places.marks())):
                undo.pop_all()
            else:  # It leaves more behind than it did at first.
                self.is_shared, self._tries = False, _TRIES
        if not self.is_shared:
            for name in changed(before, job.script.places.marks())[:1]:
                raise ConfigurationError(
                    f"validation_step has begun to change {name}, and each replica has run only some of the batches. "
                    "Override on_validation_batch_end, so that each runs them all"
                )
            sources = [iter(loader) for _, loader in loaders]
            for place, (index, number, _) in enumerate(batches, start=1):
                yield (next(sources[index]), number, index), place == len(batches)
            return
        for place, (index, number, report) in enumerate(batches, start=1):
            self._loops.skip_next_transfer()
            with patch.object(self._trainer.strategy, "validation_step", lambda *_: self._effects.apply(report)):  # noqa: B023
                yield ((), number, index), place == len(batches)

    def _gather(self, job: Job, index: int, loader: Any) -> list[tuple[int, Report]]:
        def run(number: int, batch: Any) -> Report:
            with self._effects.taken() as report:
                self._loops.validation_step(batch, number, index)
            return report

        count = self._trainer.num_val_batches[index]
        return list(enumerate(job.sharing.each_batch(run, loader, f"{count} batches of loader {index}", count)))
