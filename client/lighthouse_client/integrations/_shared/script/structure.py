"""Changes to what the script's modules consist of: a part that is swapped for another, or a hook that is added."""

from collections.abc import Iterator, Mapping
from typing import Any

from lighthouse_client.integrations._shared.script.keeper import Keeper
from lighthouse_client.integrations._shared.script.source.code import hooks_on
from lighthouse_client.integrations._shared.script.values.forms import form_of, set_settings, settings_of, stand_in_for
from lighthouse_client.training.state.tree import Path

HOOKS = "hooks"


class Structure:
    def __init__(self, keeper: Keeper) -> None:
        self._places, self._traces = keeper.places, keeper.traces
        self._first_parts, self._first_hooks = self._parts(), self._hooks()
        self._needed_hooks: dict[Path, list[str]] = {}

    def state(self) -> dict[str, Any]:
        swapped = {path: each for path, each in self._parts().items() if self._first_parts.get(path, each) is not each}
        return {
            "swapped": {path: [self._form(each), settings_of(each)] for path, each in swapped.items()},
            "hooks": {path: each for path, each in self._hooks().items() if self._first_hooks.get(path, []) != each},
        }

    def load(self, state: Mapping[str, Any]) -> list[Path]:
        """Returns the parts that this process cannot make."""
        self._needed_hooks, parts, lost = dict(state.get("hooks", {})), self._parts(), []
        for path in parts.keys() & state["swapped"].keys():
            form, settings = state["swapped"][path]
            if self._form(parts[path]) == form:
                self._places.owners[path[0]].thing._modules[path[1]] = part = stand_in_for(parts[path])
                set_settings(part, settings)
            else:
                lost.append(path)
        return lost

    def missing_hooks(self) -> list[Path]:
        """Once after a load, when the hooks at an epoch's beginning have had their chance to add them."""
        needed, self._needed_hooks = self._needed_hooks, {}
        own = self._hooks() if needed else {}
        return [path for path, each in needed.items() if own.get(path) != each]

    def _form(self, module: Any) -> Any:
        return form_of(module, self._places.of_hooks.makes)

    def _modules(self) -> Iterator[tuple[str, Any]]:
        return ((name, owner.thing) for name, owner in self._places.owners.items() if owner.is_module)

    def _parts(self) -> dict[Path, Any]:
        """A library's module whose passes change it, as BigBird's do, swaps its parts again by itself."""
        owners = self._places.owners
        changing = {
            path[0] for path in self._traces.attributes if path[0] in owners and not owners[path[0]].is_the_scripts
        }
        steady = (each for each in self._modules() if each[0] not in changing)
        return {(name, key): each for name, one in steady for key, each in one._modules.items() if each is not None}

    def _hooks(self) -> dict[Path, list[str]]:
        """The script's on modules and their parameters, unless its passes add them, as this process's will too."""
        if any(each.startswith("register_") and each.endswith("hook") for each in self._places.of_passes.reads):
            return {}
        return {(name, HOOKS): [hook.__qualname__ for hook in hooks_on(each)] for name, each in self._modules()}
