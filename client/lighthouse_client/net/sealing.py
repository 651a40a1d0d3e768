"""Stops a library's listener from taking any further connection.

gloo's listener takes every connection, keeps it for good, and ends the process when descriptors run out. It also ends
the process if its socket is closed or shut down. So the socket stays, with a filter that drops every packet for it.
Connections that it has already taken are sockets of their own, and go on.
"""

import contextlib
import ctypes
import os
import socket
import struct

from lighthouse_client.net.forks import Endpoint

_SO_ATTACH_FILTER = 26
_DROP_ALL = struct.pack("HBBI", 0x06, 0, 0, 0)  # In classic BPF: return 0.


def seal(listener: Endpoint) -> None:
    """Raises OSError if this process does not listen there, or if the system has no socket filters."""
    for name in reversed(os.listdir("/proc/self/fd")):
        if (found := _borrow(int(name))) is None:
            continue
        try:
            if _listens_at(found, listener):
                program = ctypes.create_string_buffer(_DROP_ALL)
                found.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(program)))
                return
        finally:
            found.detach()
    raise OSError(f"this process does not listen on port {listener[1]}")


def _borrow(descriptor: int) -> socket.socket | None:
    with contextlib.suppress(OSError):
        # With this flag, Python leaves the descriptor's mode alone even if the script has set a default timeout.
        return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    return None


def _listens_at(candidate: socket.socket, listener: Endpoint) -> bool:
    with contextlib.suppress(OSError):  # Another thread may close its own socket at any time.
        if candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return bool(candidate.getsockname()[:2] == listener)
    return False
