"""Passes and hooks that run later than in one process. They see the attributes that they would have seen there."""

import contextlib
from collections.abc import Iterator

from lighthouse_client.integrations._shared.script.watch import Change, Watch


class Turns:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._batch: int | None = None  # At which the framework's loop is, while changes are noted.
        self._changes: list[tuple[int, list[Change]]] = []

    def begin_step(self) -> None:
        self._batch, self._changes = None, []

    def come_to(self, batch: int | None) -> None:
        """Before the hooks of that batch of the step, or with None after the last pass."""
        self.note()
        self._batch = batch

    def note(self) -> list[Change]:
        """What hooks have changed since the watch was last asked."""
        if (changes := self._watch.changes()) and self._batch is not None:
            self._changes.append((self._batch, changes))
        return changes

    @contextlib.contextmanager
    def as_before(self, batch: float) -> Iterator[list[Change]]:
        """It gives the changes that it has undone for that long."""
        self.note()
        present, self._batch = self._batch, None
        undone = self._watch.undo(each for at, changes in self._changes if at >= batch for each in changes)
        try:
            yield undone
        finally:
            self._batch = present
            self._watch.changes()
            self._watch.undo(undone)
