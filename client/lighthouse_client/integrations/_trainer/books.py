"""What a trainer holds besides its model, optimizer and scheduler, as entries of the job's state."""

import itertools
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl
from transformers.trainer_callback import ExportableState

from lighthouse_client.integrations._shared.script.places import Owner, Places
from lighthouse_client.integrations._shared.script.source.origins import is_from_the_script
from lighthouse_client.integrations._trainer import stock
from lighthouse_client.integrations._trainer.tallies import trl_metrics

_STATE_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_SET_BY_THE_JOB = ("average_tokens_across_devices", "eval_on_start", "ignore_data_skip", "logging_nan_inf_filter")


class Books:
    """Counters, logs and callbacks. None of them changes between a step's beginning and its commit."""

    def __init__(self, trainer: Any) -> None:
        self.has_begun = False
        """The job is past the evaluation at its start."""
        self.whole_evaluations = 0
        """How many could not be divided among the members."""
        self.draws = Counter[int]()
        """By epoch: the seeds that evaluations have drawn, which move the next one's order under some samplers."""
        self.readings = Counter[str]()
        """How often each evaluation's loader has been read."""
        self.start_time = time.time()
        """As if the job had trained without a break, so that its speed is right after a heal."""
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        """As JSON, like Trainer's own file, since logs may hold any kind of number."""
        trainer, state = self._trainer, self._trainer.state
        counters = [name for name in (*stock.COUNTERS, stock.TRL_TOKENS) if hasattr(trainer, name)]
        books = {
            "state": {name: getattr(state, name) for name in _STATE_FIELDS},
            "trainer": {name: getattr(trainer, name) for name in counters},
            "step": [getattr(trainer, stock.LOSS)],
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._stateful_callbacks()},
            "metrics": (trl_metrics(trainer) or {}).get("train", {}),
            "losses": getattr(trainer, stock.TRACKED_LOSSES, {}).get("train", {}),
            "draws": list(self.draws.items()),
            "readings": self.readings,
            "card": _card_logs(trainer),
            "has_begun": self.has_begun,
            "whole_evaluations": self.whole_evaluations,
            "stopped_early": trainer.control.should_training_stop and state.global_step < state.max_steps,
            "seconds": time.time() - self.start_time,
        }
        return {"json": json.dumps(books, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A save of release 0.1.0 has only the first four entries."""
        trainer, books = self._trainer, json.loads(state["json"])
        vars(trainer.state).update(books["state"])
        vars(trainer).update(books["trainer"])
        getattr(trainer, stock.LOSS).fill_(books["step"][0])
        for name, callback in self._stateful_callbacks():
            for attribute, value in books["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)
        if (metrics := trl_metrics(trainer)) is not None:
            metrics["train"] = defaultdict(list, books.get("metrics", {}))
        losses = {
            name: torch.tensor(each, device=trainer.args.device) for name, each in books.get("losses", {}).items()
        }
        getattr(trainer, stock.TRACKED_LOSSES, {})["train"] = losses
        self.draws = Counter(dict(books.get("draws", ())))
        self.readings, _card_logs(trainer)[:] = Counter(books.get("readings", {})), books.get("card", [])
        trainer.control = TrainerControl(should_training_stop=books.get("stopped_early", False))
        self.whole_evaluations = books.get("whole_evaluations", 0)
        self.has_begun, self.start_time = books.get("has_begun", True), time.time() - books.get("seconds", 0)

    def _stateful_callbacks(self) -> list[tuple[str, Any]]:
        found = [each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        return [(f"{number} {type(each).__name__}", each) for number, each in enumerate(found)]


def places_of(trainer: Any) -> Places:
    models, others = {"model": trainer.model, **dict(_modules_of(trainer))}, {"trainer": trainer, **_callbacks(trainer)}
    places = Places(models, others, settings={"args": Owner(trainer.args, vars(trainer.args), _SET_BY_THE_JOB, False)})
    if "eval_dataset" in places.of_hooks.sets:
        places.owners["the trainer"] = Owner(trainer, vars(trainer), (), True, ["eval_dataset"])
    return places


def held_out(trainer: Any) -> dict[str, Any]:
    data = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"": trainer.eval_dataset}
    return {"the tokenizer": trainer.processing_class} | {
        f"eval_dataset {at}".strip(): each for at, each in data.items()
    }


def has_hooks_between_batches(trainer: Any) -> bool:
    hooks = (getattr(type(each), "on_substep_end", None) for each in trainer.callback_handler.callbacks)
    return any(each is not TrainerCallback.on_substep_end for each in hooks)


def held_modules(trainer: Any) -> dict[str, torch.nn.Module]:
    """Those of the trainer and its callbacks that have tensors of their own, such as DPO's reference model."""
    known, found = _tensors_of(trainer.model), {}
    for name, each in _modules_of(trainer):
        if own := _tensors_of(each) - known:
            found[name], known = each, known | own
    return found


def held_tensors(trainer: Any) -> dict[str, list[torch.Tensor]]:
    """The lists of them in libraries' callbacks, such as the averages of TRL's BEMA. The script's are watched."""
    callbacks = {name: each for name, each in _callbacks(trainer).items() if not is_from_the_script(each)}
    lists = ((f"{at}.{name}", value) for at, each in callbacks.items() for name, value in vars(each).items())
    return {name: each for name, each in lists if type(each) is list and {*map(type, each)} == {torch.Tensor}}


def _card_logs(trainer: Any) -> list[Any]:
    """The rows of the table that sentence-transformers puts into a model's card."""
    return getattr(getattr(trainer.model, "model_card_data", None), "training_logs", [])


def _modules_of(trainer: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    for owner, thing in {"trainer": trainer, **_callbacks(trainer)}.items():
        for field, value in getattr(thing, "__dict__", {}).items():
            inner = value.items() if isinstance(value, dict) and field != "train_dataset" else ()
            for name, each in ((field, value), *((f"{field}.{key}", item) for key, item in inner)):
                if isinstance(each, torch.nn.Module) and each is not trainer.model_wrapped:
                    yield f"{owner}.{name}", each


def _callbacks(trainer: Any) -> dict[str, Any]:
    return {f"{type(each).__name__} {place}": each for place, each in enumerate(trainer.callback_handler.callbacks)}


def _tensors_of(module: torch.nn.Module) -> set[int]:
    return set(map(id, itertools.chain(module.parameters(), module.buffers())))
