"""Ways to copy a state from an up-to-date replica to those that heal."""

from lighthouse_client.training.transport.base import CheckpointTransport, Transfer
from lighthouse_client.training.transport.http_pull import HTTPTransport
from lighthouse_client.training.transport.process_group import ProcessGroupTransport

__all__ = ["CheckpointTransport", "HTTPTransport", "ProcessGroupTransport", "Transfer"]
