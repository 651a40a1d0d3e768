"""The replica as its source of data sees it: `Consumer` in data/source.py says what each member is for."""

import contextlib
from collections.abc import Iterator

from lighthouse_client.training.driver.driver import Driver
from lighthouse_client.training.state.tensors import is_dtensor, is_fully_sharded
from lighthouse_client.training.sync.weighing import Share


class DriverAsConsumer:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._context = driver, driver.context

    @property
    def rank(self) -> int:
        return self._driver.deal.rank

    @property
    def world_size(self) -> int:
        return self._driver.deal.size

    @property
    def step(self) -> int:
        return self._context.position.step

    @property
    def seed(self) -> int:
        return self._context.position.seed

    @property
    def local_steps(self) -> bool:
        return not self._driver.trainer.config.algorithm.commits_every_step

    @property
    def is_audit(self) -> bool:
        return self._driver.stepping.is_audit

    @property
    def split(self) -> tuple[int, int]:
        """Where the ranks may work on one batch together, as under tensor parallelism, all get the same."""
        ranks = self._context.ranks
        averaged = self._context.sync.ddp.ranks == ranks.size or self._is_only_fully_sharded()
        return (ranks.rank, ranks.size) if averaged else (0, 1)

    def weigh(self, count: int, unit: int, extra: int) -> None:
        self._context.sync.weighing.deal(Share(count, unit, extra=extra, are_batches=True))

    @contextlib.contextmanager
    def one_pass(self, *, last: bool, counts: bool = True) -> Iterator[None]:
        sync = self._context.sync
        sync.weighing.pass_counts = counts
        try:
            with contextlib.nullcontext() if last else sync.no_sync():
                yield
        finally:
            sync.weighing.pass_counts = None

    def loading(self) -> contextlib.AbstractContextManager[None]:
        return self._driver.dealing.loading()

    def sum_gradients(self) -> bool:
        return self._driver.pool()

    def report_progress(self) -> None:
        self._context.link.report_progress()

    def _is_only_fully_sharded(self) -> bool:
        """By FSDP2 or HSDP over all ranks. With tensor parallelism too, a mesh's first dimension is the sharded one."""
        state = self._context.state
        layouts = [(each.device_mesh, each.placements) for each in state.parameters if is_dtensor(each)]  # type: ignore[attr-defined]
        return any(is_fully_sharded(module) for module in state.model.modules()) and all(
            mesh.size() == self._context.ranks.size and all(each.is_replicate() for each in placements[:-1])
            for mesh, placements in layouts
        )
