"""Events from the operator's custom checks."""

from typing import Literal

from pydantic import Field

from gpu_watchdog.model.events.base import EventData, Levels, Sign

Failure = Literal["warning", "critical", "unknown"]


class CheckFailed(EventData):
    """A custom check did not pass. Each status is a condition of its own."""

    type = "check.failed"
    cleared_by = ("check.passed", "check.changed")
    name: str
    status: Failure = Field(description="`unknown` means that the check itself is broken, not the node")
    output: str = ""

    def summary(self) -> str:
        verdict = "gave no result" if self.status == "unknown" else f"is {self.status}"
        return f"check {self.name} {verdict}{': ' if self.output else ''}{self.output}"

    def disproved_by(self, levels: Levels) -> bool:
        return levels.checks is not None and levels.checks.get(self.name, True)

    def sign(self) -> Sign:
        return Sign(f"check {self.name}", "effect" if self.status == "critical" else "apart")

    def next_step(self) -> str:
        if self.status == "unknown":
            return "Fix the check's command or raise its timeout. Until then, it checks nothing."
        return "Run the check's command on the node to see its whole output."


class CheckPassed(EventData):
    """A custom check that had failed passes again."""

    type = "check.passed"
    says = "check {name} passes again"
    ends_when = "the check passes again"
    name: str
    previous: Failure | None = Field(None, description="The status whose condition this clears")
    output: str = ""


class CheckChanged(EventData):
    """A status ended without a pass: the check now fails in another way, or is no longer configured."""

    type = "check.changed"
    says = "check {name} went from {previous} to {status}"
    name: str
    previous: Failure = Field(description="The status whose condition this clears")
    status: Literal["warning", "critical", "removed"]


class CheckCompleted(EventData):
    """A custom check ran because the engine asked for it, before returning the node to service."""

    type = "check.completed"
    name: str
    request: str = Field(description="The id of the engine's request")
    passed: bool
    status: Literal["ok", "skipped", "warning", "critical", "unknown"] | None = Field(
        None, description="`unknown` if it could not run. Only the self-test is ever `skipped`, which counts as passed"
    )
    output: str = ""

    def summary(self) -> str:
        if self.status in ("skipped", "unknown"):
            verb = "skipped" if self.status == "skipped" else "could not run"
            return f"{verb} the requested check {self.name}: {self.output}"
        return f"{'passed' if self.passed else 'failed'} the requested check {self.name}"
