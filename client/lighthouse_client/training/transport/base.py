"""The interface between a replica and whatever carries its state."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lighthouse_client.training.collectives.group import Group


@dataclass(frozen=True)
class Transfer:
    """One copy of one rank's state. Source and healers get the same description."""

    group: Group
    """The quorum's group. Its abort must end `send()` and `receive()` promptly, with PeerError."""
    quorum_id: int
    step: int
    source_rank: int
    source_metadata: str
    """What the source's `metadata()` returned."""
    destination_ranks: tuple[int, ...]
    """On the source, all its healers. On a healer, only itself."""
    on_progress: Callable[[int], None]
    """Takes the bytes moved since the last call. Calls may come from any thread, but never overlap."""
    on_overwrite: Callable[[], None]
    """The receiver calls this once, before it overwrites the first byte of `into`."""


class CheckpointTransport(ABC):
    """Every replica of a job uses the same kind, and may be a source in one quorum and a healer in the next."""

    def open(self, host: str) -> None:  # noqa: B027
        """Get ready. Anything that listens binds to `host`."""

    def metadata(self) -> str:
        """What a healer needs to reach this rank, in under 1 kB. The lighthouse passes it on and never shows it."""
        return ""

    @abstractmethod
    def send(self, transfer: Transfer, state: dict[str, Any]) -> None:
        """Serve `state`. Returns, or raises PeerError, only once no healer will read it any more."""

    @abstractmethod
    def receive(self, transfer: Transfer, into: dict[str, Any], *, in_place: bool) -> dict[str, Any]:
        """Return the source's state, whole and verified, or raise PeerError.

        With `in_place`, a tensor lands in the one at the same path of `into` if shape and dtype match.
        Without it, `into` stays unchanged, and what replaces its tensors may be returned in host memory. If the
        tensors under "model" differ between the two sides, raise StateError before overwriting anything.
        """

    def close(self) -> None:  # noqa: B027
        """Stop listening."""


@contextlib.contextmanager
def aborting_on_failure(group: Group) -> Iterator[None]:
    """Release the other side if this one fails, and let no byte move after the caller hears of it."""
    try:
        group.check()
        yield
    except BaseException as error:
        group.abort(f"a state transfer failed: {str(error) or type(error).__name__}")
        group.wait_released()
        raise
