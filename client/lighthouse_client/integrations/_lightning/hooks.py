"""The script's hooks around each batch, which run on every member, and so also for batches that others run.

If one reads `batch`, every member loads all batches. If one reads `outputs`, its calls wait for the step's reports.
"""

import dis
import inspect
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from lightning.pytorch import Trainer

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._lightning import private
from lighthouse_client.integrations._lightning.books import Books
from lighthouse_client.integrations._shared.reports import can_be_sent
from lighthouse_client.training.state.tree import tensors_by_path

START, END = "on_train_batch_start", "on_train_batch_end"
MAX_OUTPUT_BYTES = 4 << 20


def hooks_of_script(trainer: Trainer, *names: str) -> list[Any]:
    """The module and the callbacks that have one of these hooks, apart from Lightning's that never read a batch."""

    def may_read(hook: object) -> bool:
        source = getattr(hook, "__module__", "")
        return not source.startswith("lightning.") or "throughput" in source

    owners = [*trainer.callbacks, trainer.lightning_module]
    return [each for each in owners if any(may_read(getattr(each, name)) for name in names)]


class BatchHooks:
    def __init__(self, trainer: Trainer, books: Books) -> None:
        def reading(name: str, place: int) -> list[Any]:
            """A callback's hooks take the trainer and the module first."""
            owners, module = hooks_of_script(trainer, name), trainer.lightning_module
            return [each for each in owners if _reads(getattr(each, name), place if each is module else place + 2)]

        self._books, self._loops = books, private.Loops(trainer)
        self._late = reading(END, 0)
        self._keeps_batches = any(each in self._late for each in reading(END, 1))
        self.starting, self.may_change_batches = hooks_of_script(trainer, START), reading(START, 0)
        self.read_batches, self.read_outputs = bool(self.may_change_batches or reading(END, 1)), bool(self._late)
        self.exist = bool(hooks_of_script(trainer, START, END))
        self._batches: dict[int, Any] = {}

    def report(self, extra: dict[str, Any]) -> dict[str, Any]:
        """Of what `training_step` has returned besides its loss."""

        def fits(value: Any) -> bool:
            return sum(each.nbytes for _, each in tensors_by_path(value)) <= MAX_OUTPUT_BYTES and can_be_sent(value)

        sent = {name: each for name, each in extra.items() if fits(each)}
        return {"sent": sent, "withheld": [name for name in extra if name not in sent]}

    def after(self, slot: int, batch: Any, *, is_shared: bool) -> None:
        """Of a slot before the step's last."""
        if self._late and (is_shared or self._books.waiting):
            self._books.waiting += 1
            self.keep(slot, batch)
            for owner in self._late:
                private.replace_next_call(owner, END, lambda hook, *arguments: None)

    def keep(self, slot: int, batch: Any) -> None:
        self._batches[slot] = batch if self._keeps_batches else None

    def catch_up(self, slot: int, index: int, report: dict[str, Any]) -> None:
        batch = self._batches.pop(slot)
        for owner in self._late:
            self._loops.call_hook(owner, END, _Outputs(report), batch, index)

    def give_last(self, report: dict[str, Any]) -> None:
        """Lightning itself calls the hooks of the step's last batch, after the update."""
        for owner in self._late:
            private.replace_next_call(owner, END, lambda hook, *given: hook(*given[:-3], _Outputs(report), *given[-2:]))


class _Outputs(dict[str, Any]):
    def __init__(self, report: dict[str, Any]) -> None:
        outputs = report["outputs"] or {"sent": {}, "withheld": ()}
        super().__init__(outputs["sent"], **({} if report["loss"] is None else {"loss": report["loss"]}))
        self._withheld: Collection[str] = outputs["withheld"]

    def __missing__(self, name: str) -> NoReturn:
        if name not in self._withheld:
            raise KeyError(name)
        raise ConfigurationError(
            f"{END} reads outputs[{name!r}], which cannot be sent to the other replicas: it is larger than "
            f"{MAX_OUTPUT_BYTES >> 20} MiB, or not made of tensors and plain values. Reduce it in training_step"
        )

    def __contains__(self, name: object) -> bool:
        return name in self._withheld or super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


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
