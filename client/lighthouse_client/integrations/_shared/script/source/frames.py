"""The variables of a script's own loop, read from the code of the frame that runs it."""

import bisect
import ctypes
import dis
import functools
import inspect
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Container, Iterator
from datetime import date
from types import CellType, CodeType, FrameType
from typing import Any

import torch

from lighthouse_client.integrations._shared.script.source.origins import is_library

CLOCKS = ("time", "monotonic", "perf_counter")
_ABOUT_A_PROCESS = {
    *(*CLOCKS, "default_timer", "now", "getpid", "gethostname", "get_rank"),
    *("process_index", "local_process_index", "is_main_process", "is_local_main_process"),
}
_TUPLE = "a tuple"
_OWN_REFERENCES = 4  # To a frame's variables: the frame's, those of two functions here, and getrefcount's.
_NO_CALLERS = ("lighthouse_client.", "contextlib")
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
        stores = [(name, at) for at, each in enumerate(steps) for name, is_read in accesses(each) if not is_read]
        self.assigned, naming = {name for name, _ in stores}, defaultdict[int, list[dis.Instruction]](list)
        for each in steps:
            if each.opcode in dis.hasname or each.opname == "BUILD_TUPLE":
                naming[_line_of(each)].append(each)

        def used(step: dis.Instruction, column: int = 0) -> set[str]:
            found = (each for each in naming[_line_of(step)] if _column_of(each) >= column)
            return {each.argval if each.opcode in dis.hasname else _TUPLE for each in found}

        self.returning = [used(each) for each in steps if each.opname.startswith("RETURN_")]
        """For each line that returns, the global variables and the attributes that it uses."""
        self.computing: dict[str, list[set[str]]] = {}
        """Likewise for the lines that assign more than a constant to a variable, without an `if` in front of that."""
        for name, at in (each for each in stores if steps[each[1] - 1].opname != "LOAD_CONST"):
            self.computing.setdefault(name, []).append(used(steps[at], _column_of(steps[at])))

    def live_after(self, frame: FrameType) -> frozenset[str]:
        """The call or the loop's item that it waits for."""
        return self.live[self.index_of(frame.f_lasti) + 1]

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
        self.targets = [
            name for step in flow.steps[head + 1 : first] for name, is_read in accesses(step) if not is_read
        ]
        used = flow.live[first].union(name for name, is_read in accesses(flow.steps[first - 1]) if is_read)
        self.kept_targets = [name for name in self.targets if name in used and uses.count((name, False)) == 1]
        """Those that are read, and that only the `for` statement assigns."""
        header = (each for each in flow.steps[:head] if _line_of(each) >= _line_of(flow.steps[head]))
        self.zips = any(each.argval == "zip" for each in header)


def accesses(step: dis.Instruction) -> list[tuple[str, bool]]:
    """The variables that it uses, and whether it reads each. A comprehension may have code of its own."""
    if isinstance(step.argval, CodeType):
        return [(each.argval, True) for each in dis.get_instructions(step.argval) if each.opname == "LOAD_GLOBAL"]
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return [(name, kind == "LOAD") for kind, name in zip(_ACCESS.findall(step.opname), names, strict=False)]


def holder_of(frame: FrameType, name: str) -> FrameType | dict[str, Any]:
    code = frame.f_code
    return frame if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) else frame.f_globals


def value_of(name: str, holder: Any) -> Any:
    """Of a variable in a dict, a class, a frame or a cell. None if it is not bound."""
    if type(holder) is CellType:
        try:
            return holder.cell_contents
        except ValueError:
            return None
    if type(holder) is FrameType:
        value = (variables := holder.f_locals).get(name)
        _let_go(variables)
        return value
    return (vars(holder) if isinstance(holder, type) else holder).get(name)


def put_value(name: str, holder: Any, value: object) -> None:
    if value is value_of(name, holder):
        return
    if isinstance(holder, dict):
        holder[name] = value
    elif isinstance(holder, FrameType):
        _assign(holder, name, value)
    else:
        setattr(holder, name if isinstance(holder, type) else "cell_contents", value)


def _assign(frame: FrameType, name: str, value: object) -> None:
    (variables := frame.f_locals)[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    _let_go(variables)


def _let_go(variables: dict[str, Any]) -> None:
    """Before Python 3.13 they are a copy, which would keep a batch's tensors alive. The script may hold it too."""
    if sys.version_info < (3, 13) and sys.getrefcount(variables) <= _OWN_REFERENCES:
        variables.clear()


def is_of_process(frame: FrameType, name: str) -> bool:
    """Such as a clock's reading, a rank or a device, which no other process's may replace."""
    value = value_of(name, holder_of(frame, name))
    if not isinstance(value, int | float | str | date | None):
        return isinstance(value, torch.device)

    def asks(used: set[str]) -> bool:
        return any(each in _ABOUT_A_PROCESS or _answers_of_process(frame.f_globals.get(each)) for each in used)

    lines = Flow(frame.f_code).computing.get(name)
    return lines is not None and all(map(asks, lines))


def _answers_of_process(function: Any) -> bool:
    """A clock under another name, or a function whose only result is computed from one."""
    if not inspect.isfunction(function):
        return inspect.isbuiltin(function) and function.__name__ in _ABOUT_A_PROCESS
    lines = Flow(function.__code__).returning
    return bool(lines) and all(each & _ABOUT_A_PROCESS and _TUPLE not in each for each in lines)


def script_frames(last: Container[FrameType]) -> list[FrameType]:
    """The script's callers, up to the first of these. There are none if that is not among the callers."""
    found: list[FrameType] = []
    for frame in callers():
        if frame in last:
            return [*found, frame]
        if not is_library(frame.f_globals.get("__name__", "")):
            found.append(frame)
    return []


def waiting_loops() -> list[Body]:
    """The loop that has asked for an item, and the script's generators through which it has."""
    loops = []
    for frame in callers():
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if not (is_generator and is_library(frame.f_globals.get("__name__", ""))):
            loops.append(Body(frame))
        if not is_generator:
            break
    return loops


def callers() -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return (each for each in frames if not each.f_globals.get("__name__", "").startswith(_NO_CALLERS))


def _line_of(step: dis.Instruction) -> int:
    return (step.positions and step.positions.lineno) or 0


def _column_of(step: dis.Instruction) -> int:
    return (step.positions and step.positions.col_offset) or 0
