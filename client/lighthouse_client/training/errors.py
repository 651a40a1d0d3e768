"""The ways in which training with peers goes wrong."""

from lighthouse_client.errors import LighthouseError


class PeerError(LighthouseError):
    """A peer or the network failed, or the operation was aborted. A new quorum cures it."""


class StateError(LighthouseError):
    """The user's state cannot be sent, or does not fit the receiver. No retry cures it."""


class ReplicaError(LighthouseError):
    """This replica cannot go on, though the job may: one of its ranks died, or it keeps discarding steps."""
