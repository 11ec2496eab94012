"""The `engine` section."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from gpu_watchdog.config.problems import unknown
from gpu_watchdog.config.receivers import AnyReceiver, OwnerSettings, ReceiverSettings
from gpu_watchdog.config.remediation import RemediationSettings, Run
from gpu_watchdog.config.schedulers import AnyScheduler, CommandSettings
from gpu_watchdog.config.section import OneOrMore, Section, mistake
from gpu_watchdog.model.text import PositiveDuration

OWNER = "owner"
"""The receiver name that stands for the people whose jobs were on the GPU."""


def _limit(text: str) -> str:
    limit = text.replace(" ", "")
    if not re.fullmatch(r"[0-9]{1,9}|(100|[0-9]{1,2}(\.[0-9]{1,6})?)%", limit):
        raise ValueError(f'"{text}" is neither a count, such as 10, nor a share, such as 5%')
    if float(limit.removesuffix("%")) == 0:
        raise ValueError("the budget is never less than one node; to cordon nothing, set dry_run")
    return limit


def _not_empty(path: object) -> object:
    if path == "":
        raise ValueError("the path is empty")
    return path


Limit = Annotated[str, AfterValidator(_limit)]


def _service_account(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9-]+/[a-z0-9.-]+", name):
        raise ValueError("must be a namespace and a name, such as gpu-watchdog/gpu-watchdog-agent")
    return name


class AuthenticatorSettings(Section):
    """`engine.join`: what a node must show to get in, and the password of the NATS user that lets it in."""

    password: SecretStr | None = None
    password_file: Path | None = None
    secret_file: Path | None = None
    service_account: Annotated[str, AfterValidator(_service_account)] | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.has_secret("password"):
            raise mistake("join needs password_file, which `nats-config --join` writes as passwords/authenticator")
        if not (self.secret_file or self.service_account):
            raise mistake("join needs secret_file or service_account, or no node could prove its name")
        return self


class EngineSettings(Section):
    switches = {"remediation": "{}"}

    rules: OneOrMore[Path] | None = None
    extra_rules: OneOrMore[Annotated[Path, BeforeValidator(_not_empty)]] = Field(default_factory=list)
    watch_rules: bool = False
    dry_run: bool = False
    max_cordoned: Limit = "5%"
    max_cordoned_per: dict[str, Limit] = Field(default_factory=dict)
    scheduler: AnyScheduler | None = None
    receivers: dict[str, AnyReceiver] = Field(default_factory=dict)
    owners: OwnerSettings | None = None
    commands: dict[str, CommandSettings] = Field(default_factory=dict)
    remediation: RemediationSettings | None = None
    join: AuthenticatorSettings | None = None
    reconcile_interval: PositiveDuration = 30.0
    silent_after: PositiveDuration = 60.0
    forget_after: PositiveDuration = 7 * 86_400.0
    lease: PositiveDuration = 10.0

    @model_validator(mode="after")
    def _owner_is_reserved(self) -> Self:
        if OWNER in self.receivers:
            raise mistake(f'the receiver name "{OWNER}" is reserved; see engine.owners', "receivers", OWNER)
        return self

    @model_validator(mode="after")
    def _tokens_need_kubernetes(self) -> Self:
        if self.join and self.join.service_account and not (self.scheduler and self.scheduler.kind == "kubernetes"):
            raise mistake("service_account needs scheduler: {kind: kubernetes}", "join", "service_account")
        return self

    @model_validator(mode="after")
    def _steps_name_commands(self) -> Self:
        for number, step in enumerate(self.remediation.steps if self.remediation else ()):
            if isinstance(step, Run) and step.run not in self.commands:
                problem = unknown("command", step.run, self.commands, " (see engine.commands)")
                raise mistake(problem, "remediation", "steps", number)
        return self

    @property
    def destinations(self) -> dict[str, ReceiverSettings]:
        """Every receiver by name, with the one for owners."""
        return self.receivers | ({OWNER: self.owners.via} if self.owners else {})
