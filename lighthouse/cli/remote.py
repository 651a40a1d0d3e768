"""How the operator's commands reach a running service."""

import functools
import re
import ssl
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
import httpx

from lighthouse.api.guards import tokens
from lighthouse.cli.options import DEFAULT_PORT, setting
from lighthouse.cli.text import printable

_TIMEOUT_S = 10.0


class NotNow(click.ClickException):
    """No instance answers, or the job is not there. A command that goes on watching tries again."""


class Remote:
    def __init__(self, urls: str, token: str | None, ca_bundle: str | None) -> None:
        self._urls = [_base_url(url) for url in re.split(r"[,\s]+", urls) if url] or [_base_url("127.0.0.1")]
        if token and not (token.isascii() and token.isprintable()):
            raise click.ClickException("the token must be one line of ASCII")
        try:
            trust = ssl.create_default_context(cafile=ca_bundle)
        except OSError as error:
            raise click.ClickException(f"the CA bundle {ca_bundle} cannot be loaded: {error}") from None
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(headers=headers, verify=trust, trust_env=False, timeout=_TIMEOUT_S)

    def call(self, method: str, job: str | None = None, route: str = "", body: Any = None) -> dict[str, Any]:
        """The answer of the first instance that can give one."""
        if job is not None and ("/" in job or job.strip() in ("", ".", "..")):
            raise click.ClickException(f"{job!r} is not a job's name")
        path = "/v1/jobs" if job is None else f"/v1/jobs/{quote(job.strip(), safe='')}{route}"
        headers = {"Idempotency-Key": uuid.uuid4().hex}  # An order acts once, however many instances get it.
        failures = []
        for url in self._urls:
            try:
                response = self.http.request(method, url + path, json=body, headers=headers)
            except (httpx.HTTPError, UnicodeError) as error:
                failures.append(f"cannot reach {url}: {error or type(error).__name__}")
                continue
            answer = _json_object(response)
            if answer is not None and response.is_success:
                return answer
            detail = (answer or {}).get("detail", f"it answered {response.status_code}, not as a lighthouse does")
            if response.status_code < 500:
                kind = NotNow if answer and answer.get("code") == "unknown_job" else click.ClickException
                raise kind(printable(f"{detail}" if answer else f"{url}: {detail}"))
            failures.append(f"{url}: {detail}")
        raise NotNow(printable("; ".join(failures)))


def remote_command(function: Callable[..., None]) -> click.Command:
    """A command whose first argument is the `Remote` that the usual settings describe."""

    @setting(
        "--url", "The service. Several, separated by commas, are tried in turn.", default=f"127.0.0.1:{DEFAULT_PORT}"
    )
    @setting("--token", "The bearer token.")
    @setting("--token-file", "A file whose first token is sent.", metavar="FILE")
    @setting("--admin-token", "The admin token, which is sent in place of the other.")
    @setting("--admin-token-file", "A file whose first token is the admin token.", metavar="FILE")
    @setting("--ca-bundle", "PEM certificates to trust in place of the system's.", metavar="FILE")
    @functools.wraps(function)
    def run(url: str, ca_bundle: str | None, **values: Any) -> None:
        choices = [(values.pop(name), values.pop(f"{name}_file")) for name in ("admin_token", "token")]
        token = next((given or _first_token(path) for given, path in choices if given or path), None)
        remote = Remote(url, token, ca_bundle)
        with remote.http:
            function(remote, **values)

    return click.command()(run)


def _first_token(path: str) -> str:
    try:
        for _, token, _ in tokens.lines(Path(path).read_bytes()):
            return token
    except (OSError, ValueError) as error:
        raise click.ClickException(f"the token file {path} cannot be read: {error}") from None
    raise click.ClickException(f"the token file {path} holds no token")


def _base_url(text: str) -> str:
    if "@" in text:
        raise click.ClickException("--url must hold no credentials; set LIGHTHOUSE_TOKEN instead")
    scheme, _, rest = text.rpartition("://")
    host, slash, prefix = rest.partition("/")
    if host.count(":") > 1 and not host.startswith("["):
        host = f"[{host}]"
    if not scheme and not re.search(r":\d+$", host):
        host = f"{host}:{DEFAULT_PORT}"
    try:
        url = httpx.URL(f"{scheme or 'http'}://{host}{slash}{prefix}")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 65_536:
            return str(url).rstrip("/")
    except httpx.InvalidURL:
        pass
    raise click.ClickException(f"--url {text!r} must look like [http[s]://]HOST[:PORT][/PREFIX]")


def _json_object(response: httpx.Response) -> dict[str, Any] | None:
    try:
        answer = response.json()
    except ValueError:
        return None
    return answer if isinstance(answer, dict) else None
