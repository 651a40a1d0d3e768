"""The parts of a script's own loop that only the main process runs."""

import dis
from types import CodeType

from lighthouse_client.integrations._shared.script.source.frames import Flow, callers

_PASSING_ON = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")


class Guards:
    """All members come to the same answers, since they pass over what is asked within a guard."""

    def __init__(self) -> None:
        self._blocks: set[tuple[CodeType, range]] = set()
        self._is_unclear = False

    def note(self) -> None:
        """The script is asking whether this is the main process."""
        if self.may_apply():
            return
        frame = next(callers())
        flow = Flow(frame.f_code)
        asking, use, then, *_ = [
            each for each in flow.steps[flow.index_of(frame.f_lasti) :] if each.opname not in _PASSING_ON
        ] * 2
        if use.opname.endswith("IF_FALSE"):
            block = _up_to(use, flow)
        elif use.opname.endswith("IF_TRUE") and then.opname == "JUMP_BACKWARD":  # From Python 3.12 on, at a loop's end.
            block = _up_to(then, flow)
        elif asking.opname.startswith("CALL"):  # Of a function with a decorator that asks.
            block = range(asking.offset, use.offset)
        else:  # With `not`, the answer goes to a setting such as a progress bar's `disable`.
            block, self._is_unclear = range(0), use.opname != "UNARY_NOT"
        self._blocks.add((frame.f_code, block))

    def may_apply(self) -> bool:
        """To the code that is running."""
        places = [(frame.f_code, frame.f_lasti) for frame in callers()]
        return self._is_unclear or any(
            code is its and at in block for code, at in places for its, block in self._blocks
        )


def _up_to(jump: dis.Instruction, flow: Flow) -> range:
    """What it passes over. One that goes back to a loop's head passes over the rest of the loop's body."""
    alike = (each.offset for each in flow.steps if each.opcode in dis.hasjrel and each.argval == jump.argval)
    return range(jump.offset, jump.argval if jump.argval > jump.offset else max(alike))
