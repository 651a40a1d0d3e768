"""What the script's user is told of a file that will not be that of one process."""

from collections import defaultdict

from lighthouse_client.connection import logger

_ASK = "Test is_main_process, is_world_process_zero or is_global_zero each time"
IN_DIVIDED_WORK = (
    "a training pass or an evaluation's batch adds to %s. Each process runs some of those, and some are run again, so "
    "the file will not be that of one process. Write it after the step or the evaluation"
)
EARLY = "the script has appended to %s before training, as each replica does whenever it starts. Open it in a hook"
BINARY = "the script appends to %s in binary mode, so each replica that does so adds to it, also in repeated steps"
OF_EACH = "each process adds its own messages or data to %s, also in steps that it repeats"
READ_UNSEEN = f"every replica adds to %s, and compiled code that reads it may not find this step's lines yet. {_ASK}"
OVERTAKEN = (
    "another replica has added to %s before the main process, which has further lines. Those are missing or stand too "
    "late. Add all of a file's lines on the main process"
)
REWRITTEN = f"every replica writes %s anew, so one that reads or moves it may find it unfinished. {_ASK}"
LOGGED_AGAIN = "%s has other lines of these steps, from before the job went back. They stay, and the new ones follow"
BEGUN_ANEW = "the job has gone back, but %s is as later steps have left it, so lines may be missing or come twice"
COMPLETED = "the last main process has left lines of %s unfinished. They are added, and come twice if it only hangs"
UNFINISHED = "%s lacks lines that another replica has begun to add. If that one has died, they stay missing"
_FILES_NAMED = 5  # With one text, since a script may have a file for each step.

_named = defaultdict[str, set[str]](set)


def say(text: str, path: str) -> None:
    if path not in _named[text] and len(_named[text]) < _FILES_NAMED:
        _named[text].add(path)
        logger.warning(text + ". No further such file is named" * (len(_named[text]) == _FILES_NAMED), path)
