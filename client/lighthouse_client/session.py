"""What the client and its heartbeats share: who is calling, and what that process remembers of the job."""

import itertools
import uuid
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from lighthouse_client.connection import Connection
from lighthouse_client.messages import Quorum, Signal


class Session:
    def __init__(self, connection: Connection, job: str, replica_id: str) -> None:
        self.connection = connection
        self.path = f"/v1/jobs/{quote(job, safe='')}"
        self.replica_id = replica_id
        self.incarnation = uuid.uuid4().hex
        self._sequence = itertools.count(1)
        self._memory: dict[str, Any] = {}  # What lets a lighthouse that has lost this job rebuild it.

    def signed(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in fields.items() if value is not None}
        sequence = next(self._sequence)
        return {"replica_id": self.replica_id, "incarnation": self.incarnation, "sequence": sequence, **given}

    def with_memory(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return self.signed({**self._memory, **fields})

    def take_quorum(self, values: dict[str, Any]) -> Quorum:
        quorum = Quorum.from_json(values)
        self._memory.update(last_quorum_id=quorum.quorum_id, last_world_size=quorum.replica_world_size)
        return quorum

    def take_signal(self, values: dict[str, Any]) -> Signal:
        if memo := values["job"]["memo"]:
            self._memory["memo"] = memo
        return Signal.from_json(values)

    def renew(self) -> None:
        """From now on, call as a new process would."""
        self.incarnation = uuid.uuid4().hex

    def give_up_seat(self) -> None:
        self._memory.pop("last_world_size", None)
