"""Where a replica stands in its job, as far as that bears on the script's files."""

import contextlib
import uuid
from collections.abc import Callable, Iterator

from lighthouse_client.integrations._shared.logs.log import Moment
from lighthouse_client.integrations._shared.script.keeper import Keeper
from lighthouse_client.integrations._shared.sharing import Sharing
from lighthouse_client.integrations._shared.writer import Writer
from lighthouse_client.training import Replica

_COMPILED_READERS = ("duckdb", "polars", "pyarrow")


class Outside:
    """Before the job, or after it, when nothing may keep the model alive. With None, files are left alone."""

    works_alone = divides_work = repeats = has_finished = reads_unseen = False

    def __init__(self, moment: Moment | None) -> None:
        self._moment = moment

    def moment(self) -> Moment | None:
        return self._moment

    def last_moment(self) -> Moment | None:
        return None


class Standing:
    def __init__(self, replica: Replica, writer: Writer, sharing: Sharing, script: Callable[[], Keeper]) -> None:
        self.has_committed = False
        """Since its last heal."""
        self._replica, self._writer, self._sharing, self._script = replica, writer, sharing, script
        self._quorum = uuid.uuid4().hex  # Of its last step. One that comes after the end has its turn to itself.
        self._may_follow, self._has_company = True, False
        self._begun, self._first_quorum = -1, ""  # The step, and the quorum in which it began.

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """A replica that catches up there runs hooks of steps that are done."""
        self._may_follow = True
        yield
        self._may_follow = False
        if not self._replica.stop_reason and (deal := self._replica._driver.stepping.deal):
            self._quorum, self._has_company = str(deal.quorum_id), deal.size > 1
        if self._begun != self._replica.step or not (self.has_committed or self._begun == 0):
            self._begun, self._first_quorum = self._replica.step, self._quorum

    def moment(self) -> Moment:
        replica, is_new = self._replica, self._may_follow or not (self.has_committed or self._replica.step == 0)
        return Moment(
            replica._context.run._id,
            replica.replica_id,
            (self._quorum, replica.step),
            is_writer=self._writer.is_this and not self._may_follow,
            is_new=is_new,
            place=2 * replica.step + (self._begun == replica.step),
            is_retried=self._first_quorum != self._quorum and self._begun == replica.step,
            has_guards=self._script().places.of_hooks.asks_for_writer and not is_new,
        )

    def last_moment(self) -> Moment | None:
        """For the rest of the script, if other replicas run that too, or a launcher may start this one again."""
        is_launched = self._replica._context.entry.launch
        return self.moment()._replace(is_over=True, has_guards=False) if self._has_company or is_launched else None

    @property
    def has_finished(self) -> bool:
        return self._replica.stop_reason == "finished"

    @property
    def reads_unseen(self) -> bool:
        """The script's hooks use a library that reads files without Python's `open`."""
        return not self._script().places.of_hooks.packages.isdisjoint(_COMPILED_READERS)

    @property
    def works_alone(self) -> bool:
        """Other processes do not run what the script is at, such as a pass."""
        return self._script().is_in_pass or self._sharing.is_dividing

    @property
    def divides_work(self) -> bool:
        """They run other such parts."""
        return (self._script().is_in_pass and self._script().is_shared) or self._sharing.is_dividing

    @property
    def repeats(self) -> bool:
        """The script is at a hook that has run before, here or in another process."""
        return self._script().is_repeating
