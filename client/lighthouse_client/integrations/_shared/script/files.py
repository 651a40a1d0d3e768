"""Files to which the script's own code adds. They are no part of a replica's state, so the user is told."""

import sys
from io import IOBase

from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.script.places import Places
from lighthouse_client.integrations._shared.script.source.code import Code

_WRITING = {"write", "writelines", "print", "dump"}


def warn_of_files(places: Places) -> None:
    """A loop of the script's own has passes and hooks in one body."""
    if not places.has_own_loop and _adds_to_file(places, places.of_passes):
        logger.warning(
            "a training pass adds to a file. Each process runs some of the passes, and some are run again, so the file "
            "will not be that of one process. Write it in a hook after the step, on the main process"
        )
    elif any(_adds_to_file(places, each) and not each.asks_for_writer for each in places.each_hook()):
        logger.warning(
            "the script adds to a file in code that every replica runs, so the file will not be that of one process. "
            "Test is_main_process, is_world_process_zero or is_global_zero each time. Neither a rank nor "
            "a flag from before training tells the replicas apart"
        )


def _adds_to_file(places: Places, code: Code) -> bool:
    if code.opens_to_append or code.reads & {"writerow", "writerows"}:
        return True
    held = places.named_by(code).values() if code.reads & _WRITING else ()
    files = (each for each in held if isinstance(each, IOBase) and each not in (sys.stdout, sys.stderr))
    return any(not each.closed and each.writable() for each in files)
