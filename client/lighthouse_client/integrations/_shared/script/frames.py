"""The variables of a script's own loop, read from the code of the frame that runs it."""

import bisect
import ctypes
import dis
import functools
import re
import sys
from types import CodeType, FrameType
from typing import Any

_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST|NAME|DEREF|GLOBAL|CLOSURE)")
_NEVER_GOES_ON = re.compile(r"JUMP_(FORWARD|BACKWARD)|RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE")
_BINDS_TARGETS = re.compile(r"STORE_|UNPACK_|EXTENDED_ARG")


@functools.cache
class Flow:
    """Which variables a function may still read at each of its instructions, before it assigns them."""

    def __init__(self, code: CodeType) -> None:
        self.steps = steps = list(dis.get_instructions(code))
        self._offsets = [each.offset for each in steps]
        self._following = [[] if _NEVER_GOES_ON.match(each.opname) else [at + 1] for at, each in enumerate(steps)]
        for at, each in enumerate(steps):
            self._following[at] += [self.index_of(each.argval)] if each.opcode in dis.hasjrel else []
        self.handlers = set(range(len(steps))) - self._reached()
        """The instructions that only an exception leads to. Python moves them to the function's end."""
        for entry in vars(dis.Bytecode(code))["exception_entries"]:
            handler = self.index_of(entry.target)
            if all(each.opname != "WITH_EXCEPT_START" for each in steps[handler : handler + 2]):
                for at in range(self.index_of(entry.start), self.index_of(entry.end - 1) + 1):
                    self._following[at].append(handler)
        self.live = self._find_live()

    def index_of(self, offset: int) -> int:
        return bisect.bisect_right(self._offsets, offset) - 1

    def _reached(self) -> set[int]:
        reached, waiting = set[int](), {0}
        while waiting:
            reached |= waiting
            waiting = {each for at in waiting for each in self._following[at] if each < len(self.steps)} - reached
        return reached

    def _find_live(self) -> list[frozenset[str]]:
        live, before = [frozenset[str]()] * (len(self.steps) + 1), None
        uses = [accesses(each)[::-1] for each in self.steps]
        while live != before:
            before = list(live)
            for at in reversed(range(len(self.steps))):
                live[at] = frozenset[str]().union(*(live[each] for each in self._following[at]))
                for name, is_read in uses[at]:
                    live[at] = live[at] | {name} if is_read else live[at] - {name}
        return live


class Body:
    """Of the `for` statement whose next item `frame` is waiting for. For another loop, it is the whole function."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, flow = frame, Flow(frame.f_code)
        head = flow.index_of(frame.f_lasti)
        is_for = flow.steps[head].opname == "FOR_ITER"
        places = range(head + 1, flow.index_of(flow.steps[head].argval)) if is_for else range(len(flow.steps))
        self.steps = [flow.steps[at] for at in sorted(flow.handlers.union(places))]
        uses = [each for step in self.steps for each in accesses(step)]
        self.named = {name for name, _ in uses}
        self.assigned = {name for name, is_read in uses if not is_read}
        self.carried = flow.live[head + 1]
        """Those whose values may come from before this turn of the loop."""
        self.outlasting = flow.live[head]
        """With those that are read after the loop."""
        first = next(at for at in places if not _BINDS_TARGETS.match(flow.steps[at].opname)) if is_for else 0
        bound = [name for step in flow.steps[head + 1 : first] for name, is_read in accesses(step) if not is_read]
        self.targets = [name for name in bound if uses.count((name, False)) == 1]
        """Those that only the `for` statement assigns."""
        self.read = {name for name, is_read in uses if is_read}

    def holder_of(self, name: str) -> FrameType | dict[str, Any]:
        return holder_of(self.frame, name)


def accesses(step: dis.Instruction) -> list[tuple[str, bool]]:
    """The variables that it uses, and whether it reads each. A comprehension may have code of its own."""
    if isinstance(step.argval, CodeType):
        return [(each.argval, True) for each in dis.get_instructions(step.argval) if each.opname == "LOAD_GLOBAL"]
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return [(name, kind == "LOAD") for kind, name in zip(_ACCESS.findall(step.opname), names, strict=False)]


def holder_of(frame: FrameType, name: str) -> FrameType | dict[str, Any]:
    code = frame.f_code
    return frame if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) else frame.f_globals


def assign(frame: FrameType, name: str, value: object) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # There `f_locals` is a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
