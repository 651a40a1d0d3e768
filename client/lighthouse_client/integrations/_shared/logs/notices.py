"""What the script's user is told of a file that will not be that of one process."""

from lighthouse_client.connection import logger

_ASK = "Test is_main_process, is_world_process_zero or is_global_zero each time"
IN_DIVIDED_WORK = (
    "a training pass or an evaluation's batch adds to %s. Each process runs some of those, and some are run again, so "
    "the file will not be that of one process. Write it after the step or the evaluation"
)
EARLY = "the script has appended to %s before training, as each replica does whenever it starts. Open it in a hook"
BINARY = f"the script appends to %s in binary mode, so each replica adds to it, also in steps that it repeats. {_ASK}"
OF_EACH = "each replica adds its own messages or data to %s, also in steps that it repeats"
REWRITTEN = f"every replica writes %s anew, so one that reads or moves it may find it unfinished. {_ASK}"
LOGGED_ALREADY = "the job has gone back to a checkpoint. %s has the lines of later steps, so they are not added again"
LOGGED_AGAIN = "%s has lines from further on, of another launch or another script. They stay, and this one's follow"


class Notices:
    """Each text is said once, since a script may have a file for each step."""

    def __init__(self) -> None:
        self.if_divided: dict[str, str] = {}
        """By text, a file that is right as long as one process does the whole job."""
        self._said: set[str] = set()

    def say(self, text: str, path: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning(text, path)

    def say_job_is_divided(self) -> None:
        while self.if_divided:
            self.say(*self.if_divided.popitem())
