"""Keeps forked children, such as a DataLoader's workers, from holding our connections open.

A child inherits every socket. If it outlived a killed trainer with them, neither the lighthouse nor the peers would
see a connection close, and all would have to wait for the heartbeat timeout.
"""

import contextlib
import os
import socket
import stat
import weakref
from typing import Any

Endpoint = tuple[str, int]

_own_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_foreign_listeners: dict[object, list[Endpoint]] = {}


def hide(own: socket.socket) -> None:
    """Keep a socket from forked children, for as long as it lives."""
    _own_sockets.add(own)


def trace(event: str, details: dict[str, Any]) -> None:
    """For httpx's `trace` extension. Any connection may later carry the event stream, so each is hidden at once."""
    if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
        hide(details["return_value"].get_extra_info("socket"))


def hide_library_sockets(owner: object, listeners: list[Endpoint]) -> None:
    """Keep from forked children the sockets, opened by a library, that have one of `listeners` at either end.

    The list may grow afterwards. It counts until `stop_hiding(owner)`.
    """
    _foreign_listeners[owner] = listeners


def stop_hiding(owner: object) -> None:
    _foreign_listeners.pop(owner, None)


def _touches(descriptor: int, listeners: set[Endpoint]) -> bool:
    with contextlib.suppress(OSError):
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            probe = socket.socket(fileno=descriptor)
            try:
                if probe.family in (socket.AF_INET, socket.AF_INET6) and probe.type == socket.SOCK_STREAM:
                    return probe.getsockname()[:2] in listeners or probe.getpeername()[:2] in listeners
            finally:
                probe.detach()
    return False


def _drop_inherited_sockets() -> None:
    # The child has a single thread, so no descriptor changes hands during this.
    descriptors = [own.fileno() for own in _own_sockets if own.fileno() >= 0]
    listeners = {listener for group in _foreign_listeners.values() for listener in group}
    _own_sockets.clear()
    _foreign_listeners.clear()
    if listeners:
        # With a default timeout, wrapping a descriptor would make it non-blocking for the parent too.
        default_timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(None)
        with contextlib.suppress(OSError):
            descriptors += [int(name) for name in os.listdir("/dev/fd") if _touches(int(name), listeners)]
        socket.setdefaulttimeout(default_timeout)
    if descriptors:
        # Replaced rather than closed: their owners may still close these numbers.
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                os.dup2(null, descriptor, inheritable=False)
        os.close(null)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_sockets)
