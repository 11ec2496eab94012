"""The `agent` section."""

import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.remediation import Argv, Remedies
from gpu_watchdog.config.section import Section, mistake, read_text
from gpu_watchdog.model.events.base import NodeName
from gpu_watchdog.model.snapshot import Sensor
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.model.text import PositiveDuration


def _one_node(name: str) -> str:
    if name == FLEET:
        raise ValueError(
            f'"{FLEET}" is reserved for the whole fleet; use the name that the scheduler has for this node'
        )
    return name


class CheckSettings(Section):
    argv: Argv
    interval: PositiveDuration = 60.0
    timeout: PositiveDuration = 30.0
    on_request: bool = False
    """Run only when the engine asks: for diagnostics that need the GPUs to themselves."""
    exit_codes: Literal["nagios", "node-problem-detector"] = "nagios"

    @model_validator(mode="after")
    def _one_schedule(self) -> Self:
        if self.on_request and "interval" in self.model_fields_set:
            raise mistake("a check with on_request runs on no interval; remove one of the two", "interval")
        return self


# Labels go into every event, and events have a size limit.
Short = Annotated[str, Field(max_length=253)]


class Thresholds(Section):
    warning: float | None = Field(None, gt=0, le=150)
    critical: float | None = Field(None, gt=0, le=150)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.warning and self.critical and self.warning > self.critical:
            raise mistake("warning must not be above critical", "warning")
        return self


class SensorThresholds(Section):
    core: Thresholds = Thresholds()
    memory: Thresholds = Thresholds()


class Expected(Section):
    """What the operator knows of each GPU, and of the node's ports. Without it, a part is judged by its own past."""

    pcie_width: int | None = Field(None, ge=1, le=32)
    nvlinks: int | None = Field(None, ge=0, le=64)
    ports: int | None = Field(None, ge=0, le=256)


class GpuOperatorSettings(Section):
    """The agent watches its own Node, and releases the driver while the GPU Operator upgrades it or changes MIG."""

    kubeconfig: Path | None = None
    """By default, the pod's own service account."""
    timeout: PositiveDuration = 1800.0
    """After this the agent uses the driver again, and reports work that has not ended."""


class JoinSettings(Section):
    """What proves this node's name to the bus: its pod's service-account token, or the fleet's join secret."""

    token_file: Path | None = None
    # The key is `secret`. An attribute of that name would hide `Section.secret`.
    inline_secret: SecretStr | None = Field(None, alias="secret")
    secret_file: Path | None = None

    @model_validator(mode="after")
    def _one_proof(self) -> Self:
        keys = {"token_file": self.token_file, "secret": self.inline_secret, "secret_file": self.secret_file}
        if not (given := [key for key, value in keys.items() if value is not None]):
            raise mistake("needs one of token_file, secret and secret_file")
        if len(given) > 1:
            raise mistake(f"has both {given[0]} and {given[1]}; keep only one", given[1])
        if self.inline_secret is not None and not self.proof():
            raise mistake("the secret is empty", "secret")
        return self

    def proof(self) -> str:
        """The token or the secret. A file is read at each call, since the kubelet renews a token."""
        if self.inline_secret is not None:
            return self.inline_secret.get_secret_value().strip()
        path = self.token_file or self.secret_file
        assert path
        if text := read_text(path).strip():
            return text
        raise ConfigError(f"{path}: the file for agent.join is empty")


class AgentSettings(Section):
    switches = {"gpu_operator": "{}"}

    node: Annotated[NodeName, AfterValidator(_one_node)] = Field(default_factory=socket.gethostname)
    labels: dict[Short, Short] = Field(default_factory=dict, max_length=64)
    interval: PositiveDuration = 1.0
    timeout: PositiveDuration = 10.0
    heartbeat: PositiveDuration = 10.0
    expected_gpus: int | None = Field(None, ge=0)
    expected: Expected = Expected()
    kernel_log: Path = Path("/dev/kmsg")
    host_root: Path = Path("/")
    temperatures: dict[str, SensorThresholds] = Field(default_factory=dict)
    resources: dict[str, Short] = Field(default_factory=dict)
    checks: dict[Short, CheckSettings] = Field(default_factory=dict, max_length=64)
    remedies: Remedies = Field(default_factory=Remedies)
    gpu_operator: GpuOperatorSettings | None = None
    join: JoinSettings | None = None

    def thresholds(self, sku: str | None, sensor: Sensor) -> Thresholds | None:
        key = _closest(self.temperatures, sku or "")
        return None if key is None else getattr(self.temperatures[key], sensor)

    def resource(self, vendor: str | None, sku: str | None) -> str | None:
        key = _closest(self.resources, sku or "") or _closest(self.resources, vendor or "")
        return None if key is None else self.resources[key]


def _closest(keys: Iterable[str], name: str) -> str | None:
    """The longest key that is part of the name, in any case."""
    return max((key for key in keys if key.lower() in name.lower()), key=len, default=None)
