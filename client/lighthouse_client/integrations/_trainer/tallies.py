"""What the passes of a library's subclass of Trainer add up for its logs, in attributes of the trainer."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from transformers import Trainer

from lighthouse_client.integrations._shared import logger
from lighthouse_client.integrations._shared.script.source.code import set_by_libraries
from lighthouse_client.integrations._shared.script.values.marks import Reader, changed
from lighthouse_client.integrations._trainer import stock

_GATHER = "add to TRL's metrics"

Calls = list[list[Any]]
"""Of the trainer's methods: a name, the arguments and the keywords."""


def trl_metrics(trainer: Any) -> dict[str, Any] | None:
    for name in stock.TRL_METRICS:
        metrics = vars(trainer).get(name)
        if isinstance(metrics, dict) and type(metrics.get("train", _default_of(metrics))) is defaultdict:
            return metrics
    return None


def _default_of(metrics: dict[str, Any]) -> object:
    return make() if (make := getattr(metrics, "default_factory", None)) else None


class Apart:
    """What TRL gathers in the block is put off too."""

    def __init__(self, trainer: Any, mode: str, calls: Calls) -> None:
        self._metrics, self._mode, self._calls = trl_metrics(trainer), mode, calls

    def __enter__(self) -> None:
        if self._metrics is not None:
            self._before = self._metrics.get(self._mode)
            self._metrics[self._mode] = defaultdict(list)

    def __exit__(self, *error: object) -> None:
        if self._metrics is not None:
            own, self._metrics[self._mode] = self._metrics[self._mode], self._before
            if self._before is None:
                del self._metrics[self._mode]
            self._calls += [[_GATHER, [self._mode], dict(own)]] if own else []


def put_off(trainer: Any, names: list[str], calls: Calls) -> dict[str, Callable[..., None]]:
    """Methods in place of those that the trainer has. All members make the calls later, in the order of the batches."""

    def note(name: str, *arguments: Any, **keywords: Any) -> None:
        calls.append([name, arguments, keywords])

    return {name: functools.partial(note, name) for name in names if hasattr(trainer, name)}


def make_calls(trainer: Any, calls: Calls | None) -> None:
    for name, arguments, keywords in calls or ():
        if name == _GATHER and (metrics := trl_metrics(trainer)) is not None:
            for key, values in keywords.items():
                metrics[arguments[0]][key] += values
        elif name in ("log", stock.TRACK_LOSSES):
            getattr(trainer, name)(*arguments, **keywords)


class Unknown:
    """Names any other such attribute."""

    def __init__(self, trainer: Any) -> None:
        self._fields, of_trainer = vars(trainer), set_by_libraries(Trainer)
        self._names = set_by_libraries(type(trainer)) - of_trainer - {*stock.TRL_METRICS, stock.TRL_TOKENS}
        self._reader = Reader({id(trainer), *(id(self._fields.get(each)) for each in of_trainer)})

    @contextlib.contextmanager
    def noticing(self) -> Iterator[None]:
        before = self._marks()
        yield
        for name in changed(before, self._marks()):
            self._names.remove(name)
            logger.warning(
                "training passes change the trainer's %s, and each process runs only some of them. A cache does no "
                "harm. What the trainer logs or computes from it is not that of one process",
                name,
            )

    def _marks(self) -> dict[str, list[Any]]:
        return self._reader.marks({name: self._fields.get(name) for name in self._names}, all_objects=True)
