"""The store that torch's agent is given.

The agent uses it for two things: to assign worker ranks, and as a barrier once its workers have succeeded.
It cannot go back to the rendezvous from the first, and dies of an exception or an empty value there. So when the
round ends under it, missing values are filled in as if every node were like this one. That leaves the agent where it
would be had the peer died a moment later: it starts workers, and stops them at its first poll, using up no restart.
"""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import Store
from torch.distributed.elastic.rendezvous import RendezvousTimeoutError

from lighthouse_client.connection import logger
from lighthouse_client.elastic.link import Result, RoundOverError, StoreLink

FINISHED_KEY = "finished"
_ROLE_INFO = "torchelastic/role_info/"
_ASSIGNED_RANKS = "torchelastic/assigned_ranks/"
_EXIT_BARRIER = "torchelastic/agent/terminal_state"


class AgentStore(Store):
    """`blame` makes the message for a timeout, given the prefix of the keys that each node should have written."""

    def __init__(self, link: StoreLink, world_size: int, timeout_s: float, blame: Callable[[str], str]) -> None:
        super().__init__()
        self.set_timeout(timedelta(seconds=timeout_s))
        self.finished = False
        self.all_finished = False
        self._link = link
        self._world_size = world_size
        self._blame = blame
        self._role_info: dict[str, Any] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self.multi_set([key], [value])

    def multi_set(self, keys: Sequence[str], values: Sequence[Any]) -> None:
        if keys and keys[0].startswith(_ROLE_INFO):
            self._role_info = json.loads(values[0])
        try:
            self._call(lambda store: store.multi_set(list(keys), list(values)))  # type: ignore[attr-defined]
        except RoundOverError:
            if not all(key.startswith((_ROLE_INFO, _ASSIGNED_RANKS, _EXIT_BARRIER)) for key in keys):
                raise

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        if not all(key.startswith((_ROLE_INFO, _ASSIGNED_RANKS)) for key in keys):
            self.wait(keys)
            return self._call(lambda store: store.multi_get(list(keys)))
        try:
            self._link.until(lambda store: store.check(list(keys)) and all(store.multi_get(list(keys))), self._due())
            return self._call(lambda store: store.multi_get(list(keys)))
        except TimeoutError:
            raise RendezvousTimeoutError(self._blame(_ROLE_INFO)) from None
        except RoundOverError as error:
            logger.warning("worker ranks were not assigned: %s; moving to a new round", error)
            self._link.lost = True
            return [self._stand_in(key) for key in keys]

    def add(self, key: str, value: int) -> int:
        if not key.startswith(_EXIT_BARRIER):
            return self._call(lambda store: store.add(key, value))
        self.finished = True
        with contextlib.suppress(RoundOverError):
            self.set(FINISHED_KEY, "1")
            return self._call(lambda store: store.add(key, value))
        return 0

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        at_exit = any(key.startswith(_EXIT_BARRIER) for key in keys)
        try:
            self._link.until(lambda store: store.check(list(keys)), self._due(timeout))
            self.all_finished |= at_exit
        except TimeoutError:
            if not at_exit:
                raise RendezvousTimeoutError(f"nobody set {', '.join(keys)} in time") from None
            logger.warning("this node has finished, and leaves the others to finish without it")
        except RoundOverError as error:
            if not at_exit:
                raise
            logger.warning("this node has finished, and does not wait for the others: %s", error)

    def check(self, keys: Sequence[str]) -> bool:
        return self._call(lambda store: store.check(list(keys)))

    def compare_set(self, key: str, expected_value: str, desired_value: str) -> bytes:
        return self._call(lambda store: store.compare_set(key, expected_value, desired_value))

    def delete_key(self, key: str) -> bool:
        return self._call(lambda store: store.delete_key(key))

    def num_keys(self) -> int:
        return self._call(lambda store: store.num_keys())

    def _due(self, timeout: timedelta | None = None) -> float:
        limit: timedelta = self.timeout if timeout is None else timeout  # type: ignore[attr-defined]
        return time.monotonic() + limit.total_seconds()

    def _call(self, operation: Callable[[Store], Result]) -> Result:
        try:
            return self._link.call(operation, self._due())
        except TimeoutError:
            raise RendezvousTimeoutError(self._blame(_ROLE_INFO)) from None

    def _stand_in(self, key: str) -> bytes:
        rank, workers = int(key.rpartition("/")[2]), self._role_info.get("local_world_size", 1)
        if key.startswith(_ROLE_INFO):
            return json.dumps({**self._role_info, "rank": rank}).encode()
        return json.dumps([rank * workers, self._world_size * workers] * 2).encode()
