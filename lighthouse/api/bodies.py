"""A request's body, on its way to validation."""

import json

from lighthouse.core.model.calls import MAX_GROUP_SIZE
from lighthouse.core.model.errors import Refusal

MAX_FIELDS = 1024
_MAX_VALUES = MAX_GROUP_SIZE + 2 * MAX_FIELDS  # A string for each rank, and a name and a value for each field.


def prepared(body: bytes) -> bytes:
    """The body in plain UTF-8. Refuses one with more parts than any call has."""
    if body[:2] != b'{"' and (encoding := json.detect_encoding(body)) != "utf-8":
        try:
            body = body.decode(encoding).encode()
        except UnicodeError:
            raise Refusal("invalid_json", "the body must be JSON, in UTF-8") from None
    if len(body) > MAX_FIELDS and _has_too_many_parts(body):
        raise Refusal("body_too_large", f"body: has more than {MAX_FIELDS} fields, or {_MAX_VALUES} values")
    return body


def _has_too_many_parts(body: bytes) -> bool:
    """Without parsing it: validation makes an error for every bad part, and holds up all other calls meanwhile."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * _MAX_VALUES:
        return True
    structure = b"".join(unescaped.split(b'"')[::2])
    return structure.count(b":") > MAX_FIELDS or structure.count(b",") > _MAX_VALUES
