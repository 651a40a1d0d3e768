"""HTTP to a set of instances: failover, bounded retries with jitter, and answers turned into errors."""

import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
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

logger = logging.getLogger("lighthouse_client")

_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 1.0
_PASSING = frozenset({408, 500, 502, 503, 504})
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
        self.url = self.urls[0]  # The one that last answered.
        self.closed = threading.Event()
        self.on_failover: list[Callable[[], None]] = []
        self._token = settings.Token(token)
        # The environment's proxies are for the internet, and would buffer the event stream.
        self._http = httpx.Client(verify=settings.tls_context(ca_bundle, urls), trust_env=False, transport=transport)

    def call(self, method: str, path: str, body: Any = None, *, timeout_s: float, retry_s: float) -> httpx.Response:
        """Try every instance at least once, and go round again until `retry_s` has passed."""
        deadline, rounds = time.monotonic() + retry_s, 0
        while True:
            for _ in self.urls:
                try:
                    return self.send(method, path, body, timeout_s=timeout_s)
                except UnavailableError as error:
                    failure = error
            if time.monotonic() >= deadline or self.closed.wait(pause_s(rounds)):
                raise failure
            rounds += 1

    def send(
        self, method: str, path: str, body: Any, *, timeout_s: float, stream_s: float | None = None
    ) -> httpx.Response:
        """One try, at the instance in use. With `stream_s`, the longest silence, the body is left unread."""
        url = self.url
        if self.closed.is_set():
            raise UnavailableError("the client is closed")
        headers = {"Authorization": f"Bearer {self._token.value}"} if self._token.value else {}
        timeout = httpx.Timeout(timeout_s, connect=min(timeout_s, 2.0), read=stream_s or timeout_s)
        try:
            request = self._http.build_request(method, url + path, json=body, headers=headers, timeout=timeout)
        except (TypeError, ValueError, httpx.InvalidURL) as error:
            raise ConfigurationError(f"the call to {path} cannot be sent: {error}") from None
        try:
            response = self._http.send(request, stream=stream_s is not None)
            if response.is_success:
                return response
            response.read()
        except (httpx.HTTPError, OSError, RuntimeError) as error:  # httpx raises the last if it is closed under us.
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ConfigurationError(f"{url} is not trusted; set LIGHTHOUSE_CA_BUNDLE. {error}") from None
            raise self._give_up_on(url, str(error) or type(error).__name__) from error
        if response.status_code == 401 and self._token.reload():
            return self.send(method, path, body, timeout_s=timeout_s, stream_s=stream_s)
        problem = _problem(response)
        if response.status_code in _PASSING or problem["code"] in ("overloaded", "http_429"):
            raise self._give_up_on(url, problem["detail"])
        raise refusal(problem, response.status_code)

    def close(self) -> None:
        self.closed.set()
        self._http.close()

    def _give_up_on(self, url: str, why: str) -> UnavailableError:
        if self.url == url and len(self.urls) > 1:
            self.url = self.urls[(self.urls.index(url) + 1) % len(self.urls)]
            for callback in self.on_failover:
                callback()
        return UnavailableError(f"the lighthouse at {url} is unavailable: {why}")


def parse(response: httpx.Response) -> dict[str, Any]:
    try:
        values = response.json()
    except ValueError:
        values = None
    if not isinstance(values, dict):
        raise RefusedError(f"{response.url} did not answer as a lighthouse does; check the URL", "not_a_lighthouse")
    return values


def _problem(response: httpx.Response) -> dict[str, Any]:
    try:
        values = parse(response)
        return {"code": str(values["code"]), "detail": str(values["detail"])}
    except (RefusedError, KeyError):
        detail = f"{response.url} answered {response.status_code} {response.reason_phrase}"
        return {"code": f"http_{response.status_code}", "detail": detail}
