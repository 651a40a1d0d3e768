"""What rank 0 tells the lighthouse during a stall, apart from heartbeats: stacks, and peers out of its reach."""

import contextlib
import threading
import time
from typing import Any

from lighthouse_client.client import LighthouseClient
from lighthouse_client.connection import parse
from lighthouse_client.errors import LighthouseError
from lighthouse_client.watch import probe
from lighthouse_client.watch.sentinel import Orders, http_target

_MOST_STACKS = 8
_PROBE_AFTER_S = 3.0
_EAGER_MEMBERS = 8  # All members probe at once, so in a larger quorum each waits longer, in proportion.
_EAGER_S = 20.0  # After this long a stall is most likely a peer's own work, and probes are rarer.


class Pulses:
    """Calls are made in a thread of their own, one at a time, so that the watchdog never waits for the network."""

    def __init__(self, client: LighthouseClient) -> None:
        self._session = client._session
        self._sender = {"replica_id": client.replica_id, "incarnation": client.incarnation}
        self._stacks: dict[int, str] = {}
        self._unsent: dict[str, Any] | None = None
        self._thread: threading.Thread | None = None
        self._began = 0.0

    def sentinel_orders(self, every_s: float) -> Orders:
        connection = self._session.connection
        targets = [http_target(f"{url}{self._session.path}/pulse", connection.token) for url in connection.urls]
        return Orders(targets, self._sender, connection.ca_bundle, every_s)

    def add_stacks(self, by_rank: dict[int, str], *, waiting: bool) -> None:
        """Of many ranks, those whose scripts stand at different places are sent first."""
        self._stacks |= by_rank
        distinct = {text.partition("\n\n")[0]: rank for rank, text in sorted(self._stacks.items(), reverse=True)}
        ranks = sorted(self._stacks, key=lambda rank: (rank not in distinct.values(), rank))[:_MOST_STACKS]
        self._unsent = {"stacks": [{"rank": rank, "text": self._stacks[rank]} for rank in ranks], "waiting": waiting}

    def forget_stacks(self) -> None:
        self._stacks, self._unsent = {}, None

    def send_what_is_due(self, waited_s: float, members: int) -> None:
        """`waited_s`: for how long the replica has made no progress, if it is waiting for its peers."""
        since_s = time.monotonic() - self._began
        crowd = min(max(members / _EAGER_MEMBERS, 1.0), 10.0)
        probes = waited_s >= crowd * _PROBE_AFTER_S and since_s >= crowd * (1.0 if waited_s < _EAGER_S else 5.0)
        if (probes or (self._unsent and since_s >= 1.0)) and not (self._thread and self._thread.is_alive()):
            self._began = time.monotonic()
            self._thread = threading.Thread(target=self._send, args=(probes,), name="lighthouse-pulse", daemon=True)
            self._thread.start()

    def _send(self, probes: bool) -> None:
        with contextlib.suppress(LighthouseError):  # The heartbeats log an outage.
            stacks = self._unsent
            peers = self._call(stacks or {})["peers"]
            if self._unsent is stacks:
                self._unsent = None
            if probes and peers:
                self._call({"unreachable": probe.unreachable(peers)})

    def _call(self, fields: dict[str, Any]) -> dict[str, Any]:
        path, body = f"{self._session.path}/pulse", {**self._sender, **fields}
        return parse(self._session.connection.call("POST", path, body, timeout_s=5.0, retry_s=0), "peers")
