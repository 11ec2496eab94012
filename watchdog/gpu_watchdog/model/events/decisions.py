"""Events that the engine publishes. Rules can match them like any other."""

from typing import Literal

from pydantic import Field

from gpu_watchdog.model.events.base import EventData, Severity, Sign
from gpu_watchdog.model.text import format_duration


class _Decision(EventData):
    channel = "decisions"


class _AboutIncident(_Decision):
    incident: str
    rule: str
    severity: Severity
    message: str
    cause: str = Field(description="The id of the event that opened the incident")


class IncidentOpened(_AboutIncident):
    """A rule matched."""

    type = "incident.opened"
    says = "{rule}: {message}"


class IncidentResolved(_AboutIncident):
    """An incident ended."""

    type = "incident.resolved"
    says = "{rule} is resolved: {reason}"
    reason: str


class _AboutCordon(_Decision):
    rule: str
    cause: str = Field(description="The id of the event that led to the cordon")
    reason: str
    dry_run: bool = Field(False, description="True if no scheduler was touched: `dry_run`, or none is configured")


class NodeCordoned(_AboutCordon):
    """A node was taken out of service."""

    type = "node.cordoned"
    shows = Sign("repeated cordons", "aftermath")
    cleared_by = ("node.released",)
    again: bool = Field(False, description="True if an override has lapsed, and there is no new fault")

    def summary(self) -> str:
        return f"{'would cordon' if self.dry_run else 'cordoned'}: {self.reason}"


class NodeReleased(_AboutCordon):
    """The watchdog's cordon on a node is gone."""

    type = "node.released"
    ends_when = "the node is released"
    overridden: bool = Field(False, description="True if a person had put the node back, in the scheduler")

    def summary(self) -> str:
        return f"{'would release' if self.dry_run else 'released'}: {self.reason}"


class CordonRestored(_Decision):
    """An uncordon came soon after a reboot or driver reload. It is taken for a program's, and is undone once."""

    type = "cordon.restored"
    says = "was put back in service soon after a reboot or driver reload, and is cordoned again"
    advises = "To overrule the watchdog, run `gpu-watchdog release`."


class CordonOrphaned(_Decision):
    """The scheduler shows a cordon of ours that the engine has no record of. It stays until a person releases it."""

    type = "cordon.orphaned"
    says = "has a watchdog cordon but no incident"
    advises = "Check the node, then release it with `gpu-watchdog release`."


REFUSED_ADVICE = (
    "Check that the NATS stream has room, and that the node may publish to it. The events wait on the node."
)


class NodeSilent(_Decision):
    """A node's heartbeats stopped, or the bus refuses its events."""

    type = "node.silent"
    shows = Sign("silence", "aftermath")
    cleared_by = ("node.reporting",)
    advises = "Check that the node is up and its agent is running."
    seconds: int
    refused: str | None = Field(None, description="Set if its heartbeats come, to why the bus refuses its events")

    def summary(self) -> str:
        if self.refused:
            return f"has been unable to send its events for {format_duration(self.seconds)} ({self.refused})"
        return f"has sent no heartbeat for {format_duration(self.seconds)}"

    def next_step(self) -> str | None:
        return REFUSED_ADVICE if self.refused else super().next_step()


class NodeReporting(_Decision):
    """A silent node sends heartbeats again."""

    type = "node.reporting"
    says = "is reporting again"
    ends_when = "the node reports again"


class NodeFlooding(_Decision):
    """A node sends more than any agent would, and the engine skips the excess. One is sent for each storm."""

    type = "node.flooding"
    advises = "Stop what is sending them. The engine then asks the node's agent for what it has missed."
    sender: str = Field(description="The node. `node` is `_fleet` if the engine has had no valid event from it")
    per_second: int = Field(description="How many of its events the engine still reads")
    limit: str | None = Field(None, description="Set if it is past a limit other than the rate, to that limit in words")

    def summary(self) -> str:
        who = "" if self.sender == self.node else f"{self.sender} "
        if self.limit:
            return f"{who}is past the limit of {self.limit}; the rest are skipped"
        return f"{who}is flooding the bus; its events past {self.per_second} a second are skipped"


class BudgetExhausted(_Decision):
    """Cordons are waiting, because as many nodes are out as `max_cordoned` allows."""

    type = "budget.exhausted"
    cleared_by = ("budget.available",)
    says = "cordon budget of {limit} is used up ({scope}); further cordons wait"
    advises = "Look for a common cause in `gpu-watchdog status` before raising max_cordoned."
    scope: str = Field(description="`fleet`, or a label and its value, such as `rack=r12`")
    limit: int
    moot: bool = Field(False, description="True if no scheduler and no command is configured, so nothing is held back")


class BudgetAvailable(_Decision):
    """No cordon waits for this budget any more."""

    type = "budget.available"
    says = "no cordon waits for the budget ({scope})"
    ends_when = "no cordon waits for the budget"
    scope: str


class ActionFailed(_Decision):
    """An action failed, or is past its deadline. One event stands for a whole run of retries."""

    type = "action.failed"
    advises = "Fix the cause of the error; the engine's log has every attempt."
    action: Literal["cordon", "release", "drain", "run", "check", "notify", "restart_clients"]
    target: str | None = Field(None, description="The receiver, command or check")
    rule: str | None = None
    cause: str | None = None
    error: str
    retrying: bool

    def summary(self) -> str:
        action = f"{self.action} {self.target}" if self.target else self.action
        return f"{action} failed{' and will be retried' if self.retrying else ''}: {self.error}"


class ActionCompleted(_Decision):
    """A drain or a command finished, or a job was requeued, or a dry run left out a drain, command or check."""

    type = "action.completed"
    action: Literal["drain", "run", "check", "requeue"]
    target: str | None = None
    rule: str
    cause: str
    dry_run: bool = False

    def summary(self) -> str:
        action = f"{self.action} {self.target}" if self.target else self.action
        return f"would {action}" if self.dry_run else f"{action} is done"


class NotificationSent(_Decision):
    """A receiver accepted a notification. It is the one type that rules cannot match, or they would loop."""

    type = "notification.sent"
    incident: str
    rule: str
    receiver: str
    status: Literal["opened", "updated", "resolved"]
    to: str | None = Field(None, description="The address of a job's owner")
    folded: bool = Field(False, description="True if it took no new message: an earlier one about the fault covers it")

    def summary(self) -> str:
        if self.folded:
            return f"no new message for {self.receiver}: {self.rule} {self.status}"
        return f"notified {self.to or self.receiver}: {self.rule} {self.status}"


class RuleFailed(_Decision):
    """A rule's expression or message failed on an event, or was too slow. At most one an hour is sent for each rule."""

    type = "rule.failed"
    says = "rule {rule} failed on an event: {error}"
    advises = "Correct the rule and reload the engine."
    rule: str
    cause: str
    error: str
