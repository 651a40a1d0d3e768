"""Replicas without torch: the real client and heartbeats, and a step that the test sets."""

from concurrent.futures import ThreadPoolExecutor

from lighthouse_client import Heartbeats, LighthouseClient
from tests.support.waiting import wait_until


def together(*calls):
    """Each call's result, from a thread of its own."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


class Member:
    def __init__(self, url, job, replica_id, **options):
        self.client = LighthouseClient(url, job, replica_id, **options)
        self.state = {"step": 0}
        self.quorum = None
        self.signals = []
        self.heartbeats = Heartbeats(self.client, lambda: self.state, on_signal=self.signals.append)

    def __enter__(self):
        self.heartbeats.start()
        return self

    def __exit__(self, *exception):
        self.heartbeats.stop()
        self.client.close()

    def ask(self, **fields):
        self.quorum = self.client.quorum(**self.state, timeout_s=60, **fields)
        return self.quorum

    def commit(self, step):
        self.state = {"step": step, "committed_quorum_id": self.quorum.quorum_id}
        self.heartbeats.poke()

    def hears(self, condition=lambda signal: True):
        """Waits for a signal, from now on, that meets the condition."""
        heard = len(self.signals)
        wait_until(lambda: any(map(condition, self.signals[heard:])), lambda: f"a signal after {self.signals[-1:]}")
