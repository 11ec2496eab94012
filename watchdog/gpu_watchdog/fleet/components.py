"""A node's ports, fans and power supplies with their health, as `check`, `explain`, `doctor` and the page list them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from gpu_watchdog.fleet.health import Health
from gpu_watchdog.model.base import Model
from gpu_watchdog.model.snapshot import ComponentReading
from gpu_watchdog.model.text import listing, one_line

ComponentHealth = Literal["faulty", "degraded", "unknown", "healthy", "not watched"]
COMPONENT_HEADS = ("component", "count", "health", "state", "names")
_LONGEST = 200
_ROOM_FOR_FAULTS, _ROOM = 200, 40


class ComponentView(Model):
    kind: str
    name: str
    pci: str | None
    health: ComponentHealth
    state: str


def view_components(readings: Iterable[ComponentReading], health: Health) -> list[ComponentView]:
    """The worst first."""
    views = [
        ComponentView(
            kind=one_line(each.component.kind, _LONGEST),
            name=one_line(each.component.name, _LONGEST),
            pci=each.component.pci,
            health=_health(each, health),
            state=one_line(each.state, _LONGEST),
        )
        for each in readings
    ]
    return sorted(views, key=lambda view: get_args(ComponentHealth).index(view.health))


def _health(reading: ComponentReading, health: Health) -> ComponentHealth:
    if not reading.watched:
        return "not watched"
    if not health.known:
        return "unknown"
    problem = health.parts.get(reading.component.slot)
    if reading.working is False or problem == "faulty":
        return "faulty"
    return "degraded" if problem else "healthy" if reading.working else "unknown"


def component_rows(views: Sequence[ComponentView]) -> list[list[object]]:
    """Under COMPONENT_HEADS. Those that are alike share a row, since a node can have 40 fans."""
    alike = defaultdict(list)
    for view in views:
        alike[view.kind, view.health, view.state].append((view.name, 1))
    return [
        [kind, len(names), health, state, listing(names, _ROOM if health == "healthy" else _ROOM_FOR_FAULTS)]
        for (kind, health, state), names in alike.items()
    ]
