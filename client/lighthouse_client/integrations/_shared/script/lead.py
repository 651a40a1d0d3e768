"""What only the writer's hooks change, as in `if is_main_process: best = score`. The next writer must have it too."""

import contextlib
import operator
from collections.abc import Collection, Iterable
from typing import Any

from lighthouse_client import ConfigurationError
from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.reports import copy_to_send, packed
from lighthouse_client.integrations._shared.script.places import ABSENT, Places, name_of
from lighthouse_client.integrations._shared.script.plain import Missing, Restorer, is_left_out, plain
from lighthouse_client.integrations._shared.script.traces import Traces
from lighthouse_client.integrations._shared.script.trial import ACCEPTING
from lighthouse_client.integrations._shared.script.values.kinds import is_a_resource
from lighthouse_client.integrations._shared.script.values.withheld import Missed
from lighthouse_client.integrations._shared.script.watch import Watch
from lighthouse_client.training.state.tree import Path

_MAX_BYTES = 64 << 10
_UNSURE_COMMITS = 2  # After a heal, which has brought the changes that the writer reports with these.
_ADVICE = "Change it on every replica, and leave only the writing of files to the main process"

Changes = list[tuple[Path, str, Any]]
"""Places, each with a kind: "set" and a value, "added" and a list's old length and new items, "large" or "written"."""


class Lead:
    def __init__(self, places: Places, watch: Watch, traces: Traces, *, is_per_replica: bool) -> None:
        self._places, self._watch, self._traces, self._is_per_replica = places, watch, traces, is_per_replica
        self._missed: set[Path] = set()
        self._unsure, self._has_followed, self._is_healed = 0, False, False

    def begin_step(self) -> None:
        """The watch has just been asked. What a heal has brought is no change of this process's."""
        if self._is_healed:
            self._watch.replaced, self._watch.written, self._is_healed = {}, set(), False

    def changes(self) -> Changes:
        """Since the last commit, on the writer."""
        places, watch = self._places, self._watch
        if not places.of_hooks.asks_for_writer:
            return []
        values = {path: places.get(path) for path in filter(self._is_of_hooks, watch.replaced)}
        # A flag may say that its owner has opened a file, which the next writer must do for itself.
        opening = {path[0] for path, each in values.items() if is_a_resource(each)}
        found: Changes = [(path, "written", None) for path in filter(self._is_of_hooks, watch.written)]
        for path, value in values.items():
            if value is not ABSENT and not (type(value) is bool and path[0] in opening):
                found += self._describe(path, watch.replaced[path], value)
        return found

    def follow(self, changes: Changes, moved: Iterable[Path]) -> None:
        """After the commit. What this process has changed too stays as it is. `moved` counts for the next commit."""
        watch, self._has_followed = self._watch, True
        own = {*watch.replaced, *watch.written} if changes else set()
        holders = {path[:end] for path in own for end in range(2, len(path))}
        for path, kind, value in changes:
            whole = path[:-1] if path[-1] is None else path
            if whole not in holders and own.isdisjoint(path[:end] for end in range(2, len(path) + 1)):
                self._take(whole if kind == "large" else path, kind, value)
                watch.changes()
        watch.replaced, watch.written = {}, set(() if self._unsure == _UNSURE_COMMITS else moved)
        self._unsure = max(self._unsure - 1, 0)

    def take_over(self) -> None:
        """This replica has become the writer."""
        if self._has_followed and self._places.of_hooks.asks_for_writer:
            logger.warning(
                "this replica is now the main process. If the last one has failed, the files and the values that the "
                "script itself was to write there after the last step may be missing"
            )

    def missed(self) -> list[Path]:
        """The places whose values this process lacks."""
        return [path for path in self._missed if isinstance(self._places.get(path), Missed)]

    def note_heal(self, missed: Collection[Path]) -> None:
        self._unsure, self._is_healed = _UNSURE_COMMITS, True
        for path in missed:
            self._withhold(path)

    def _is_of_hooks(self, path: Path) -> bool:
        """A module may also keep a cache, which an evaluation on the writer fills."""
        places, passes = self._places, self._places.of_passes
        if path[0] not in places.owners or not places.is_the_scripts(path) or path[:2] in self._traces.attributes:
            return False
        return not (places.owners[path[0]].is_module and (path[1] in passes.sets or path[1] in passes.sets_in))

    def _describe(self, path: Path, before: Any, value: Any) -> Changes:
        is_longer = path[-1] is None and type(value) is list and len(value) > len(before)
        start = len(before) if is_longer and all(map(operator.is_, before, value)) else 0
        if is_left_out(tree := plain(self._places, value[start:] if start else value)):
            return []
        if (sent := copy_to_send([tree], _MAX_BYTES)) is None or len(packed(sent)) > _MAX_BYTES:
            return [(path, "large", None)]
        return [(path, "added", [start, *sent]) if start else (path, "set", sent[0])]

    def _take(self, path: Path, kind: str, value: Any) -> None:
        places, restorer = self._places, Restorer(self._places, (), ())
        if kind in ("set", "added"):
            with contextlib.suppress(Missing):
                if kind == "set":
                    places.put(path, restorer.restored(places.get(path), value))
                elif isinstance(items := places.box_at(path), list):
                    items[value[0] :] = restorer.restored(None, value[1])
                return
        if self._is_per_replica or self._unsure:
            return
        if kind == "written":
            raise ConfigurationError(
                f"the script writes into {name_of(path)} on the main process alone, so the replica that takes over "
                f"after a failure would not have that. {_ADVICE}. {ACCEPTING}"
            )
        self._withhold(path[:-1] if path[-1] is None else path)

    def _withhold(self, path: Path) -> None:
        text = f"the script changes {name_of(path)} on the main process alone, and that is too large or cannot be sent"
        if path not in self._missed:
            logger.warning("%s. A replica that takes over after a failure will fail if it uses it. %s", text, _ADVICE)
        self._missed.add(path)
        self._places.put(path, Missed(f"{text}, so this replica does not have it. {_ADVICE}"))
