"""What the lighthouse's status says about this machine's replicas."""

import queue
import threading
import time
from dataclasses import dataclass
from typing import Any, Self

from lighthouse_client.client import LighthouseClient
from lighthouse_client.errors import AuthenticationError, LighthouseError
from lighthouse_client.launch.processes import announce

_EVICTED = ("hung", "dead")
_HOLDING_STATE = ("training", "waiting", "spare")


@dataclass(frozen=True)
class Snapshot:
    asked_at: float
    status: dict[str, Any] | None
    """None if the lighthouse gave none."""

    @property
    def reason(self) -> dict[str, str]:
        return self.status["reason"] if self.status else {"code": "", "detail": ""}

    def row(self, replica_id: str, started_at: float) -> dict[str, Any] | None:
        """The replica's entry, unless that is from before its last start."""
        for row in self.status["replicas"] if self.status else ():
            if row["replica_id"] == replica_id and self.asked_at - row["heartbeat_age_s"] > started_at:
                return dict(row)
        return None

    def eviction(self, replica_id: str, started_at: float, known: str | None) -> str | None:
        """Why the job has given up on a process that still runs. `known` is what the last snapshot said."""
        if self.status is None:
            return None
        rows = self.status["replicas"]
        if (row := self.row(replica_id, started_at)) is None:
            # A silent replica soon leaves the list. But so may one that has come back, if the list is cut.
            return known if len(rows) == sum(self.status["roles"].values()) else None
        # The only holder of the newest state may yet come back with it.
        replaceable = any(other["role"] in _HOLDING_STATE and other["step"] >= row["step"] for other in rows)
        return str(row["role"]) if row["role"] in _EVICTED and replaceable else None


class StatusWatch:
    """Asks in a thread of its own, so that a slow lighthouse delays no signal and no restart."""

    def __init__(self, client: LighthouseClient, every_s: float) -> None:
        self._client, self._every_s = client, every_s
        self._snapshots: queue.SimpleQueue[Snapshot] = queue.SimpleQueue()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._ask, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()

    def take(self) -> Snapshot | None:
        return None if self._snapshots.empty() else self._snapshots.get()

    def _ask(self) -> None:
        warned = False
        while not self._closed.wait(self._every_s):
            asked_at, status = time.monotonic(), None
            try:
                status = self._client.status()
            except AuthenticationError as error:
                if not warned:
                    announce(f"hung replicas cannot be found, since the job's status is refused: {error}")
                warned = True
            except LighthouseError:
                pass  # The replicas say so themselves when the lighthouse is away.
            self._snapshots.put(Snapshot(asked_at, status))
