"""The script's own state in the course of a step."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from unittest.mock import patch

import torch

from lighthouse_client import ConfigurationError
from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.reports import can_be_sent
from lighthouse_client.integrations._shared.script.gradients import MADE_UP, may_edit_gradients, try_edits
from lighthouse_client.integrations._shared.script.lead import Lead
from lighthouse_client.integrations._shared.script.places import VARIABLES, Places, name_of
from lighthouse_client.integrations._shared.script.source.frames import CLOCKS
from lighthouse_client.integrations._shared.script.teachers import Teachers
from lighthouse_client.integrations._shared.script.traces import MAX_BYTES, Left, Traces
from lighthouse_client.integrations._shared.script.trial import ACCEPTING, refusal
from lighthouse_client.integrations._shared.script.turns import Turns
from lighthouse_client.integrations._shared.script.values.kinds import GENERATORS
from lighthouse_client.integrations._shared.script.values.marks import glances
from lighthouse_client.integrations._shared.script.watch import Change, Watch
from lighthouse_client.training.state.outline import LARGE_BYTES
from lighthouse_client.training.state.training_state import capture_value, restore_value
from lighthouse_client.training.state.tree import Path

_FREE_TRIALS = 8  # And one more whenever the number of steps has doubled, since each costs six passes.
_PASSES_BETWEEN_EDITS = 600  # To try for edits of the gradients takes up to three.


class Keeper:
    """`is_per_replica`: the user accepts that each replica keeps what its own passes leave."""

    def __init__(self, places: Places, *, is_per_replica: bool) -> None:
        self.places, self.watch, self.is_per_replica = places, Watch(places), is_per_replica
        self.traces, self.turns, self.teachers = Traces(places, self.watch), Turns(self.watch), Teachers(places)
        self.lead = Lead(places, self.watch, self.traces, is_per_replica=is_per_replica)
        self.is_divided = False
        """Several processes have had a part in this step, or hooks wait for its reports as if they had."""
        self.announced = -1
        """The last epoch whose beginning the script has seen, in this process or where its state comes from."""
        self.is_in_pass = self.is_repeating = False
        self._moved: set[str | Path] = set()
        self._steps = self._trials = self._probed = self._edits_tried = self._untried_passes = 0
        self._has_counted = False  # A pass of this step.
        self._is_last_step = False
        self._has_warned = self._has_made_gradients_up = self._has_named_reports = False

    @contextlib.contextmanager
    def announcing(self, epoch: int) -> Iterator[None]:
        """After a heal the script sees the epoch begin again. It keeps only what no heal brings, such as open files."""
        is_repeated, self.announced = epoch == self.announced, epoch
        if not is_repeated:
            yield
            return
        weights = {name: each for at, one in self.places.models.items() for name, each in one.named_parameters(at)}
        self.watch.visit(everything=True)
        before = glances(weights.values())
        with contextlib.ExitStack() as undo, self.repeating(undo, MAX_BYTES) as changes:
            for value in self.places.unwatched():
                if isinstance(value, GENERATORS):
                    undo.callback(restore_value, value, capture_value(value))
                else:
                    undo.callback(value.__setitem__, slice(None), value.copy())
            yield
            changes += [each for each in self.watch.changes() if each.box is None or can_be_sent(each.now)]
        for name, then, now in zip(weights, before, glances(weights.values()), strict=True):
            if then != now:
                raise ConfigurationError(
                    f"the script changes {name} as an epoch begins, and this replica has joined within one, so that "
                    "would be done twice. Change it when the epoch ends"
                )

    @contextlib.contextmanager
    def repeating(self, undo: contextlib.ExitStack, limit: int = LARGE_BYTES) -> Iterator[list[Change]]:
        """Hooks that have run before. They add to no file, and what they change is taken back when `undo` ends."""
        with patch.object(self, "is_repeating", True), self.watch.taken_back_by(undo, limit) as changes:
            yield changes

    def begin_step(self, *, is_last: bool) -> None:
        self._steps, self._has_counted, self._is_last_step = self._steps + 1, False, is_last
        self.watch.visit(everything=self.reads_all)
        self.turns.begin_step()
        self._moved.update(name_of(each.path[:2]) for each in self.turns.note() if each.box is not None)
        self.lead.begin_step(self.teachers.moved)
        if self.is_shared:
            for path in self.places.iterators(self.places.of_passes):
                raise refusal(self.places, f"a training pass takes items from {name_of(path)}")
            self._name_reports()
        self.teachers.begin_step(self.watch.values())

    @property
    def reads_all(self) -> bool:
        """In this step, everything is looked at."""
        return self._is_last_step or self._steps.bit_count() == 1

    @property
    def wants_trial(self) -> bool:
        return bool(self.traces.untried) and self._trials < _FREE_TRIALS + self._steps.bit_length()

    def trial(self) -> Iterator[None]:
        self._trials += 1
        weight, self.teachers.set_by_pass = self.teachers.set_by_pass, None
        return self.traces.trial(weight)

    def has_more_moved(self) -> bool:
        """From one step to the next, since this was last asked."""
        before, self._probed = self._probed, len(self._moved)
        return self._probed > before

    def may_have_new_edits(self) -> bool:
        """Of the gradients, if passes name those: whenever the number of steps has doubled, and now and then."""
        is_due = self._steps.bit_length() > self._edits_tried or self._untried_passes >= _PASSES_BETWEEN_EDITS
        return (is_due or self._is_last_step) and self.is_shared and may_edit_gradients(self.places.of_passes)

    def try_edits(self, parameters: Iterable[torch.Tensor]) -> Iterator[None]:
        self._edits_tried, self._untried_passes = self._steps.bit_length(), 0
        if "grad" in self.places.of_passes.reads and not (self.places.has_own_loop or self._has_warned):
            self._has_warned = True
            logger.warning(
                "a training pass names `grad`, which there holds only this process's batches, so a norm that it logs "
                "is not that of one process. Read the gradients in a hook before the optimizer's step"
            )
        self._has_made_gradients_up = True
        yield from try_edits(parameters, self.places.of_passes, lambda: self.traces.loss)
        self._has_made_gradients_up = False

    @contextlib.contextmanager
    def in_pass(self, report: Callable[[Left], None] | None, *, is_late: bool) -> Iterator[None]:
        """Without `report`, the pass is thrown away."""
        self.turns.note()
        is_first, self._has_counted = not self._has_counted, self._has_counted or report is not None
        reads_all = is_first and self.reads_all
        with self.traces.in_pass(is_shared=self.is_shared, counts=report is not None, reads_all=reads_all) as left:
            self.teachers.begin_pass(is_first=is_first, is_late=is_late)
            try:
                self.is_in_pass = True
                yield
            except Exception as error:
                if self._has_made_gradients_up:
                    error.add_note(f"{MADE_UP}. {ACCEPTING}")
                raise
            finally:
                self.is_in_pass = False
            self.teachers.pause()
        if report is not None:
            self._untried_passes += 1
            self.watch.leave()
            if left:
                report(left)

    def within_pass(self, hook: Callable[[], None]) -> None:
        """Every member runs it."""
        self.teachers.pause()
        self.traces.pause()
        self.is_in_pass = False
        hook()
        self.is_in_pass = True
        self.turns.note()
        self.traces.readings.go_on()
        self.teachers.go_on()

    def end_step(self) -> None:
        """Between the commit and the update."""
        self.turns.come_to(None)
        if (written := self.teachers.end_step()) and self.is_shared:
            self.traces.note(written)
        self._moved |= self.teachers.moved

    @contextlib.contextmanager
    def in_late_hooks(self, batch: int) -> Iterator[None]:
        """Those after that batch of the step, which have waited for the commit."""
        with self.turns.as_before(batch + 1) as undone, self.teachers.noting() as moved:
            yield
            paths = [each.path for each in self.watch.changes()]
        has_clocks = not self.places.of_hooks.reads.isdisjoint(CLOCKS)
        of_other_hooks = {each.path for each in undone if not (has_clocks and type(each.before) is float)}
        for path in (*moved, *paths):
            if path in of_other_hooks or (self._is_input(path) and (len(path) == 1 or not self.is_per_replica)):
                raise ConfigurationError(
                    f"a hook changes {name_of(path)} after each batch, and later batches depend on that. But it also "
                    "reads what its batch has given, which other processes learn only at the step's end. Make the "
                    "change in a callback of its own, or only when the optimizer has stepped"
                )

    def left_by_evaluation(self, changes: list[Change]) -> Left | None:
        """By one batch, whose changes it adds to those. None if later batches may build on them."""
        changes += (own := [each for each in self.watch.changes() if self.places.owners[each.path[0]].is_the_scripts])
        if self.is_per_replica:
            return []
        return self.traces.left_by(own) if all(self.traces.is_harmless(each, own) for each in own) else None

    @property
    def is_shared(self) -> bool:
        return self.is_divided and not self.is_per_replica

    def _name_reports(self) -> None:
        if not self._has_named_reports and self.places.of_passes.reports_from_writer and not self.places.has_own_loop:
            self._has_named_reports = True
            logger.warning(
                "a training pass asks for the main process, or writes to a tracker. The main process runs only some of "
                "the passes, so that covers only some of the batches. Use self.log, or a hook after the step"
            )

    def _is_input(self, path: Path) -> bool:
        """Of passes. A callback's attribute may only share its name with one."""
        if len(path) == 1:  # A parameter's name.
            return path[0].split(".")[1] in self.places.of_passes.reads
        is_in_reach = self.places.owners[path[0]].is_module or path[0] == VARIABLES
        is_output = path in self.traces.outputs or path[:2] in (*self.places.kept_elsewhere(), *self.traces.attributes)
        return is_in_reach and self.places.bears_on_passes(path) and not is_output
