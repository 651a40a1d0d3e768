"""Into which containers and objects a function writes, as in `self.stats["loss"] = ...`."""

import dis
import itertools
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
        chain = _chain_of(each)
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
            names[chain].update(_names_of(each))


def acted_on(steps: list[dis.Instruction]) -> Iterator[str]:
    """The names before the method in statements such as `self.table.add(row)`, which are there to change something."""
    names = defaultdict[object, list[str]](list)
    for each, following in itertools.pairwise(steps):
        if each.opname.startswith("CALL") and following.opname == "POP_TOP":
            yield from names[_chain_of(each)][:-1]
        else:
            names[_chain_of(each)] += _names_of(each)


def _chain_of(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _names_of(step: dis.Instruction) -> list[str]:
    return [step.argval] if step.opcode in dis.hasname else [name for name, _ in accesses(step)]


def _key_from(step: dis.Instruction) -> object:
    return step.argval if step.opname == "LOAD_CONST" else ANY_KEY
