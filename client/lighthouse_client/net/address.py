"""Chooses the address at which peers reach this process."""

import os
import socket
from urllib.parse import urlsplit

from lighthouse_client.errors import ConfigurationError

ENVIRONMENT_VARIABLE = "LIGHTHOUSE_ADVERTISE_ADDRESS"


class AddressError(ConfigurationError):
    """There is no address to listen on, or the one given is not this machine's."""


def advertised_host(explicit: str | None, lighthouse_url: str) -> str:
    """Return the IP address, without brackets, that every listener binds to and advertises.

    That is `explicit`, else the environment variable, else the address from which this machine reaches the
    lighthouse. The host name is never used: it may not resolve, or may lead to the slow network.
    """
    settings = (("The advertised address", explicit), (ENVIRONMENT_VARIABLE, os.environ.get(ENVIRONMENT_VARIABLE)))
    for origin, value in settings:
        if value and value.strip():
            return _own_address(origin, value.strip())
    return _address_towards(lighthouse_url)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{address!r} is not host:port")
    return host.removeprefix("[").removesuffix("]"), int(port)


def _own_address(origin: str, value: str) -> str:
    problem: object = "it stands for every interface, and peers need one"
    try:
        candidates = socket.getaddrinfo(value.removeprefix("[").removesuffix("]"), 0, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        candidates, problem = [], error
    for family, kind, _, _, address in candidates:
        if address[0] in ("0.0.0.0", "::"):
            continue
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(address)
                return _local_host(probe)
        except OSError as error:
            problem = error
    raise AddressError(
        f"{origin} is {value!r}, which is not an address of this machine ({problem}). "
        "Give the name or IP address of one of its interfaces, without a port."
    )


def _address_towards(url: str) -> str:
    url = url.strip()
    problem: object = None
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        candidates = socket.getaddrinfo(parts.hostname, parts.port or 80, type=socket.SOCK_DGRAM)
    except (OSError, ValueError) as error:
        candidates, problem = [], error
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as probe:
                # Connecting a datagram socket picks a route and sends nothing.
                probe.connect(address)
                return _local_host(probe)
        except OSError as error:
            problem = error
    raise AddressError(
        f"Cannot tell which address of this machine leads to the lighthouse ({problem}). "
        f"Check its URL, or set {ENVIRONMENT_VARIABLE}."
    )


def _local_host(probe: socket.socket) -> str:
    # Unlike getsockname() alone, this keeps the scope of a link-local IPv6 address.
    return socket.getnameinfo(probe.getsockname(), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]
