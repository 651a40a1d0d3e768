"""Into which containers and objects a function assigns, as in `self.stats["loss"] = ...`."""

import dis
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from lighthouse_client.integrations._shared.script.source.frames import accesses

ANY_KEY = object()


class Store(NamedTuple):
    holder: str
    """One of the names that lead to the container or the object."""
    key: object
    builds: bool
    """The function has looked the entry up before."""


def stores_in(steps: list[dis.Instruction]) -> Iterator[Store]:
    """The instructions of a chain such as `a.b[c]` all begin at one place in the source."""
    names = defaultdict[object, set[str]](set)
    lookups: dict[object, tuple[object, object]] = {}  # Of each chain, the last one's key and its place.
    for at, each in enumerate(steps):
        chain = each.positions and (each.positions.lineno, each.positions.col_offset)
        name = each.argval if each.opcode in dis.hasname else None
        if each.opname == "BINARY_SUBSCR" or (each.opname, each.argrepr) == ("BINARY_OP", "[]"):
            before = next(one for one in reversed(steps[:at]) if one.opname != "COPY")
            lookups[chain] = _key_from(before), each.positions
        elif name == "get":
            lookups[chain] = _key_from(steps[at + 1]), each.positions
        elif each.opname == "STORE_SUBSCR":
            key, place = lookups.pop(chain, (None, None))
            is_augmented = place == each.positions
            key = key if is_augmented else _key_from(steps[at - 1])
            read = {one for other, (its, _) in lookups.items() if its in (key, ANY_KEY) for one in names[other]}
            yield from (Store(holder, key, is_augmented or holder in read) for holder in names[chain])
        elif each.opname == "STORE_ATTR":
            yield from (Store(holder, name, False) for holder in names[chain])
        else:
            names[chain].update([name] if name else (one for one, _ in accesses(each)))


def _key_from(step: dis.Instruction) -> object:
    return step.argval if step.opname == "LOAD_CONST" else ANY_KEY
