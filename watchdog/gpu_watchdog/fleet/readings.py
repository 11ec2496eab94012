"""Readings and times in words, as `explain`, `check` and a card's evidence print them."""

import json

from gpu_watchdog.model.events.base import Common, Event
from gpu_watchdog.model.snapshot import GpuReading

GPU_HEADS = ("gpu", "pci", "sku", "core", "memory", "ecc corrected/uncorrected", "pcie", "state")
# The catalog's verdict on a log line, which the summary and the next step already give.
_DERIVED = {"conditions", "answering", "advice", "name", "first", "pci"}
_NOT_READINGS = (Common.model_fields.keys() - {"component"}) | _DERIVED


def gpu_cells(reading: GpuReading, health: str) -> list[object]:
    """One row under GPU_HEADS."""
    ecc, degrees = reading.ecc, {name: f"{each.celsius:g} °C" for name, each in reading.temperatures.items()}
    counts = ["-" if count is None else str(count) for count in (ecc.corrected, ecc.uncorrected)]
    width = reading.pcie_width and f"x{reading.pcie_width}"
    if width and (reading.pcie_max_width or 0) > (reading.pcie_width or 0):
        width += f" of x{reading.pcie_max_width}"
    state = f"lost ({reading.lost.replace('_', ' ')})" if reading.lost else health
    gpu, errors = reading.gpu, None if counts == ["-", "-"] else "/".join(counts)
    return [gpu.index, gpu.pci, gpu.sku, degrees.get("core"), degrees.get("memory"), errors, width or None, state]


def clock_and_power(reading: GpuReading) -> list[object]:
    clock, power, reason = reading.clock_mhz, reading.power_watts, reading.clock_reason
    why = f" ({reason.replace('_', ' ')})" if reason and reason != "none" else ""
    limit = f" of {reading.power_limit_watts:,}" if reading.power_limit_watts else ""
    return [None if clock is None else f"{clock:,} MHz{why}", None if power is None else f"{power:,}{limit} W"]


def own_fields(event: Event) -> str:
    """What the event measured, under the names that a rule's `when` uses."""
    fields = {name: value for name, value in event.data.items() if name not in _NOT_READINGS and value != ""}
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in fields.items())
