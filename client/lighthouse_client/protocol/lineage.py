"""Which states this one descends from, so that one history never prunes another's checkpoints."""

from typing import Any

QUORUMS_KEPT = 4096  # A checkpoint from before these is merely never pruned.


class Lineage:
    def __init__(self) -> None:
        self._last_steps: dict[int, int] = {}  # By quorum, oldest first: the last of its commits that we hold.

    @property
    def state_id(self) -> tuple[int, int]:
        """The quorum that committed the present step, and that step."""
        return next(reversed(self._last_steps.items()), (0, 0))

    def commit(self, quorum_id: int) -> None:
        self._last_steps[quorum_id] = self.state_id[1] + 1
        if len(self._last_steps) > QUORUMS_KEPT:
            del self._last_steps[next(iter(self._last_steps))]

    def steps_outside(self, other: dict[str, Any]) -> int:
        """How many of our steps the lineage with this `state_dict()` does not contain."""
        theirs = other["last_steps"]
        shared = [min(step, theirs[quorum_id]) for quorum_id, step in self._last_steps.items() if quorum_id in theirs]
        return int(self.state_id[1] - max(shared, default=0))

    def state_dict(self) -> dict[str, Any]:
        return {"last_steps": dict(self._last_steps)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_steps = dict(state["last_steps"])
