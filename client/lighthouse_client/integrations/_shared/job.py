"""A `Replica` under a framework's own loop.

To the framework, the job is one process that accumulates a step's batches, and a heal is a resume from a checkpoint.
Its loop goes through the step's *slots*, one for each batch that it would accumulate. This member's passes run in the
slots of their batches. The last slot also deals with every failure, and commits, so no step comes twice.

    with job:
        job.join()
        while not job.is_over:
            with contextlib.suppress(Moved):
                for epoch in range(job.epoch, epochs):
                    while slots := job.begin_step(epoch):
                        for slot in range(slots):
                            for one in job.passes(slot, work):
                                with job.in_pass(one):
                                    (loss_of(one.batch) * one.share).backward()
                        job.end_step()
                        update()
                job.finish()
"""

import contextlib
import math
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch.distributed.fsdp import FSDPModule
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from lighthouse_client import ConfigurationError
from lighthouse_client.connection import logger
from lighthouse_client.integrations._shared.arguments import folder_of_job, for_replica
from lighthouse_client.integrations._shared.batches import Batches, Draws, Pass
from lighthouse_client.integrations._shared.logs.files import FILES
from lighthouse_client.integrations._shared.logs.standing import Standing
from lighthouse_client.integrations._shared.probes import Probes
from lighthouse_client.integrations._shared.script.attributes import Attributes
from lighthouse_client.integrations._shared.script.feeding import Feeding
from lighthouse_client.integrations._shared.script.keeper import Keeper
from lighthouse_client.integrations._shared.script.places import Places
from lighthouse_client.integrations._shared.sharing import Sharing
from lighthouse_client.integrations._shared.work import Work
from lighthouse_client.integrations._shared.writer import Writer
from lighthouse_client.training import Replica, StateError, Stopped
from lighthouse_client.training.data.ledger import Ledger

FORMAT_VERSION = 2
_EPOCHS, _RANKS, _FIRSTS = "members' epochs", "members' ranks", "first member's ranks"


class Moved(BaseException):
    """The framework's loop is not where the job is, after a heal or at the job's end. It must be entered again.

    It is no Exception, so that a script which guards its training step does not swallow it.
    """


class Start(NamedTuple):
    """Where the framework's own checkpoint is. `batch` is how many batches of the epoch are done."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    goes_back: bool = True
    """The script has named this checkpoint, so it comes before the job's own saves, once in each launch."""


class Job:
    """`arguments` are the user's, and `state` is the framework's. `loader` is a plain one, of the whole data.

    `state` may be captured within a step, and must then describe the step's beginning. Its entries whose names begin
    with "_" are not compared among members, and those in `added` may be missing from a save.
    `follow` does the framework's update for a newcomer that is catching up. Without it, the others wait for each heal.
    `accumulation` names the framework's setting that gives a step more batches.
    `tells_epoch`: the plain script calls the dataset's `set_epoch`. `held_out`: the loaders or datasets of evaluations.
    `released_place()` gives the epoch and the batch of a save of release 0.1.0, if its epochs were not the data's.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        state: Mapping[str, Any],
        loader: DataLoader[Any],
        arguments: Mapping[str, Any],
        *,
        places: Places,
        directory: str,
        batches_per_step: int,
        config: Mapping[str, Any] | None = None,
        accumulation: str,
        follow: Callable[[], object] | None = None,
        on_writer: Callable[[bool], None] = lambda is_writer: None,
        start: Start | None = None,
        steps: int | None = None,
        epochs: int | None = None,
        batches_per_epoch: int | None = None,
        count: Callable[[Any], Any] | None = None,
        added: Collection[str] = (),
        draws: Draws | None = None,
        tells_epoch: bool = True,
        held_out: Mapping[str, Any] | None = None,
        released_place: Callable[[], tuple[int, int] | None] = lambda: None,
    ) -> None:
        step, self.epoch, self.batch, goes_back = start or Start(goes_back=False)
        """Of the present step, and from its commit on, of the next."""
        self.size = 0
        """The present step's number of batches."""
        self.is_over = False
        """The job has finished, and the model holds its result."""
        self.released: dict[str, Any] | None = None
        """This entry of a save that release 0.1.0 wrote, if the job has just resumed from one."""
        self._per_step, self._follow, self._on_writer = batches_per_step, follow, on_writer
        self._advice = "" if arguments.get("global_batch_size") else f", and {accumulation} as many times larger"
        self._first_step, self._steps, self._epochs, self._slots = step, steps, epochs, 0
        self._is_open = False  # A step has begun, and has not been committed.
        self._is_committing = self._has_moved = self._has_advised = False
        self._is_whole = True  # False from a commit until the framework is through with that step.
        self._sharded = [each for each in model.modules() if isinstance(each, FSDPModule)]
        reshard(self._sharded)
        self._loader, self._held_out = loader, held_out or {}
        self._is_per_replica = bool(arguments.get("per_replica_state"))
        self._updaters = _updaters_in([optimizer, state, arguments.get("state")])
        self.script = self._keeper_of(places)
        self._attributes = Attributes(self.script)
        self.catch_up_on_variables = self._attributes.catch_up
        self._has_led = False  # Since the last commit. A newcomer may have become the writer.
        self._stack = contextlib.ExitStack()
        self._is_fresh = False  # The step has had no pass.
        state, added = {**state, "_script": self._attributes}, {*added, "_script"}
        folder = folder_of_job(arguments, directory)
        arguments = for_replica(arguments, folder, config or {})
        if goes_back and arguments.get("resume") is None:
            arguments["resume"] = "never"
        # The user's own dict, since a heal replaces the plain values in it.
        self.state = {} if arguments.get("state") is None else arguments["state"]
        self.state.update({f"{name}@framework": value for name, value in {**state, "epoch": self}.items()})
        arguments |= {"state": self.state, "update": follow and self._update, "first_step": step}
        self.replica = Replica(model, optimizer, **arguments)
        self.replica._context.state.optional = {f"{name}@framework" for name in added}
        first = Ledger(self.epoch, self.batch)
        self._batches = Batches(
            self.replica, loader, batches_per_step, epochs, batches_per_epoch, count, first, draws, tells_epoch
        )
        self.ranks, self.has_pass = self._batches.ranks, self._batches.has_pass_by
        self.load_all_batches, self.batch_at = self._batches.load_all, self._batches.batch_at
        self._optimizers = list(self.replica._context.state.optimizers().values())
        for each in self.replica._context.state.schedulers().values():
            # Or the recipe of a script that loads the framework's checkpoint would hold the rate that has been lowered.
            for group in each.optimizer.param_groups if isinstance(each, ReduceLROnPlateau) else ():
                group.setdefault("initial_lr", group["lr"])
        self._batches.released_place = released_place
        self._passes = self._batches.passes()
        self._writer = Writer(self.replica, self._change_writer, Path(f"{folder}.last-line"))
        self.reporting_progress = self._writer.reporting_progress
        self.sharing, self.probes = Sharing(self.replica), Probes(self.replica, self._batches)
        self._folder, self._standing = folder, Standing(self.replica, self._writer, self.sharing, lambda: self.script)

    def __enter__(self) -> Self:
        self._stack.enter_context(self.replica)
        self._stack.enter_context(self.replica._context.sync.ddp.keeping_versions())
        self._stack.enter_context(FILES.noticing(self._folder))
        self._stack.push(self._leave)
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @property
    def reduced(self) -> Mapping[str, Any]:
        """The last commit's sums."""
        return self.replica.reduced

    @property
    def is_writer(self) -> bool:
        """This replica writes the logs and the framework's checkpoints. That may change in any step."""
        return self._writer.is_this

    @property
    def is_next_writer(self) -> bool:
        deal = self.replica._driver.stepping.deal
        return deal is not None and deal.rank == 1 and not self.is_writer

    @property
    def count(self) -> float | None:
        """During a pass: the total of `count` over all batches of the step."""
        return self._batches.total

    @property
    def has_followers(self) -> bool:
        """During a step: a newcomer is catching up."""
        return (seat := self.replica._driver.trainer.seat) is not None and seat.has_followers

    @property
    def devices(self) -> int:
        """How many processes divide the present step."""
        return self.replica._deal().size * self.ranks

    def look_after(self, places: Places) -> None:
        """Before `join`, in place of those that the job was made with."""
        self.script = self._keeper_of(places)
        self._attributes.begin(self.script)

    def join(self) -> None:
        FILES.join(self._standing, self.script.places)
        self._next_step()
        is_late = self.replica.step != self._first_step
        FILES.end_aside(keeps=self.is_writer and not is_late, is_late=is_late)
        FILES.settle()
        FILES.look()

    def open_step(self, epoch: int) -> None:
        """It reads no data yet. A later epoch than the job's ends the job's."""
        if epoch > self.epoch:
            self._batches.leave_epochs_before(epoch)
        if epoch > self.epoch or not self._is_open:
            self._next_step()
            if self._has_moved or self.is_over or self.epoch != epoch:
                raise Moved

    def begin_step(self, epoch: int) -> int:
        """Returns the step's number of slots, or 0 if `epoch` is over."""
        if epoch < self.epoch:
            return 0
        self.open_step(epoch)
        self._is_fresh, self.script.is_divided = True, False
        self._begin()
        self._slots = max(math.ceil(self.size / self._batches.ranks), 1)
        return self._slots

    def passes(self, slot: int, work: Work) -> Generator[Pass, None, None]:
        """This member's that are due. After the last slot's, the parameters hold the job's gradients."""
        yield from self.checks(work)
        if slot < self._slots - 1:
            while self._batches.has_pass_by(slot):
                yield next(self._passes)
            return
        while self._is_open:
            yield from self._attempt(work)

    def checks(self, work: Work) -> Generator[Pass, None, None]:
        """The first of `passes`, which are thrown away: an audit's, and those that try what a pass leaves behind."""
        is_fresh, self._is_fresh, context = self._is_fresh, False, self.replica._context
        if is_fresh:  # What the hooks at the step's beginning have done must outlast passes that are thrown away.
            context.sync.buffers.remember()
            self.script.begin_step(is_last=self._is_last_step())
            self._feeding.begin_step(self.replica.step, is_within_epoch=self.batch > 0)
            if self.script.reads_all:
                FILES.find(self.script.places)
            FILES.look()
        while self._batches.is_audit:
            yield from self._attempt(work)
        if is_fresh and self.devices > 1:
            yield from self.probes.due(self.script, self._slots, is_alone=self.devices == self.ranks)

    def in_pass(self, one: Pass, *, is_late: bool = False) -> contextlib.AbstractContextManager[None]:
        """Around the script's code. `is_late`: the hooks of later batches have run already."""
        is_kept = one.counts and not one.is_audit
        if is_kept and one.is_last and self.devices > self.ranks and not self.replica._context.ranks.rank:
            self._report(one, **self.script.lead.report(has_led=self._has_led))
        report = (lambda left: self._report(one, left=left)) if is_kept else None
        return self.script.in_pass(report, is_late=is_late and is_kept)

    def note_loss(self, loss: torch.Tensor) -> None:
        """Of each backward pass, before it is weighed."""
        self.script.traces.note_loss(loss)

    def end_step(self, after_batch: Callable[[int, list[Any]], None] = lambda place, reports: None) -> list[Any]:
        """After the commit, it sets what each batch has left in the script's state, in turn. Returns `reports()`."""
        reports = self._batches.reports.read()
        trees = [each.get("tree") for each in reports]
        self.script.end_step()
        is_first_rank = not self.replica._context.ranks.rank
        self.script.lead.follow(reports if is_first_rank else [], is_writer=self._has_led)
        self._has_led = self._leads
        for place, report in enumerate(reports):
            self.script.traces.set(report.get("left", []))
            after_batch(place, trees)
        self.script.traces.conclude(min(self.size, int(self.reduced[_RANKS])))
        return trees

    def report(self, one: Pass, tree: object) -> None:
        """During a pass. After the commit, `reports()` gives these trees of all the step's batches, on every rank."""
        if one.counts and not one.is_audit:
            groups = self._groups() if self.has_followers and not one.number else []
            rates = [
                {name: each for name, each in group.items() if isinstance(each, float | tuple)} for group in groups
            ]
            self._report(one, tree=tree, rates=rates)

    def reports(self) -> list[Any]:
        return [each.get("tree") for each in self._batches.reports.read()]

    def end_unfinished_step(self, batches: int, after_batch: Callable[[int, Any], None]) -> int:
        """As `end_step`, for the first batches of a step that will have no commit.

        Returns how many are missing, since their members have not called this too.
        """
        own = {at: (each.get("left", []), each.get("tree")) for at, each in self._batches.reports.own.items()}
        reports = {at: each for at, each in self.sharing.union(own).items() if at < batches}
        self.script.end_step()
        for place, (left, tree) in sorted(reports.items()):
            self.script.traces.set(left)
            after_batch(place, tree)
        self.script.traces.forget_step()
        return batches - len(reports)

    def finish(self) -> None:
        """The framework has no more steps to do."""
        # A job that ends by itself can be given more steps later.
        by_itself = self.replica.step == self._steps or (self._epochs is not None and self.epoch >= self._epochs)
        if not (by_itself or self.is_over):
            self.replica.finish()
        while not self.is_over:
            self._next_step()
            if self._has_moved:
                raise Moved

    def write(self, action: Callable[[], object]) -> bool:
        """Have the writer do this. If it is lost before the next commit, the next writer does it.

        Returns whether it was done here. A disk that fails is an event in the job's history, and no error.
        """
        return self._writer.write(action)

    def log(self, action: Callable[[], object]) -> None:
        """As `write`, for what must not be done twice. Every member calls it."""
        self._writer.append(action)

    def state_dict(self) -> dict[str, Any]:
        if not self._is_whole:  # Only the save that follows an exception comes at such a time.
            raise StateError("the framework was in the middle of its work between two steps")
        return {"format": FORMAT_VERSION}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT_VERSION:
            raise StateError(f"the framework's state has format {state['format']}: use a newer client")
        self.released, self._has_moved = state if state["format"] == 1 else None, True
        self._standing.has_committed = False
        self._writer.forget()

    @property
    def _leads(self) -> bool:
        """This is the writer's first rank."""
        return self.is_writer and not self.replica._context.ranks.rank

    def _keeper_of(self, places: Places) -> Keeper:
        places.reader.pass_over(self._updaters)
        self._feeding = Feeding(places, self._loader, self._held_out)
        return Keeper(places, is_per_replica=self._is_per_replica)

    def _leave(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._passes.close()
        self.sharing.close()
        if error is None or isinstance(error, Stopped):
            self.script.traces.finish()

    def _is_last_step(self) -> bool:
        return self.replica.step + 1 == self._steps or self._batches.place(after_the_step=True)[0] == self._epochs

    def _change_writer(self, is_writer: bool) -> None:
        self._has_led |= self._leads
        if self._leads and not self.replica.stop_reason:
            self.script.lead.take_over(has_trained=self.replica.step > 0)
        self._on_writer(is_writer)

    def _next_step(self) -> None:
        self._passes.close()
        reshard(self._sharded)
        self._is_whole, self._has_moved = True, False
        with self._standing.between_steps():
            self._is_open = self.replica.next_step(self._steps) is not None
        self.is_over = not self._is_open
        self.epoch, self.batch = self._batches.place(after_the_step=False)
        self._writer.follow_members()

    def _begin(self) -> None:
        self._attributes.check()
        self.script.is_divided |= self.devices > 1
        self.size, self._passes = self._batches.begin(), self._batches.passes()
        if self._per_step < self.devices and self._leads and not self._has_advised:
            self._has_advised = True
            logger.warning(
                "a step has %d batches for %d devices, so some stand idle. To put all to work, make the batch size %d "
                "times smaller%s",
                *(self._per_step, self.devices, self.devices // math.gcd(self._per_step, self.devices), self._advice),
            )

    def _attempt(self, work: Work) -> Generator[Pass, None, None]:
        """The passes that are left, and the commit. If that fails, the step has begun again."""
        replica, place = self.replica, (self.epoch, self.batch)
        yield from self._passes
        self.script.traces.readings.before_commit()
        sums = {**work.sums(), **self._batches.count_next_step(), _EPOCHS: self.epoch, _RANKS: 1}
        sums[_FIRSTS] = int(replica._deal().rank == 0)
        self._is_committing = True
        try:
            committed = replica.commit(sums=sums)
        finally:
            self._is_committing = False
        if committed:
            self._conclude()
            return
        work.start_again()
        self._next_step()
        if self._has_moved or self.is_over or (self.epoch, self.batch) != place:
            raise Moved
        self._begin()

    def _conclude(self) -> None:
        self._is_open = self._is_whole = False
        if self.replica.reduced[_EPOCHS] != self.epoch * self.replica.reduced[_RANKS]:
            raise ConfigurationError("some replicas have ended an epoch early and others have not: decide alike on all")
        self._batches.hear_counts(self.replica.reduced)
        self.epoch, self.batch = self._batches.place(after_the_step=True)
        # A first member that has raised takes part in the commit with nothing, and has not done the step's writes.
        self._writer.follow_members(first=0 if self.replica.reduced[_FIRSTS] else 1)
        self._writer.forget()
        self._standing.has_committed = True
        FILES.settle()
        reshard(self._sharded)

    def _update(self) -> None:
        """With reports, a newcomer needs to run no scheduler."""
        if self._follow is not None and not self._is_committing:
            for report in self._batches.reports.read()[:1]:
                for group, settings in zip(self._groups(), report.get("rates", ()), strict=False):
                    group.update(settings)
            self._follow()

    def _report(self, one: Pass, **parts: object) -> None:
        if parts:
            self._batches.reports.own.setdefault(one.number, {}).update(parts)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]


def _updaters_in(state: Any) -> list[Any]:
    """Optimizers and schedulers, with those that a scheduler wraps or chains, which a script may name too."""
    if isinstance(state, Mapping | list | tuple):
        items = state.values() if isinstance(state, Mapping) else state
        return [each for item in items for each in _updaters_in(item)]
    if hasattr(type(state), "get_last_lr"):
        return [state, *_updaters_in([vars(state).get(name) for name in ("scheduler", "_schedulers")])]
    return [state] * isinstance(state, torch.optim.Optimizer)


def reshard(modules: Iterable[torch.nn.Module]) -> None:
    """After a forward pass with no backward pass, FSDP2 shows whole weights, which no heal or update reaches."""
    for module in modules:
        if isinstance(module, FSDPModule):
            module.reshard()
