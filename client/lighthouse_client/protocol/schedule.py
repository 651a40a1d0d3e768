"""When each commit is due, counted in the script's steps."""

from dataclasses import dataclass

from lighthouse_client.protocol.position import Position


@dataclass(frozen=True)
class Schedule:
    """Commit number k, counted from the position's origin, concerns fragment k mod `fragments`.

    The defaults describe training that averages gradients: one commit in every step.
    """

    sync_every: int = 1
    fragments: int = 1
    delay: int = 0

    def fragment(self, position: Position) -> int:
        """Which fragment the next commit concerns."""
        return (position.commits - position.origin[1]) % self.fragments

    def sends_at(self, position: Position) -> int:
        """The script's step after which the next commit's sync is sent."""
        first_step, first_commit = position.origin
        return first_step + (position.commits - first_commit + 1) * self.sync_every // self.fragments

    def commits_for(self, position: Position, step: int) -> int:
        """How many commits it takes until every fragment has shared all work up to the script's `step`."""
        first_step, first_commit = position.origin
        if step <= first_step:
            return first_commit
        first_at_the_end = -(-(step - first_step) * self.fragments // self.sync_every) - 1
        return first_commit + first_at_the_end + self.fragments
