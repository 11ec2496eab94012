"""Turns what `ipmitool sdr type` prints into readings, by each sensor's type and states and never by its name.

    PS2 Status       | 63h | ok  | 10.2 | Presence detected, Power Supply AC lost

The columns are the name, the number, the status, the entity (the part that it is on), and a figure or states or both.
The status of a sensor with states is `ok` whatever they are.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_watchdog.model.snapshot import Component
from gpu_watchdog.model.text import one_line
from gpu_watchdog.signals.sensors import FAN, REASONS, SUPPLY, BmcSensor

# A power unit is all the supplies together.
_KINDS = {"Fan": FAN, "Power Supply": SUPPLY, "Power Unit": SUPPLY}
SCRIPT = "".join(f'echo = {name}\nsdr type "{name}"\n' for name in _KINDS)
"""For `ipmitool exec`."""
_MOST = 200
_ROW = re.compile(r"(.{0,32}) \| ([0-9A-F]{2}h) \| (\w{2,3}) ? \| +(\d{1,3}\.\d{1,3}) \| ?(.*)")
_FIGURE = re.compile(r"(-?\d{1,9}(?:\.\d+)?) ([^,]*)")
# Entities that are one bay each: a power supply, a fan, a cooling device.
_BAYS = ("10.", "29.", "30.")

# How the states begin, in ipmitool's lib/ipmi_sel.c. Others, such as "State Asserted", mean what the vendor likes.
_PRESENT = ("Presence detected", "Device Present")
_GOOD = (*_PRESENT, "Fully Redundant", "Transition to OK", "Transition to Running", "Predictive Failure Deasserted")
# Short of a failure, like a figure beyond a non-critical threshold.
_GOOD_ENOUGH = ("Transition to Non-critical", "Transition to On Line", "Transition to Power Save")
_BAD = {
    "failure": (
        "Failure detected",
        "Transition to Critical",
        "Transition to Non-recoverable",
        "Transition to Degraded",
    ),
    "input_lost": ("Power Supply AC lost", "AC lost or out-of-range", "AC out-of-range"),
    "misconfigured": ("Config Error", "Install Error"),
    "removed": ("Device Absent",),
    "redundancy_lost": ("Redundancy Lost", "Redundancy Degraded", "Non-Redundant"),
    "predicted": ("Predictive failure", "Predictive Failure Asserted"),
}


class _Row(NamedTuple):
    type: str
    name: str
    number: str
    status: str
    entity: str
    text: str

    def has(self, states: tuple[str, ...]) -> bool:
        return any(each.startswith(states) for each in self.text.split(", "))

    @property
    def is_empty_bay(self) -> bool:
        return self.has(_BAD["removed"]) or (self.type == "Power Supply" and not self.text)


def parse(output: str, watched: Sequence[Component] = ()) -> list[BmcSensor] | None:
    """The sensors that have something to say. None if there are sensors, but not one has a reading."""
    rows = list(_rows(output))[:_MOST]
    if rows and all(row.status == "ns" for row in rows):
        return None
    bays = {row.entity for row in rows if row.is_empty_bay and row.entity.startswith(_BAYS)}
    bays -= {row.entity for row in rows if row.has(_PRESENT)}
    short = {_KINDS[row.type] for row in rows if row.is_empty_bay or (row.status == "ns" and row.type != "Power Unit")}
    sensors, slots = [], {each.slot for each in watched}
    for row, component in zip(rows, _components(rows, slots), strict=True):
        sensor = _sensor(row, component)
        explained = {"removed": True, "too_slow": row.entity in bays, "redundancy_lost": component.kind in short}
        sensor.may_be_empty = explained.get(sensor.reason or "", False)
        # A fan that is below only a non-critical threshold may be an unused connector.
        sensor.may_be_empty |= row.status == "lnc"
        if sensor.working is not None or component.slot in slots:
            sensors.append(sensor)
    return sensors


def _rows(output: str) -> Iterator[_Row]:
    section = None
    for line in output.split("\n"):
        if found := _ROW.fullmatch(line):
            if section and found[5] != "Event-Only":
                yield _Row(section, *(one_line(each).strip() for each in found.groups()))
        elif (title := line.removeprefix("= ").strip()) in _KINDS:
            section = title


def _components(rows: list[_Row], watched: set[str]) -> Iterator[Component]:
    """A name that is not unique gets the entity and the number, and keeps them while the sensor is watched."""
    names, seen = Counter((_KINDS[row.type], row.name) for row in rows), Counter[str]()
    for row in rows:
        kind, name = _KINDS[row.type], f"{row.name} ({row.entity}, {row.number})".lstrip()
        if row.name and names[kind, row.name] == 1 and f"{kind} {name}" not in watched:
            name = row.name
        # Sensors of two controllers can agree in all three.
        seen[label := f"{kind} {name}"] += 1
        yield Component(kind=kind, name=name if seen[label] == 1 else f"{name} #{seen[label]}")


def _sensor(row: _Row, component: Component) -> BmcSensor:
    sensor = BmcSensor(component=component, state="works", present=row.has(_PRESENT))
    figure = _FIGURE.match(row.text)
    # A supply's thresholds are about its load or its input, not its health.
    is_speed = figure and row.type == "Fan"
    is_still = figure and is_speed and float(figure[1]) <= 0
    if (is_speed and row.status in ("lcr", "lnr")) or (is_still and row.status == "lnc"):
        sensor.reason = "too_slow"
    else:
        sensor.reason = next((reason for reason, states in _BAD.items() if row.has(states)), None)
    if figure and is_speed and figure[2] == "RPM":
        sensor.rpm = float(figure[1])
    if sensor.reason:
        sensor.working, sensor.state = False, REASONS[sensor.reason]
    elif row.has(_GOOD + _GOOD_ENOUGH) or (is_speed and not is_still):
        sensor.working = True
    elif is_still:
        sensor.state = "stands still, which the BMC allows"
    else:
        sensor.blank = row.status == "ok" and (not row.text or bool(_FIGURE.fullmatch(row.text)))
        sensor.state, sensor.gone = "no reading", not sensor.blank
    return sensor
