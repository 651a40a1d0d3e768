"""The script's hooks around each batch, which run on every member, and so also for batches that others run.

If one reads `batch`, every member loads all batches. If one reads `outputs`, or an attribute that passes set,
its calls wait for the step's reports.
"""

import dis
import inspect
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Trainer
from torchmetrics import Metric, MetricCollection

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._lightning import private
from lighthouse_client.integrations._lightning.books import Books
from lighthouse_client.integrations._shared.reports import copy_to_send
from lighthouse_client.integrations._shared.script.keeper import Keeper
from lighthouse_client.integrations._shared.script.places import Places, name_of
from lighthouse_client.integrations._shared.script.source.code import Code
from lighthouse_client.integrations._shared.script.traces import MAX_BYTES, UNNAMED_BYTES
from lighthouse_client.integrations._shared.script.values.withheld import Withheld

START, END = "on_train_batch_start", "on_train_batch_end"
_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_OF_TENSORS = {"data", "grad", "requires_grad"}
_LOGGED = ("callback_metrics", "logged_metrics", "progress_bar_metrics")


def hooks_of_script(trainer: Trainer, *names: str) -> list[Any]:
    """The module and the callbacks that have one of these hooks, apart from Lightning's that never read a batch."""

    def may_read(hook: object) -> bool:
        source = getattr(hook, "__module__", "")
        return not source.startswith("lightning.") or source.endswith(("throughput_monitor", "spike"))

    owners = [*trainer.callbacks, trainer.lightning_module]
    return [each for each in owners if any(may_read(getattr(each, name)) for name in names)]


class BatchHooks:
    def __init__(self, trainer: Trainer, books: Books, script: Keeper) -> None:
        def reading(name: str, place: int) -> list[Any]:
            """A callback's hooks take the trainer and the module first."""
            owners, module = hooks_of_script(trainer, name), trainer.lightning_module
            return [each for each in owners if _reads(getattr(each, name), place if each is module else place + 2)]

        self._books, self._loops = books, private.Loops(trainer)
        self._script, self._late, self._with_batches = script, reading(END, 0), reading(END, 1)
        modules = trainer.lightning_module.named_modules()
        metrics = (name.rpartition(".")[2] for name, each in modules if isinstance(each, Metric | MetricCollection))
        owners = hooks_of_script(trainer, END)
        self._code = [(each, script.places.code_of([each], END.__eq__)) for each in owners]
        self._with_batches += [owner for owner, code in self._code if _weighs_logs(code)]
        self.starting, self.may_change_batches = hooks_of_script(trainer, START), reading(START, 0)
        self.count_batches = counts_in_transfer(trainer, script.places)
        weighs = _weighs_logs(script.places.code_of(self.starting, START.__eq__))
        self.read_batches = bool(self.may_change_batches or self._with_batches or weighs or self.count_batches)
        self.weigh_logs = _weighs_logs(script.places.of_hooks)
        self.read_outputs = bool(self._late)
        self.exist = bool(hooks_of_script(trainer, START, END))
        self._named = {name for owner, code in self._code if owner in self._late for name in code.texts}
        self._named |= {each for owner in self._late for each in vars(owner).values() if isinstance(each, str)}
        lists = {name for name, each in vars(trainer.lightning_module).items() if type(each) is list}
        self._effects = {*_LOGGED, *metrics, *lists & script.places.of_passes.reads}
        self.read_effects = any(code.reads & self._effects for _, code in self._code)
        """Those show only after the commit, also in a process that is alone."""
        self._batches: dict[int, Any] = {}

    def report(self, extra: dict[str, Any]) -> dict[str, Any]:
        """Of what `training_step` has returned besides its loss."""
        limits = {name: MAX_BYTES if name in self._named else UNNAMED_BYTES for name in extra}
        copies = {name: copy_to_send([each], limits[name]) for name, each in extra.items()}
        sent = {name: each[0] for name, each in copies.items() if each}
        return {"sent": sent, "withheld": [name for name in extra if name not in sent]}

    @property
    def must_wait(self) -> bool:
        return bool(self._late and (self._script.is_divided or self._books.waiting))

    def find_late(self) -> None:
        """Before a step's first hooks: also those that read anything else that passes set."""
        places = self._script.places
        of_passes = (
            places.of_passes.sets - _OF_TENSORS | self._effects | {key for _, key in self._script.traces.attributes}
        )
        self._late += [owner for owner, code in self._code if owner not in self._late and code.reads & of_passes]

    def check_none_has_missed(self, *, has_waited: bool) -> None:
        """What the passes of a batch before the step's last have left has just been set."""
        for owner, code in self._code:
            for path in self._script.traces.last_set if not (has_waited and owner in self._late) else ():
                if self._script.places.is_named_by(code, path):
                    raise ConfigurationError(
                        f"{END} of {type(owner).__name__} reads {name_of(path)}, which passes have begun to change, "
                        "and it has run before that change reached this process. Return the value from training_step"
                    )

    def after(self, slot: int, batch: Any) -> None:
        """Of a slot before the step's last."""
        if not slot:  # A pass has run by now.
            self.find_late()
        if self.must_wait:
            self._books.waiting += 1
            self.keep(slot, batch)
            for owner in self._late:
                private.replace_next_call(owner, END, lambda hook, *arguments: None)

    def keep(self, slot: int, batch: Any) -> None:
        self._batches[slot] = batch if any(each in self._late for each in self._with_batches) else None

    def catch_up(self, slot: int, index: int, report: dict[str, Any]) -> None:
        batch = self._batches.pop(slot)
        with patch.multiple(self._loops.results, batch=batch, batch_size=None):
            for owner in self._late:
                self._loops.call_hook(owner, END, _outputs(report), batch, index)

    def give_last(self, report: dict[str, Any]) -> None:
        """Lightning itself calls the hooks of the step's last batch, after the update."""
        for owner in self._late:
            private.replace_next_call(owner, END, lambda hook, *given: hook(*given[:-3], _outputs(report), *given[-2:]))


def _withheld(name: str) -> Withheld:
    return Withheld(
        f"{END} uses outputs[{name!r}], which is not sent to the other processes. It must consist of tensors and plain "
        f"values, have at most {MAX_BYTES >> 20} MiB, and be named in the hook's own code"
    )


def _outputs(report: dict[str, Any]) -> dict[str, Any]:
    outputs = report["outputs"] or {"sent": {}, "withheld": ()}
    loss = {} if report["loss"] is None else {"loss": report["loss"]}
    return {**outputs["sent"], **{name: _withheld(name) for name in outputs["withheld"]}, **loss}


def _weighs_logs(code: Code) -> bool:
    """It may log a mean over the epoch, for which Lightning looks up the batch's size."""
    return any("on_epoch" in each and "batch_size" not in each for each in code.keywords)


def counts_in_transfer(trainer: Trainer, places: Places) -> bool:
    """The script's hooks for moving a batch keep a count or the like, so each member must run them for all."""
    owners = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]
    code = places.code_of(owners, _TRANSFER.__contains__)
    held = {name for each in places.owners.values() if each.is_the_scripts for name in (*each.fields, *dir(each.thing))}
    # Otherwise it assigns within the batch. For `self.stats.count += 1`, both `stats` and `self` are what it sets in.
    return bool(code.builds) and not held.isdisjoint(code.builds | code.sets_in)


def _reads(hook: Callable[..., Any], place: int) -> bool:
    """Whether its code uses the argument at that place, under whatever name."""
    if (code := getattr(inspect.unwrap(hook), "__code__", None)) is None:
        return True
    parameters = inspect.signature(hook).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.VAR_POSITIONAL]
    loads = (each for each in dis.get_instructions(code) if "LOAD" in each.opname)
    # From Python 3.13 on, one instruction may name two variables.
    uses = (each.argrepr.split(", ") for each in loads if each.opcode in (*dis.haslocal, *dis.hasfree))
    return bool(names) and any(names[min(place, len(names) - 1)] in each for each in uses)
