"""The fleet as the agents, the scheduler and the engine each report it, and whether each view is current."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_watchdog.bus.port import Bus, Record
from gpu_watchdog.model.allocations import Allocation, Survey
from gpu_watchdog.model.cards import NodeCards
from gpu_watchdog.model.records import Heartbeat
from gpu_watchdog.model.state import NodeState, State
from gpu_watchdog.model.subjects import FLEET
from gpu_watchdog.model.text import format_duration
from gpu_watchdog.store.records import Mirror, Stored, decode, read_records
from gpu_watchdog.store.state_store import Head, read_state

SURVEY = FLEET
"""The key of the `Survey`, beside the nodes' in `allocations`."""

# An agent rewrites its report every minute. Heartbeats alone do not keep it current.
_OLDEST_REPORT = 200.0


@dataclass(slots=True)
class DriverView:
    report: NodeCards
    age: float
    doubt: str | None
    """Why the report may be out of date."""


@dataclass(frozen=True)
class SchedulerView:
    kind: str | None = None
    """None if the fleet has no scheduler."""
    nodes: dict[str, Allocation] = field(default_factory=dict)
    age: float | None = None
    doubt: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class EngineView:
    state: State
    leader: str | None
    """None if no engine has renewed the lease in time."""
    backlog: int


def labels_of(node: NodeState | None, reported: dict[str, str], listed: Allocation | None = None) -> dict[str, str]:
    """The engine's, once it has merged the scheduler's into them. The others stand in for a node that is new to it."""
    if node and node.scheduler_labels is not None:
        return node.labels
    return reported | (node.labels if node else {}) | (listed.labels if listed else {})


def stale_reason(beat: Stored[Heartbeat] | None, now: float) -> str | None:
    """Why the present state of the node's GPUs is unknown; None if its agent is reading them."""
    if beat is None or beat.value.is_stale(now - beat.time):
        return "the node is silent"
    if beat.value.refused:
        return "the bus refuses the node's events"
    return None if beat.value.watching else "the agent is paused, stopped or without a driver"


def driver_view(report: Stored[NodeCards], beat: Stored[Heartbeat] | None, now: float) -> DriverView:
    """An agent reports each change at once, so a report is as fresh as the last heartbeat that says it is watching."""
    if (doubt := stale_reason(beat, now)) or beat is None:
        seen = report.value.time.timestamp()
    elif now - report.time > _OLDEST_REPORT:
        doubt, seen = "the node's report is overdue", report.time
    else:
        seen = max(beat.time, report.time)
    return DriverView(report.value, max(now - seen, 0), doubt)


def driver_views(
    reports: Mapping[str, Stored[NodeCards]], beats: Mapping[str, Stored[Heartbeat]], now: float
) -> dict[str, DriverView]:
    return {name: driver_view(report, beats.get(name), now) for name, report in reports.items()}


async def read_drivers(bus: Bus, now: float) -> dict[str, DriverView]:
    beats = await read_records(bus, "heartbeats", Heartbeat)
    return driver_views(await read_records(bus, "reports", NodeCards), beats, now)


def allocations_mirror() -> Mirror[Allocation]:
    return Mirror("allocations", Allocation, SURVEY)


async def read_scheduler(bus: Bus, now: float, mirror: Mirror[Allocation] | None = None) -> SchedulerView:
    # First, since it is written last: the nodes' records are then at least as new.
    if (record := await bus.get("allocations", SURVEY)) is None:
        return SchedulerView()
    if (survey := decode(record, Survey)) is None:
        return SchedulerView("unknown", doubt="the scheduler's view is damaged or from a newer gpu-watchdog")
    if survey.scheduler is None:
        return SchedulerView()
    if survey.age is None:
        return SchedulerView(survey.scheduler, doubt="the scheduler has not been read", problem=survey.problem)
    age = max(now - record.time, 0) + survey.age
    doubt = f"the scheduler's view is {format_duration(age)} old" if age > survey.good_for else None
    stored = await (mirror or allocations_mirror()).catch_up(bus)
    nodes = {name: each.value for name, each in stored.items()}
    return SchedulerView(survey.scheduler, nodes, age, doubt, survey.problem)


async def read_engine(bus: Bus) -> EngineView:
    state, head, record = await read_state(bus)
    return EngineView(state, leader_of(head, record), await read_backlog(bus, head))


async def read_backlog(bus: Bus, head: Head) -> int:
    return max((await bus.info()).last - head.position, 0)


def leader_of(head: Head, record: Record | None) -> str | None:
    return head.holder if record and time.time() - record.time < head.lease else None
