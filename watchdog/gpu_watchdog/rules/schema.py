"""A rule as it is written in a file."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from gpu_watchdog.config.problems import unknown
from gpu_watchdog.config.section import OneOrMore, Section, mistake
from gpu_watchdog.model.actions import DrainScope
from gpu_watchdog.model.events.base import Severity
from gpu_watchdog.model.events.catalog import CATALOG, cleared_by
from gpu_watchdog.model.remedies import Remedy
from gpu_watchdog.model.text import Duration, PositiveDuration

MAX_SOURCE = 2000


def _known_type(name: str) -> str:
    if name not in CATALOG:
        raise mistake(unknown("event type", name, CATALOG))
    if name == "notification.sent":
        raise mistake("rules cannot match notification.sent, or one message would lead to the next")
    return name


_MATCHABLE = sorted(CATALOG.keys() - {"notification.sent"})
EventType = Annotated[str, AfterValidator(_known_type), WithJsonSchema({"enum": _MATCHABLE})]


class Count(Section):
    at_least: int = Field(ge=1, le=10_000)
    within: PositiveDuration


class Until(Section):
    event: OneOrMore[EventType] = Field(default_factory=list)
    for_: Duration = Field(0.0, alias="for")
    check: str | None = None


class Action(Section):
    """One item of `actions`. An empty `notify` list means every receiver."""

    cordon: bool = False
    drain: DrainScope | None = None
    notify: OneOrMore[str] | None = None
    run: str | None = None


_BARE: dict[str, dict[str, Any]] = {"cordon": {"cordon": True}, "drain": {"drain": "all"}, "notify": {"notify": []}}
_Written = Literal["cordon", "drain", "notify"] | Action


def _expand(action: Any) -> Any:
    for name in action if isinstance(action, dict) else [str(action)]:
        if name not in Action.model_fields:
            raise mistake(unknown("action", name, Action.model_fields), name)
        if not isinstance(action, dict) or action[name] is None:
            if name not in _BARE:
                raise mistake('"run" needs the name of one of engine.commands: {run: NAME}')
            action = (action if isinstance(action, dict) else {}) | _BARE[name]
    return action


def _manual_or_mapping(until: Any) -> Any:
    if isinstance(until, str) and until != "manual":
        if until in CATALOG:
            raise mistake(f'"{until}" is an event; did you mean until: {{event: {until}}}?')
        raise mistake(unknown("until", until, ["manual", "{event: ..., for: ..., check: ...}"]))
    # Validated here, so that a mistake in the mapping is not also reported as "not manual".
    return until if until == "manual" else Until.model_validate(until)


class RuleSpec(Section):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")
    enabled: bool = True
    event: EventType
    when: str | None = Field(None, max_length=MAX_SOURCE)
    for_: Duration = Field(0.0, alias="for")
    count: Count | None = None
    per: str = "gpu"
    severity: Severity = "warning"
    actions: OneOrMore[Annotated[Action, BeforeValidator(_expand, json_schema_input_type=_Written)]]
    message: str | None = Field(None, max_length=MAX_SOURCE)
    until: Annotated[Until | Literal["manual"] | None, BeforeValidator(_manual_or_mapping)] = None
    cooldown: Duration = 0.0
    remedy: Remedy | None = None

    @model_validator(mode="before")
    @classmethod
    def _nothing_left_blank(cls, given: Any) -> Any:
        """An unfinished `when:` must not match everything."""
        for key, value in given.items() if isinstance(given, dict) else ():
            if value is None:
                raise mistake(f'"{key}" has no value; give it one, or remove the line', key)
        return given

    @model_validator(mode="after")
    def _can_end(self) -> Self:
        until = self.until if isinstance(self.until, Until) else Until()
        takes_node_out = any(action.cordon or action.drain or action.run for action in self.actions)
        if takes_node_out and self.event == "node.cordoned" and self.until != "manual":
            raise mistake("a cordon on node.cordoned keeps itself alive; say `until: manual`", "event")
        if takes_node_out and self.event.startswith("budget."):
            raise mistake(f"{self.event} is about no node, so its rule can only notify", "actions")
        if cleared_by(self.event):
            return self
        if takes_node_out and not (self.until == "manual" or until.event or until.for_):
            raise mistake(
                f"nothing clears {self.event}, so a rule that cordons or runs a command must say `until`,"
                " with an event, a time or `manual`; try `until: {event: node.rebooted}`",
                "actions",
            )
        if self.for_ and not until.event:
            raise mistake(
                f"nothing clears {self.event}, so `for` has nothing to wait for; did you mean `count`?", "for"
            )
        return self


class RuleFile(Section):
    rules: list[Any] = Field(default_factory=list, max_length=1000)
