"""What operators ask of the engine."""

from pydantic import AwareDatetime, Field

from gpu_watchdog.model.events.base import EventData, Sign
from gpu_watchdog.model.snapshot import Gpu


class _Command(EventData):
    channel = "commands"
    by: str = Field(description="Who asked, as their command line states it")
    reason: str = ""


class ReleaseRequested(_Command):
    """End this node's incidents and lift the watchdog's cordon."""

    type = "release.requested"

    def summary(self) -> str:
        return f"release asked for by {self.by}" + (f": {self.reason}" if self.reason else "")


class HoldRequested(_Command):
    """Keep this node out of service until it is released."""

    type = "hold.requested"

    def sign(self) -> Sign:
        """Only the holds of one command are alike."""
        return Sign(self.summary()[:200])

    def summary(self) -> str:
        return f"held by {self.by}" + (f": {self.reason}" if self.reason else "")


class ForgetRequested(_Command):
    """Drop this node, which has left the fleet."""

    type = "forget.requested"

    def summary(self) -> str:
        return f"forgotten by {self.by}" + (f": {self.reason}" if self.reason else "")


class RemediationRequested(_Command):
    """Start the ladder on this node. For the node `_fleet`: let remedies start again, after they were stopped."""

    type = "remediation.requested"
    shows = Sign("remedy by hand")
    step: str | None = Field(None, description="Where to start. By default, at the remedy of the node's faults")
    gpus: list[Gpu] = Field([], max_length=64, description="Those to reset. By default, those that have a fault")

    def summary(self) -> str:
        return f"remedy asked for by {self.by}" + (f": {self.reason}" if self.reason else "")


class SilenceAdded(_Command):
    """Until `expires`, take no action on incidents that match all of `node`, `match_labels` and `rule`.

    A silence of several nodes is one of these for each, with the same `silence`.
    """

    type = "silence.added"
    says = "silence {silence} added by {by}: {reason}"
    silence: str
    match_labels: dict[str, str] = Field(default_factory=dict)
    rule: str | None = None
    expires: AwareDatetime


class SilenceRemoved(_Command):
    """End a silence early."""

    type = "silence.removed"
    says = "silence {silence} removed by {by}"
    silence: str
