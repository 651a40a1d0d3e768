"""Records as the lines that stores keep: "kind:name", a tab, and JSON. Names hold no control characters."""

from collections.abc import Iterator, Mapping

import msgspec

from lighthouse.core.model.job import Key
from lighthouse.core.model.records import ROW_TYPES, Record
from lighthouse.store.base import JobDamaged

_encode = msgspec.json.Encoder().encode
_DECODERS = {kind: msgspec.json.Decoder(row_type).decode for kind, row_type in ROW_TYPES.items()}


def encode(rows: Mapping[Key, Record | None]) -> bytes:
    return b"".join(
        [
            b"%b\t%b\n" % (f"{kind}:{name}".encode(), b"" if record is None else _encode(record))
            for (kind, name), record in rows.items()
        ]
    )


def split(lines: bytes) -> Iterator[tuple[bytes, bytes]]:
    for line in lines.split(b"\n")[:-1]:
        key, _, value = line.partition(b"\t")
        yield key, value


def decode(lines: bytes) -> dict[Key, Record | None]:
    """The last value of each row. Kinds that only a later release knows are passed over."""
    rows: dict[Key, Record | None] = {}
    for key, value in dict(split(lines)).items():
        try:
            kind, _, name = key.decode().partition(":")
            if kind in _DECODERS:
                rows[kind, name] = _DECODERS[kind](value) if value else None
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise JobDamaged(f"its row {key[:300].decode(errors='replace')!r} cannot be read: {error}") from None
    return rows
