"""What a training pass leaves behind in the script's attributes and buffers, which only one replica gets.

A value that each pass only overwrites does no harm to the model. One that builds on itself, such as a count, a moving
average or a queue, is not that of one process, so the job is refused. Running one batch again tells the two apart.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from lighthouse_client import ConfigurationError
from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.attributes import Attributes
from lighthouse_client.integrations._shared.marks import Marks, changed, marks_of


class Traces:
    def __init__(self, attributes: Attributes) -> None:
        self.has_looked = False
        """At a pass, since the job last asked for `untried`."""
        self._attributes = attributes
        self._tried: set[str] = set()
        self._has_warned = False

    @property
    def untried(self) -> set[str]:
        return self._attributes.of_passes - self._tried

    @contextlib.contextmanager
    def in_pass(self, *, looks: bool) -> Iterator[None]:
        before = marks_of(self._values()) if looks else None
        yield
        if before is not None:
            self._attributes.of_passes.update(changed(before, marks_of(self._values())))
            self.has_looked = True

    @contextlib.contextmanager
    def taken_back_by(self, stack: contextlib.ExitStack) -> Iterator[None]:
        """When `stack` ends, the values that this block has replaced are put back, and what it has appended goes."""
        before = self._values()
        lengths = {name: len(each) for name, each in before.items() if type(each) is list}
        yield
        for name, (fields, key) in self._attributes.places().items():
            if name not in before:
                stack.callback(fields.pop, key)
            elif fields[key] is not before[name]:
                stack.callback(fields.__setitem__, key, before[name])
            elif name in lengths:
                stack.callback(before[name].__delitem__, slice(lengths[name], len(before[name])))

    def trial(self) -> Iterator[None]:
        """The caller runs the same batch, with the same seed, at each yield."""
        names = self.untried
        self._tried |= names

        def now() -> tuple[dict[str, Any], Marks]:
            values = {name: each for name, each in self._values().items() if name in names}
            return values, marks_of(values, by_value=True)

        _, at_first = now()
        yield
        kept, once = now()
        yield
        replaced, twice = now()
        # A clock's reading, or a sum that a GPU rounds at random, differs between two runs from the same start too.
        for name, (fields, key) in self._attributes.places().items():
            if name in kept:
                fields[key] = kept[name]
        yield
        unsteady = changed(twice, now()[1])
        for name in changed(once, twice):
            if kept.get(name) is replaced[name] or name not in unsteady:
                raise ConfigurationError(
                    f"each training pass changes {name} further, and each process runs only some of the passes, so "
                    "the result would not be that of one process. Change it in a hook that runs after the step, or "
                    "use the framework's step count and metrics in its place. To accept that, as under DDP, give "
                    "Lighthouse the argument per_replica_state=True"
                )
        if (overwritten := changed(at_first, once)) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "a training pass sets %s, so between passes it holds what this replica's last batch has left",
                overwritten[0],
            )

    def _values(self) -> dict[str, Any]:
        return {name: fields[key] for name, (fields, key) in self._attributes.places().items()}
