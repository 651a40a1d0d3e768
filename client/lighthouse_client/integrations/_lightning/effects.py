"""What a batch leaves behind besides gradients: logged values, torchmetrics' states, and items in the module's lists.

The member that runs a batch takes these back out, and reports them. All members then apply all reports in the order of
the batches. So each has the books of one process, and none are lost with a member.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum
from torchmetrics.wrappers import MetricTracker, Running

from lighthouse_client.integrations._lightning import private
from lighthouse_client.integrations._lightning.files import Files
from lighthouse_client.integrations._lightning.private import METRIC_COUNT, METRIC_LAST, METRIC_RESULT
from lighthouse_client.integrations._shared.reports import can_be_sent, packed, unpacked

Report = dict[str, Any]

_SETTINGS = ("prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute", "rank_zero_only")

# By a state's reduction: what a batch has added to it, and how that is added again.
_MERGES: dict[Any, tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]] = {
    dim_zero_sum: (lambda before, after: after - before, torch.add),
    dim_zero_max: (lambda before, after: after, torch.maximum),
    dim_zero_min: (lambda before, after: after, torch.minimum),
    list: (lambda before, after: after[len(before) :], list.__iadd__),
    dim_zero_cat: (lambda before, after: after[len(before) :], lambda before, added: torch.cat([before, added])),
}


def metrics_of(trainer: Trainer) -> dict[str, Metric]:
    return {name: each for name, each in _modules_of(trainer) if isinstance(each, Metric)}


def _modules_of(trainer: Trainer) -> Iterator[tuple[str, torch.nn.Module]]:
    roots = {"": trainer.lightning_module}
    for number, callback in enumerate(trainer.callbacks):
        roots |= {f"callback {number}.{name}": each for name, each in vars(callback).items() if _holds_metrics(each)}
    return (pair for prefix, root in roots.items() for pair in root.named_modules(prefix=prefix))


class Effects:
    def __init__(self, trainer: Trainer, files: Files) -> None:
        self._trainer, self._module, self._files = trainer, trainer.lightning_module, files
        self._trackers = {name: each for name, each in _modules_of(trainer) if isinstance(each, MetricTracker)}
        self._find_metrics()
        self.lists: set[str] = set()
        """The module's lists to which batches have added."""
        self._held: list[Report] = []
        # One plain function for all batches, or torch.compile would compile the module anew for each.
        self._holder = torch.compiler.disable(lambda *arguments, **settings: self._hold(*arguments, **settings))
        self._released_totals: dict[str, list[float]] = {}

    @property
    def _results(self) -> Any:
        return private.active_results(self._trainer)

    def _find_metrics(self) -> None:
        self._metrics = metrics_of(self._trainer)
        self._names = {id(each): name for name, each in self._metrics.items()}
        self._merges = {name: _merges_of(each) for name, each in self._metrics.items()}
        self._tracked = list(map(len, self._trackers.values()))

    def _follow_trackers(self) -> None:
        """Each `increment()` adds a metric."""
        if self._trackers and self._tracked != list(map(len, self._trackers.values())):
            self._find_metrics()

    @contextlib.contextmanager
    def taken(self) -> Iterator[Report]:
        self._follow_trackers()
        report: Report = {"logs": [], "calls": [], "states": {}, "lists": {}, "rows": []}
        before = {name: _state_of(each) for name, each in self._metrics.items()}
        results = [vars(each)[METRIC_RESULT] for each in self._metrics.values()]
        lists = {name: (each, len(each), each[-1:]) for name, each in vars(self._module).items() if type(each) is list}
        with contextlib.ExitStack() as stack:
            self._held, self._files.rows = report["logs"], report["rows"]
            stack.callback(setattr, self._files, "rows", None)
            stack.enter_context(patch.multiple(self._results, log=self._holder, reset=_keep_all))
            for name in (name for name, merges in self._merges.items() if merges is None):
                stack.enter_context(_noting_calls(self._metrics[name], name, report["calls"]))
            yield report
        computed = (vars(each)[METRIC_RESULT] for each in self._metrics.values())
        pairs = zip(self._metrics, computed, results, strict=True)
        report["reads"] = [name for name, now, then in pairs if now is not None and now is not then]
        called = tuple(f"{name}." for name, *_ in report["calls"])
        for name, metric in self._metrics.items():
            then, now = before[name], vars(metric)
            if (
                (merges := self._merges[name])
                and now[METRIC_COUNT] > then[METRIC_COUNT]
                and not name.startswith(called)
            ):
                added = {key: part(then[key], now[key]) for key, (part, _) in merges.items()}
                report["states"][name] = [added, now[METRIC_COUNT] - then[METRIC_COUNT]]
        for name, metric in self._metrics.items():  # Only now, since the metrics of a collection share their states.
            vars(metric).update(before[name], **{METRIC_RESULT: None})
        for name, (items, length, last) in lists.items():
            is_kept = getattr(self._module, name, None) is items and len(items) >= length
            if not (is_kept and all(each is items[length - 1] for each in last)):  # The batch has filled it anew.
                self.lists.discard(name)
            elif len(items) > length and can_be_sent(items[length:]):  # Others leave traces.
                report["lists"][name], items[length:] = items[length:], []

    def apply(self, report: Report) -> None:
        self._follow_trackers()
        for number, arguments, keywords in report["rows"]:
            self._trainer.loggers[number].log_metrics(*arguments, **keywords)
        for name, (added, count) in report["states"].items():
            fields = vars(self._metrics[name])
            for key, (_, merge) in (self._merges[name] or {}).items():
                fields[key] = merge(copy.copy(fields[key]), added[key])
            fields.update({METRIC_COUNT: fields[METRIC_COUNT] + count, METRIC_RESULT: None})
        for name, arguments, keywords in report["calls"]:
            self._metrics[name].update(*arguments, **keywords)
        for name, items in report["lists"].items():
            vars(self._module).setdefault(name, []).extend(items)
            self.lists.add(name)
        for entry in report["logs"]:
            if total := self._released_totals.pop(f"{entry['fx']}.{entry['name']}", None):
                self._log({**entry, "value": torch.tensor(total[0] / (total[1] or 1)), "batch_size": total[1]})
            self._log(entry)

    def take_released_totals(self) -> dict[str, torch.Tensor]:
        """At an epoch's end, the values of those whose names no batch has logged since the save."""
        values, totals, self._released_totals = {}, self._released_totals, {}
        for key, (total, size) in totals.items():
            name = key.partition(".")[2]
            name += "_epoch" * (f"{name}_step" in self._trainer.callback_metrics)
            values[name] = torch.tensor(total / (size or 1))
        return values

    def state_dict(self) -> dict[str, Any]:
        self._follow_trackers()
        results, tracked = [], dict(zip(self._trackers, self._tracked, strict=True))
        for each in self._results.values():
            settings = {**vars(each.meta), "rank_zero_only": each.meta.sync.rank_zero_only}
            fields = {
                name: value for name in private.RESULT_FIELDS if not isinstance(value := vars(each).get(name), Metric)
            }
            if each.is_tensor or id(each.value) in self._names:
                results.append([self._entry(value=each.value, batch_size=1, **settings), fields])
        metrics = {name: _state_of(each) for name, each in self._metrics.items()}
        self.lists = {name for name in self.lists if can_be_sent(getattr(self._module, name, []))}
        lists = {name: getattr(self._module, name, []) for name in self.lists}
        # As bytes, which a heal sends whole, and which bring each tensor back to the kind of device that it was on.
        return {"effects": packed([results, metrics, lists]), "totals": self._released_totals, "tracked": tracked}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Format 1 has only totals, which wait until their names are logged and so their settings known."""
        self._results.clear()
        for name, tracker in self._trackers.items():
            length = state.get("tracked", {}).get(name, len(tracker))
            for added, _ in list(tracker.named_children())[length:]:
                delattr(tracker, added)
            while len(tracker) < length:
                tracker.increment()
        self._follow_trackers()
        self._released_totals = dict(state["totals"])
        device = self._trainer.strategy.root_device
        results, metrics, lists = unpacked(state["effects"], device) if "effects" in state else ([], {}, {})
        for entry, fields in results:
            self._log(entry)
            vars(self._results[f"{entry['fx']}.{entry['name']}"]).update(fields)
        for name, fields in metrics.items():
            if name in self._metrics:
                vars(self._metrics[name]).update(fields, **{METRIC_RESULT: None})
        self.lists = set(lists)
        vars(self._module).update(lists)

    def _hold(self, fx: str, name: str, value: Any, **settings: Any) -> None:
        runs_everywhere = fx == "on_before_zero_grad"
        if runs_everywhere or (isinstance(value, Metric) and id(value) not in self._names):
            type(self._results).log(self._results, fx, name, value, **settings)
            return
        entry = self._entry(fx=fx, name=name, value=value, **settings)
        needs_size = entry["on_epoch"] and entry["reduce_fx"] in ("mean", "avg") and entry["metric"] is None
        if needs_size and entry["batch_size"] is None:
            entry["batch_size"] = extract_batch_size(self._results.batch)
        self._held.append(entry)

    def _entry(self, value: Any, reduce_fx: Any, batch_size: Any, **settings: Any) -> Report:
        metric = self._names.get(id(value))
        value = value.detach().clone() if metric is None else getattr(value, METRIC_LAST)
        own = {"value": value, "metric": metric, "batch_size": None if batch_size is None else int(batch_size)}
        own["reduce_fx"] = getattr(reduce_fx, "__name__", reduce_fx)
        return own | {name: settings[name] for name in ("fx", "name", *_SETTINGS)}

    def _log(self, entry: Report) -> None:
        arguments = {"sync_dist_fn": self._trainer.strategy.reduce, **entry}
        if (name := arguments.pop("metric")) is not None:
            vars(self._metrics[name])[METRIC_LAST], arguments["value"] = entry["value"], self._metrics[name]
        private.log(self._results, arguments)


def _keep_all(**which: object) -> None:
    """Lightning resets what a hook has logged at the first batch, which for this member may be a later one."""


def _holds_metrics(value: Any) -> bool:
    return type(value).__module__.startswith("torchmetrics.") or isinstance(value, Metric)


def _merges_of(metric: Metric) -> dict[str, Any] | None:
    """None for a metric whose states do not add up. The arguments of its updates are reported in their place."""
    reductions = getattr(metric, private.METRIC_REDUCTIONS)
    merges = {key: _MERGES.get(list if type(getattr(metric, key)) is list else way) for key, way in reductions.items()}
    return None if None in merges.values() or isinstance(metric, Running) else merges


def _state_of(metric: Metric) -> dict[str, Any]:
    counts = {name: value for name, value in vars(metric).items() if type(value) is int}
    states = {
        name: each.clone() if isinstance(each, torch.Tensor) else list(each)
        for name, each in metric.metric_state.items()
    }
    return counts | states


@contextlib.contextmanager
def _noting_calls(metric: Metric, name: str, calls: list[Any]) -> Iterator[None]:
    """`forward` may call `update` twice, so only the outer call counts."""
    depth = 0

    def noting(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        nonlocal depth
        if not depth:
            calls.append([name, arguments, keywords])
        depth += 1
        try:
            return method(*arguments, **keywords)
        finally:
            depth -= 1

    with (
        patch.object(metric, "forward", functools.partial(noting, metric.forward)),
        patch.object(metric, "update", functools.partial(noting, metric.update)),
    ):
        yield
