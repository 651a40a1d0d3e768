"""What a process does about its own hang: it takes its stacks, logs them, and in two cases exits."""

import logging
import os

from lighthouse_client.watch import stacks
from lighthouse_client.watch.pace import Condition, Pace

logger = logging.getLogger("lighthouse_client")

_LOGGED_AFTER_S = 60.0  # For a process that is stuck but uses the CPU, which is most often an evaluation.
_LEFT_BEHIND_S = 10.0
_STOP_IGNORED_S = 60.0
_AS_ON_SIGTERM = 143


class Hangs:
    def __init__(self, pace: Pace, name: str, exit_after_s: float | None) -> None:
        self._pace = pace
        self._name = name
        self._exit_after_s = exit_after_s
        self._taken_after_s = 0.0
        self._logged = False

    def new_stacks(self, own: Condition) -> str | None:
        """The stacks, when a stall has begun and whenever it has lasted twice as long."""
        stalled_s = max(own.stuck_s, own.blocked_s)
        if stalled_s < own.stall_s:
            self._taken_after_s, self._logged = 0.0, False
            return None
        if own.idle_s >= own.stall_s or own.stuck_s >= _LOGGED_AFTER_S:
            self._log(own)
        if stalled_s < 2 * self._taken_after_s:
            return None
        self._taken_after_s = stalled_s
        return stacks.capture(self._pace.thread)

    def exit_if_due(self, replica: Condition, *, told_to_stop: bool, left_behind: bool) -> None:
        """`left_behind`: the job has gone on without this replica, so nothing of its state is needed."""
        if self._exit_after_s is not None and replica.stuck_s >= self._exit_after_s:
            self._exit(replica, 1, f"exit_when_hung_s is {self._exit_after_s:g}")
        if told_to_stop and replica.idle_s >= (
            _LEFT_BEHIND_S if left_behind else max(_STOP_IGNORED_S, replica.stall_s)
        ):
            self._exit(replica, _AS_ON_SIGTERM, "it has been told to stop")

    def _log(self, condition: Condition) -> None:
        if not self._logged:
            self._logged, text = True, stacks.capture(self._pace.thread)
            logger.warning("%s has made no progress for %.0f s\n%s", self._name, condition.stuck_s, text)

    def _exit(self, condition: Condition, status: int, why: str) -> None:
        self._log(condition)
        logger.error("%s hangs, and exits: %s", self._name, why)
        os._exit(status)
