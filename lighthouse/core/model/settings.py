"""A job's settings, with their defaults and limits. Only those that somebody has set are stored, in the memo."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field

from lighthouse.core.model.calls import MAX_TIMEOUT_S, Call, Seconds, Size
from lighthouse.core.model.errors import invalid


class JobSettings(Call):
    """A job's settings, as they apply."""

    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    min_replicas: Size = 1
    """The fewest replicas that may train."""
    max_replicas: Size | None = None
    """The most replicas that may train. Others wait as spares. Null lifts the limit."""
    join_timeout_s: Seconds = 60.0
    """How long a round waits for live replicas that have not asked."""
    heartbeat_timeout_s: Annotated[float, Field(ge=0.05, le=MAX_TIMEOUT_S)] = 5.0
    """How long a replica may be silent before it counts as dead."""
    progress_grace_s: Seconds | None = None
    """How long the holders of the newest state may be silent before older checkpoints go on. Null: six
    heartbeat timeouts."""
    replica_unit: Size = 1
    """A quorum's size is rounded down to a multiple of this."""
    last_call_s: Seconds = 0.0
    """With no member left to carry on, how long a round that has `min_replicas` waits for more."""
    replace_straggler_after_s: Seconds | None = None
    """How long a member may be a straggler before it gives its seat to a spare. Null: it keeps its seat."""
    rejoin_backoff_s: Seconds = 0.0
    """How long a replica waits for a seat after it has broken a second quorum. It doubles with each further one."""

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> Self:
        """From values that were checked when they were set. Those that only a later release knows are passed over."""
        return cls.model_construct(**{name: values[name] for name in cls.model_fields if name in values})

    @property
    def join_timeout_ms(self) -> int:
        return round(self.join_timeout_s * 1000)

    @property
    def heartbeat_timeout_ms(self) -> int:
        return round(self.heartbeat_timeout_s * 1000)

    @property
    def progress_grace_ms(self) -> int:
        if self.progress_grace_s is None:
            return min(6 * self.heartbeat_timeout_ms, round(MAX_TIMEOUT_S * 1000))
        return round(self.progress_grace_s * 1000)


class SettingsUpdate(JobSettings):
    """Settings of a job. Those left out stay as they are."""


DEFAULTS = JobSettings()


def check_settings(values: Mapping[str, Any]) -> None:
    """Refuse a combination with which no quorum could ever form."""
    settings = JobSettings.stored(values)
    low, high, unit = settings.min_replicas, settings.max_replicas, settings.replica_unit
    if high is not None and high < low:
        raise invalid("max_replicas", f"{high} is below min_replicas, which is {low}")
    if high is not None and high - high % unit < low:
        raise invalid("replica_unit", f"no multiple of {unit} lies between min_replicas {low} and max_replicas {high}")
