"""The script's hooks around each batch, which run on every member, and so also for batches that others run.

If one reads `batch`, every member loads all batches. If one reads `outputs`, its calls wait for the step's reports.
"""

import dis
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NoReturn

from lightning.pytorch import Trainer

from lighthouse_client import ConfigurationError
from lighthouse_client.integrations._lightning import private
from lighthouse_client.integrations._lightning.books import Books
from lighthouse_client.integrations._shared.reports import bytes_in, can_be_sent

START, END = "on_train_batch_start", "on_train_batch_end"
MAX_OUTPUT_BYTES = 4 << 20
_UNNAMED_OUTPUT_BYTES = 4 << 10  # A larger entry is sent only if a hook's class has its name in its code or its fields.


def hooks_of_script(trainer: Trainer, *names: str) -> list[Any]:
    """The module and the callbacks that have one of these hooks, apart from Lightning's that never read a batch."""

    def may_read(hook: object) -> bool:
        source = getattr(hook, "__module__", "")
        return not source.startswith("lightning.") or source.endswith(("throughput_monitor", "spike"))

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
        self._named = {name for owner in self._late for name in _texts_of(owner)}
        self._batches: dict[int, Any] = {}

    def report(self, extra: dict[str, Any]) -> dict[str, Any]:
        """Of what `training_step` has returned besides its loss."""

        def fits(name: str, value: Any) -> bool:
            limit = MAX_OUTPUT_BYTES if name in self._named else _UNNAMED_OUTPUT_BYTES
            return bytes_in(value) <= limit and can_be_sent(value)

        sent = {name: each for name, each in extra.items() if fits(name, each)}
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
            self._loops.call_hook(owner, END, _outputs(report), batch, index)

    def give_last(self, report: dict[str, Any]) -> None:
        """Lightning itself calls the hooks of the step's last batch, after the update."""
        for owner in self._late:
            private.replace_next_call(owner, END, lambda hook, *given: hook(*given[:-3], _outputs(report), *given[-2:]))


class _Withheld:
    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ConfigurationError(
            f"{END} uses outputs[{self._name!r}], which is not sent to the other processes. It must consist of tensors "
            f"and plain values, have at most {MAX_OUTPUT_BYTES >> 20} MiB, and be named in the hook's own class"
        )

    __getattr__ = __getitem__ = __len__ = __iter__ = __float__ = __bool__ = _refuse


def _outputs(report: dict[str, Any]) -> dict[str, Any]:
    outputs = report["outputs"] or {"sent": {}, "withheld": ()}
    loss = {} if report["loss"] is None else {"loss": report["loss"]}
    return {**outputs["sent"], **{name: _Withheld(name) for name in outputs["withheld"]}, **loss}


def _texts_of(owner: Any) -> Iterator[str]:
    """Those in its fields, and in its hook and the methods that this may call. `training_step` names all outputs."""
    codes, seen = [getattr(inspect.unwrap(getattr(owner, END)), "__code__", None)], set()
    yield from (each for each in vars(owner).values() if isinstance(each, str))
    while codes:
        if isinstance(code := codes.pop(), CodeType) and code not in seen:
            seen.add(code)
            constants = [each for one in code.co_consts for each in (one if isinstance(one, tuple) else [one])]
            yield from (each for each in constants if isinstance(each, str))
            methods = (vars(base).get(name) for base in type(owner).__mro__ for name in code.co_names)
            codes += [*constants, *(getattr(each, "__code__", None) for each in methods if inspect.isfunction(each))]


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
