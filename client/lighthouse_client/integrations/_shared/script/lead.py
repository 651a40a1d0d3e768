"""What only the writer's hooks change, as in `if is_main_process: best = score`. The next writer must have it too."""

from typing import Any

from lighthouse_client.integrations._shared.reports import copy_to_send, packed
from lighthouse_client.integrations._shared.script.places import ABSENT, Places
from lighthouse_client.integrations._shared.script.traces import Traces
from lighthouse_client.integrations._shared.script.watch import Watch
from lighthouse_client.training.state.tree import Path

_ASKING = (
    *("is_main_process", "is_local_main_process", "is_world_process_zero", "is_local_process_zero"),
    *("is_global_zero", "global_rank", "rank_zero_only"),
)
_MAX_BYTES = 64 << 10


class Lead:
    def __init__(self, places: Places, watch: Watch, traces: Traces) -> None:
        self._places, self._watch, self._traces = places, watch, traces
        self._too_large: set[Path] = set()

    def changes(self) -> list[tuple[Path, Any]]:
        """Since the last commit, on the writer. A flag may say that it has opened a file, so none is sent."""
        places, found = self._places, []
        for path in () if places.of_hooks.reads.isdisjoint(_ASKING) else self._watch.replaced - self._too_large:
            is_of_hooks = places.is_the_scripts(path) and path[:2] not in self._traces.attributes
            if not is_of_hooks or (value := places.get(path)) is ABSENT or isinstance(value, bool):
                continue
            if (sent := copy_to_send((path, value), _MAX_BYTES)) and len(packed(sent)) <= _MAX_BYTES:
                found.append(sent)
            else:
                self._too_large.add(path)
        return found

    def follow(self, changes: list[tuple[Path, Any]]) -> None:
        """After the commit. What this process has changed too stays as it is."""
        own = {path[:2] for path in self._watch.replaced}
        missed = [(path, value) for path, value in changes if path[:2] not in own]
        for path, value in missed:
            self._places.put(path, value)
        if missed:
            self._watch.changes()
        self._watch.replaced.clear()
