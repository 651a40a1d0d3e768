"""Finding out which peers this machine can connect to. No byte is sent, so it takes no secret."""

import contextlib
import socket
import threading
from collections.abc import Mapping

from lighthouse_client.net.address import split_address

_PATIENCE_S = 1.5  # Time for one lost SYN to be sent again.


def unreachable(peers: Mapping[str, str]) -> list[str]:
    """The names whose address takes no TCP connection. A peer's kernel answers, so a busy or frozen one is reached."""
    reached: set[str] = set()

    def attempt(name: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            socket.create_connection(split_address(peers[name]), _PATIENCE_S).close()
            reached.add(name)

    threads = [threading.Thread(target=attempt, args=(name,), name="lighthouse-probe", daemon=True) for name in peers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sorted(peers.keys() - reached)
