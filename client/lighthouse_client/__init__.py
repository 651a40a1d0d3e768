"""The trainer's side of Lighthouse. This part needs only httpx; see `lighthouse_client.training` for PyTorch."""

from lighthouse_client.client import LighthouseClient
from lighthouse_client.errors import (
    AuthenticationError,
    ConfigurationError,
    JobFinishedError,
    LighthouseError,
    QuorumTimeoutError,
    RefusedError,
    SupersededError,
    UnavailableError,
)
from lighthouse_client.heartbeats import Heartbeats
from lighthouse_client.messages import Quorum, RankPlan, Signal
from lighthouse_client.preemption import PreemptionSync

__all__ = [
    "AuthenticationError",
    "ConfigurationError",
    "Heartbeats",
    "JobFinishedError",
    "LighthouseClient",
    "LighthouseError",
    "PreemptionSync",
    "Quorum",
    "QuorumTimeoutError",
    "RankPlan",
    "RefusedError",
    "Signal",
    "SupersededError",
    "UnavailableError",
]
