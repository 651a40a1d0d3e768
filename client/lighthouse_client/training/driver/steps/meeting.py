"""How the members of LocalSGD or DiLoCo come together for a sync.

A call is a key in the group's rendezvous store, for which a thread of each replica waits. It is only a hint to come
early: what is synced, and at which step, is agreed in the group.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from lighthouse_client.protocol import actions, events
from lighthouse_client.training.collectives.group import Group
from lighthouse_client.training.collectives.rendezvous import RendezvousClient
from lighthouse_client.training.driver.context import Context
from lighthouse_client.training.driver.seating import Seating, attempt, giving_up_after
from lighthouse_client.training.errors import PeerError

_LISTEN_S = 0.5  # After so long, the thread looks whether it should wait for a later sync's call.


class _Calls:
    """Those of one group. Its threads end with the group."""

    def __init__(self, group: Group, quorum_id: int) -> None:
        self.group = group
        self.heard = 0
        """The number of the last sync that was called, counted from 1."""
        self.hand_in_deadline: float | None = None
        self._prefix = f"{quorum_id}/call"

    def listen(self, commits: Callable[[], int]) -> None:
        def wait(store: RendezvousClient) -> None:
            while True:
                number = max(self.heard, commits()) + 1
                if store.wait(f"{self._prefix}/{number}", _LISTEN_S) is not None:
                    self.heard = number

        self._in_background(wait)

    def make(self, number: int) -> None:
        self._in_background(lambda store: store.set(f"{self._prefix}/{number}", b""))

    def _in_background(self, work: Callable[[RendezvousClient], None]) -> None:
        def run() -> None:
            store = RendezvousClient(self.group.store)
            with contextlib.suppress(PeerError), contextlib.closing(store), self.group.on_abort(store.abort):
                work(store)

        if self.group.size > 1 and self.group.failure is None:
            threading.Thread(target=run, name="lighthouse-calls", daemon=True).start()


class Meetings:
    def __init__(self, context: Context, seating: Seating, hand_in_s: float) -> None:
        self._hand_in_s = hand_in_s
        self._context = context
        self._seating = seating
        self._known: _Calls | None = None
        self._attended: Callable[[], object] | None = None

    @property
    def called(self) -> int:
        """Only rank 0 listens, and its word goes for all ranks."""
        return self._calls.heard

    @property
    def _calls(self) -> _Calls:
        if self._known is None or self._known.group is not self._seating.group:
            self._known = _Calls(self._seating.group, self._seating.quorum.quorum_id)
            if self._context.ranks.rank == 0:
                self._known.listen(lambda: self._context.position.commits)
        return self._known

    def call(self, action: actions.Call) -> None:
        # A member that has run out of samples is early only because its steps are empty.
        if self._context.ranks.rank == 0 and (action.leaving or self._context.sync.weighing.share.samples):
            self._calls.make(self._context.position.commits + 1)

    def meet(self, action: actions.Meet) -> events.Event:
        context, seating = self._context, self._seating
        # A member that is catching up waits here for all the others' steps, which is no sign that they hang.
        waiting = context.link.resting() if action.catching_up else context.link.blocked()
        stoppable = context.link.receiving() if action.catching_up else contextlib.nullcontext()
        with self.within_grace(action.leaving), waiting, stoppable:
            rows, failure = attempt(seating.channel.gather([action.step, False]))
            if context.ranks.any(rows is None)[0] or rows is None:
                return seating.failed(failure)
        return events.Met(max(step for step, _ in rows), scheduled=any(on_schedule for _, on_schedule in rows))

    def attend_in_passing(self) -> None:
        """A member that is on schedule knows the meeting's outcome, so it does not wait for it."""
        self._attended = self._seating.channel.gather([self._context.position.step, True])

    def end(self, outcome: events.Event) -> None:
        """The sync is over. A group holds on to an operation until somebody has waited for it."""
        attended, self._attended = self._attended, None
        if attended is not None and not isinstance(outcome, events.Failed):
            attempt(attended)

    @contextlib.contextmanager
    def within_grace(self, leaving: bool) -> Iterator[None]:
        """All waits of a member that is `leaving` share one deadline."""
        if not leaving:
            yield
            return
        calls, limit_s = self._calls, self._hand_in_s
        calls.hand_in_deadline = calls.hand_in_deadline or time.monotonic() + limit_s
        why = f"this replica is leaving, and could not hand in its work within hand_in_s ({limit_s:g} s)"
        with giving_up_after(calls.hand_in_deadline - time.monotonic(), lambda: calls.group.abort(why)):
            yield
