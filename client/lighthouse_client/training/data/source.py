"""What a replica and the loader, sampler or stream that deals its data need of each other.

Members tell each other about the data in two ways. A *report* is a few numbers that travel with every commit. A *note*
is JSON, which costs collectives of its own. Notes are exchanged in a new quorum, in a sync of DiLoCo, and in a step
in which a member is missing or has news.

The underscores keep these methods out of the public API.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from lighthouse_client.connection import logger
from lighthouse_client.training.data.chance import seed_all, seed_for
from lighthouse_client.training.errors import StateError

Reports = Sequence[Sequence[int] | None]
"""Each member's `_report()`, by its rank when the samples were dealt. None for one that was lost or has left since:
its samples were not trained on, and go back to the front of the data."""

Notes = Sequence[dict[str, Any] | None]
"""Each member's `_note()`, by its rank in the present quorum. None for one that takes no part in the step."""

_KINDS = {"loader_format": "ElasticLoader", "stream_format": "ElasticStream", "size": "ElasticSampler"}


def check_kind(state: dict[str, Any], own: str) -> None:
    """Refuse a position that another class than `own` has stored."""
    if (kind := next(name for key, name in _KINDS.items() if key in state)) != own:
        raise StateError(f"the job's data is divided by an {kind}, and this script's by an {own}")


def epoch_again(epoch: int) -> int:
    """For a position that means nothing in the script's new data."""
    logger.warning("the data or its order is another, so the job goes on from the start of epoch %d", epoch)
    return epoch


class DataSource(ABC):
    """Its state is committed state. It is the same on all ranks of a replica."""

    _replica: "Consumer"
    _epochs: int | None
    _allows_salvage = True
    """Whether a step may be committed after a member was lost in it."""
    _completes_steps = False
    """Its iterator waits for the step's sum, and goes on with the batches that are missing from it."""

    @property
    @abstractmethod
    def epoch(self) -> int: ...

    @abstractmethod
    def _count(self) -> tuple[int, int]:
        """A step begins. How many samples this member has in it, and a guess at all members' that all share.

        A stream reads the step's data here, which may take long or raise. All members together may have none.
        """

    @abstractmethod
    def _advance(self, reports: Reports | None) -> None:
        """The present step is committed. Under DiLoCo no other member has a part in that, so `reports` is None."""

    @abstractmethod
    def _share(self, reports: Reports) -> None:
        """Under DiLoCo, a sync is committed. The reports are from when it was sent, which may be some steps ago."""

    @abstractmethod
    def _exhausted(self) -> bool:
        """Whether the job has no more data. Members with equal committed state give equal answers."""

    @abstractmethod
    def _is_past_the_end(self) -> bool:
        """Whether the job has trained on more epochs than this script asks for."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The data's part of the run's recipe."""

    @abstractmethod
    def _edited(self, state: dict[str, Any], changed: Collection[str]) -> dict[str, Any]:
        """A stored position, made to fit this script. `changed` are the keys of `_settings` that differ."""

    @abstractmethod
    def _close(self) -> None: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def _steps_in_all(self) -> int | None:
        """For a progress bar, where the number is known ahead."""
        return None

    def _report(self) -> list[int]:
        """What only this member knows of its reading since the last `_share`, the present step included.

        All members give the same number of values, each from 0 to 2**53.
        """
        return []

    def _has_news(self) -> bool:
        return False

    def _note(self, *, stays: bool = True) -> dict[str, Any]:
        """A member that leaves with a sync of DiLoCo does no further step, and may be behind the others."""
        return {}

    def _hear(self, notes: Notes) -> None:  # noqa: B027
        """Take in the notes of a step, or of a sync before `_share`. Raises ConfigurationError if they conflict."""

    def _regroup(self, notes: Notes) -> None:  # noqa: B027
        """Take in the notes of a new quorum."""

    def _repeaters(self, notes: Notes) -> list[int]:
        """Of a new quorum's notes, the places of those with local steps on samples that an earlier one has too."""
        return []

    def _lacks_batches(self) -> bool:
        """With `_completes_steps`: whether the notes that were last heard leave some of the step's batches undone."""
        return False

    def _step_is_empty(self) -> bool:
        """Whether the notes of the present step show that no member has had any data."""
        return False

    def _forget_step(self) -> None:  # noqa: B027
        """The present step is discarded."""

    def _skip(self) -> None:  # noqa: B027
        """Under DiLoCo, this member leaves out a step that the others do."""

    def _check_step(self) -> None:  # noqa: B027
        """The script is about to commit. Raises ConfigurationError if it has not had all its data."""

    def _seed_step(self, process_seed: int) -> None:
        """Members that were seeded alike would else put the same dropout masks on all their samples."""
        seed_all(seed_for(process_seed, self._replica.step, self._replica.rank), with_gpu=True)

    def _before_update(self) -> None:
        """A step is committed, and the script's update comes next. It must draw the same on all members."""
        self._seed_script("update")

    def _seed_script(self, moment: str) -> None:
        seed_all(seed_for(self._replica.seed, self._replica.step, moment), with_gpu=True)

    def _leave_generators(self) -> None:  # noqa: B027
        """The run has finished. Move the random generators on, as the plain script's reading would have."""

    def _disown(self) -> None:  # noqa: B027
        """The state has come from a peer. Under DiLoCo, the local steps in it count for that peer alone."""


class Consumer(Protocol):
    """The replica, as its source of data sees it."""

    @property
    def rank(self) -> int:
        """In the present step, also while `_advance` runs."""

    @property
    def world_size(self) -> int: ...

    @property
    def step(self) -> int: ...

    @property
    def seed(self) -> int:
        """The seed that the script had when the job began."""

    @property
    def local_steps(self) -> bool:
        """Whether the job runs LocalSGD or DiLoCo."""

    @property
    def is_audit(self) -> bool:
        """Whether every member is to get the same batch in this step, which is never committed and has no `_count`."""

    @property
    def split(self) -> tuple[int, int]:
        """This rank's place among those that DDP or FSDP averages over, and their number."""

    def weigh(self, count: int, unit: int, extra: int) -> None:
        """This member's passes add up to the mean of `count` batches, and `extra` more, in a step of about `unit`."""

    def one_pass(self, *, last: bool, counts: bool = True) -> AbstractContextManager[None]:
        """Around the script's pass over a batch. All but the last of a step only accumulate."""

    def loading(self) -> AbstractContextManager[None]:
        """Around the loading of data, which all ranks enter together. An error of one is then raised by all."""

    def sum_gradients(self) -> bool:
        """Wait for the other members' passes. Returns whether batches are missing, which this member may be dealt."""

    def report_progress(self) -> None: ...


class Owner(Protocol):
    """What a source is given as its `replica`."""

    def _attach(self, source: DataSource) -> Consumer: ...
