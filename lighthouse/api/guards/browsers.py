"""Keeps other sites' pages from driving the API through a visitor's browser. Other callers pass untouched."""

import ipaddress
from collections.abc import Collection

from lighthouse.core.model.errors import Refusal

Headers = dict[bytes, bytes]

# Nobody can register a name under these, so no stranger's DNS can point one at us.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc", ".home.arpa")


def refuse_cross_site(method: str, headers: Headers) -> None:
    site, origin = headers.get(b"sec-fetch-site"), headers.get(b"origin")
    if site is not None:
        followed_link = method == "GET" and headers.get(b"sec-fetch-dest") == b"document"
        if site in (b"same-origin", b"none") or followed_link:
            return
    # Over plain HTTP browsers send only Origin, which a proxy that rewrites Host makes useless. But another site's
    # page cannot add a header of its own without a preflight, and we grant none.
    elif origin is None or origin.partition(b"://")[2] == headers.get(b"host") or b"x-lighthouse-page" in headers:
        return
    raise Refusal("forbidden", "a page of another site may not call this service")


def refuse_rebinding(scheme: str, headers: Headers, allowed_hosts: Collection[str]) -> None:
    """For calls without a token. A site that points its own name at our address looks like our own page."""
    # A script can change these headers' values, but cannot remove them.
    if not (b"accept-language" in headers or b"origin" in headers or b"Mozilla/" in headers.get(b"user-agent", b"")):
        return
    if b"sec-fetch-site" in headers and _over_tls(scheme, headers):
        return  # The browser has checked a certificate for the name.
    name = host_name(headers.get(b"host", b"").decode("latin-1"))
    if "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _is_address(name):
        return
    if not any(name == allowed or (allowed[0] == "*" and name.endswith(allowed[1:])) for allowed in allowed_hosts):
        raise Refusal(
            "forbidden",
            f"without a token, browsers may not use the name {name[:255]!r}: add it to --allowed-hosts, or set a token",
        )


def host_name(authority: str) -> str:
    """The host of HOST[:PORT], in one spelling."""
    name = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
    return name.lower().rstrip(".")


def _over_tls(scheme: str, headers: Headers) -> bool:
    signs = (b"origin", b"referer", b"x-forwarded-proto")
    return scheme == "https" or any(headers.get(name, b"").startswith(b"https") for name in signs)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
