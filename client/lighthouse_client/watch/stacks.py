"""This process's stacks as text: files, lines and functions, and never a value or a line of source."""

import itertools
import sys
import threading
import traceback
from types import FrameType

MAX_CHARACTERS = 6000  # The lighthouse keeps no more.
_MOST_FRAMES = 30


def capture(script_thread: int) -> str:
    """The script's thread, then the others but the client's own, with blank lines between. Equal ones stand once."""
    frames, names = sys._current_frames(), {each.ident: each.name for each in threading.enumerate()}
    script = frames.pop(script_thread, None)
    others: dict[str, list[str]] = {}
    for thread, frame in frames.items():
        if not (name := names.get(thread, "unnamed")).startswith("lighthouse-"):
            others.setdefault(_calls(frame), []).append(name)
    parts = [f"The script's thread, innermost call first:\n{_calls(script) if script else '  (it has ended)'}"]
    for calls, (name, *more) in others.items():
        parts.append(f"Thread {name[:80]!r}{f' and {len(more)} more' if more else ''}:\n{calls}")
    return "\n\n".join(parts)[:MAX_CHARACTERS].encode(errors="replace").decode()


def _calls(innermost: FrameType) -> str:
    calls = itertools.islice(traceback.walk_stack(innermost), _MOST_FRAMES)
    return "\n".join(f"  {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in calls)
