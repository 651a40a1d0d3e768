"""The messages of torchft.txtpb, built at import so that neither protoc nor generated code is needed.

They live in a pool of their own, and so cannot clash with another definition of the package in the same process.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

LIGHTHOUSE_SERVICE = "torchft.LighthouseService"
KILL_METHOD = "/torchft.ManagerService/Kill"

_DESCRIPTOR = text_format.Parse(
    files(__package__).joinpath("torchft.txtpb").read_text(), descriptor_pb2.FileDescriptorProto()
)
_POOL = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
_POOL.AddSerializedFile(_DESCRIPTOR.SerializeToString())


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"torchft.{name}"))


Member = _message("Member")
QuorumRequest = _message("QuorumRequest")
QuorumResponse = _message("QuorumResponse")
HeartbeatRequest = _message("HeartbeatRequest")
KillRequest = _message("KillRequest")
