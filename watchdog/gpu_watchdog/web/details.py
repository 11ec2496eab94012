"""What the page adds to the fleet's picture: a node's whole report, and the latest events."""

import asyncio
from collections import deque
from contextlib import aclosing, suppress
from typing import Any

from pydantic import ValidationError

from gpu_watchdog.bus.port import Bus, Entry, LogInfo
from gpu_watchdog.fleet.components import view_components
from gpu_watchdog.fleet.health import Health
from gpu_watchdog.fleet.rows import Row
from gpu_watchdog.model.events.base import Event, OpenCondition
from gpu_watchdog.model.events.catalog import describe
from gpu_watchdog.model.events.wire import BadEventError, decode
from gpu_watchdog.model.records import Heartbeat, Report
from gpu_watchdog.store.records import read_record

NODE_EVENTS = 200
_FIGURES = ("utilization_percent", "memory_used_bytes", "clock_mhz", "clock_reason", "power_watts", "power_limit_watts")


class Timeline:
    def __init__(self, node: str | None, length: int) -> None:
        self._node, self._length = node, length
        self._events: deque[dict[str, Any]] = deque(maxlen=length)
        self._read_to = LogInfo("", 0)

    @property
    def events(self) -> list[dict[str, Any]]:
        """Newest first."""
        return list(self._events)

    async def catch_up(self, bus: Bus, log: LogInfo) -> None:
        if log.identity != self._read_to.identity:
            self._events.clear()
            self._read_to = LogInfo(log.identity, 0)
        if (after := self._read_to.last) >= log.last:
            return
        if self._node is None:
            after = max(after, log.last - self._length)
        entries: deque[Entry] = deque(maxlen=self._length)
        async with aclosing(bus.read(after, self._node)) as batches:
            async for batch in batches:
                entries += (entry for entry in batch.entries if entry.position <= log.last)
                if batch.at_end or (batch.entries and batch.entries[-1].position >= log.last):
                    break
        for entry in entries:
            # The engine logs these; once is enough.
            with suppress(BadEventError):
                event = decode(entry.subject, entry.payload)
                self._events.appendleft(
                    {"time": event.time, "node": event.node, "type": event.type, "summary": describe(event)}
                )
        self._read_to = log


class Details:
    def __init__(self, node: str) -> None:
        self.heard: float | None = None
        """The time of its last heartbeat."""
        self._node = node
        self._timeline = Timeline(node, NODE_EVENTS)
        self._report: Report | None = None
        self._read_for: float | None = None
        self._lock = asyncio.Lock()

    async def catch_up(self, bus: Bus, log: LogInfo, picture_time: float) -> None:
        """Once for each picture, however many viewers ask."""
        async with self._lock:
            if picture_time == self._read_for:
                return
            self._read_for = picture_time
            report = await read_record(bus, "reports", self._node, Report)
            self._report = report.value if report else None
            beat = await read_record(bus, "heartbeats", self._node, Heartbeat)
            self.heard = beat.time if beat else None
            await self._timeline.catch_up(bus, log)

    def added_to(self, node: Row, health: Health) -> Row:
        report = self._report
        return node | {
            "read_at": report and report.time,
            "gpus": [row | _readings(report, row["pci"] or row["uuid"]) for row in node["gpus"]],
            "components": [each.model_dump() for each in view_components(report.components if report else (), health)],
            "conditions": [_condition_row(each, self._node) for each in report.conditions] if report else [],
            "events": self._timeline.events,
        }


def _condition_row(condition: OpenCondition, node: str) -> Row:
    try:
        summary = describe(
            Event(id="-", source="-", type=condition.type, time=condition.since, data=condition.data | {"node": node})
        )
    except ValidationError:
        summary = condition.type
    return {"type": condition.type, "since": condition.since, "summary": summary}


def _readings(report: Report | None, slot: str) -> Row:
    reading = next((each for each in report.gpus if each.slot == slot), None) if report else None
    if report is None or reading is None:
        return {"temperatures": {}, "ecc": {}} | dict.fromkeys(_FIGURES)
    limits = report.thresholds.get(slot, {})
    temperatures = {
        name: {"celsius": sensor.celsius, **limits.get(name, {})} for name, sensor in reading.temperatures.items()
    }
    usage = reading.model_dump(include={*_FIGURES, "ecc"})
    return {"temperatures": temperatures} | usage
