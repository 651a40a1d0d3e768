"""What the front writes besides requests: the job's settings, heartbeats in batches, and withdrawals."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from lighthouse.api.torchft import members
from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.job import Job
from lighthouse.core.model.settings import DEFAULTS, SettingsUpdate
from lighthouse.core.rules import control, membership
from lighthouse.service.service import Service

logger = logging.getLogger("lighthouse")

_BATCHES_PER_TIMEOUT = 10
_LONGEST_INTERVAL_S = 0.5
_HEARTBEATS_PER_S = 500  # What the pacing aims at, for all replicas together.


class Upkeep:
    def __init__(self, service: Service, job: str, settings: SettingsUpdate) -> None:
        self._service = service
        self._job = job
        self._settings = settings
        self._started = False  # The settings have been written once.
        self._timeout_s = DEFAULTS.heartbeat_timeout_s
        self._heard: dict[str, float] = {}  # When, for the heartbeats since the last batch.
        self._written: set[str] = set()  # Those in the last batch.
        self._withdrawn: set[tuple[str, str]] = set()
        self._woken = asyncio.Event()

    async def start(self) -> None:
        """Raises Refusal if the settings cannot work. If the store is down, they are written later."""
        await self._write(lambda job, now_ms: job.create(now_ms))

    async def heartbeat(self, replica_id: str) -> None:
        if replica_id in self._written or replica_id in self._heard:
            self._heard[replica_id] = time.monotonic()
            return
        members.check_replica_id(replica_id)
        # A newcomer is written at once, so that no quorum forms without waiting for it after this call returns.
        if await self._write(lambda job, now_ms: membership.touch(job, now_ms, replica_id)):
            self._heard[replica_id] = time.monotonic()

    def pause_s(self) -> float:
        """How long to keep a heartbeat unanswered. A trainer sends the next only after that, so this sets its pace."""
        return min(len(self._written) / _HEARTBEATS_PER_S - 0.1, self._timeout_s / 5)

    async def withdraw(self, replica_id: str, request_id: str) -> None:
        self.withdraw_soon(replica_id, request_id)
        await self._write(lambda job, now_ms: None)

    def withdraw_soon(self, replica_id: str, request_id: str) -> None:
        self._withdrawn.add((replica_id, request_id))
        self._woken.set()

    def apply_due(self, job: Job, now_ms: int) -> None:
        """What must come before any request is filed."""
        # Settings are written at the start, and later only if the job has lost them: an operator's changes stand.
        control.configure_defaults(job, now_ms, self._settings, overwrite=not self._started)
        for replica_id, request_id in self._withdrawn:
            membership.withdraw(job, replica_id, request_id)

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(self._timeout_s / _BATCHES_PER_TIMEOUT, _LONGEST_INTERVAL_S)):
                    await self._woken.wait()
            self._woken.clear()
            try:
                await self.flush()
            except Exception:  # Without this task, every replica would be declared dead.
                logger.exception("job %s: torchft's heartbeats were not written", self._job)

    async def flush(self) -> None:
        now = time.monotonic()
        ages_ms = {replica_id: round((now - heard) * 1000) for replica_id, heard in self._heard.items()}
        self._heard, self._written = {}, set(ages_ms)

        def touch_all(job: Job, now_ms: int) -> None:
            for replica_id, age_ms in ages_ms.items():
                with contextlib.suppress(Refusal):  # One that is refused must not take the rest with it.
                    membership.touch(job, now_ms, replica_id, age_ms)

        if ages_ms or self._withdrawn or not self._started:
            await self._write(touch_all)

    async def _write(self, command: Callable[[Job, int], None]) -> bool:
        """False in an outage. Heartbeats need not be kept: after one, everybody has a full timeout to call in."""
        withdrawn = set(self._withdrawn)

        def write(job: Job, now_ms: int) -> float:
            self.apply_due(job, now_ms)
            command(job, now_ms)
            return job.settings.heartbeat_timeout_s

        try:
            self._timeout_s = await self._service.apply(self._job, write)
        except Refusal as refusal:
            if refusal.code != "unavailable":
                raise
            return False
        self._started = True
        self._withdrawn -= withdrawn
        return True
