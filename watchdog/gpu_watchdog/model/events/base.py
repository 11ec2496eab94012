"""The CloudEvents envelope, and what the data of every event has in common."""

import uuid
from datetime import UTC, datetime
from enum import IntEnum
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self
from urllib.parse import quote

from pydantic import AwareDatetime, ConfigDict, Field, field_serializer

from gpu_watchdog.model.base import Model
from gpu_watchdog.model.snapshot import Component, Gpu, Owner
from gpu_watchdog.model.subjects import Channel

MAX_EVENT_BYTES = 256 * 1024
_SOURCES = {"decisions": "/engine", "commands": "/operator"}

NodeName = Annotated[str, Field(min_length=1, max_length=253)]
Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
Blame = Literal["hardware", "application", "network", "slowness", "unknown"]

Role = Literal["cause", "symptom", "effect", "aftermath", "apart"]
"""Nearest to the cause first. A `cause` and a `symptom` show on the part that failed, and an `effect` soon after on any
part. The `aftermath` may come at any time while the node is failing. What is `apart` is not about the hardware."""

Need = Literal["none", "investigate", "restart_job", "reset_gpu", "reboot", "inspect", "replace"]
"""How strong a next step is, the weakest first. The last two take a person at the machine."""


class Sign(NamedTuple):
    """What an event shows, for grouping its incident into a fault."""

    kind: str
    role: Role = "apart"
    need: Need = "investigate"


class Priority(IntEnum):
    """A full outbox drops the lowest first."""

    ROUTINE = 0
    CONDITION = 1
    """An event that raises or clears a condition. `outbox.overflowed` makes up for it, by listing those still open."""
    FAULT = 2
    VITAL = 3


class Common(Model):
    """The fields that mean the same in every event, including types that this version does not know."""

    node: NodeName
    labels: dict[str, str] = {}
    gpu: Gpu | None = None
    component: Component | Literal["driver", "vbios"] | None = Field(
        None, description="What the event is about, if not a GPU or the whole node. Only `version.changed` has a word"
    )
    condition: str | None = Field(None, description="The key of the lasting problem that this event raises or clears")
    owners: list[Owner] = Field([], description="The processes last known to use the GPU")
    drill: Literal["notify", "cordon"] | None = Field(None, description="Set on a drill, to how far it may go")


class EventData(Common):
    """Subclass this once for each event type. The docstring is the type's description in the JSON Schema."""

    type: ClassVar[str]
    channel: ClassVar[Channel] = "events"
    cleared_by: ClassVar[tuple[str, ...]] = ()
    priority: ClassVar[Priority | None] = None
    says: ClassVar[str]
    """The summary, with fields in braces. Override `summary` where that is not enough."""
    advises: ClassVar[str | None] = None
    shows: ClassVar[Sign | None] = None
    """Override `sign` where it depends on the data."""
    ends_when: ClassVar[str | None] = None
    """For an event that can end an incident: the words that follow "It ends once"."""

    def summary(self) -> str:
        """What happened, in plain words, without the node's or the GPU's name."""
        return self.says.format_map(vars(self))

    def next_step(self) -> str | None:
        """What an operator should do about it."""
        return self.advises

    def sign(self) -> Sign:
        if self.shows:
            return self.shows
        on_part = self.channel == "events" and (self.gpu or isinstance(self.component, Component))
        return Sign(self.type.partition(".")[0], "symptom") if on_part else Sign(self.type.replace(".", " "))

    def may_be_shared(self) -> bool:
        """Its cause may be outside the node, as in a switch. If many nodes have it at once, none is taken out."""
        return False

    def explains(self) -> tuple[str, ...]:
        """The kinds of fault for which this condition is the likely cause, while it is open on their node."""
        return ()

    def blame(self) -> Blame:
        """What to tell the owner of a job that was on the GPU."""
        return "hardware" if self.gpu or isinstance(self.component, Component) else "unknown"

    def disproved_by(self, levels: "Levels") -> bool:
        """For a condition of the whole node: whether an agent with no memory of it would have found it again by now."""
        return True

    def importance(self) -> Priority:
        """Override this where it depends on the data."""
        if self.priority is not None:
            return self.priority
        lasting = self.condition or self.cleared_by or getattr(self, "conditions", None) is not None
        return Priority.CONDITION if lasting else Priority.FAULT


def sender_of(agent: str, boot: str | None) -> str:
    return f"{agent}/{boot or ''}"


def _is_unset(value: object) -> bool:
    return value is None


class Event(Model):
    """`data` stays a plain mapping, so that fields and types from other versions pass through whole."""

    model_config = ConfigDict(extra="allow")

    specversion: Literal["1.0"] = "1.0"
    id: str = Field(min_length=1, max_length=200)
    source: str
    type: str = Field(pattern=r"^[a-z0-9_]+\.[a-z0-9_]+$", max_length=100)
    time: AwareDatetime
    agentid: str | None = Field(None, max_length=64, exclude_if=_is_unset, description="New with the agent's state")
    bootid: str | None = Field(None, max_length=64, exclude_if=_is_unset, description="The kernel's id of this boot")
    agentseq: int | None = Field(None, ge=0, exclude_if=_is_unset, description="Counts this agent's events, from 1")
    data: dict[str, Any]

    @classmethod
    def of(cls, data: EventData, now: float, event_id: str | None = None) -> Self:
        return cls(
            id=event_id or str(uuid.uuid4()),
            source=_SOURCES.get(data.channel) or f"/nodes/{quote(data.node, safe='')}",
            type=data.type,
            time=datetime.fromtimestamp(round(now, 3), UTC),
            data=data.model_dump(mode="json", exclude_none=True, exclude=None if data.owners else {"owners"}),
        )

    @property
    def node(self) -> str:
        return str(self.data["node"])

    @property
    def sender(self) -> str | None:
        """One agent in one boot. None for any other publisher, and for the agent of release cf6fb05."""
        return self.agentid and sender_of(self.agentid, self.bootid)

    @property
    def condition(self) -> str | None:
        return self.data.get("condition")

    @property
    def slot(self) -> str | None:
        """Which part of the node this is about: a GPU's PCI address or UUID, or a component's `slot`."""
        if component := self.component:
            return component.slot
        gpu = self.data.get("gpu") or {}
        return gpu.get("pci") or gpu.get("uuid")

    @property
    def component(self) -> Component | None:
        found = self.data.get("component")
        return Component.model_validate(found) if isinstance(found, dict) else None

    @field_serializer("time", when_used="json")
    def _in_milliseconds(self, time: datetime) -> str:
        return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class OpenCondition(Model):
    """A lasting problem, with the event that raised it."""

    condition: str
    type: str
    since: AwareDatetime
    data: dict[str, Any] = {}

    def as_event(self, listing: Event) -> Event:
        return _part_of(listing, self.data | {"condition": self.condition}, type=self.type, time=self.since)


class PastEvent(Model):
    """An earlier event that raised no condition, such as an Xid or a reset."""

    type: str
    time: AwareDatetime
    agentseq: int
    data: dict[str, Any] = {}

    def as_event(self, listing: Event) -> Event:
        return _part_of(listing, self.data, type=self.type, time=self.time, agentseq=self.agentseq)


def _part_of(listing: Event, data: dict[str, Any], **envelope: Any) -> Event:
    common = {"node": listing.node, "labels": listing.data.get("labels", {}), "conditions": None}
    return Event.model_validate(vars(listing) | envelope | {"data": data | common})


class Levels(Model):
    """All that is wrong on a node right now, so that a reader who missed an event can catch up."""

    conditions: list[OpenCondition] | None = None
    answering: list[str] = Field(
        [], description="The GPUs just read. Only for these does an unlisted condition mean health."
    )
    components: list[str] | None = Field(None, description="The same for components, each by its kind and place")
    cards: dict[str, str] | None = Field(None, description="The UUID of each GPU just read, by its slot")
    checks: dict[str, bool] | None = Field(None, description="For each scheduled check, whether it has had a result")
    remedies: list[str] | None = Field(None, max_length=70, description="The steps that `agent.remedies` allows")
    recent: list[PastEvent] | None = Field(
        None, description="In `agent.restated`: the latest of each kind of one-off event in this boot, oldest first"
    )
