"""The two sections that must both allow a remedy: `engine.remediation` and `agent.remedies`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpu_watchdog.config.problems import unknown
from gpu_watchdog.config.section import OneOrMore, Section, mistake
from gpu_watchdog.model.remedies import ANY_COMMAND
from gpu_watchdog.model.text import PositiveDuration


def _argv(argv: list[str]) -> list[str]:
    if not argv or not argv[0]:
        raise ValueError("needs a program to run, such as [/usr/bin/dcgmi, diag, -r, 1]")
    if any("\0" in word for word in argv):
        raise ValueError("cannot hold a NUL character")
    return argv


Argv = Annotated[list[str], AfterValidator(_argv)]


class Run(Section):
    run: str


def _step(given: Any) -> Any:
    if isinstance(given, dict | Run):
        return Run.model_validate(given)
    if given not in ("reset_gpu", "reboot"):
        raise mistake(unknown("step", given, ["reset_gpu", "reboot", "{run: NAME}"]))
    return given


class RemediationSettings(Section):
    steps: OneOrMore[Annotated[Literal["reset_gpu", "reboot"] | Run, BeforeValidator(_step)]] = Field(
        ["reset_gpu", "reboot"], min_length=1, max_length=8
    )
    at_once: int = Field(1, ge=1)
    drain_timeout: PositiveDuration = 3600.0
    reboot_timeout: PositiveDuration = 1800.0
    max_per_day: int = Field(4, ge=1, le=100)
    stop_after: int = Field(3, ge=1, le=100)

    @property
    def rungs(self) -> list[str]:
        return [f"run {step.run}" if isinstance(step, Run) else step for step in self.steps]

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        for number, rung in enumerate(self.rungs):
            if rung in self.rungs[:number]:
                raise mistake(f'"{rung}" is there twice, and no step runs twice', "steps", number)
            if rung == "reset_gpu" and number:
                raise mistake("reset_gpu is the least step, and must come first", "steps", number)
        return self


class ResetSettings(Section):
    timeout: PositiveDuration = Field(300.0, le=600)


class RebootSettings(Section):
    argv: Argv
    """It has no default, so that nothing reboots a machine unless its own configuration says how."""


class Remedies(Section):
    switches = {"reset_gpu": "{}", "reboot": "{argv: [systemctl, reboot]}"}

    reset_gpu: ResetSettings | None = None
    reboot: RebootSettings | None = None
    run: OneOrMore[Annotated[str, Field(max_length=253)]] | None = Field(None, max_length=64)
    """Which of the engine's commands may be used on this node. By default all, if it allows a reboot."""

    @property
    def allowed(self) -> list[str]:
        commands = [ANY_COMMAND] * bool(self.reboot) if self.run is None else [f"run {name}" for name in self.run]
        return [*["reset_gpu"] * bool(self.reset_gpu), *["reboot"] * bool(self.reboot), *commands]
