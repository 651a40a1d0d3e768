"""What `--rdzv-conf` may say. Options that torch's c10d backend has too keep its names."""

from dataclasses import dataclass, fields
from typing import Any, Self

from torch.distributed.elastic.rendezvous import RendezvousParameters

from lighthouse_client.connection import logger
from lighthouse_client.errors import ConfigurationError
from lighthouse_client.messages import JobSettings
from lighthouse_client.settings import setting

_LONGEST_S = 7 * 86_400.0
_ONLY_FOR_C10D = ("close_timeout", "is_host", "keep_alive_interval", "keep_alive_max_attempt", "store_type")


@dataclass(frozen=True)
class Options:
    """Times are in seconds. Where one is None, the job keeps the setting that it has."""

    join_timeout: float = 900.0
    last_call_timeout: float = 10.0
    read_timeout: float = 60.0
    heartbeat_timeout: float | None = None
    stop_timeout: float | None = None
    node_unit: int = 1
    node_id: str | None = None
    use_agent_store: bool = True

    @classmethod
    def parse(cls, parameters: RendezvousParameters) -> Self:
        given = {name.replace("-", "_"): value for name, value in parameters.config.items()}
        if "timeout" in given:  # torchrun always adds it.
            given.setdefault("join_timeout", given.pop("timeout"))
        values: dict[str, Any] = {"use_agent_store": setting(None, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1"}
        known = [field.name for field in fields(cls)]
        for name, value in given.items():
            if name in _ONLY_FOR_C10D:
                logger.warning("the rendezvous option %s means nothing to the lighthouse backend", name)
            elif name in known:
                values[name] = _parse(name, str(value).strip())
            else:
                raise ConfigurationError(f"--rdzv-conf has no option {name!r}; it has {', '.join(known)}")
        options = cls(**values)
        options._check(parameters.min_nodes, parameters.max_nodes)
        return options

    def job_settings(self, min_nodes: int, max_nodes: int) -> JobSettings:
        values = JobSettings(
            min_replicas=min_nodes,
            max_replicas=max_nodes,
            replica_unit=self.node_unit,
            last_call_s=self.last_call_timeout,
        )
        if self.heartbeat_timeout is not None:
            values["heartbeat_timeout_s"] = self.heartbeat_timeout
        if self.stop_timeout is not None:
            values["join_timeout_s"] = self.stop_timeout
        return values

    def _check(self, min_nodes: int, max_nodes: int) -> None:
        largest = max_nodes - max_nodes % self.node_unit
        if largest < min_nodes:
            raise ConfigurationError(
                f"no multiple of node_unit={self.node_unit} lies within --nnodes {min_nodes}:{max_nodes}"
            )
        if min_nodes < largest and self.join_timeout <= self.last_call_timeout:
            raise ConfigurationError(
                f"join_timeout={self.join_timeout:g} must be above last_call_timeout={self.last_call_timeout:g}, "
                "or nodes would give up during the last call"
            )


def _parse(name: str, text: str) -> str | bool | int | float:
    if name == "node_id":
        return text
    if name == "use_agent_store":
        if text.lower() not in ("1", "true", "t", "yes", "y", "on", "0", "false", "f", "no", "n", "off"):
            raise ConfigurationError(f"{name} must be true or false, not {text!r}")
        return text.lower() in ("1", "true", "t", "yes", "y", "on")
    if name == "node_unit":
        if not text.isdecimal() or int(text) < 1:
            raise ConfigurationError(f"{name} must be a whole number from 1 up, not {text!r}")
        return int(text)
    least_s = 0 if name == "last_call_timeout" else 0.05
    try:
        seconds = float(text.removesuffix("s"))
    except ValueError:
        seconds = -1
    if not least_s <= seconds <= _LONGEST_S:
        raise ConfigurationError(f"{name} must be from {least_s:g} to {_LONGEST_S:.0f} seconds, not {text!r}")
    return seconds
