"""Keeps forked children, such as a DataLoader's workers, from holding our connections open.

Their closing is how the lighthouse learns at once that a trainer was killed. Every connection is covered from its
start, because any of them may later carry the event stream or a waiting quorum call.
"""

import contextlib
import os
import socket
import weakref
from typing import Any

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def trace(event: str, details: dict[str, Any]) -> None:
    """For httpx's `trace` extension, which is told of each new connection."""
    if event in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
        _sockets.add(details["return_value"].get_extra_info("socket"))


def _let_go() -> None:
    if not _sockets:
        return
    # The descriptor is replaced, not closed, so that the child's copy of the object cannot close a stranger's.
    with open(os.devnull) as nothing:
        for connection in list(_sockets):
            with contextlib.suppress(OSError, ValueError):
                os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
    _sockets.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
