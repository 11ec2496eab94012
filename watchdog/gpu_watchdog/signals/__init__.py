"""One module for each topic of health, with its events, their detection and drop priority, and its metrics."""

from importlib import import_module
from types import ModuleType

# Each GPU goes through them in this order. A reset comes first, so that it ends no fault that has come since; a
# recovery comes last, so that a GPU which is back with another fault never seems healthy in between.
TOPICS = ("resets", "sharing", "thermal", "clocks", "memory", "pcie", "nvlink", "devices", "driver", "ports", "sensors")


def modules() -> list[ModuleType]:
    return [import_module(f"{__name__}.{topic}") for topic in TOPICS]
