"""The numbers of a step that are summed over all ranks of all members, and what every rank reads in them.

They travel in the commit's own sum among the members, and then in the ranks' own sum, so a plain step has no other
collective. protocol/verdict.py decides what they mean for the step.
"""

from collections.abc import Sequence
from typing import Any

from lighthouse_client.connection import logger
from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.driver.context import Context
from lighthouse_client.training.driver.seating import attempt
from lighthouse_client.training.sync.channel import Channel
from lighthouse_client.training.sync.reduction import Reduction
from lighthouse_client.training.sync.weighing import Weights

_NOT_FINITE, _LACKS_SLOTS, _NEWS, _BY_PLACE, _REPEATABLE, _WEIGHTS = range(6)
_VALUES = _WEIGHTS + len(Weights._fields)


class Tally:
    def __init__(self, context: Context) -> None:
        self.reduction = Reduction(context.state.device)
        self.reduced: dict[str, Any] = {}
        """The results of the last commit."""
        self.weights = Weights()
        self.not_finite = False
        """The sum of the gradients is not finite."""
        self.news = False
        """A member has a note on the data for the others."""
        self.by_place = False
        """A member's script may have split work by its rank."""
        self.repeatable = False
        self._context = context
        self._weighing = context.sync.weighing
        self._lacks_slots = False
        self._alarm = False
        self._values: Sequence[float] = ()

    def own(self, scope: object, news: bool = False, by_place: bool = False, repeatable: bool = False) -> list[float]:
        """This rank's numbers. `scope` stands for those who sum them."""
        self.reduction.enter(scope)
        flags = [False, self.reduction.lacks_slots, news, by_place, repeatable]
        return [*flags, *self._weighing.own(), *self._own_values()]

    @staticmethod
    def marked(sums: Sequence[float], *, finite: bool) -> list[float]:
        """The members' sums, with what this rank has found in the gradients."""
        return [not finite, *sums[_NOT_FINITE + 1 :]]

    def hear(self, sums: Sequence[float]) -> None:
        self.not_finite, self._lacks_slots = sums[_NOT_FINITE] > 0, sums[_LACKS_SLOTS] > 0
        self.news, self.by_place, self.repeatable = (each > 0 for each in sums[_NEWS:_WEIGHTS])
        self.weights, self._values = Weights(*sums[_WEIGHTS:_VALUES]), sums[_VALUES:]
        self._alarm = self._alarm or self.not_finite

    def take_alarm(self) -> bool:
        """Whether a sum of gradients was not finite since the last call."""
        alarm, self._alarm = self._alarm, False
        return alarm

    @property
    def is_spoiled(self) -> bool:
        # A GradScaler must see an overflow, on all members, to lower its scale.
        return self.weights.again > 0 or (self.not_finite and not self._context.state.scalers())

    def leave_out_if_bad(self, *, finite: bool) -> None:
        """Before a further round, the ranks find out whether their replica is to be left out of it."""
        context, weighing = self._context, self._weighing
        suspect = self.not_finite and weighing.weight > 0 and not context.state.scalers()
        bad, withdrawn = context.ranks.any(suspect and not finite, weighing.withdrawn)
        weighing.left_out = weighing.left_out or bad or withdrawn
        if context.ranks.rank > 0:
            return
        name, step = context.client.replica_id, context.position.step
        if withdrawn:
            logger.info("replica %s adds nothing to step %d: it has dropped its gradients", name, step)
        elif bad:
            logger.warning("replica %s is left out of step %d: its gradient is not finite", name, step)
            context.link.report_incident("bad_batch", "its gradient is not finite, so the step went on without it")

    def agree_on_slots(self, channel: Channel | None) -> tuple[bool, str | None]:
        """Sum the values that had no slot. Returns whether that failed on any rank, and why it did on this one."""
        if not self._lacks_slots:
            return False, None
        ranks, reduction = self._context.ranks, self.reduction
        first, *others = ranks.gather([*reduction.given])
        slots = first + [slot for each in others if each != first for slot in each]
        if channel is None:
            reduction.add_slots(slots)
            self._values = ranks.sum_floats(self._own_values())
            return False, None

        def sum_over_members() -> list[float]:
            reduction.add_slots(slot for each in channel.gather_json(slots) for slot in each)
            return channel.sum(self._own_values())

        sums, failure = attempt(sum_over_members)
        if ranks.any(sums is None)[0] or sums is None:
            return True, failure
        self._values = ranks.sum_floats(sums)
        return False, None

    def conclude(self) -> bool:
        """Whether the step may be committed. If not, the members whose scripts are at fault raise."""
        reduced, clashes = self.reduction.decode(self._values)
        mixed = self.weights.stated > 0 and self.weights.unstated > 0
        if not (mixed or clashes):
            self.reduced = reduced
            return True
        gave_clash = any(slot in self.reduction.given for slot in clashes)
        unstated, gave_clash = self._context.ranks.any(mixed and self._weighing.own().unstated > 0, gave_clash)
        if unstated:
            raise ConfigurationError(
                f"in step {self._context.position.step}, other members or ranks called set_weight() with a count and "
                "this replica did not, so their gradients cannot be weighed against each other"
            )
        if gave_clash:
            raise ConfigurationError(
                f"other members or ranks give {clashes[0].name!r} with another shape than {list(clashes[0].shape)}, "
                "or some in means and some in sums"
            )
        return False

    def _own_values(self) -> list[float]:
        return self.reduction.encode(self._weighing.count, self._weighing.claim, self._weighing.part_of_mean)
