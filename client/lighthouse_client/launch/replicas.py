"""One replica on this machine, through all its restarts."""

import contextlib
import math
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lighthouse_client import settings
from lighthouse_client.launch.placement import Place
from lighthouse_client.launch.processes import Child, Guard, announce, describe_exit

PREEMPTED = 75  # EX_TEMPFAIL: try again later.
_PREEMPTED_STATUSES = (PREEMPTED, 128 + signal.SIGTERM, -signal.SIGTERM, -signal.SIGUSR1, -signal.SIGUSR2)
_LONGEST_BACKOFF_S = 60
_HEALTHY_LIFE_S = 600  # A failure after this long does not count as one in a row.
_RANKS_FOLLOW_S = 3  # When a rank fails, the others have this long to notice and to say what they saw.

Outcome = Literal["finished", "exited", "drained", "preempted", "failed", "failed after finishing"]
"""After "finished" the job is known to be done. "exited" is status 0 from a script that has not said why."""


@dataclass(frozen=True)
class Limits:
    max_restarts: int = 5
    backoff_s: float = 1
    hung_s: float = 20
    grace_s: float = 600


class LocalReplica:
    def __init__(self, place: Place, command: Sequence[str], limits: Limits, guard: Guard, directory: Path) -> None:
        self.place, self.limits = place, limits
        self.outcome: Outcome | None = None
        """Set once it will not run again."""
        self.started_at = math.inf
        self._command, self._guard = command, guard
        self._stop_file = directory / f"{place.number}.stop"
        self._ranks: list[Child] = []
        self._start_at, self._kill_at = 0.0, math.inf
        self._failure: str | None = None
        self._restarts = 0
        self._stopping = self._failed_after_finishing = False

    @property
    def running(self) -> bool:
        return bool(self._ranks)

    def send(self, number: int) -> None:
        for rank in self._ranks:
            rank.send(number)

    def stop(self, *, at_once: bool = False) -> None:
        """Have it finish its step and leave, and do not start it again."""
        if not self._stopping:
            self.send(signal.SIGTERM)
        self._stopping = True
        self._kill_at = min(self._kill_at, time.monotonic() + (0 if at_once else self.limits.grace_s))

    def restart(self, why: str) -> None:
        self._failure, self._kill_at = self._failure or why, 0

    def poll(self) -> None:
        now = time.monotonic()
        if self.outcome is not None:
            return
        if not self._ranks:
            if self._stopping:
                self.outcome = "preempted"
            elif now >= self._start_at:
                self._start()
            return
        statuses = [rank.process.poll() for rank in self._ranks]
        for rank, status in enumerate(statuses):
            if status and status not in _PREEMPTED_STATUSES and self._failure is None:
                self._failure = describe_exit(status) + (f" in rank {rank}" if len(statuses) > 1 else "")
                self._kill_at = min(self._kill_at, now + _RANKS_FOLLOW_S)
            elif status:  # A rank that was stopped before it had joined would leave the others waiting for it.
                self._kill_at = min(self._kill_at, now + self.limits.grace_s)
        if None not in statuses or now >= self._kill_at:
            if None in statuses and not any(statuses):
                self._failure = self._failure or "was killed before it had stopped"
            self._end(preempted=any(status in _PREEMPTED_STATUSES for status in statuses))

    def _start(self) -> None:
        self._stop_file.unlink(missing_ok=True)
        self.started_at, self._kill_at, self._failure = time.monotonic(), math.inf, None
        try:
            environments = self.place.rank_environments()
            for rank, environment in enumerate(environments):
                label = f"{self.place.number}.{rank}" if len(environments) > 1 else str(self.place.number)
                environment = {**environment, settings.STOP_FILE_VARIABLE: str(self._stop_file)}
                self._ranks.append(self._guard.start(self._command, environment, label))
        except OSError as error:
            self._failure = f"could not be started ({error})"
            self._end(preempted=False)
        else:
            pids = ", ".join(str(rank.process.pid) for rank in self._ranks)
            self._announce(f"has started as {self.place.replica_id} (process {pids})")

    def _end(self, *, preempted: bool) -> None:
        while self._ranks:
            self._guard.dispose(self._ranks.pop())
        reason = ""
        with contextlib.suppress(FileNotFoundError):
            reason = self._stop_file.read_text(errors="replace").strip().rpartition("\n")[2]
        if reason == "finished":
            self._failed_after_finishing = self._failure is not None
        if reason in ("finished", "already_finished") and self._failure is None:
            # A restart that only finds the job done must not hide that the script's last work is missing.
            self.outcome = "failed after finishing" if self._failed_after_finishing else "finished"
        elif reason == "drained":
            self.outcome = "drained"
        elif self._stopping or (self._failure is None and (preempted or reason == "preempted")):
            self.outcome = "preempted"
        elif self._failure is None:
            self.outcome = "exited"
        else:
            self._plan_restart()
            return
        self._announce(f"{self._failure}: {self.outcome}" if self._failure else f"has ended: {self.outcome}")

    def _plan_restart(self) -> None:
        now, limit = time.monotonic(), self.limits.max_restarts
        if now - self.started_at > _HEALTHY_LIFE_S:
            self._restarts = 0
        if self._restarts >= limit:
            self.outcome = "failed after finishing" if self._failed_after_finishing else "failed"
            self._announce(f"{self._failure}, and is given up after {limit} restarts in a row (--max-restarts)")
            return
        pause_s = min(self.limits.backoff_s * 2 ** min(self._restarts, 30), _LONGEST_BACKOFF_S)
        self._restarts, self._start_at = self._restarts + 1, now + pause_s
        self._announce(f"{self._failure}; restart {self._restarts} of {limit} in {pause_s:g} s")

    def _announce(self, text: str) -> None:
        announce(f"replica {self.place.number} {text}")
