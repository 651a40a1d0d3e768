"""What a replica and the sampler or stream that deals its data need of each other.

The underscores keep these methods out of the public API.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

Reports = Sequence[Sequence[int] | None]
"""Each member's `_report()`, by its rank when the samples were dealt. None for one that was lost or has left since:
its samples were not trained on, and go back to the front of the data."""


class DataSource(Protocol):
    """Its state is committed state. It is the same on all ranks of a replica."""

    @property
    def _allows_salvage(self) -> bool:
        """Whether a step may be committed with fewer samples than were dealt."""

    @property
    def _allows_skipping(self) -> bool:
        """Under DiLoCo, whether every sample is still dealt if members do different numbers of steps."""

    def _count(self) -> tuple[int, int]:
        """How many samples this member has in the present step, and a guess at all members' that all share.

        A stream reads the step's data here, which may take long or raise. All members together may have none.
        """

    def _report(self) -> list[int]:
        """What only this member knows of its reading since the last `_share`, the present step included.

        All members give the same number of values, each from 0 to 2**53.
        """

    def _advance(self, reports: Reports | None) -> None:
        """The present step is committed. Under DiLoCo no other member has a part in that, so `reports` is None."""

    def _share(self, reports: Reports) -> None:
        """Under DiLoCo, a sync is committed. The reports are from when it was sent, which may be some steps ago."""

    def _exhausted(self) -> bool:
        """Whether the job has no more data. Members with equal committed state give equal answers."""

    def _close(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Consumer(Protocol):
    """The replica. `rank` and `world_size` are those of the present step, also while `_advance` runs."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def no_sync(self) -> AbstractContextManager[None]: ...

    def report_progress(self) -> None: ...

    def _attach(self, source: DataSource) -> None: ...
