"""The `lighthouse` rendezvous backend for torchrun.

torch loads this module while its own rendezvous package is being imported, in every process, so nothing is
imported here until the backend is used.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters

__all__ = ["get_creator"]


def get_creator() -> "Callable[[RendezvousParameters], RendezvousHandler]":
    """The target of the `torchrun.handlers` entry point."""
    return _create


def _create(parameters: "RendezvousParameters") -> "RendezvousHandler":
    from lighthouse_client.elastic.handler import LighthouseRendezvousHandler

    return LighthouseRendezvousHandler(parameters)
