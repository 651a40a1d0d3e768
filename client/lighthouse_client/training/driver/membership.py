"""Getting a seat: asking for a quorum, making its group, healing, and checking that all are level.

Invariants:
- All ranks of a replica hold the same quorum, and take every branch here together.
- A group that has failed is never used again, and the next request says so, which gets a new quorum id.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from lighthouse_client.client import LighthouseClient
from lighthouse_client.connection import logger, pause_s
from lighthouse_client.errors import JobFinishedError
from lighthouse_client.messages import JobSettings, Quorum
from lighthouse_client.net.address import advertised_host
from lighthouse_client.protocol.lineage import Lineage
from lighthouse_client.training.checkpoints.saves import Checkpoint, Checkpoints
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.ranks import Ranks
from lighthouse_client.training.collectives.rendezvous import RendezvousServer
from lighthouse_client.training.driver.healing import Healer
from lighthouse_client.training.driver.link import Link, first_contact
from lighthouse_client.training.errors import PeerError, StateError
from lighthouse_client.training.options import Options
from lighthouse_client.training.state.training_state import TrainingState
from lighthouse_client.training.sync import digests
from lighthouse_client.training.transport import ProcessGroupTransport

_MAX_FUTILE_HEALS = 3


class Stopped(Exception):
    """The replica gave up asking for a quorum, for one of the reasons in `link`."""

    def __init__(self, why: int) -> None:
        self.why = why


class _AskAgain(Exception):
    """The replica now has something else to offer."""


class Membership:
    def __init__(self, client: LighthouseClient, state: TrainingState, options: Options, checkpoint_dir: Any) -> None:
        self.client = client
        self.state = state
        self.options = options
        self.ranks = Ranks(options.group)
        self.link = Link(client, self.ranks)
        self.lineage = state.parts["lineage"] = Lineage()
        self.checkpoints = None
        if checkpoint_dir is not None:
            self.checkpoints = Checkpoints(checkpoint_dir, options.keep_checkpoints, state, self.ranks)
        transport = options.transport or ProcessGroupTransport()
        self.healer = Healer(state, self.lineage, self.link, self.ranks, transport, self.checkpoints)
        self.seat: tuple[Quorum, Group] | None = None
        self.needs_quorum = True
        self.diverged = False
        self.failures = 0  # In a row, without a commit between them.
        self._failed = False
        self._host = ""
        self._server: RendezvousServer | None = None

    @property
    def step(self) -> int:
        """The number of commits, which is the step that the lighthouse knows."""
        return self.lineage.state_id[1]

    def open(self, settings: JobSettings) -> None:
        if self._server is not None:
            return
        if self.ranks.rank == 0:
            self.link.min_replicas = first_contact(self.client, settings, self.options)
        self._host = advertised_host(self.options.advertise_address, self.client.url)
        self._server = RendezvousServer(self._host)
        self.healer.transport.open(self._host)
        self.ranks.connect(self._server.address, self._host, self.state.device)

    def close(self) -> None:
        self.give_up_seat()
        self.ranks.close()
        if self._server is not None:
            self.healer.transport.close()
            self._server.close()

    def give_up_seat(self) -> None:
        if self.seat is not None:
            self.seat[1].close()
        self.seat, self.needs_quorum, self._failed = None, True, False

    def establish(self, target: int | None, fingerprint: Callable[[], tuple[int, int]]) -> Quorum:
        """Return once this replica is level with the other members of a quorum.

        `fingerprint` gives digests of the weights and of the layout. Raises Stopped and JobFinishedError.
        """
        futile_heals = 0
        while True:
            if self.failures > 2:  # Something is lastingly wrong, and asking at full speed would not mend it.
                time.sleep(pause_s(self.failures - 2))
            quorum = self._ask(target)
            try:
                if self._take_seat(quorum, fingerprint):
                    self.needs_quorum = False
                    return quorum
            except PeerError as error:
                self.fail(str(error))
                continue
            futile_heals += quorum.heal and self.diverged
            if futile_heals >= _MAX_FUTILE_HEALS:
                raise StateError(
                    "this replica still differs from its peers after healing. All replicas of a job need the same "
                    "model, sync schedule and options, and every parameter must be in the model's state_dict()"
                )

    def fail(self, why: str) -> None:
        """Retire the group."""
        if self.seat is not None:
            quorum, group = self.seat
            group.abort(why)
            if self.ranks.rank == 0:
                logger.warning("quorum %d broke at step %d: %s", quorum.quorum_id, self.step, why)
        self.failures += 1
        self._failed = self.needs_quorum = True

    def commit(self) -> None:
        assert self.seat is not None
        first = self.lineage.state_id[0] != self.seat[0].quorum_id
        self.lineage.commit(self.seat[0].quorum_id)
        self.link.state_id, self.failures = self.lineage.state_id, 0
        if first:  # Until the lighthouse hears of it, an abandoned history could still pass for the newest.
            self.link.poke()

    def note_mismatch(self, odd: bool, heal: bool) -> None:
        self.diverged = odd and heal
        self.needs_quorum = self.needs_quorum or heal
        if odd:
            self.link.add(digest_mismatches=1)
        if self.ranks.rank == 0:
            logger.error(
                "the replicas' parameters differ at step %d, and this replica's are %s%s. Something that affects the "
                "weights is not the same everywhere: is it missing from `state`?",
                self.step,
                "among the odd ones" if odd else "like most others'",
                "; it will heal" if self.diverged else "",
            )

    def _ask(self, target: int | None) -> Quorum:
        metadata = self.ranks.gather(self.healer.transport.metadata())
        assert self._server is not None
        if self.ranks.rank > 0:
            self.link.start(self._server)
        answer = self.ranks.broadcast(self._lead(target, metadata) if self.ranks.rank == 0 else None)
        if "stop" in answer:
            raise Stopped(answer["stop"])
        if "finished" in answer:
            raise JobFinishedError(answer["finished"], "finished", 410)
        self.healer.claim = answer["claim"] and Checkpoint(*answer["claim"])
        return Quorum.from_json(answer["quorum"])

    def _lead(self, target: int | None, metadata: list[str]) -> dict[str, Any]:
        """Rank 0's call, with its outcome in a form that the other ranks can be told."""
        assert self._server is not None
        healer, link = self.healer, self.link
        while True:
            link.check()
            if link.stop and (self._failed or self.seat is None):
                return {"stop": link.stop}
            if self.seat is None or healer.claim is not None or not healer.whole:
                healer.claim = healer.better_on_disk()
            healer.publish()
            link.start(self._server)
            try:
                quorum = self.client.quorum(
                    link.state_id[1],
                    timeout_s=self.options.quorum_timeout_s,
                    on_wait=self._on_wait,
                    committed_quorum_id=link.state_id[0],
                    has_state=link.has_state,
                    # A copy in memory is to be preferred to an equal one on disk, and one reader to many.
                    diverged=self.diverged or healer.claim is not None,
                    target_step=target,
                    commit_failures=max(self.failures, 1) if self._failed else 0,
                    heal_failures=healer.failures,
                    group_size=self.ranks.size,
                    store_address=self._server.address,
                    checkpoint_metadata=metadata,
                    init_sync=self.options.init_sync,
                )
            except _AskAgain:
                continue
            except Stopped as stopped:
                return {"stop": stopped.why}
            except JobFinishedError as error:
                return {"finished": str(error)}
            return {"quorum": dataclasses.asdict(quorum), "claim": healer.claim and dataclasses.astuple(healer.claim)}

    def _on_wait(self, code: str, detail: str) -> None:
        self.link.check()
        if self.link.stop:
            raise Stopped(self.link.stop)
        healer = self.healer
        if code == "state_void" and healer.claim is not None and self.checkpoints is not None:
            self.checkpoints.disregard_up_to(healer.claim)
        if (
            code in ("state_void", "would_lose_progress", "no_state")
            and (best := healer.better_on_disk()) != healer.claim
        ):
            healer.claim = best
            raise _AskAgain

    def _take_seat(self, quorum: Quorum, fingerprint: Callable[[], tuple[int, int]]) -> bool:
        """False if the members turn out to differ, and so must ask again. Raises PeerError."""
        old, rank = self.seat, self.ranks.rank
        kept = old is not None and old[0].quorum_id == quorum.quorum_id
        if old is not None and kept:
            group = old[1]
        else:
            place = (quorum.replica_rank, quorum.replica_world_size)
            name = f"{quorum.quorum_id}/{rank}"
            address, device = quorum.ranks[rank].store_address, self.state.device
            group = Group(address, name, *place, host=self._host, device=device, backend=self.options.backend)
        self.seat, self._failed = (quorum, group), False
        self.link.watch(quorum.quorum_id, group)
        if old is not None and not kept:
            old[1].close()
        level = quorum.max_world_size == quorum.replica_world_size and quorum.max_step > 0
        if kept and level and not quorum.closing and not self.diverged and self.healer.claim is None:
            return True

        with self.link.blocked():
            self.healer.align(quorum, group, (lambda: None) if kept else group.connect)
            self.diverged = False
            agreed = self._compare(quorum, group, fingerprint())
        if agreed and not kept and rank == 0:
            place = (quorum.replica_rank, quorum.replica_world_size)
            logger.info("in quorum %d as replica %d of %d, at step %d", quorum.quorum_id, *place, self.step)
        return agreed

    def _compare(self, quorum: Quorum, group: Group, fingerprint: tuple[int, int]) -> bool:
        verdict, failure = digests.Verdict(), None
        try:
            verdict = digests.Comparison(
                group, *fingerprint, digests.HEALED if quorum.heal else digests.TRUSTED
            ).verdict()
        except PeerError as error:
            failure = error
        failed, mismatch, odd, unusable = self.ranks.any(failure is not None, *dataclasses.astuple(verdict))
        if failed:
            raise failure or PeerError("another rank of this replica lost its peers")
        heal = mismatch and (unusable or self.options.heal_mismatch)
        if mismatch:
            self.note_mismatch(odd, heal)
        return not heal
