"""Options that are also environment variables, and that take values as people and platforms really give them."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_PORT = 29510
_MAX_S = 1e12  # In milliseconds, a longer time would pass what Redis and its scripts can count.

# Kubernetes sets NAME_PORT=tcp://... for each Service: `lighthouse` and `lighthouse-torchft` hit our names.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")


class Setting(click.Option):
    """A flag with the variable LIGHTHOUSE_<FLAG>. Space around a value is dropped, and a blank value is no value."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.show_envvar = True
        self.envvar = "LIGHTHOUSE_" + self.opts[0].lstrip("-").replace("-", "_").upper()

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        name = str(self.envvar)
        value = os.environ.get(name, "").strip()
        return None if name.endswith("_PORT") and _SERVICE_LINK.match(value) else value or None

    def consume_value(self, ctx: click.Context, opts: Mapping[str, Any]) -> Any:
        name = str(self.name)
        if isinstance(value := opts.get(name), str):
            opts = {name: value.strip()} if value.strip() else {}
        return super().consume_value(ctx, opts)


class Seconds(click.FloatRange):
    name = "seconds"

    def __init__(self, *, positive: bool = False) -> None:
        super().__init__(min=0, min_open=positive)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            usable = math.isfinite(float(value))
        except ValueError:
            usable = False
        if not usable:
            self.fail(f"{value!r} is not a number of seconds, such as 30 or 0.5.", param, ctx)
        if float(value) > _MAX_S:
            self.fail(f"{value} is above the limit of {_MAX_S:g} seconds.", param, ctx)
        return float(super().convert(value, param, ctx))


def setting(flag: str, help: str, **keywords: Any) -> Callable[[F], F]:
    return click.option(flag, cls=Setting, help=help, show_default="default" in keywords, **keywords)


def given(name: str) -> bool:
    """Whether a setting of the running command came from a flag or from the environment."""
    return click.get_current_context().get_parameter_source(name) is not click.core.ParameterSource.DEFAULT
