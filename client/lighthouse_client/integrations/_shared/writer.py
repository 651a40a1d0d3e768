"""The member that writes the framework's logs and checkpoints, and what becomes of a write that it does not finish."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException

from lighthouse_client.connection import logger
from lighthouse_client.training import Replica

_PROGRESS_INTERVAL_S = 0.2


class Writer:
    """`receipt` is a file in which the writer notes its last line, so that the next does not repeat it."""

    def __init__(self, replica: Replica, on_change: Callable[[bool], None], receipt: Path) -> None:
        self._receipt, self._lines = receipt, 0
        self.is_this = False
        self._replica, self._on_change = replica, on_change
        self._unconfirmed: list[Callable[[], object]] = []

    def write(self, action: Callable[[], object]) -> bool:
        if not self.is_this or self._was_replaced():
            self._unconfirmed.append(action)
            return False
        try:
            with self.reporting_progress():
                action()
        except (Exception, CheckpointException) as error:  # That of sharded checkpoints is no Exception.
            if not _is_the_disks(error):
                raise
            text = f"the framework could not write its files, and training goes on: {error}"
            logger.error("%s", text)
            self._replica._context.link.report_incident("save_failed", text)
            return False
        return True

    def append(self, action: Callable[[], object]) -> None:
        """`write` for a line of a log. It comes twice only if the writer dies between the line and its receipt."""
        self._lines, was_writer, deal = self._lines + 1, self.is_this, self._replica._driver.stepping.deal
        turn, line = f"{deal and deal.quorum_id} {self._replica.step}", self._lines

        def unless_written() -> None:
            with contextlib.suppress(OSError, ValueError):
                noted_turn, _, noted_line = ("" if was_writer else self._receipt.read_text()).rpartition(" ")
                if noted_turn == turn and int(noted_line) >= line:
                    return
            action()
            if self._replica._context.ranks.rank == 0 and deal is not None and deal.size > 1:
                with contextlib.suppress(OSError):
                    self._receipt.parent.mkdir(parents=True, exist_ok=True)
                    self._receipt.write_text(f"{turn} {line}")

        self.write(unless_written)

    def follow_members(self, first: int = 0) -> None:
        # Reading `rank` would tell the replica that the step's work is split by it. A warm-up step has no quorum.
        driver = self._replica._driver
        deal = (driver.trainer.place if self._replica.stop_reason else None) or driver.stepping.deal
        is_this = deal is not None and deal.rank == first and deal.quorum_id > 0
        # One that comes after the end may be the writer, which has died before it could export the result.
        is_this |= self._replica.stop_reason == "finished" and (deal is None or not deal.quorum_id)
        if is_this != self.is_this:
            self.is_this = is_this
            with self.reporting_progress():
                self._on_change(is_this)
        while is_this and self._unconfirmed and not self._was_replaced():
            self.write(self._unconfirmed.pop(0))

    def forget(self) -> None:
        """The writer has come to a commit, or this replica no longer has the state that was to be written."""
        self._unconfirmed.clear()
        self._lines = 0

    def _was_replaced(self) -> bool:
        """It has hung, and the others have gone on. Of several ranks only one hears that, and they must write alike."""
        context, seat = self._replica._context, self._replica._driver.trainer.seat
        if seat is None or self._replica.stop_reason or context.ranks.size > 1:
            return False
        return context.link.has_later_quorum(seat.quorum.quorum_id)

    @contextlib.contextmanager
    def reporting_progress(self) -> Iterator[None]:
        """Keep the writer's seat during a write that takes long, but not during one that hangs."""
        done, deadline = threading.Event(), time.monotonic() + self._replica._context.options.save_timeout_s

        def report() -> None:
            while not done.wait(_PROGRESS_INTERVAL_S) and time.monotonic() < deadline:
                self._replica.report_progress()

        threading.Thread(target=report, name="lighthouse-writing", daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _is_the_disks(error: BaseException | None) -> bool:
    """torch.save and safetensors report a failed write with errors of their own, which only their text tells apart."""
    if error is None:
        return False
    signs = ("os error", "inline_container.cc", "PytorchStreamWriter", "OSError")
    return isinstance(error, OSError) or any(each in str(error) for each in signs) or _is_the_disks(error.__cause__)
