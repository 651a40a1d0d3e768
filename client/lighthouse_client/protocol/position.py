"""Where a state stands in the job's history."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

QUORUMS_KEPT = 4096  # A checkpoint from before these is merely never pruned.


class Position(NamedTuple):
    """It heals and is saved with the state, and changes only when a step or a sync is committed."""

    quorum_id: int = 0
    """The quorum that made the last commit."""
    commits: int = 0
    """The step that the lighthouse knows. Under DiLoCo it counts syncs."""
    step: int = 0
    """The script's step."""
    origin: tuple[int, int] = (0, 0)
    """The script's step and the commits from which the schedule of commits is counted."""
    ancestors: tuple[tuple[int, int], ...] = ()
    """Each earlier quorum that this state descends from, oldest first, with the last of its commits that it holds."""
    seed: int = 0
    """The seed that the script had when the job began. A state that was stored without one has 0."""

    @property
    def state_id(self) -> tuple[int, int]:
        return self.quorum_id, self.commits

    @property
    def last_commits(self) -> dict[int, int]:
        """By quorum id, the last of that quorum's commits that this state contains."""
        return dict((*self.ancestors, self.state_id) if self.commits else ())

    def committed_in(self, quorum_id: int) -> Self:
        ancestors = self.ancestors
        if self.commits and quorum_id != self.quorum_id:
            ancestors = (*ancestors, self.state_id)[-QUORUMS_KEPT:]
        return self._replace(quorum_id=quorum_id, commits=self.commits + 1, ancestors=ancestors)

    def commits_outside(self, other: "Position") -> int:
        """How many of this state's commits the other does not contain."""
        theirs = other.last_commits
        shared = [min(last, theirs[quorum_id]) for quorum_id, last in self.last_commits.items() if quorum_id in theirs]
        return self.commits - max(shared, default=0)

    def to_part(self) -> dict[str, Any]:
        """The stored form, which is the part "lineage" of a state."""
        return {"last_steps": self.last_commits, "steps": self.step, "origin": self.origin, "seed": self.seed}

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> Self:
        """Checkpoint format 1 keeps the script's step in DiLoCo's part, and without DiLoCo it equals the commits."""
        stored = {**parts.get("outer_loop", {}), **parts["lineage"]}
        *ancestors, (quorum_id, commits) = tuple(stored["last_steps"].items()) or ((0, 0),)
        first_step, first_commit = stored.get("origin", (0, 0))
        step, seed = stored.get("steps", commits), stored.get("seed", 0)
        return cls(quorum_id, commits, step, (first_step, first_commit), tuple(ancestors), seed)
