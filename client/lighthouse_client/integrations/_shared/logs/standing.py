"""Where a replica stands in its job, as far as that bears on the script's files."""

import contextlib
import uuid
from collections.abc import Callable, Iterator

from lighthouse_client import settings
from lighthouse_client.integrations._shared.logs.log import Moment
from lighthouse_client.integrations._shared.logs.notes import AFTER_COMMIT, BEGUN, FINISHED
from lighthouse_client.integrations._shared.script.keeper import Keeper
from lighthouse_client.integrations._shared.sharing import Sharing
from lighthouse_client.integrations._shared.writer import Writer
from lighthouse_client.training import Replica
from lighthouse_client.training.runs import recipe


class Outside:
    """Before the job, or after it, when nothing may keep the model alive. With None, files are left alone."""

    works_alone = divides_work = repeats = False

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
        self._begun = (-1, BEGUN)
        self._recipe, self._launch = "", settings.setting(None, settings.LAUNCH_VARIABLE) or ""

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """A replica that catches up there runs hooks of steps that are done."""
        self._may_follow = True
        yield
        self._may_follow = False
        self._begun = self._replica.step, FINISHED if self._replica.stop_reason == "finished" else BEGUN
        self._recipe = self._recipe or recipe.digest(self._replica._context.run.recipe)
        if not self._replica.stop_reason and (deal := self._replica._driver.stepping.deal):
            self._quorum, self._has_company = str(deal.quorum_id), deal.size > 1

    def moment(self) -> Moment:
        replica = self._replica
        return Moment(
            replica._context.run._id,
            replica.replica_id,
            (self._quorum, replica.step),
            is_writer=self._writer.is_this and not self._may_follow,
            is_new=self._may_follow or not (self.has_committed or replica.step == 0),
            part=self._begun[1] if self._begun[0] == replica.step else AFTER_COMMIT,
            recipe=self._recipe,
            launch=self._launch,
        )

    def last_moment(self) -> Moment | None:
        """For the rest of the script, if other replicas run that too, or a launcher may start this one again."""
        return self.moment()._replace(is_over=True) if self._has_company or self._launch else None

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
