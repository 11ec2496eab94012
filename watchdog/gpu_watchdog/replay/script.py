"""The schema of a file of rule tests, and the expansion of its short events into full ones."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from gpu_watchdog.agent.log_merger import EVENT_TYPES
from gpu_watchdog.config.document import Place, explain
from gpu_watchdog.config.engine import Limit
from gpu_watchdog.config.problems import unknown
from gpu_watchdog.config.remediation import RemediationSettings
from gpu_watchdog.config.section import OneOrMore, Section, mistake
from gpu_watchdog.model.events.base import Event, EventData, NodeName
from gpu_watchdog.model.events.catalog import CATALOG, cleared_by
from gpu_watchdog.model.events.conditions import follow
from gpu_watchdog.model.snapshot import Component, Gpu, Owner
from gpu_watchdog.model.text import Duration, format_duration, parse_duration
from gpu_watchdog.probes.kernel_log.records import Record
from gpu_watchdog.probes.kernel_log.verdicts import verdict_on
from gpu_watchdog.rules.schema import EventType

DEFAULT_NODE = "node-1"
START = datetime(2026, 1, 1, tzinfo=UTC).timestamp()
_WITH_TARGET = ("notify", "run")
_WHOLE_NODE = ("agent.", "node.", "driver.", "check.", "sku.", "log.", "outbox.", "sxid.", "port.", "sensor.", "mce.")
_COMPONENTS = {"port": {"kind": "port", "name": "mlx5_0/1"}, "sensor": {"kind": "fan", "name": "FAN1"}}
"""What an event is about if the case does not say, by the first word of its type."""
_WHOLE_SLOT = ("device.replaced", "device.removed")
# These distinguish conditions of one type on one GPU.
_IDENTITY = ("sensor", "level", "cause", "kind", "action", "name", "status", "scope", "source")
_USUAL: dict[str, Any] = {"reason": "missing", "celsius": 91, "threshold": 89, "width": 8, "max_width": 16}
_USUAL |= {"nodes": [DEFAULT_NODE], "step": "reboot"}
_BLANK: dict[Any, Any] = {int: 1, str: "test", bool: True, list: [0], AwareDatetime: "1h"}


Verb = Literal["open", "resolve", "cordon", "release", "drain", "notify", "fail", "remedy reset_gpu", "remedy reboot"]
_RemedyCommand = Annotated[str, Field(pattern="^remedy run .")]


def _as_words(action: Any) -> str:
    """`cordon` stays as it is, and `{notify: ops}` becomes `notify ops`."""
    if not isinstance(action, dict):
        if action not in get_args(Verb) and not str(action).startswith("remedy run "):
            raise mistake(unknown("outcome", action, [*get_args(Verb), "remedy run NAME", "{run: NAME}"]))
        return str(action)
    verb, target = next(iter(action.items()), ("", None))
    if len(action) != 1 or verb not in _WITH_TARGET or not isinstance(target, str):
        raise mistake("expected {notify: RECEIVER} or {run: COMMAND}, with one name")
    return f"{verb} {target}"


ExpectedAction = Annotated[
    str, BeforeValidator(_as_words, json_schema_input_type=Verb | _RemedyCommand | dict[Literal["notify", "run"], str])
]


class Given(BaseModel):
    """An event. Any other key is a field of its data."""

    model_config = ConfigDict(extra="allow", frozen=True)

    at: Duration | None = Field(None, description="Since the case began. Default: the time of the event before")
    event: EventType


class Expected(Section):
    """What one rule does about one node at one time."""

    at: Duration = 0.0
    does: OneOrMore[ExpectedAction]
    rule: str | None = Field(None, description="Default: the case's rule")
    node: NodeName = DEFAULT_NODE
    message: str | None = Field(None, description="Part of the message of the incident that opens")


class Budgets(Section):
    max_cordoned: Limit = "100%"
    max_cordoned_per: dict[str, Limit] = Field(default_factory=dict)
    remediation: RemediationSettings | None = None


class Case(Section):
    name: str
    rule: str | None = Field(None, description="The rule that the case is about")
    engine: Budgets = Budgets()
    events: list[Given] = Field(min_length=1)
    expect: list[Expected] = Field(description="All that happens. An empty list says that nothing does")
    ignore: OneOrMore[str] = Field([], description="Rules that run, but whose outcomes are not compared")


class CaseFile(Section):
    version: int = 1
    rules: OneOrMore[Path] | None = Field(
        None, description="Relative to this file. Default: the folder above tests/, or else the engine's rules"
    )
    tests: list[Case] = Field(min_length=1, max_length=1000)

    @field_validator("version")
    @classmethod
    def _readable(cls, version: int) -> int:
        if version != 1:
            raise mistake(f"this release reads version 1 of rule tests, not {version}; upgrade gpu-watchdog")
        return version


class ScriptError(Exception):
    def __init__(self, place: Place, problem: str) -> None:
        self.place, self.problem = place, problem


class Script:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.end = 0.0
        self._labels: dict[str, Any] = {}
        self._open: dict[str, dict[str, Event]] = {}

    def add(self, given: Given) -> None:
        """Raises ScriptError, with a place inside `given`."""
        if given.at is not None and given.at < self.end:
            raise ScriptError(("at",), f"the event before is at {format_duration(self.end)}; list them in order")
        self.end = given.at or self.end
        model = CATALOG[given.event]
        fields = {key: value for key, value in (given.model_extra or {}).items() if value is not None}
        _check_keys(fields, model, ())
        node = str(fields.setdefault("node", DEFAULT_NODE))
        self._labels[node] = fields.setdefault("labels", self._labels.get(node, {}))
        if (usual := _COMPONENTS.get(given.event.partition(".")[0])) and "expected" not in fields:
            fields.setdefault("component", usual)
        has_component = isinstance(fields.get("component"), dict)
        has_gpu = model.channel == "events" and not has_component and not given.event.startswith(_WHOLE_NODE)
        fields["gpu"] = _gpu(fields.get("gpu", "0" if has_gpu else "none"), node)
        fields["owners"] = _owners(fields.get("owners", []))
        conditions = self._open.setdefault(node, {})
        for inherited in list(_cleared(conditions, given.event, fields)) or [{}]:
            event = Event.of(self._completed(model, inherited | fields), START + self.end, f"event-{len(self.events)}")
            follow(conditions, event)
            self.events.append(event)

    def _completed(self, model: type[EventData], fields: dict[str, Any]) -> EventData:
        for name, field in model.model_fields.items():
            if field.is_required() and name not in fields:
                fields[name] = _default(name, field.annotation)
            if field.annotation is AwareDatetime:
                with suppress(ValueError):
                    fields[name] = datetime.fromtimestamp(START + self.end + parse_duration(fields[name]), UTC)
        try:
            data = model.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            # A field that takes several types adds the name of the one tried to the place.
            if not isinstance(fields.get(str(first["loc"][0])), dict | list):
                first["loc"] = first["loc"][:1]
            raise ScriptError(*explain(first)) from None
        values, pci = data.model_dump(), data.gpu.pci if data.gpu else None
        if kind := next((kind for kind, event in EVENT_TYPES.items() if event is model), None):
            level = values.get("level", "")
            kind = "recovery_needed" if level in ("needed", "reboot_needed") else kind
            verdict = verdict_on(Record(kind, pci, values.get("code"), level=level))
            known = {**verdict._asdict(), "advice": verdict.advice, "pci": pci or ""}
            data = model.model_validate(known | fields)
        if model.cleared_by and not data.condition:
            details = (str(values[key]) for key in _IDENTITY if key in values)
            data.condition = "/".join([model.type, Event.of(data, 0).slot or "node", *details])
        return data


def _check_keys(fields: dict[str, Any], model: type[BaseModel], place: Place) -> None:
    for key in fields:
        if key not in model.model_fields:
            raise ScriptError((*place, key), unknown("field", key, model.model_fields))


def _default(name: str, annotation: Any) -> Any:
    if get_origin(annotation) is Literal:
        return "critical" if "critical" in get_args(annotation) else get_args(annotation)[0]
    return _USUAL.get(name) or _BLANK.get(get_origin(annotation) or annotation, 1)


def _gpu(given: Any, node: str) -> dict[str, Any] | None:
    if given == "none":
        return None
    fields = given if isinstance(given, dict) else {"index": given}
    _check_keys(fields, Gpu, ("gpu",))
    if (index := str(fields.get("index", 0))) not in map(str, range(128)):
        raise ScriptError(("gpu",), "gpu must be an index below 128, a mapping such as {index: 1, sku: H100}, or none")
    usual = {"vendor": "nvidia", "sku": "NVIDIA H100 80GB HBM3", "pci": f"0000:{0x10 + int(index):02x}:00.0"}
    return {"index": index, "uuid": f"GPU-{node}-{index}", **usual, **fields}


def _owners(given: Any) -> list[Any]:
    owners = []
    for index, owner in enumerate(given if isinstance(given, list) else [given]):
        fields = owner if isinstance(owner, dict) else {"user": owner}
        _check_keys(fields, Owner, ("owners", index))
        owners.append({"pid": 1000 + index} | fields)
    return owners


def _cleared(conditions: dict[str, Event], event_type: str, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """What a clearing event takes over from each open condition that it fits. An agent sends one for each."""
    if event_type in _WHOLE_SLOT or "condition" in fields:
        return
    part = fields.get("component")
    slot = (fields["gpu"] or {}).get("pci")
    if isinstance(part, dict):
        slot = Component(**{name: str(part.get(name) or "") for name in Component.model_fields}).slot
    # A check's clearing event has the condition's status as `previous`.
    wanted = fields | {"status": fields.get("previous")}
    for key, raising in conditions.items():
        fits = all(wanted.get(name) in (None, raising.data[name]) for name in _IDENTITY if name in raising.data)
        if fits and raising.slot == slot and event_type in cleared_by(raising.type):
            shared = {name: raising.data[name] for name in _IDENTITY if name in raising.data}
            if "status" in shared:
                shared["previous"] = shared.pop("status")
            yield shared | {"condition": key}
