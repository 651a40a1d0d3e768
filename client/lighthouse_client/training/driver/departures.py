"""Leaving a job at the least cost to those who stay."""

import threading
import time

import torch

from lighthouse_client.training.driver.membership import Membership
from lighthouse_client.training.errors import PeerError, ReplicaError
from lighthouse_client.training.sync.synchronizer import Synchronizer

_BOW_OUT_S = 30.0  # Beyond this, the others' step is cheaper to redo than to wait for.
_LINGER_S = 0.1  # The others may still be reading the last collective from our connections.


def bow_out(sync: Synchronizer, *, discard: bool) -> bool:
    """For a replica that stops on its own account. True if no member has to abandon a collective."""
    membership = sync.membership
    if membership.seat is None or membership.needs_quorum:
        return True
    group = membership.seat[1]

    def give_up() -> None:
        group.abort("this replica is leaving")
        membership.ranks.close()

    timer = threading.Timer(_BOW_OUT_S, give_up)
    timer.daemon = True
    timer.start()
    try:
        return sync.bow_out(discard)
    except ReplicaError:  # The other ranks have gone ahead.
        return False
    finally:
        timer.cancel()


def save_together(sync: Synchronizer) -> None:
    """The first member saves, and all wait for it: one that left and restarted sooner would find an older save."""
    membership, sync.all_save = sync.membership, False
    if membership.checkpoints is None or membership.seat is None:
        return
    group = membership.seat[1]
    if group.rank == 0:
        with membership.link.busy():
            membership.healer.save_now(sync.step)
    failed = False
    try:
        with membership.link.blocked():
            group.all_reduce(torch.zeros(1, device=group.device)).wait()
    except PeerError:
        failed = True
    if membership.ranks.any(failed)[0]:  # The first member may have died before its save was whole.
        membership.fail(group.failure or "another rank of this replica lost its peers")
        with membership.link.busy():
            membership.healer.save_now(sync.step)


def leave(membership: Membership, *, announced: bool, finished: bool = False) -> None:
    started = time.monotonic()
    linger = announced and membership.seat is not None and membership.seat[1].size > 1
    membership.link.leave(announced=announced, finished=finished)
    if linger:
        time.sleep(max(started + _LINGER_S - time.monotonic(), 0))
    membership.give_up_seat()
