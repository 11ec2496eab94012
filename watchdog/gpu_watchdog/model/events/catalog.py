"""Every event type that this version knows, by name."""

from pydantic import ValidationError

from gpu_watchdog import signals
from gpu_watchdog.model.events import (
    census,
    checks,
    commands,
    decisions,
    devices,
    lifecycle,
    logged,
    machines,
    remedies,
    storage,
)
from gpu_watchdog.model.events.base import Event, EventData
from gpu_watchdog.model.snapshot import Gpu
from gpu_watchdog.model.subjects import Channel
from gpu_watchdog.model.text import one_line
from gpu_watchdog.model.tolerant import read_tolerantly

CATALOG: dict[str, type[EventData]] = {
    model.type: model
    for module in (
        devices,
        *signals.modules(),
        logged,
        checks,
        lifecycle,
        storage,
        decisions,
        machines,
        census,
        remedies,
        commands,
    )
    for model in vars(module).values()
    if isinstance(model, type) and issubclass(model, EventData) and "type" in vars(model)
}


def cleared_by(event_type: str) -> tuple[str, ...]:
    """The types that clear the condition which this type raises; none if it raises no condition."""
    return CATALOG[event_type].cleared_by if event_type in CATALOG else ()


def channel_of(event_type: str) -> Channel:
    return CATALOG[event_type].channel if event_type in CATALOG else "events"


def typed(event: Event) -> EventData | None:
    """The event's data as its model, or None if this version cannot read it."""
    try:
        return read_tolerantly(CATALOG[event.type], event.data)[0]
    except (KeyError, ValidationError):
        return None


def describe(event: Event) -> str:
    """One line on what happened, to follow the node's name."""
    data = typed(event)
    words = data.summary() if data else event.type
    if (component := event.component) and not event.type.startswith("incident."):
        words = f"{component.label()} {words}"
    elif (gpu := event.data.get("gpu")) and not event.type.startswith("incident."):
        known = Gpu.model_validate(gpu)
        words = f"{known.label() if known.index is None else f'GPU {known.index}'} {words}"
    return one_line(f"DRILL: {words}" if event.data.get("drill") and event.source != "/engine" else words)
