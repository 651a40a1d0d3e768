"""torchft's members as our requests, and our quorums as its member lists."""

from typing import Any, NamedTuple

import msgspec
from google.protobuf.message import DecodeError
from pydantic import TypeAdapter, ValidationError

from lighthouse.api import errors
from lighthouse.api.torchft import wire
from lighthouse.core.model.calls import Name, QuorumRequest
from lighthouse.core.model.errors import Refusal, invalid
from lighthouse.core.model.records import Ask, Quorum
from lighthouse.core.views.torchft import listed_steps

MAX_ADDRESS_CHARACTERS = 512
MAX_DATA_CHARACTERS = 15_000  # With the address, this fits in a request's `data`.

_NAME: TypeAdapter[str] = TypeAdapter(Name)


class Extras(NamedTuple):
    """The fields of a member that the rules have no use for. They travel in its request's `data`."""

    address: str
    world_size: int  # Not our `group_size`: torchft lets it be 0, and differ between replicas.
    data: str


_decode_head = msgspec.json.Decoder(tuple[str, int]).decode


def extras_of(member: Ask) -> Extras:
    head, _, data = member.data.partition("\n")
    try:
        address, world_size = _decode_head(head)
    except msgspec.MsgspecError:  # It came through the REST API.
        return Extras("", member.group_size, "")
    return Extras(address, world_size % 2**64, data)


def parse(message_type: Any, body: bytes) -> Any:
    try:
        return message_type.FromString(body)
    except DecodeError:
        raise Refusal("invalid_request", f"the request is not a {message_type.DESCRIPTOR.full_name}") from None


def check_replica_id(replica_id: str) -> None:
    try:
        name = _NAME.validate_python(replica_id)
    except ValidationError as error:
        raise invalid("replica_id", error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    if name != replica_id:  # The trainer would not find itself in the list.
        raise invalid("replica_id", "must not begin or end with white space")


def to_request(body: bytes, request_id: str) -> QuorumRequest:
    member = parse(wire.QuorumRequest, body).requester
    check_replica_id(member.replica_id)
    if len(member.address) > MAX_ADDRESS_CHARACTERS or not member.address.isprintable():
        raise invalid("address", f"must be at most {MAX_ADDRESS_CHARACTERS} printable characters")
    if len(member.data) > MAX_DATA_CHARACTERS:
        raise invalid("data", f"has {len(member.data)} characters, and the limit is {MAX_DATA_CHARACTERS}")
    try:
        return QuorumRequest(
            replica_id=member.replica_id,
            step=member.step,
            store_address=member.store_address,
            shrink_only=member.shrink_only,
            commit_failures=member.commit_failures,
            data=f"{msgspec.json.encode((member.address, member.world_size)).decode()}\n{member.data}",
            request_id=request_id,
        )
    except ValidationError as error:
        raise errors.from_validation(error.errors(include_input=False, include_url=False)) from None


def encode(quorum: Quorum) -> bytes:
    response = wire.QuorumResponse()
    response.quorum.quorum_id = quorum.quorum_id
    response.quorum.created.FromMilliseconds(quorum.formed_ms)
    for member, step in zip(quorum.members, listed_steps(quorum), strict=True):
        extras = extras_of(member)
        response.quorum.participants.add(
            replica_id=member.replica_id,
            address=extras.address,
            store_address=member.store_address,
            step=step,
            world_size=extras.world_size,
            shrink_only=member.shrink_only,
            data=extras.data,
            commit_failures=member.commit_failures,
        )
    return bytes(response.SerializeToString())
