"""The launcher's loop: signals, restarts, and the exit status."""

import signal
import time
from collections import deque
from collections.abc import Sequence

from lighthouse_client.launch.processes import announce
from lighthouse_client.launch.replicas import PREEMPTED, LocalReplica
from lighthouse_client.launch.service import LocalService
from lighthouse_client.launch.watch import Snapshot, StatusWatch

FINISHED, FAILED = 0, 1
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_TICK_S = 0.05


class Supervisor:
    def __init__(self, replicas: Sequence[LocalReplica], service: LocalService | None, watch: StatusWatch) -> None:
        self._replicas, self._service, self._watch = replicas, service, watch
        self._signals: deque[int] = deque()
        self._stopping = self._signalled = self._stuck = False
        self._evictions: dict[tuple[str, float], tuple[str, float]] = {}  # By id and start: the role, and since when.

    def run(self) -> int:
        for number in (*_STOPS, *_PASSED_ON):
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # As under nohup.
                signal.signal(number, lambda number, _: self._signals.append(number))
        while any(replica.outcome is None for replica in self._replicas):
            time.sleep(_TICK_S)
            while self._signals:
                self._on_signal(self._signals.popleft())
            if self._service is None or self._service.poll() or self._stopping:
                for replica in self._replicas:
                    replica.poll()
            if snapshot := self._watch.take():
                self._restart_evicted(snapshot)
                self._stop_if_stuck(snapshot)
        return self._exit_status()

    def _on_signal(self, number: int) -> None:
        name = signal.Signals(number).name
        if number in _PASSED_ON:
            for replica in self._replicas:
                replica.send(number)
        elif self._stopping and number == signal.SIGINT:
            self._stop(f"{name} again: killing the replicas", at_once=True)
        elif not self._stopping:
            self._signalled = True
            again = ". Press Ctrl-C again to kill them" if number == signal.SIGINT else ""
            self._stop(f"{name}: the replicas finish their step and leave{again}")

    def _stop(self, why: str, *, at_once: bool = False) -> None:
        announce(why)
        self._stopping = True
        for replica in self._replicas:
            replica.stop(at_once=at_once)

    def _restart_evicted(self, snapshot: Snapshot) -> None:
        earlier, self._evictions = self._evictions, {}
        for replica in self._replicas:
            life = (replica.place.replica_id, replica.started_at)
            known, since = earlier.get(life, (None, snapshot.asked_at))
            if replica.running and (role := snapshot.eviction(*life, known)):
                self._evictions[life] = (role, since)
                if snapshot.asked_at - since >= replica.limits.hung_s:
                    replica.restart(f"was evicted as {'silent' if role == 'dead' else role}, and has not come back")

    def _stop_if_stuck(self, snapshot: Snapshot) -> None:
        """In a lighthouse of the launcher's own, nobody else will bring what the replicas are waiting for."""
        left = [replica for replica in self._replicas if replica.outcome is None]
        rows = [snapshot.row(replica.place.replica_id, replica.started_at) for replica in left if replica.running]
        waiting = [row for row in rows if row and row["role"] == "waiting"]
        if self._service is None or self._stopping or not left or len(waiting) < len(left):
            return
        code = snapshot.reason["code"]
        if code == "would_lose_progress" and not any(row["step"] for row in waiting):
            self._stuck = True
            self._stop("every replica has lost its state, and there is no checkpoint to go on from")
        elif code == "below_min_replicas" and len(left) < len(self._replicas):
            self._stop(f"the replicas that are left cannot go on: {snapshot.reason['detail']}")

    def _exit_status(self) -> int:
        outcomes = {replica.outcome for replica in self._replicas}
        if "failed after finishing" in outcomes or self._stuck:
            return FAILED
        if "finished" in outcomes:  # The job's result is there, whatever became of the other replicas.
            return FINISHED
        if "failed" in outcomes and not self._signalled:
            return FAILED
        return PREEMPTED if "preempted" in outcomes else FINISHED
