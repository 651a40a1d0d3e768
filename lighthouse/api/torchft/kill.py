"""Ending a torchft trainer, through the server that its manager runs."""

import asyncio
from urllib.parse import urlsplit

import grpc

from lighthouse.api.torchft import members, wire
from lighthouse.core.model.errors import Refusal
from lighthouse.core.model.job import Job
from lighthouse.core.views import torchft

TIMEOUT_S = 5.0


def address_of(job: Job, replica_id: str) -> str:
    """The address in the replica's latest request that the job still has. Empty if there is none."""
    request = torchft.latest_request(job, replica_id)
    return members.extras_of(request).address if request else ""


async def send_kill(replica_id: str, address: str) -> None:
    def failed(why: str) -> Refusal:
        return Refusal("unavailable", f"{replica_id} was not killed: its address {address} {why}")

    if (target := _target(address)) is None:
        raise failed("is not of the form http://HOST:PORT")
    request = wire.KillRequest(msg="an operator asked the lighthouse to kill this replica").SerializeToString()
    async with grpc.aio.insecure_channel(target, options=[("grpc.enable_http_proxy", 0)]) as channel:
        # A connection that breaks is how success looks, so one that was never made must be told apart first.
        if not await _connect(channel):
            raise failed("cannot be reached")
        try:
            await channel.unary_unary(wire.KILL_METHOD)(request, timeout=TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise failed(f"gave {error.code().name}") from None


def _target(address: str) -> str | None:
    """A host and port, and nothing else: gRPC would also take the names of local sockets and of other resolvers."""
    try:
        parts = urlsplit(address)
        host, port = parts.hostname, parts.port
    except ValueError:
        return None
    if parts.scheme != "http" or not host or not port:
        return None
    return f"dns:///[{host}]:{port}" if ":" in host else f"dns:///{host}:{port}"


async def _connect(channel: grpc.aio.Channel) -> bool:
    settled = (grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.TRANSIENT_FAILURE)
    try:
        async with asyncio.timeout(TIMEOUT_S):
            while (state := channel.get_state(try_to_connect=True)) not in settled:
                await channel.wait_for_state_change(state)
    except TimeoutError:
        return False
    return state == grpc.ChannelConnectivity.READY
