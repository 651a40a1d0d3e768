"""HTTP to a set of instances: failover, bounded retries with jitter, and answers turned into errors."""

import json
import logging
import random
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import httpx

from lighthouse_client import settings
from lighthouse_client.errors import (
    AuthenticationError,
    ConfigurationError,
    JobFinishedError,
    RefusedError,
    SupersededError,
    UnavailableError,
)
from lighthouse_client.net import forks

logger = logging.getLogger("lighthouse_client")

INSTANCE = "lighthouse_instance"  # In a response's extensions: the URL that gave it.
_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 1.0
_TRANSIENT = frozenset({408, 500, 502, 503, 504})
_ERRORS = {
    "unauthorized": AuthenticationError,
    "forbidden": AuthenticationError,
    "superseded": SupersededError,
    "finished": JobFinishedError,
}
_jitter = random.Random()  # Our own, so that retries never disturb a script's seeded generator.


class _NoRoutineRequests(logging.Filter):
    """httpx logs every request at INFO, which would bury a training log under our heartbeats."""

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or "/v1/jobs/" not in record.getMessage()


logging.getLogger("httpx").addFilter(_NoRoutineRequests())


def pause_s(failures: int, longest_s: float = _LONGEST_PAUSE_S) -> float:
    return min(_FIRST_PAUSE_S * (1 << min(failures, 16)), longest_s) * _jitter.uniform(0.5, 1.0)


def refusal(problem: dict[str, Any], status: int) -> RefusedError:
    return _ERRORS.get(problem["code"], RefusedError)(problem["detail"], problem["code"], status)


class Connection:
    def __init__(
        self, urls: Sequence[str], token: str | None, ca_bundle: str | None, transport: httpx.BaseTransport | None
    ) -> None:
        self.urls = list(urls)
        self.url = self.urls[0]  # The one to try next.
        self.closed = threading.Event()
        self.direct = transport is None  # Another process can reach the instances as this one does.
        self.ca_bundle = settings.setting(ca_bundle, "LIGHTHOUSE_CA_BUNDLE")
        self._token = settings.Token(token)
        # The environment's proxies are for the internet, and would buffer the event stream.
        self._http = httpx.Client(verify=settings.tls_context(ca_bundle, urls), trust_env=False, transport=transport)

    @property
    def token(self) -> str | None:
        return self._token.value

    def call(
        self, method: str, path: str, body: Any = None, *, timeout_s: float, retry_s: float, key: str | None = None
    ) -> httpx.Response:
        """Try every instance at least once, and go round again until `retry_s` has passed.

        An order needs a `key`, by which the lighthouse tells a retry from a new order.
        """
        deadline, rounds = time.monotonic() + retry_s, 0
        while True:
            for _ in self.urls:
                try:
                    return self.send(method, path, body, timeout_s=timeout_s, key=key)
                except UnavailableError as error:
                    failure = error
            if time.monotonic() >= deadline or self.closed.wait(pause_s(rounds)):
                raise failure
            rounds += 1

    def send(
        self,
        method: str,
        path: str,
        body: Any,
        *,
        timeout_s: float,
        stream_s: float | None = None,
        key: str | None = None,
    ) -> httpx.Response:
        """One try, at the instance in use. With `stream_s`, the longest silence, the body is left unread."""
        url = self.url
        if self.closed.is_set():
            raise UnavailableError("the client is closed")
        token = self._token.value
        request = self._request(method, url + path, body, token, timeout_s)
        if key:
            request.headers["Idempotency-Key"] = key
        try:
            response = self._http.send(request, stream=stream_s is not None)
            if response.is_success:
                response.extensions[INSTANCE] = url
                # Set only after the headers have come, so that a frozen instance is given up on after `timeout_s`.
                request.extensions["timeout"]["read"] = stream_s
                return response
            response.read()
        except (httpx.HTTPError, OSError, RuntimeError) as error:  # httpx raises the last if it is closed under us.
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ConfigurationError(f"{url} is not trusted; set LIGHTHOUSE_CA_BUNDLE. {error}") from None
            raise self._give_up_on(url, str(error) or type(error).__name__) from error
        # Another thread may have read the new token already.
        if response.status_code == 401 and (self._token.reload() or self._token.value != token):
            return self.send(method, path, body, timeout_s=timeout_s, stream_s=stream_s, key=key)
        problem = _problem(response)
        if response.status_code in _TRANSIENT or problem["code"] in ("overloaded", "http_429"):
            raise self._give_up_on(url, problem["detail"])
        raise refusal(problem, response.status_code)

    def close(self) -> None:
        self.closed.set()
        self._http.close()

    def _request(self, method: str, url: str, body: Any, token: str | None, timeout_s: float) -> httpx.Request:
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {token}"} if token else {})}
        try:
            return self._http.build_request(
                method,
                url,
                content=None if body is None else _encode(body),
                headers=headers,
                timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, 2.0)),
                extensions={"trace": forks.trace},
            )
        except (httpx.InvalidURL, UnicodeError) as error:
            raise ConfigurationError(f"the lighthouse URL {url} is not valid: {error}") from None

    def _give_up_on(self, url: str, why: str) -> UnavailableError:
        if self.url == url and len(self.urls) > 1:
            self.url = self.urls[(self.urls.index(url) + 1) % len(self.urls)]
        return UnavailableError(f"the lighthouse at {url} is unavailable: {why}")


def _plain(value: Any) -> Any:
    """Steps often come as NumPy's numbers, or as tensors of one element."""
    if not hasattr(value, "item"):
        raise TypeError(f"a {type(value).__name__} is not JSON")
    return value.item()


_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_plain).encode


def _encode(body: Mapping[str, Any]) -> bytes:
    fields = []
    for name, value in body.items():
        try:
            fields.append(f"{_to_json(name)}:{_to_json(value)}")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigurationError(f"{name}: cannot be sent: {error}") from None
    return f"{{{','.join(fields)}}}".encode()


def parse(response: httpx.Response, *expected: str) -> dict[str, Any]:
    """The answer's JSON object, which must have the expected fields."""
    try:
        values = response.json()
    except ValueError:
        values = None
    if not isinstance(values, dict) or not all(name in values for name in expected):
        raise RefusedError(f"{response.url} did not answer as a lighthouse does; check the URL", "not_a_lighthouse")
    return values


def _problem(response: httpx.Response) -> dict[str, Any]:
    try:
        values = parse(response, "code", "detail")
        return {"code": str(values["code"]), "detail": str(values["detail"])}
    except RefusedError:
        detail = f"{response.url} answered {response.status_code} {response.reason_phrase}"
        return {"code": f"http_{response.status_code}", "detail": detail}
