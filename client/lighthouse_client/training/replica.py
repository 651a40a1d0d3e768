"""`Replica`: the training loop's view of a job."""

import contextlib
import operator
import os
import threading
import time
from collections.abc import Iterator, MutableMapping
from types import TracebackType
from typing import Any, Literal, Protocol, Self, Unpack

import torch

from lighthouse_client.client import LighthouseClient
from lighthouse_client.connection import logger
from lighthouse_client.errors import ConfigurationError, JobFinishedError
from lighthouse_client.messages import JobSettings, Quorum
from lighthouse_client.sigterm import SigtermWatch
from lighthouse_client.training.driver import departures
from lighthouse_client.training.driver.link import DRAINED
from lighthouse_client.training.driver.membership import Membership, Stopped
from lighthouse_client.training.errors import ReplicaError
from lighthouse_client.training.options import Options, require_integer
from lighthouse_client.training.state.training_state import Part, TrainingState
from lighthouse_client.training.state.tree import check_state
from lighthouse_client.training.sync.averaging import GradientAveraging
from lighthouse_client.training.sync.diloco import LocalSGD
from lighthouse_client.training.sync.outer_loop import OuterLoop
from lighthouse_client.training.sync.synchronizer import Synchronizer
from lighthouse_client.training.sync.voting import Departure

StopReason = Literal["finished", "already_finished", "preempted", "drained"]


class DataPosition(Part, Protocol):
    """What a replica needs of a sampler."""

    def _weight(self) -> float: ...

    def _advance(self) -> None: ...

    def _exhausted(self) -> bool: ...


class Replica:
    """One full copy of the model in a job that goes on when other copies fail.

        with Replica(model, optimizer, state={"scheduler": scheduler}, min_replicas=2) as replica:
            for step in replica.steps(10_000):
                optimizer.zero_grad()
                loss_for(step, replica.rank, replica.world_size).backward()
                if replica.commit():
                    optimizer.step()
                    scheduler.step()

    `state` holds whatever else must be the same on all replicas, by name. `sync` picks `LocalSGD` or `DiLoCo` in
    place of averaging gradients on every step. With `checkpoint_dir`, one replica saves every `checkpoint_every`
    steps. Without `client`, the environment says where the lighthouse is. The remaining arguments are the job's
    settings, such as `min_replicas`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        state: MutableMapping[str, Any] | None = None,
        *,
        sync: LocalSGD | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 500,
        client: LighthouseClient | None = None,
        options: Options | None = None,
        **settings: Unpack[JobSettings],
    ) -> None:
        if unknown := sorted(settings.keys() - JobSettings.__optional_keys__):
            hint = "; it belongs in options=Options(...)" if hasattr(Options, unknown[0]) else ""
            raise ConfigurationError(f"Replica has no argument {unknown[0]}{hint}")
        if sync is not None and not isinstance(sync, LocalSGD):
            raise ConfigurationError(f"sync must be LocalSGD(...) or DiLoCo(...), not {sync!r}")
        require_integer("checkpoint_every", checkpoint_every, 1)
        self.stop_reason: StopReason | None = None
        """Why `steps()` ended. Only after "finished" does the model hold the job's result."""
        self._settings = settings
        self._options = options or Options()
        self._state = TrainingState(model, optimizer, state)
        check_state(self._state.capture())
        self._owns_client = client is None
        client = client or LighthouseClient()
        if client.job == os.environ.get("LIGHTHOUSE_TORCHRUN_JOB"):
            raise ConfigurationError(f"job {client.job} holds torchrun's nodes: LIGHTHOUSE_JOB must not be --rdzv-id")
        self._membership = Membership(client, self._state, self._options, checkpoint_dir)
        self._sync: Synchronizer = OuterLoop(self._membership, sync) if sync else GradientAveraging(self._membership)
        self._checkpoint_every = checkpoint_every
        self._save_due = False
        self._sampler: DataPosition | None = None
        self._sigterm: SigtermWatch | None = None
        self._phase: Literal["new", "open", "closed"] = "new"
        self._quorum: Quorum | None = None
        self._outcome: bool | None = False  # Of the present step's commit. None while it is awaited.
        self._discards = 0
        self._step_started: float | None = None  # Of a step that has yet to be booked.

    def __enter__(self) -> Self:
        if self._phase != "new":
            raise ConfigurationError("a Replica can be entered only once")
        self._phase = "open"
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        membership = self._membership
        self._phase = "closed"
        try:
            if self.stop_reason == "finished":
                departures.leave(membership, announced=True, finished=True)
            elif error is None:
                self._break_off()
            else:  # Nothing is saved: an exception may have come in the middle of an update.
                clean = isinstance(error, SystemExit) and not error.code
                departures.leave(membership, announced=clean and self._bow_out())
        finally:
            self._sync.close()
            membership.close()
            if membership.checkpoints is not None:
                membership.checkpoints.close(float("inf"))
            if self._owns_client:
                membership.client.close()
            if self._sigterm is not None:
                self._sigterm.stop()

    @property
    def replica_id(self) -> str:
        return self._membership.client.replica_id

    @property
    def step(self) -> int:
        """How many steps the state has behind it."""
        return self._sync.step

    @property
    def rank(self) -> int:
        """This replica's place among the members. It changes when they do, but never within a step."""
        return self._seated().replica_rank

    @property
    def world_size(self) -> int:
        """How many replicas train in this step."""
        return self._seated().replica_world_size

    @property
    def quorum_id(self) -> int:
        return self._seated().quorum_id

    def steps(self, total: int | None = None) -> Iterator[int]:
        """Join the job, and yield the number of each step to do, up to `total`.

        A step that was not committed comes again, and after a heal the number jumps. `stop_reason` says why it ended.
        """
        if self._phase != "open":
            raise ConfigurationError("call steps() inside `with Replica(...) as replica:`")
        if total is not None:
            require_integer("the number of steps", total, 0)
        return self._loop(None if total is None else operator.index(total))

    def commit(self, ok: bool = True) -> bool:
        """End the step. True: gradients are averaged, so apply them. False: the step comes again, for everyone.

        `ok=False` discards the step. A peer's failure gives False, and never an exception.
        """
        if self._outcome is not None:
            raise ConfigurationError("call commit() once in each step of steps()")
        ok = bool(ok)
        self._outcome = False
        self._outcome = self._sync.commit(ok)
        self._discards = 0 if ok else self._discards + 1
        if self._discards >= self._options.max_discards:
            raise ReplicaError(
                f"this replica has discarded step {self.step} {self._discards} times in a row, by commit(ok=False) or "
                "by not calling commit(); it gives up, so that the others can go on (see Options.max_discards)"
            )
        return self._outcome

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate. Their gradients are averaged with the step's last."""
        before, self._sync.accumulating = self._sync.accumulating, True
        try:
            yield
        finally:
            self._sync.accumulating = before

    def report_progress(self) -> None:
        """Call this now and then during long work of one replica's own, such as an evaluation, so that peers wait."""
        self._membership.link.advance()

    def _attach(self, sampler: DataPosition) -> None:
        if self._sampler is not None or self._quorum is not None:
            raise ConfigurationError("a Replica takes one ElasticSampler, which must be made before steps() begins")
        self._sampler = self._state.parts["sampler"] = sampler

    def _seated(self) -> Quorum:
        if self._quorum is None:
            raise ConfigurationError("the replica has no place in the job until steps() has yielded")
        return self._quorum

    def _loop(self, total: int | None) -> Iterator[int]:
        self._book_step()  # An earlier loop may have been left in it.
        self.stop_reason = None
        self._membership.open(self._settings)
        self._take_sigterm()
        try:
            while self._prepare(total):
                weight = self._sampler._weight() if self._sampler else 1 / self.world_size
                self._sync.begin_step(weight, last=total is not None and self.step + 1 >= total)
                self._outcome, self._step_started = None, time.monotonic()
                yield self.step
                self._book_step()
        except JobFinishedError as error:
            logger.warning("%s", error)
            departures.leave(self._membership, announced=True)
            self.stop_reason = "already_finished"
        except Stopped as stopped:
            # Whether anybody else still holds this state cannot be known without a quorum.
            self._depart(Departure(stopped.why, announced=False, saves=self._quorum is not None))

    def _book_step(self) -> None:
        """The script is through with a step. This happens once, however the script left it."""
        started, self._step_started = self._step_started, None
        if started is None:
            return
        if self._outcome is None:
            self.commit(ok=False)
        if not self._outcome:
            self._membership.link.add(redone_steps=1)
            return
        if self._sampler is not None:
            self._sampler._advance()
        self._membership.link.add(committed_s=time.monotonic() - started)
        self._save_due = self._save_due or self.step % self._checkpoint_every == 0

    def _end_step(self, total: int | None) -> int | None:
        """The step at which the script stops, as far as that is known."""
        return self.step if self._sampler is not None and self._sampler._exhausted() else total

    def _prepare(self, total: int | None) -> bool:
        """Do all that comes between two steps. False once there are no more."""
        membership, sync = self._membership, self._sync
        while True:
            end = self._end_step(total)
            target = None if end is None else sync.commits_for(end)
            done = target is not None and membership.step >= target
            if sync.all_save:
                departures.save_together(sync)
            if sync.departure is not None and not done:
                self._depart(sync.departure)
                return False
            if membership.needs_quorum or done:
                sync.departure = None
                self._quorum = membership.establish(target, sync.fingerprint)
                end = self._end_step(total)  # A heal may have brought the end of the data.
                if end is not None and membership.step >= sync.commits_for(end):
                    if end != total and not self._quorum.closing:
                        continue  # Not all knew of it when they asked.
                    self._close_down(self._quorum)
                    return False
            if not sync.settle(end):
                self._save_if_due()
                return True

    def _close_down(self, quorum: Quorum) -> None:
        """This replica has reached its last step. If all have, it keeps its seat, in case the script asks for more."""
        self._sync.finish()
        if quorum.closing:
            departures.save_together(self._sync)
            self._membership.needs_quorum = True
        else:
            self._leave_early()
        self.stop_reason = "finished"

    def _break_off(self) -> None:
        """The script has left its loop. What the last step has made due is still done."""
        membership, sync = self._membership, self._sync
        if self._outcome is not None:
            self._book_step()
        if sync.all_save:
            departures.save_together(sync)
        if sync.departure is not None:
            self._depart(sync.departure)
            return
        if membership.seat is not None:
            self._save_if_due()
        self._leave_early()

    def _leave_early(self) -> None:
        announced = self._bow_out()
        if self._sync.all_save:
            departures.save_together(self._sync)
        departures.leave(self._membership, announced=announced)

    def _bow_out(self) -> bool:
        return departures.bow_out(self._sync, discard=self._sampler is not None)

    def _depart(self, departure: Departure) -> None:
        membership = self._membership
        self._sync.departure = None
        if departure.saves and membership.healer.whole and membership.checkpoints is not None:
            with membership.link.busy():
                membership.healer.save_now(self.step)
        departures.leave(membership, announced=departure.announced)
        self.stop_reason = "drained" if departure.why == DRAINED else "preempted"
        logger.warning("replica %s was %s, and has left at step %d", self.replica_id, self.stop_reason, self.step)

    def _save_if_due(self) -> None:
        checkpoints = self._membership.checkpoints
        if self._save_due:
            self._save_due = (
                checkpoints is not None
                and self.rank == 0
                and not checkpoints.save_in_background(self._membership.healer.position(self.step))
            )

    def _take_sigterm(self) -> None:
        wanted = self._options.handle_sigterm and self._sigterm is None
        if wanted and threading.current_thread() is threading.main_thread():
            self._sigterm = SigtermWatch(self._membership.link.request_stop)
            self._sigterm.start()
