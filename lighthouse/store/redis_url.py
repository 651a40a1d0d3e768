"""From `--redis-url` to a client: plain, TLS, a Unix socket, or a master found through Sentinel."""

from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError

SENTINEL_FORM = "redis+sentinel://[:PASSWORD@]HOST[:PORT][,HOST[:PORT]...]/MASTER[/DB]"
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")
_SENTINEL_TIMEOUT_S = 0.5  # Short, so that a frozen Sentinel leaves time to ask the next.


def normalize(url: str) -> str:
    url = url.strip()
    return url if "://" in url else f"redis://{url}"


def redact(url: str) -> str:
    """The URL without its credentials and options, for logs."""
    scheme, _, rest = normalize(url).partition("://")
    if "@" in rest.partition("?")[2]:  # It is not clear where a password ends.
        return f"{scheme}://..."
    return f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"


def connect(url: str, password: str | None, max_connections: int) -> Redis:
    """A client that has not connected yet. Raises ValueError, which never quotes a password."""
    url = normalize(url)
    options: dict[str, Any] = {
        # One retry replaces a connection that went stale while idle. A write that is sent twice is refused as stale.
        "retry": Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError,)),
        "max_connections": max_connections,
        "socket_timeout": None,  # The store bounds each call as a whole.
        "protocol": 2,
    }
    if password:
        options["password"] = password
    scheme = url.partition("://")[0]
    if scheme not in ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel"):
        raise ValueError("must start with redis://, rediss://, unix://, redis+sentinel:// or rediss+sentinel://")
    if scheme.endswith("+sentinel"):
        return _through_sentinel(url, options)
    try:
        pool = ConnectionPool.from_url(url, **options)
        pool.make_connection()  # Fails now, not at every call, if the URL has an unknown option.
    except (ValueError, TypeError):
        raise ValueError(
            "must look like redis://[:PASSWORD@]HOST[:PORT][/DB], with special characters percent-encoded"
        ) from None
    return Redis.from_pool(pool)


def _through_sentinel(url: str, options: dict[str, Any]) -> Redis:
    scheme, _, rest = url.partition("://")
    rest, _, query_text = rest.partition("?")
    credentials, _, rest = rest.rpartition("@")
    hosts, _, path = rest.partition("/")
    master, _, database = path.strip("/").partition("/")
    query = dict(parse_qsl(query_text))
    try:
        parts = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
        addresses = [(part.hostname or "", part.port or 26379) for part in parts]
        options["db"] = int(database or 0)
    except ValueError:
        addresses = []
    if not master or not addresses or not all(host for host, _ in addresses):
        raise ValueError(f"must look like {SENTINEL_FORM}")
    if unknown := query.keys() - {*_TLS_OPTIONS, "sentinel_username", "sentinel_password"}:
        raise ValueError(f"has an unknown option: {min(unknown)}")

    username, _, password = credentials.partition(":")
    if username:
        options["username"] = unquote(username)
    if password:
        options["password"] = unquote(password)
    tls: dict[str, Any] = {}
    if scheme.startswith("rediss"):
        tls = {"ssl": True, **{name: query[name] for name in _TLS_OPTIONS if name in query}}
    sentinel = Sentinel(
        addresses,
        sentinel_kwargs={
            "username": query.get("sentinel_username"),
            "password": query.get("sentinel_password"),
            "socket_timeout": _SENTINEL_TIMEOUT_S,
            "socket_connect_timeout": _SENTINEL_TIMEOUT_S,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
            **tls,
        },
    )
    client: Redis = sentinel.master_for(unquote(master), **options, **tls)
    return client
