"""What the writer's hooks do otherwise, as in `if is_main_process: best = score`. The next writer must have it too.

As a step begins, each member notes what its hooks have changed since the last began. The writer's values travel with
the commit, and replace those that differ.
"""

import contextlib
import operator
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from lighthouse_client import ConfigurationError
from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.reports import copy_to_send, packed
from lighthouse_client.integrations._shared.script.places import ABSENT, Places, name_of
from lighthouse_client.integrations._shared.script.plain import Missing, Restorer, is_left_out, plain
from lighthouse_client.integrations._shared.script.source.frames import CLOCKS
from lighthouse_client.integrations._shared.script.traces import Traces
from lighthouse_client.integrations._shared.script.trial import ACCEPTING, stands_out
from lighthouse_client.integrations._shared.script.values.kinds import is_a_resource
from lighthouse_client.integrations._shared.script.values.withheld import Missed
from lighthouse_client.integrations._shared.script.watch import Change, Watch
from lighthouse_client.training.state.training_state import restore_value
from lighthouse_client.training.state.tree import Path

_MAX_BYTES, _MAX_PLACES = 64 << 10, 1000  # Of what has changed in one attribute.
_UNSURE_COMMITS = 2  # After a heal, which has brought the changes that the writer reports with these.
_ADVICE = "Change it on every replica, and leave only the writing of files to the main process"
_IN_PLACE: Any = object()

Values = dict[Path, tuple[str, Any]]
"""A kind and a value: "set", "written" in place, "added" and a list's old length and new items, "gone" from a dict,
or "large" and whether that was in place."""


class Lead:
    def __init__(self, places: Places, watch: Watch, traces: Traces, *, is_per_replica: bool) -> None:
        self.untried: list[Change] = []
        """The first change that it has taken for each place which passes name."""
        self._places, self._watch, self._traces, self._is_per_replica = places, watch, traces, is_per_replica
        self._changed: dict[Path, Any] = {}  # Each with its first value, or _IN_PLACE.
        self._asked: list[Path] = []  # Only the others have changed them.
        self._own: Values = {}
        self._refusal = ""
        self._missed: set[Path] = set()
        self._tried: set[str] = set()
        self._warned: set[str] = set()
        self._clocks = self._earlier_clocks = _clocks()
        self._unsure, self._has_followed, self._is_healed = 0, False, False

    def begin_step(self, moved: Iterable[Path]) -> None:
        """The watch has just been asked. `moved` has been written through `.data`."""
        found = dict.fromkeys(() if self._unsure else moved, _IN_PLACE) | self._take_from_watch()
        if self._places.of_hooks.asks_for_writer and not self._is_healed:
            self._changed = {path: each for path, each in found.items() if self._is_of_hooks(path)} | self._changed
        asked = self._describe(dict.fromkeys(path for path in self._asked if not _touches(path, self._changed)))
        self._own = {path: each for path, each in asked.items() if each[0] != "large"} | self._describe(self._changed)
        self._is_healed = False
        self._earlier_clocks, self._clocks = self._clocks, _clocks()

    def report(self, *, has_led: bool) -> dict[str, Any]:
        """The writer may have changed a value and put it back, which only the others' changes show."""
        if self._refusal:  # The writer has the spoiled weights too.
            return {"refusal": self._refusal}
        if not has_led:
            return {"asked": [path for path, (kind, _) in self._own.items() if kind != "large"]} if self._own else {}
        return {"lead": list(self._own.items())} if self._own else {}

    def follow(self, reports: list[dict[str, Any]], *, is_writer: bool) -> None:
        """After the commit."""
        if not self._places.of_hooks.asks_for_writer:
            return
        for text in filter(None, [self._refusal, *(each.get("refusal") for each in reports)]):
            raise ConfigurationError(text)
        self._watch.changes()
        given: Values = dict(each for report in reports for each in report.get("lead", ()))
        in_step, self._has_followed = self._take_from_watch(), True
        for path, value in () if is_writer else given.items():
            own = self._own.get(path) or self._describe({path: None}).get(path)
            if value[0] == "large":
                self._note_large(path, in_step, is_in_place=value[1])
            elif (own is None or packed(own) != packed(value)) and not self._is_a_time(path):
                self._warn_of_both(path) if _touches(path, in_step) else self._take(path, *value)
        self._watch.changes()
        self._take_from_watch()
        asked = {path for report in reports if is_writer for path in report.get("asked", ())}
        self._asked = [path for path in asked if not _touches(path, self._changed)]
        if given or not is_writer:  # A writer that has had no batch has had no report either.
            self._changed = {}
        self._watch.replaced, self._unsure = in_step, max(self._unsure - 1, 0)

    def trial(self) -> Iterator[None]:
        """The caller runs the same batch at each yield. This process has run a step's passes with the old values."""
        suspects, self.untried, losses = self.untried, [], []
        for _ in range(2):
            yield
            losses.append(self._traces.loss)
        undone = self._watch.undo(suspects)
        yield
        self._watch.undo(undone)
        if suspects and stands_out(self._traces.loss, *losses):
            self._refusal = (
                f"the script changes {' or '.join(name_of(each.path) for each in suspects)} on the main process alone, "
                f"and the loss depends on that. {_ADVICE}. {ACCEPTING}"
            )

    def take_over(self, *, has_trained: bool) -> None:
        """This replica has become the writer. `has_trained`: the job has."""
        if has_trained and (unseen := self._traces.readings.written_by_hooks()):
            logger.warning(
                "this replica is now the main process, and may lack what the script has written into %s so far, which "
                "could not be sent to it. Keep such results in plain values, on every replica",
                " and ".join(sorted(set(map(name_of, unseen)))),
            )
        if self._has_followed:
            logger.warning(
                "this replica is now the main process. If the last one has failed, the files and the values that the "
                "script itself was to write there after the last step may be missing"
            )

    def missed(self) -> list[Path]:
        """The places whose values this process lacks."""
        return [path for path in self._missed if isinstance(self._places.get(path), Missed)]

    def note_heal(self, missed: Collection[Path]) -> None:
        self._unsure, self._is_healed, self._changed = _UNSURE_COMMITS, True, {}
        for path in missed:
            self._withhold(path)

    def _take_from_watch(self) -> dict[Path, Any]:
        watch = self._watch
        found, watch.replaced, watch.written = dict.fromkeys(watch.written, _IN_PLACE) | watch.replaced, {}, set()
        return found

    def _is_of_hooks(self, path: Path) -> bool:
        """A module may also keep a cache, which an evaluation on the writer fills."""
        places, passes = self._places, self._places.of_passes
        if path[0] not in places.owners or not places.is_the_scripts(path) or path[:2] in self._traces.attributes:
            return False
        return not (places.owners[path[0]].is_module and (path[1] in passes.sets or path[1] in passes.sets_in))

    def _is_a_time(self, path: Path) -> bool:
        """That this process has just read from a clock of its own."""
        value, spans = self._places.get(path), zip(self._earlier_clocks, _clocks(), strict=True)
        return type(value) is float and any(start <= value <= end for start, end in spans)

    def _describe(self, changed: dict[Path, Any]) -> Values:
        # A flag may say that its owner has opened a file, which the next writer must do for itself.
        opening = {path[0] for path in changed if is_a_resource(self._places.get(path))}
        tensors = self._watch.values() if any(each is _IN_PLACE for each in changed.values()) else {}
        by_attribute, found = defaultdict[Path, Values](dict), Values()
        for path, before in changed.items():
            if before is _IN_PLACE and path in tensors:
                by_attribute[path[:2]][path] = "written", tensors[path]
            elif (value := self._places.get(path)) is ABSENT:
                if self._places.is_entry(path) and isinstance(self._places.box_at(path), dict):
                    by_attribute[path[:2]][path] = "gone", None
            elif not (type(value) is bool and path[0] in opening):
                by_attribute[path[:2]] |= self._describe_value(path, before, value)
        for attribute, values in (each for each in by_attribute.items() if each[1]):
            sent = copy_to_send(list(values.items()), _MAX_BYTES) if len(values) <= _MAX_PLACES else None
            is_in_place = any(kind == "written" for kind, _ in values.values())
            found.update(sent if sent and len(packed(sent)) <= _MAX_BYTES else [(attribute, ("large", is_in_place))])
        return found

    def _describe_value(self, path: Path, before: Any, value: Any) -> Values:
        is_longer = path[-1] is None and type(value) is type(before) is list and len(value) > len(before)
        start = len(before) if is_longer and all(map(operator.is_, before, value)) else 0
        if not is_left_out(tree := plain(self._places, value[start:] if start else value)):
            return {path: ("added", [start, tree]) if start else ("set", tree)}
        return {path: ("large", False)} if all(map(self._places.reader.is_opaque, (before, value))) else {}

    def _take(self, path: Path, kind: str, value: Any) -> None:
        places, restorer = self._places, Restorer(self._places, (), ())
        if kind == "written":
            restore_value(self._watch.values().get(path), value)
            return
        before = places.get(path)
        with contextlib.suppress(Missing):
            if kind != "added":
                places.put(path, ABSENT if kind == "gone" else restorer.restored(before, value))
            elif isinstance(items := places.box_at(path), list) and len(items) >= value[0]:
                items[value[0] :] = restorer.restored(None, value[1])
            else:
                raise Missing
            if places.bears_on_passes(path) and not (name_of(path) in self._tried or self._is_per_replica):
                self._tried.add(name_of(path))
                self.untried.append(Change(path, places.box_at(path), before))
            return
        self._withhold(path[:-1] if path[-1] is None else path)

    def _note_large(self, path: Path, in_step: Collection[Path], *, is_in_place: bool) -> None:
        if self._is_per_replica or self._unsure or _touches(path, [*self._changed, *in_step]):
            return
        if is_in_place:
            raise ConfigurationError(
                f"the script writes into {name_of(path)} on the main process alone, and that is too large to send, so "
                f"the replica that takes over after a failure would not have it. {_ADVICE}. {ACCEPTING}"
            )
        self._withhold(path)

    def _withhold(self, path: Path) -> None:
        text = f"the script changes {name_of(path)} on the main process alone, and that is too large or cannot be sent"
        if path not in self._missed:
            logger.warning("%s. A replica that takes over after a failure will fail if it uses it. %s", text, _ADVICE)
        self._missed.add(path)
        self._places.put(path, Missed(f"{text}, so this replica does not have it. {_ADVICE}"))

    def _warn_of_both(self, path: Path) -> None:
        """The writer's value is from before this step's hooks, so it cannot replace this one."""
        may_be_a_time = type(self._places.get(path)) is float and not self._places.of_hooks.reads.isdisjoint(CLOCKS)
        if not (may_be_a_time or self._unsure or name_of(path) in self._warned):
            self._warned.add(name_of(path))
            logger.warning(
                "%s differs from the main process's, so it will be wrong if this replica takes over. %s",
                *(name_of(path), _ADVICE),
            )


def _touches(path: Path, others: Iterable[Path]) -> bool:
    """One of them is that place, holds it, or is in it."""
    path = path[:-1] if path[-1] is None else path
    return any(each[: len(path)] == path[: len(each)] for each in others)


def _clocks() -> list[float]:
    return [getattr(time, name)() for name in CLOCKS]
