"""What `lighthouse-run --auto` starts: it runs a stock script, whose trainers it makes replicas.

    python -m lighthouse_client.integrations.auto [--per-replica-state] [-m] SCRIPT [ARGUMENTS]

A framework is changed only once the script has imported it, since scripts set variables that the import reads.
"""

import functools
import importlib
import importlib.abc
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from lighthouse_client import ConfigurationError

_INTEGRATIONS = {"transformers.trainer": "transformers", "lightning": "lightning"}
_KNOWN = "--auto knows Hugging Face's Trainer and its subclasses, and the Trainer of the package `lightning`"


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, actions: dict[str, Callable[[], None]]) -> None:
        self._actions = dict(actions)
        sys.meta_path.insert(0, self)
        for name in actions.keys() & sys.modules.keys():
            self._actions.pop(name)()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        finders = (each for each in sys.meta_path if each is not self)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if action := self._actions.pop(module.__name__, None):
                    action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


class _Watch:
    """Each process would train a model of its own, so the first update of one that is no replica is refused."""

    def __init__(self) -> None:
        self.has_replica = False

    def watch_replicas(self) -> None:
        kind = sys.modules["lighthouse_client.training.replica"].Replica
        enter = kind.__enter__

        def note_and_enter(replica: Any) -> Any:
            self.has_replica = True
            return enter(replica)

        kind.__enter__ = note_and_enter

    def watch_optimizers(self) -> None:
        sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(self._before_update)

    def _before_update(self, *arguments: Any) -> None:
        if not self.has_replica:
            _refuse("updates a model in a loop that --auto does not know")


def _refuse(why: str) -> NoReturn:
    error = ConfigurationError(
        f"the script {why}, so its replicas would be unrelated runs. {_KNOWN}. For another loop, use Replica"
    )
    from lighthouse_client.training.driver import launchers

    launchers.tell_launcher("error", type=type(error).__name__, message=str(error), repeats=True)
    raise error


def _take_over(integration: str, arguments: dict[str, Any]) -> None:
    name = f"lighthouse_client.integrations.{integration}"
    module = sys.modules.get(name) or importlib.import_module(name)
    if hasattr(module, "take_over"):  # It has none yet if the script is importing it, to use it by itself.
        module.take_over(arguments)


def main(words: list[str]) -> None:
    watch, given = _Watch(), {}
    if words[0] == "--per-replica-state":
        words, given = words[1:], {"per_replica_state": True}
    actions: dict[str, Callable[[], None]] = {
        "lighthouse_client.training.replica": watch.watch_replicas,
        "torch.optim.optimizer": watch.watch_optimizers,
    }
    _AfterImport(actions | {name: functools.partial(_take_over, each, given) for name, each in _INTEGRATIONS.items()})
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    if not watch.has_replica:
        _refuse("has ended, and has not trained in a way that --auto knows")


if __name__ == "__main__":
    main(sys.argv[1:])
