"""Finding out which peers this machine can connect to."""

import contextlib
import threading
from collections.abc import Mapping

from lighthouse_client.net.sockets import Dialer

_PATIENCE_S = 1.5  # Time for one lost SYN to be sent again.


def unreachable(peers: Mapping[str, str]) -> list[str]:
    """The names whose address takes no TCP connection. A peer's kernel answers, so a busy or frozen one is reached."""
    reached: set[str] = set()

    def attempt(name: str) -> None:
        dialer = Dialer(peers[name])
        with contextlib.suppress(OSError):
            dialer.connection(_PATIENCE_S)
            reached.add(name)
        dialer.disconnect()

    threads = [threading.Thread(target=attempt, args=(name,), name="lighthouse-probe", daemon=True) for name in peers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sorted(peers.keys() - reached)
