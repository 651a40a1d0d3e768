"""Lets all processes of a job save at one and the same step when any of them is about to be preempted.

A background thread answers a notice with the last step that this process has passed, since the main thread may be
waiting in a collective. From then on no later step passes until the lighthouse has named the sync step, which is
the highest answer plus one. So nobody can be past it.
"""

import atexit
import contextlib
import operator
import os
import threading
import time
from dataclasses import dataclass
from typing import Self, SupportsIndex

from lighthouse_client import settings
from lighthouse_client.client import LighthouseClient
from lighthouse_client.connection import logger
from lighthouse_client.errors import ConfigurationError, LighthouseError
from lighthouse_client.heartbeats import Heartbeats
from lighthouse_client.messages import Notice, Report, Signal
from lighthouse_client.sigterm import SigtermWatch

_LONGEST_S = 7 * 86_400.0  # The service's limit on deadlines.
_GOODBYE_S = 2.0


class PreemptionSync:
    """Every process of the job holds one, and calls `reached_sync_point` once a step. It is off until activated.

    Without `client`, it makes its own from the environment, under an id that no other process has. A client that is
    passed must be used for no other heartbeats or quorums. `deadline_s` is the time from SIGTERM until the machine
    goes, and `timeout_s` the longest that a step waits for the sync step to be named.
    """

    def __init__(
        self,
        client: LighthouseClient | None = None,
        *,
        deadline_s: float | None = None,
        timeout_s: float = 30.0,
        handle_sigterm: bool = True,
    ) -> None:
        for name, value in (("deadline_s", 0 if deadline_s is None else deadline_s), ("timeout_s", timeout_s)):
            if not isinstance(value, int | float) or not 0 <= value <= _LONGEST_S:
                raise ConfigurationError(f"{name} must be from 0 to {_LONGEST_S:.0f} seconds, not {value!r}")
        self._client = client
        self._deadline_s = deadline_s
        self._timeout_s = timeout_s
        self._watch = SigtermWatch(self.give_notice) if handle_sigterm else None
        self._member: _Member | None = None

    def __enter__(self) -> Self:
        self.activate()
        return self

    def __exit__(self, *exception: object) -> None:
        self.deactivate()

    @property
    def active(self) -> bool:
        return self._member is not None and self._member.active

    @property
    def preempted(self) -> bool:
        """Whether this very process is to go, alone or with the whole job."""
        return self._member is not None and self._member.preempted

    def activate(self) -> None:
        """Join the job, and take SIGTERM. Raises `UnavailableError` if no lighthouse answers."""
        if self.active:
            return
        client = self._client or LighthouseClient(job=_default_job(), replica_id=process_name())
        self._member = _Member(client, self._deadline_s)
        try:
            if self._watch is not None:
                self._watch.start()
            self._member.join()
        except BaseException:
            self.deactivate()
            raise
        atexit.register(self.deactivate)

    def deactivate(self) -> None:
        """Leave the job, and give SIGTERM back."""
        if self._watch is not None:
            self._watch.stop()
        if self._member is not None and self._member.active:
            atexit.unregister(self.deactivate)
            self._member.leave()
            if self._client is None:
                self._member.client.close()

    def give_notice(self) -> None:
        """Do what SIGTERM does, for warnings that come another way. It returns at once."""
        if self._member is not None and self._member.active:
            self._member.give_notice()

    def reached_sync_point(self, step: SupportsIndex) -> bool:
        """True on every member for the same step, once for each notice. With none pending, it makes no call."""
        if self._member is None or not self._member.active:
            return False
        try:
            number = operator.index(step)
        except TypeError:
            number = -1
        if not 0 <= number < 2**53:
            raise ConfigurationError(f"step must be a whole number from 0 up, not {step!r}")
        return self._member.pass_step(number, self._timeout_s)


def process_name() -> str:
    """An id for one of several processes that may share a host name, LIGHTHOUSE_REPLICA_ID and even a pid.

    A preemption notice for the part before the slash reaches them all.
    """
    owner = settings.setting(None, "LIGHTHOUSE_REPLICA_ID") or os.uname().nodename
    return f"{owner}/{os.getpid()}-{os.urandom(2).hex()}"


def _default_job() -> str | None:
    run_id = settings.setting(None, "TORCHELASTIC_RUN_ID")
    return settings.setting(None, "LIGHTHOUSE_JOB") or (None if run_id == "none" else run_id)


@dataclass
class _Answer:
    """This process's part in one notice."""

    notice_id: int
    step: int
    sync_step: int | None = None
    waited: bool = False


class _Member:
    """One activation. `_changed` guards its state, and is never held during a call or while taking another lock."""

    def __init__(self, client: LighthouseClient, deadline_s: float | None) -> None:
        self.client = client
        self.preempted = False
        self._deadline_s = deadline_s
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._left = threading.Event()
        self._joined = False
        self._step = 0
        self._answer: _Answer | None = None
        self._reached_notice_id = 0
        self._notice_open = False  # Our own notice has not led to a sync step yet.
        self._notice_thread: threading.Thread | None = None
        self._heartbeats = Heartbeats(client, self._report, on_signal=self._hear)

    @property
    def active(self) -> bool:
        return not self._left.is_set() and self._pid == os.getpid()

    def join(self) -> None:
        self._hear(self.client.heartbeat(0, observer=True, preemption={}))
        self._joined = True
        self._heartbeats.start()

    def leave(self) -> None:
        if self._notice_thread is not None:  # Let our notice go out first, so that the others still save.
            self._notice_thread.join(_GOODBYE_S)
        self._left.set()
        self._heartbeats.silence()
        if self._joined:
            with contextlib.suppress(LighthouseError):
                self.client.leave(retry_s=0, announced=True, script_step=self._step)
        self._heartbeats.stop()

    def give_notice(self) -> None:
        with self._changed:
            self.preempted = self._notice_open = True
            if self._notice_thread is None or not self._notice_thread.is_alive():
                thread = threading.Thread(target=self._deliver_notice, name="lighthouse-notice", daemon=True)
                thread.start()
                self._notice_thread = thread

    def pass_step(self, step: int, timeout_s: float) -> bool:
        with self._changed:
            if self._answer is not None and step > self._answer.step:
                self._await_sync_step(timeout_s)
            self._step = step
            answer = self._answer
            if answer is None or answer.sync_step is None or step < answer.sync_step:
                return False
            self._reached_notice_id, self._answer = answer.notice_id, None
        # Until the lighthouse knows, it would merge a new notice into the one that we have just used up.
        with contextlib.suppress(LighthouseError):
            self._heartbeats.beat_now()
        return True

    def _await_sync_step(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while (answer := self._answer) and answer.sync_step is None and not answer.waited and self._connected():
            if (left_s := deadline - time.monotonic()) <= 0:
                answer.waited = True
                logger.warning("no sync step was named in %g s after a preemption notice; going on", timeout_s)
            self._changed.wait(min(max(left_s, 0), 0.1))

    def _connected(self) -> bool:
        return self.active and not self.client.closed and self._heartbeats.error is None

    def _report(self) -> Report:
        with self._changed:
            part = {"reached_notice_id": self._reached_notice_id}
            if self._answer is not None:
                part.update(notice_id=self._answer.notice_id, step=self._answer.step)
            return {"step": self._step, "observer": True, "preemption": part}

    def _hear(self, signal: Signal) -> None:
        if signal.order == "kill":
            logger.error("an operator asked to kill %s", self.client.replica_id)
            os._exit(1)
        with self._changed:
            if signal.order == "drain" and not self.preempted:
                self.give_notice()
            self.preempted |= signal.order in ("preempt", "preempt_job")
            self._follow(signal.notice)
            self._changed.notify_all()

    def _follow(self, notice: Notice | None) -> None:
        answer = self._answer
        if answer is not None and answer.sync_step is not None:
            return  # A sync step that was named stands, since others may have saved at it.
        if answer is not None and (notice is None or notice.notice_id != answer.notice_id):
            answer = self._answer = None  # The store has lost the notice.
            if self._notice_open:
                self.give_notice()
        if notice is None or notice.notice_id <= self._reached_notice_id:
            return
        if answer is None:
            answer = self._answer = _Answer(notice.notice_id, self._step)
            self._heartbeats.poke()
        if notice.sync_step is None:
            return
        if self._joined and self._step < notice.sync_step:
            answer.sync_step, self._notice_open = notice.sync_step, False
            return
        if self._joined:
            logger.warning("step %d was named as the sync point after this process had passed it", notice.sync_step)
        self._reached_notice_id, self._answer = notice.notice_id, None
        self._heartbeats.poke()

    def _deliver_notice(self) -> None:
        warned = False
        while self._connected():
            try:
                self.client.preempt(self.client.replica_id, deadline_s=self._deadline_s)
                return
            except LighthouseError as error:
                # The lighthouse takes a notice only for a live replica, which the next heartbeat makes us.
                if not warned and getattr(error, "code", "") != "unknown_replica":
                    logger.warning("the preemption notice has not gone out yet: %s", error)
                    warned = True
                self._heartbeats.poke()
                self._left.wait(1.0 if warned else 0.1)
