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
# With the address, these two fit in a request's `data`.
MAX_DATA_CHARACTERS = 15_000
MAX_UNKNOWN_BYTES = 12_000

_NAME: TypeAdapter[str] = TypeAdapter(Name)
_KNOWN_FIELDS = tuple(wire.Member.DESCRIPTOR.fields_by_name)


class Extras(NamedTuple):
    """The fields of a member that the rules have no use for. They travel in its request's `data`."""

    address: str
    world_size: int  # Not our `group_size`: torchft lets it be 0, and differ between replicas.
    data: str
    unknown: bytes = b""  # The fields that `wire.Member` lacks, such as the nightly's reconfigure_handle, serialized.


class _Head(msgspec.Struct, array_like=True):
    """The first line of a request's `data`, as JSON. The rest is the member's own `data`."""

    address: str
    world_size: int
    unknown: bytes = b""


_decode_head = msgspec.json.Decoder(_Head).decode


def extras_of(member: Ask) -> Extras:
    line, _, data = member.data.partition("\n")
    try:
        head = _decode_head(line)
        unknown = head.unknown and _unknown_fields(wire.Member.FromString(head.unknown))
    except (msgspec.MsgspecError, DecodeError):  # It came through the REST API.
        return Extras("", member.group_size, "")
    return Extras(head.address, head.world_size % 2**64, data, unknown)


def _pack(extras: Extras) -> str:
    head = _Head(extras.address, extras.world_size, extras.unknown)
    return f"{msgspec.json.encode(head).decode()}\n{extras.data}"


def _unknown_fields(member: Any) -> bytes:
    rest = wire.Member()
    rest.CopyFrom(member)
    for name in _KNOWN_FIELDS:
        rest.ClearField(name)
    return bytes(rest.SerializeToString())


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
    if len(unknown := _unknown_fields(member)) > MAX_UNKNOWN_BYTES:
        raise invalid("requester", f"its further fields have {len(unknown)} bytes; the limit is {MAX_UNKNOWN_BYTES}")
    try:
        return QuorumRequest(
            replica_id=member.replica_id,
            step=member.step,
            store_address=member.store_address,
            shrink_only=member.shrink_only,
            commit_failures=member.commit_failures,
            data=_pack(Extras(member.address, member.world_size, member.data, unknown)),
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
        listed = response.quorum.participants.add(
            replica_id=member.replica_id,
            address=extras.address,
            store_address=member.store_address,
            step=step,
            world_size=extras.world_size,
            shrink_only=member.shrink_only,
            data=extras.data,
            commit_failures=member.commit_failures,
        )
        if extras.unknown:
            listed.MergeFromString(extras.unknown)
    return bytes(response.SerializeToString())
