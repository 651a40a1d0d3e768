"""Keeps forked children, such as a DataLoader's workers, from holding the event stream open.

The stream's closing is how the lighthouse learns at once that a trainer was killed.
"""

import contextlib
import os
import socket
import weakref

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def keep_from_children(connection: socket.socket) -> None:
    _sockets.add(connection)


def _let_go() -> None:
    # The descriptor is replaced, not closed, so that the child's copy of the object cannot close a stranger's.
    with open(os.devnull) as nothing:
        for connection in list(_sockets):
            with contextlib.suppress(OSError, ValueError):
                os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
    _sockets.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
