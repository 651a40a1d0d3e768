"""The messages of torchft.proto, built at import so that neither protoc nor generated code is needed.

They live in a pool of their own, and so cannot clash with another definition of the package in the same process.
"""

import re
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2

LIGHTHOUSE_SERVICE = "torchft.LighthouseService"
KILL_METHOD = "/torchft.ManagerService/Kill"

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "string": _Field.TYPE_STRING,
    "int64": _Field.TYPE_INT64,
    "uint64": _Field.TYPE_UINT64,
    "bool": _Field.TYPE_BOOL,
}


def _describe(source: str) -> descriptor_pb2.FileDescriptorProto:
    file = descriptor_pb2.FileDescriptorProto(
        name="torchft.proto", package="torchft", syntax="proto3", dependency=[timestamp_pb2.DESCRIPTOR.name]
    )
    for message_name, body in re.findall(r"message (\w+) \{(.*?)\}", re.sub(r"//.*", "", source), re.DOTALL):
        message = file.message_type.add(name=message_name)
        for repeated, kind, name, number in re.findall(r"(repeated )?([\w.]+) (\w+) = (\d+);", body):
            field = message.field.add(name=name, number=int(number), type=_SCALARS.get(kind, _Field.TYPE_MESSAGE))
            field.label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            if kind not in _SCALARS:
                field.type_name = f".{kind}" if "." in kind else f".torchft.{kind}"
    return file


_POOL = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
_POOL.AddSerializedFile(_describe(files(__package__).joinpath("torchft.proto").read_text()).SerializeToString())


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"torchft.{name}"))


QuorumRequest = _message("QuorumRequest")
QuorumResponse = _message("QuorumResponse")
HeartbeatRequest = _message("HeartbeatRequest")
KillRequest = _message("KillRequest")
