"""The gRPC service that torchft's trainers call.

By default they give up after one failed call. So a call fails only if it can never succeed or its deadline has
come: it is held through an outage of the store, and through the draining of this instance.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc

from lighthouse.api.torchft import kill, members, wire
from lighthouse.api.torchft.upkeep import Upkeep
from lighthouse.core.model.calls import QuorumRequest
from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.heal_plan import HealPlan
from lighthouse.core.model.job import Job
from lighthouse.core.model.records import Quorum
from lighthouse.core.model.settings import SettingsUpdate, check_settings
from lighthouse.core.rules import history
from lighthouse.core.rules.quorum import Wait
from lighthouse.service.service import Service

logger = logging.getLogger("lighthouse")

_LOOK_S = 2.0  # How often a held call finds out what it waits for.
_RETRY_S = 0.05
_MARGIN_S = 0.5  # A caller reads our reason only if it arrives before its own timer fires.
_WARN_EVERY_S = 30.0
_NEEDS_OPERATOR = ("would_lose_progress", "state_void", "no_state")

_CODES = {
    "invalid_request": grpc.StatusCode.INVALID_ARGUMENT,
    "deadline": grpc.StatusCode.DEADLINE_EXCEEDED,
    "stale_request": grpc.StatusCode.ABORTED,
    "overloaded": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "too_many_jobs": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "too_many_replicas": grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or a second lighthouse on this port would silently take half of the trainers.
    ("grpc.max_receive_message_length", 1 << 17),
    # torchft pings every minute, for which gRPC would by default hang up on a call that waits.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    # All replicas call at once, and gRPC would by default cancel calls at random once a thousand are queued.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]

_Method = Callable[[bytes, float | None], Awaitable[bytes]]  # Takes the request, and the seconds to its deadline.


class TorchftFront:
    """Serves one job to torchft's trainers."""

    def __init__(self, service: Service, job: str, upkeep: Upkeep) -> None:
        self.job = job
        self._service = service
        self._upkeep = upkeep
        self._request_ids = (f"torchft-{each}-{n}" for each in [secrets.token_hex(4)] for n in itertools.count())
        self._encoded: tuple[Quorum, bytes] | None = None
        self._warn_after = 0.0

    async def kill(self, replica_id: str) -> bool:
        """End a trainer's process, at the address that it reported. False if the job has no address for it."""
        address = await self._service.read(self.job, lambda job, now_ms: kill.address_of(job, replica_id))
        if address:
            await kill.send_kill(replica_id, address)
        return bool(address)

    async def _heartbeat(self, body: bytes, remaining_s: float | None) -> bytes:
        await self._upkeep.heartbeat(members.parse(wire.HeartbeatRequest, body).replica_id)
        # A manager's heartbeats have no deadline. Those with one come from a program that waits for the answer.
        if remaining_s is None and (pause_s := self._upkeep.pause_s()) > 0:
            await asyncio.sleep(pause_s)
        return b""

    async def _quorum(self, body: bytes, remaining_s: float | None) -> bytes:
        request_id = next(self._request_ids)
        call = members.to_request(body, request_id)
        patience_s = math.inf if remaining_s is None else remaining_s - min(_MARGIN_S, remaining_s / 5)
        try:
            outcome = await self._wait(call, time.monotonic() + patience_s)
        except asyncio.CancelledError:
            self._upkeep.withdraw_soon(call.replica_id, request_id)
            raise
        if isinstance(outcome, Wait):
            await self._upkeep.withdraw(call.replica_id, request_id)
            raise Refusal("deadline", f"no quorum in time ({outcome.code}): {outcome.detail}")
        if self._encoded is None or self._encoded[0] is not outcome.quorum:
            self._encoded = (outcome.quorum, members.encode(outcome.quorum))
        return self._encoded[1]

    async def _wait(self, call: QuorumRequest, deadline: float) -> HealPlan | Wait:
        def prepare(job: Job, now_ms: int) -> None:
            self._upkeep.apply_due(job, now_ms)
            call.committed_quorum_id = history.infer_committed_quorum_id(job, call.replica_id, call.step)

        while True:
            call.timeout_s = max(min(deadline - time.monotonic(), _LOOK_S), 0)
            try:
                outcome = await self._service.quorum(self.job, call, before=prepare, outlasts_drain=True)
            except Refusal as refusal:
                if refusal.code != "unavailable":
                    raise
                outcome = Wait(refusal.code, refusal.detail)
                await asyncio.sleep(_RETRY_S)
            if isinstance(outcome, HealPlan):
                return outcome
            self._warn(outcome)
            if time.monotonic() >= deadline:
                return outcome

    def _warn(self, wait: Wait) -> None:
        """A manager does not hand our reason on to its trainer, so this log is where people will look."""
        if wait.code in _NEEDS_OPERATOR and time.monotonic() >= self._warn_after:
            self._warn_after = time.monotonic() + _WARN_EVERY_S
            extra = {"job": self.job, "kind": wait.code}
            logger.warning("job %s: torchft's trainers are kept waiting: %s", self.job, wait.detail, extra=extra)


def _handler(method: _Method) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def handle(body: bytes, context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes:
        try:
            return await method(body, context.time_remaining())
        except Refusal as refusal:
            await context.abort(_CODES.get(refusal.code, grpc.StatusCode.FAILED_PRECONDITION), refusal.detail)

    return grpc.unary_unary_rpc_method_handler(handle)


def _listen(server: grpc.aio.Server, host: str, port: int) -> str:
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        # gRPC does not say why it cannot bind.
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        server.add_insecure_port(address)
    except (OSError, RuntimeError) as error:
        raise OSError(f"cannot listen for torchft's trainers on {address}: {error}") from None
    return address


@contextlib.asynccontextmanager
async def torchft_front(
    service: Service, *, host: str, port: int, job: str, settings: SettingsUpdate, grace_s: float = 20.0
) -> AsyncIterator[TorchftFront]:
    """Serve `job` on a port. On leaving, callers are told to connect anew, and held calls get `grace_s` to end.

    Raises OSError if the port cannot be had, and Refusal if the settings cannot work.
    """
    check_settings(settings.model_dump(exclude_unset=True))
    upkeep = Upkeep(service, job, settings)
    front = TorchftFront(service, job, upkeep)
    methods = {"Quorum": _handler(front._quorum), "Heartbeat": _handler(front._heartbeat)}
    handlers = [grpc.method_handlers_generic_handler(wire.LIGHTHOUSE_SERVICE, methods)]
    server = grpc.aio.server(handlers=handlers, options=_OPTIONS)
    address = _listen(server, host, port)
    await upkeep.start()
    await server.start()
    writer = asyncio.create_task(upkeep.run())
    logger.info("job %s: serving torchft's trainers on %s, where no token is asked for", job, address)
    try:
        yield front
    finally:
        try:
            await server.stop(grace_s)
        finally:
            writer.cancel()
        with contextlib.suppress(Refusal):
            await upkeep.flush()
