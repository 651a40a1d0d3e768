"""The parts of a script's own loop that only the main process runs."""

import dis
from types import CodeType

from lighthouse_client.integrations._shared.script.source.frames import Flow, accesses, callers

_PASSING_ON = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")


class Guards:
    """All members come to the same answers, since they pass over what is asked within a guard."""

    def __init__(self) -> None:
        self._blocks: set[tuple[CodeType, range]] = set()
        self._of_flags: set[tuple[CodeType, range]] = set()  # Guarded by a variable that holds the answer.
        self._is_unclear = False

    def begin_step(self) -> None:
        """A replica that joins now has not seen the earlier questions, but for those that set its own variables."""
        self._blocks, self._is_unclear = set(), False

    def note(self) -> None:
        """The script is asking whether this is the main process."""
        if self.may_apply():
            return
        frame = next(callers())
        code, flow = frame.f_code, Flow(frame.f_code)
        if (block := _block(flow, at := flow.index_of(frame.f_lasti))) is not None:
            self._blocks.add((code, block))
            return
        self._is_unclear = True
        flags = {name for name, is_read in accesses(flow.steps[at + 1]) if not is_read}
        reads = (at for at, step in enumerate(flow.steps) for name in flags if accesses(step)[-1:] == [(name, True)])
        self._of_flags.update((code, block) for at in reads if (block := _block(flow, at)))

    def may_apply(self) -> bool:
        """To the code that is running."""
        places, blocks = [(frame.f_code, frame.f_lasti) for frame in callers()], self._blocks | self._of_flags
        return self._is_unclear or any(code is its and at in block for code, at in places for its, block in blocks)


def _block(flow: Flow, at: int) -> range | None:
    """What runs only if the instruction at that index gives True. None if that is unclear."""
    asking, use, then, *_ = [each for each in flow.steps[at:] if each.opname not in _PASSING_ON] * 2
    if use.opname.endswith("IF_FALSE"):
        return _up_to(use, flow)
    if use.opname.endswith("IF_TRUE") and then.opname == "JUMP_BACKWARD":  # From Python 3.12 on, at a loop's end.
        return _up_to(then, flow)
    if use.opname.endswith("IF_TRUE") and flow.steps[flow.index_of(use.argval) - 1].opname.startswith("RETURN_"):
        return range(use.argval, flow.steps[-1].offset)  # The others have left the function.
    if asking.opname.startswith("CALL"):  # Of a function with a decorator that asks.
        return range(asking.offset, use.offset)
    return range(0) if use.opname == "UNARY_NOT" else None  # With `not`, it goes to a setting such as `disable`.


def _up_to(jump: dis.Instruction, flow: Flow) -> range:
    """What it passes over. One that goes back to a loop's head passes over the rest of the loop's body."""
    alike = (each.offset for each in flow.steps if each.opcode in dis.hasjrel and each.argval == jump.argval)
    return range(jump.offset, jump.argval if jump.argval > jump.offset else max(alike))
